"""A recipe's own torch scheduler, against a plain loop, and other writes to a rate."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import TensorDataset

import unbroken
from tests.support.plain import Plain
from tests.support.processes import train_on_gloo
from tests.support.runs import all_files, bits, log, part, results, train

POINTS = torch.linspace(-2, 2, 24).view(8, 3)


def of_transformers(optimizer):
    from transformers import get_cosine_schedule_with_warmup  # slow to import

    return get_cosine_schedule_with_warmup(optimizer, 2, 8)


SCHEDULERS = {
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: min(1, step / 3)),
    "transformers": of_transformers,
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1, total_iters=2), lr_scheduler.CosineAnnealingLR(o, 6)], [2]
    ),
    "one-cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.2, total_steps=8),
    "multi-step": lambda o: lr_scheduler.MultiStepLR(o, [2, 6], 0.5),
    "plateau": lr_scheduler.ReduceLROnPlateau,
    "other": lambda o: lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)]), 1),
    "none": lambda o: None,
}


class Scheduled(Plain):
    class Options(unbroken.Options):
        kind: str = "multi-step"

    defaults = {"max_steps": 8, "batch_size": 8, "shuffle": False, "lr": 0.05}
    defaults |= {"log_every_updates": 1, "val_extra_steps": [0, 3], "keep_last": None}

    def datasets(self):
        return TensorDataset(POINTS), TensorDataset(POINTS)

    def build_scheduler(self, optimizer):
        return SCHEDULERS[self.options.kind](optimizer)


def rates(run):
    return [row["lr"] for row in log(run, "train")]


def plain_loop(run, build):
    model = nn.Linear(3, 3)
    model.load_state_dict(part(run, "model", 0))
    optimizer, scheduler = build(model)
    used = []
    for _ in range(8):
        model.zero_grad()
        model(POINTS).square().mean().backward()
        used.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if scheduler:
            scheduler.step()
    torch.testing.assert_close(part(run, "model"), model.state_dict(), rtol=0, atol=0)
    assert rates(run) == used
    return scheduler


def resumes_and_forks_alike(recipe, **settings):
    for stop in (1, 4, None):
        train("resumed", recipe, stop_at=stop, **settings)
    assert bits("resumed") == bits("run")
    flags = {"init_from": "run", "init_step": 3, "keep_progress": True}
    unbroken.train(recipe, settings, run_dir="fork", local=True, **flags)
    assert bits("fork")["checkpoint"] == bits("run")["checkpoint"]


@pytest.mark.parametrize("kind", [*SCHEDULERS][:5])
def test_it_gives_a_plain_loops_bits_and_so_do_a_resume_and_a_fork(kind):
    def build(model):
        optimizer = torch.optim.AdamW(model.parameters(), 0.05, weight_decay=0, fused=True)
        return optimizer, SCHEDULERS[kind](optimizer)

    train("run", Scheduled, kind=kind)
    assert plain_loop("run", build).state_dict() == part("run", "sched")
    resumes_and_forks_alike(Scheduled, kind=kind)


def test_a_change_of_lr_and_lr_factor_scale_it_and_a_skipped_step_counts():
    class Dipping(Scheduled):
        def lr_factor(self):
            return 0.25 if self.step == 3 else 1.0

    train("run", Dipping, stop_at=4, skip_steps=[1])
    unbroken.resume("run", {"lr": 0.1}, recipe=Dipping, change=True, local=True)
    assert rates("run") == [0.05, 0.05, 0.025, 0.00625, 0.05, 0.05, 0.025, 0.025]


class InPhases(Scheduled):
    def build_phases(self, model):
        first, second = (torch.optim.Adam([w], self.settings.lr) for w in model.parameters())
        return {
            "a": unbroken.Phase(self.loss, first),
            "again": unbroken.Phase(self.loss, first, every=2),
            "b": unbroken.Phase(self.loss, second, start=2),
        }


@pytest.mark.parametrize("sharding", ["optimizer", "model"])
def test_each_optimizer_has_one_that_steps_once_a_step_on_any_workers(sharding):
    settings = {"sharding": sharding, "microbatches": 2}
    train("run", InPhases, **settings)
    assert [each["last_epoch"] for each in part("run", "sched").values()] == [8, 8]
    train_on_gloo(2, "shared", InPhases, stop_at=4, **settings)
    train("shared", InPhases, **settings)
    assert results("shared") == results("run")


def test_with_none_the_settings_apply():
    train("run", Scheduled, kind="none", warmup_steps=2)
    assert rates("run")[:3] == [0, 0.025, 0.05]


def test_the_run_can_be_made_longer_unless_the_scheduler_read_its_length():
    class Sized(Scheduled):
        def build_scheduler(self, optimizer):
            return lr_scheduler.CosineAnnealingLR(optimizer, self.settings.max_steps)

    train("run", Scheduled)
    train("longer", Scheduled, max_steps=3)
    train("longer", Scheduled)
    assert bits("longer")["checkpoint"]["model.th"] == bits("run")["checkpoint"]["model.th"]
    train("sized", Sized, max_steps=3)
    with pytest.raises(unbroken.InputError, match="Sized has read it"):
        train("sized", Sized)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kind": "plateau"}, "needs an argument"),
        ({"kind": "other"}, "of the optimizer that it gets"),
        ({"warmup_steps": 2}, "warmup_steps would have no effect.*replaces our schedule"),
        ({"changes": {4: {"lr_schedule": "cosine"}}}, "is called only once"),
    ],
)
def test_it_is_refused_and_leaves_no_run(settings, message, tmp_path):
    with pytest.raises(unbroken.InputError, match=message):
        train(tmp_path / "run", Scheduled, **settings)
    assert not (tmp_path / "run").exists()


class Keeping(Scheduled):
    build_scheduler = None

    def build_optimizer(self, model):
        self.optimizer = torch.optim.SGD(model.parameters(), self.settings.lr)
        return self.optimizer


def test_any_other_write_is_refused():
    class Attached(Keeping):
        def build_optimizer(self, model):
            return SCHEDULERS["lambda"](super().build_optimizer(model)).optimizer

    class ByHand(Keeping):
        def before_step(self, model):
            self.optimizer.param_groups[0]["lr"] = 0.05 if self.step < 4 else 0.01

    with pytest.raises(unbroken.InputError, match="comes with a scheduler"):
        train("attached", Attached)
    train("run", ByHand, stop_at=3)
    before = [name for name in all_files("run") if name.startswith("checkpoints")]
    with pytest.raises(unbroken.InputError, match=r"update 5.*from 0\.05 to 0\.01"):
        train("run", ByHand)
    assert [name for name in all_files("run") if name.startswith("checkpoints")] == before


class Slowing(torch.optim.SGD):
    def step(self):
        super().step()
        self.param_groups[0]["lr"] *= 0.9


def test_an_optimizer_may_write_its_own_rate():
    class Own(Keeping):
        def build_optimizer(self, model):
            return Slowing(model.parameters(), self.settings.lr)

    train("run", Own)
    plain_loop("run", lambda model: (Slowing(model.parameters(), 0.05), None))
    resumes_and_forks_alike(Own)
    train("warm", Own, warmup_steps=2)
    assert rates("warm")[:3] == pytest.approx([0, 0.025, 0.045])
