"""Train and eval modes, layers that are unfrozen later, and weights that no optimizer holds."""

import pytest
import schedulefree
import torch
from torch import nn
from torch.utils.data import TensorDataset

import unbroken
from tests.support.plain import Plain
from tests.support.processes import train_on_gloo
from tests.support.runs import bits, log, part, results, train

POINTS = torch.linspace(-2, 2, 24).view(8, 3)


def pretrained():
    return nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.2), nn.BatchNorm1d(3)).eval()


class StillNorm(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)[2].eval()
        return self


def with_still_norm():
    (model := pretrained().train())[2].eval()
    return model


class Parts(Plain):
    """Logs the modes of the dropout and the norm in each part, as the digits of a number."""

    defaults = {"max_steps": 6, "batch_size": 8, "log_every_updates": 1, "val_every_updates": 2}

    def build_model(self):
        parts = {"student": pretrained(), "teacher": pretrained().requires_grad_(False)}
        parts |= {"noisy": pretrained().requires_grad_(False).train()}
        parts |= {"still": with_still_norm(), "own": StillNorm(*pretrained()).eval()}
        self.model = nn.ModuleDict(parts)
        return self.model

    def loss(self, model, batch):
        modes = {name: 10.0 * each[1].training + each[2].training for name, each in model.items()}
        return {"loss": sum(each(batch[0]).square().mean() for each in model.values()), **modes}


def modes(run, name):
    return [row[f"train_{name}"] for row in log(run, "train")]


def test_what_trains_is_in_train_mode_and_the_rest_keeps_its_mode():
    class Meddling(Parts):
        def metrics(self, model):
            self.model.train()
            return {}

    train("run", Meddling)
    expected = {"student": 11, "teacher": 0, "noisy": 11, "still": 10, "own": 10}
    assert {name: {*modes("run", name)} for name in expected} == {
        name: {mode} for name, mode in expected.items()
    }


def test_a_frozen_part_of_a_model_in_eval_mode_stays_so():
    class Whole(Parts):
        def build_model(self):
            return super().build_model().eval()

    train("run", Whole)
    assert (modes("run", "student")[0], modes("run", "teacher")[0]) == (11, 0)


def test_what_before_step_switches_once_holds_after_a_resume():
    class Switching(Parts):
        def before_step(self, model):
            if self.step == 1:
                model.student.requires_grad_(False)[2].eval()
            if self.step == 2:
                model.teacher.requires_grad_(True)

    train("run", Switching)
    assert modes("run", "student") == [11, 10, 10, 10, 10, 10]
    assert modes("run", "teacher") == [0, 0, 11, 11, 11, 11]
    for stop in (2, 4, None):
        train("resumed", Switching, stop_at=stop)
    assert bits("resumed") == bits("run")


def test_a_teacher_that_is_not_frozen_is_never_put_in_train_mode():
    class Distilled(Plain):
        def build_model(self):
            return nn.ModuleList([nn.Linear(3, 3), pretrained()])

        def loss(self, model, batch):
            with torch.no_grad():
                target = model[1](batch[0])
            return {"loss": (model[0](batch[0]) - target).square().mean(), "on": model[1].training}

    class OnlyStudent(Distilled):
        def build_optimizer(self, model):
            return torch.optim.SGD(model[0].parameters(), 0.1)

    with pytest.raises(unbroken.InputError, match=r"model\.1 is trainable and came in eval mode"):
        train("run", Distilled)
    assert train("run", OnlyStudent).metrics["train_on"] == 0


def layers():
    return nn.Sequential(*(nn.Linear(3, 3).requires_grad_(n == 2) for n in range(3)))


