"""Steps of several phases: the plain PyTorch result, and every promise."""

import math
import signal

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import unbroken
from tests.support import adversarial
from tests.support.plain import Plain
from tests.support.processes import gloo_workers, train_on_gloo
from tests.support.runs import bits, log, part, train
from unbroken import Phase

ADVERSARIAL = adversarial.__file__
POINTS = torch.linspace(-2, 2, 24).view(8, 3)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    run = tmp_path_factory.mktemp("adversarial") / "run"
    train(run, ADVERSARIAL, keep_every_updates=4)
    return run


def test_a_kill_and_one_to_four_workers_change_no_bit(whole):
    settings = {"trouble": "kill@4", "checkpoint_every_updates": 1}
    with gloo_workers(2, "run", ADVERSARIAL, **settings) as group:
        assert [process.wait() for process in group] == [-signal.SIGKILL, 1]
    for workers, stop_at in [(4, 5), (3, 7)]:
        train_on_gloo(workers, "run", ADVERSARIAL, stop_at)
    train("run", ADVERSARIAL)
    assert bits("run") == bits(whole)
    assert {"opt.th", "opt2.th", "opt3.th", "master.th", "iterate.th"} < set(
        bits("run")["checkpoint"]
    )


def test_an_unchanged_fork_keeps_the_bits(whole, capsys):
    flags = {"init_from": whole, "init_step": 4, "keep_progress": True}
    unbroken.train(ADVERSARIAL, run_dir="fork", local=True, **flags)
    assert bits("fork")["checkpoint"] == bits(whole)["checkpoint"]
    assert "continues the source bit for bit" in capsys.readouterr().out


def test_a_fresh_fork_starts_from_the_eval_weights(whole):
    unbroken.train(ADVERSARIAL, run_dir="fork", local=True, init_from=whole, stop_at=0)
    source = part(whole, "model")
    for name in ("model", "master", "iterate"):
        assert all(value.equal(source[key].to(value)) for key, value in part("fork", name).items())


class Pair(Plain):
    defaults = {"max_steps": 5, "batch_size": 8, "shuffle": False, "max_grad_norm": 0.3}

    def datasets(self):
        return TensorDataset(POINTS), TensorDataset(POINTS)

    def build_model(self):
        return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))

    def build_phases(self, model):
        first, second = (torch.optim.SGD(layer.parameters(), 0.1, 0.9) for layer in model)
        return {"a": Phase(self.loss, first), "b": Phase(self.other, second, every=2, start=1)}

    def loss(self, model, batch):
        return model(batch[0].mul_(2)).square().mean()  # in place, which the next must not see

    def other(self, model, batch):
        return {"loss": (model(batch[0]) - 1).abs().mean(), "seen": self.step}


def test_phases_equal_a_plain_loop():
    train("run", Pair, val_extra_steps=[0], keep_last=None, log_every_updates=1)
    recipe = Pair()
    model = recipe.build_model()
    model.load_state_dict(part("run", "model", 0))
    phases = recipe.build_phases(model)
    for recipe.step, row in enumerate(log("run", "train")):
        for name in ["a", "b"] if recipe.step in (1, 3) else ["a"]:
            model.zero_grad()
            returned = phases[name].loss(model, [POINTS.clone()])
            (loss := returned if name == "a" else returned["loss"]).backward()
            weights = phases[name].optimizer.param_groups[0]["params"]
            norm = nn.utils.clip_grad_norm_(weights, 0.3)
            phases[name].optimizer.step()
            assert row[f"train_{name}_loss"] == pytest.approx(loss.item(), rel=1e-5)
            assert row[f"train_{name}_grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
        assert row.get("train_b_seen") == (recipe.step if recipe.step in (1, 3) else None)
    torch.testing.assert_close(part("run", "model"), model.state_dict())
    last = log("run", "validation")[-1]
    assert last["val_loss"] == pytest.approx(last["val_a_loss"] + last["val_b_loss"] / 2)


class Poisoned(Pair):
    def other(self, model, batch):
        return super().other(model, batch)["loss"] * (math.nan if model.training else 1)


def test_a_phase_that_is_not_finite_is_skipped_alone(capsys):
    train("run", Poisoned, val_extra_steps=[0], keep_last=None)
    before, after = part("run", "model", 0), part("run", "model")
    assert after["1.weight"].equal(before["1.weight"])
    assert not after["0.weight"].equal(before["0.weight"])
    assert [(row["step"], row["b_skipped"]) for row in log("run", "skip")] == [(2, 1), (4, 1)]
    assert "the update of b is skipped" in capsys.readouterr().err


def test_a_lazy_phase_that_is_never_finite_ends_the_run():
    with pytest.raises(unbroken.DivergedError, match="of b were not finite from step 2 to 6"):
        train("run", Poisoned, max_steps=20, diverge_after_skips=3)


def test_a_step_in_which_no_phase_is_due_changes_no_weight():
    class Late(Pair):
        def build_phases(self, model):
            return {"b": super().build_phases(model)["b"]}

    class Frozen(Late):
        def build_model(self):
            (model := super().build_model())[0].requires_grad_(False)
            return model

    with pytest.raises(unbroken.InputError, match=r"No optimizer holds 0\.weight"):
        train("run", Late)
    settings = {"checkpoint_every_updates": 1, "keep_last": None, "ema_rate": 0.5}
    train("run", Frozen, log_every_updates=1, **settings)
    for name in ("model", "model-ema"):
        torch.testing.assert_close(part("run", name, 2), part("run", name, 3), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        (lambda loss, sgd: [Phase(loss, sgd)], "must return a dict"),
        (lambda loss, sgd: {"a b": Phase(loss, sgd)}, "cannot name a phase"),
        (lambda loss, sgd: {"a": Phase(sgd, loss)}, "the loss function first"),
        (lambda loss, sgd: {"a": Phase(loss, sgd, every=0)}, "from 1 as every"),
        (lambda loss, sgd: {"a": Phase(loss, [])}, "needs an optimizer"),
        (lambda loss, sgd: {"a": Phase(loss, [sgd, sgd])}, "hold the same parameter"),
    ],
)
def test_bad_phases_are_refused(phases, message):
    class Bad(Pair):
        def build_phases(self, model):
            return phases(self.loss, torch.optim.SGD(model.parameters()))

    with pytest.raises(unbroken.InputError, match=message):
        train("run", Bad)