def unfreeze(model, step):
    if step in (2, 4):
        model[2 - step // 2].requires_grad_(True)


OPTIMIZERS = {
    "default": lambda m: torch.optim.AdamW(m.parameters(), 0.05, weight_decay=0, fused=True),
    "all": lambda m: torch.optim.SGD([{"params": each.parameters()} for each in m], 0.05, 0.9),
    "filtered": lambda m: torch.optim.Adam(m.parameters(), 0.05),
    "schedule-free": lambda m: schedulefree.AdamWScheduleFree(m.parameters(), 0.05),
}


class Gradual(Plain):
    class Options(unbroken.Options):
        kind: str = "default"
        dtype: str = "float32"

    defaults = {"max_steps": 7, "batch_size": 8, "shuffle": False, "lr": 0.05, "ema_rate": 0.5}
    defaults |= {"val_extra_steps": [0, 3], "keep_last": None}

    def datasets(self):
        return TensorDataset(POINTS), TensorDataset(POINTS)

    def build_model(self):
        model = layers()
        model[:2].to(getattr(torch, self.options.dtype))
        return model

    def loss(self, model, batch):
        return model[2](model[:2](batch[0].to(model[0].weight.dtype)).float()).square().mean()

    def before_step(self, model):
        unfreeze(model, self.step)


class OwnOptimizer(Gradual):
    def build_optimizer(self, model):
        kind = self.options.kind
        return OPTIMIZERS[kind](model[2] if kind == "filtered" else model)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_an_unfrozen_layer_learns_as_in_a_plain_loop_also_after_a_resume_and_a_fork(kind):
    recipe = Gradual if kind == "default" else OwnOptimizer
    train("run", recipe, kind=kind)
    model = layers()
    model.load_state_dict(average := part("run", "model", 0))
    optimizer = OPTIMIZERS[kind](model)
    getattr(optimizer, "train", int)()
    for step in range(7):
        unfreeze(model, step)
        model.zero_grad()
        model(POINTS).square().mean().backward()
        optimizer.step()
        average = {name: average[name].lerp(w, 0.5) for name, w in model.state_dict().items()}
    getattr(optimizer, "eval", int)()
    torch.testing.assert_close(part("run", "model"), model.state_dict(), rtol=0, atol=0)
    if kind != "schedule-free":
        torch.testing.assert_close(part("run", "model-ema"), average, rtol=0, atol=0)

    for stop in (2, 3, 5, None):
        train("resumed", recipe, stop_at=stop, kind=kind)
    assert bits("resumed") == bits("run")
    flags = {"init_from": "run", "init_step": 3, "keep_progress": True}
    unbroken.train(recipe, {"kind": kind}, run_dir="fork", local=True, **flags)
    assert bits("fork")["checkpoint"] == bits("run")["checkpoint"]
    loaded = unbroken.load_model("run", recipe=recipe).model
    assert all(weight.requires_grad for weight in loaded.parameters())


@pytest.mark.parametrize("more", [{"sharding": "optimizer"}, {"save_frozen": "once"}])
def test_it_learns_in_16_bits_on_several_workers(more):
    settings = {"dtype": "bfloat16", "microbatches": 2}
    train("run", Gradual, **settings)
    assert not part("run", "model")["0.weight"].equal(part("run", "model", 0)["0.weight"])
    assert len(part("run", "master")) == 4
    for stop in (3, None):
        train_on_gloo(2, "shared", Gradual, stop_at=stop, **settings, **more)
    assert results("shared") == results("run")


def test_it_is_refused_where_it_could_not_learn():
    class InGroups(Gradual):
        def build_optimizer(self, model):
            return torch.optim.SGD([{"params": [w]} for w in model[2].parameters()], 0.1)

    class InLoss(Gradual):
        before_step = None

        def loss(self, model, batch):
            unfreeze(model, self.step)
            return super().loss(model, batch)

    for recipe, settings, message in (
        (InGroups, {}, r"unfreezes 1\.weight and 1\.bias, which no optimizer holds"),
        (InLoss, {}, "outside before_step"),
        (Gradual, {"sharding": "model"}, r"sharding=model cannot train 1\.weight"),
    ):
        with pytest.raises(unbroken.InputError, match=message):
            train(recipe.__name__, recipe, **settings)


def test_a_layer_that_gets_gradients_needs_an_optimizer():
    class Forgetful(OwnOptimizer):
        before_step = None

        def build_model(self):
            return layers().requires_grad_(True)

    with pytest.raises(unbroken.InputError, match=r"No optimizer holds 0\.weight"):
        train("run", Forgetful, kind="filtered")
