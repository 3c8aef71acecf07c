"""State and generators outside a checkpoint are refused or seeded, and caches are left alone."""

import collections
import copy
import functools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, Subset, TensorDataset

import unbroken
from tests.support.processes import train_on_gloo
from tests.support.runs import bits, train
from unbroken.reports.status import read_status
from unbroken.training import undo

SEEN = []


class Scaled(unbroken.Recipe):
    defaults = {"max_steps": 6, "batch_size": 8, "microbatches": 2, "lr": 0.01}

    def datasets(self):
        return TensorDataset(torch.randn(32, 4)), None

    def build_model(self):
        return nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1))

    def scale(self):
        return 1

    def loss(self, model, batch):
        error = (model(batch[0]) - batch[0]).square().mean()
        return error * (self.scale() if model.training else 1)


class Counts(Scaled):
    calls = 0

    def before_step(self, model):
        self.calls += 1


class Ramps(Counts):
    def scale(self):
        return self.calls


class WaitsForAThreshold(Counts):
    def scale(self):
        return 1 + (self.calls > 5)


class Decays(Counts):
    def lr_factor(self):
        return 1 / (1 + self.calls)


class ForgetsToLoad(Ramps):
    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        pass


class Anchors(Scaled):
    def before_step(self, model):
        if self.step == 0:
            self.anchor = model[0].bias.detach().sum()

    def scale(self):
        return self.anchor


class RaisesDropout(Scaled):
    def before_step(self, model):
        model[1].p += 0.1


class AppendsToAGlobal(Scaled):
    def before_step(self, model):
        SEEN.append(self.step)

    def scale(self):
        return len(SEEN)


class DrawsOnItsOwn(Scaled):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def before_step(self, model):
        model[0].bias.data += self.rng.normal() / 100


class HasATeacher(Scaled):
    def build_model(self):
        model = super().build_model()
        self.teacher = copy.deepcopy(model[0]).requires_grad_(False)
        return model

    def before_step(self, model):
        self.teacher.weight.lerp_(model[0].weight.detach() + 1, 0.5)

    def scale(self):
        return self.teacher.weight.sum()


class SavesItsTeacher(HasATeacher):
    def before_step(self, model):
        super().before_step(model)
        self.message = f"step {self.step}"

    def state_dict(self):
        return self.teacher.state_dict()

    def load_state_dict(self, state):
        self.teacher.load_state_dict(state)


class Caches(Counts):
    def __init__(self):
        self.memo, self.rng = {}, np.random.default_rng(0)

    @functools.cached_property
    def table(self):
        return self.rng.uniform(1, 2, 7)

    def before_step(self, model):
        super().before_step(model)
        self.memo[self.step] = self.table[self.step]
        model[1].p = self.step / 20

    def scale(self):
        return self.memo[self.step]


class DampsMomentum(Counts):
    def build_optimizer(self, model):
        self.optimizer = torch.optim.SGD(model.parameters(), self.settings.lr, momentum=0.9)
        return self.optimizer

    def before_step(self, model):
        super().before_step(model)
        for state in self.optimizer.state.values():
            state["momentum_buffer"] *= 0.5


@pytest.mark.parametrize(
    ("recipe", "name"),
    [
        (Ramps, "self.calls"),
        (WaitsForAThreshold, "self.calls"),
        (Decays, "self.calls"),
        (ForgetsToLoad, "self.calls"),
        (Anchors, "self.anchor"),
        (RaisesDropout, "model.1.p"),
        (AppendsToAGlobal, "SEEN"),
        (DrawsOnItsOwn, "self.rng"),
        (HasATeacher, "self.teacher"),
    ],
)
def test_state_that_a_resume_would_lose_is_named_in_the_first_steps(recipe, name):
    with pytest.raises(unbroken.InputError, match=f"by step 1, a resume would lose {name}"):
        train("run", recipe)


def test_inexact_trains_it_all_the_same():
    unbroken.train(Ramps, run_dir="run", local=True, inexact=True, stop_at=3)
    assert train("run", Ramps).status == "finished"
    assert read_status("run").audits.exact is False


@pytest.mark.parametrize("recipe", [Counts, Caches, SavesItsTeacher, DampsMomentum])
def test_what_changes_no_result_is_sound_and_the_search_changes_no_bit(recipe):
    train("plain", recipe, audit_every_updates=None)
    train("run", recipe, audit_every_updates=1, stop_at=3)
    train("run", recipe, audit_every_updates=1)
    assert (bits("run"), read_status("run").audits.exact) == (bits("plain"), True)


@pytest.mark.thorough
def test_the_search_works_on_a_split_model():
    train("plain", Caches, sharding="model", audit_every_updates=None)
    train_on_gloo(2, "run", Caches, sharding="model")
    assert bits("run")["log"] == bits("plain")["log"]


class Noisy(Dataset):
    def __init__(self):
        hidden = random.Random(1)
        self.numpy = [np.random.default_rng(), {"legacy": np.random.RandomState(2)}]
        self.torch = functools.partial(torch.rand, generator=torch.Generator())
        self.python, self.lazy = lambda: hidden.random(), np.random.default_rng(3)

    @functools.cached_property
    def points(self):
        return torch.tensor(self.lazy.normal(size=(32, 4))).float()

    def __len__(self):
        return 32

    def __getitem__(self, index):
        noise = self.numpy[0].random(), self.numpy[1]["legacy"].rand(), self.python()
        return (self.points[index] + torch.tensor([*noise, self.torch(()).item()]),)


def test_a_data_sets_own_generators_are_seeded():
    batches = []

    class Augmented(Scaled):
        def datasets(self):
            return Subset(Noisy(), range(8)), Noisy()

        def loss(self, model, batch):
            batches.extend([batch[0].sum(0)] * model.training)
            return super().loss(model, batch)

    train("plain", Augmented, shuffle=False, audit_every_updates=None)
    assert (batches[0] != batches[2]).all()  # the same examples, an epoch later
    train("run", Augmented, shuffle=False, stop_at=3, loader_workers=2)
    train("run", Augmented, shuffle=False, loader_workers=0)
    assert (bits("run"), read_status("run").audits.exact) == (bits("plain"), True)


def test_a_generator_in_a_layer_is_refused_by_name_until_it_is_reseeded():
    class Jitter(nn.Module):
        def __init__(self, prepare):
            super().__init__()
            self.rng, self.prepare = random.Random(0), prepare

        def forward(self, x):
            return x + self.prepare(self.rng).random()

    def recipe(prepare):
        def build_model(self):
            return nn.Sequential(nn.Linear(4, 4), Jitter(prepare))

        return type("Jittered", (Scaled,), {"build_model": build_model})

    with pytest.raises(unbroken.InputError, match=r"unbroken\.reseed.*not seed: model\.1\.rng"):
        train("refused", recipe(lambda rng: rng))
    train("run", recipe(unbroken.reseed))
    assert read_status("run").audits.exact


class HasALargeTeacher(Scaled):
    def __init__(self):
        self.teacher = torch.zeros(70_000)

    def before_step(self, model):
        self.teacher += 1

    def scale(self):
        return self.teacher.mean()


class Iterates(Scaled):
    def __init__(self):
        self.sources = {"scales": iter(range(1, 7))}

    def before_step(self, model):
        model[0].bias.data += next(self.sources["scales"]) / 100


class DecaysByItself(Scaled):
    factor = 1.0

    def lr_factor(self):
        self.factor /= 2
        return self.factor


@pytest.mark.parametrize(
    ("recipe", "name"),
    [(HasALargeTeacher, "teacher"), (Iterates, "sources"), (DecaysByItself, "factor")],
)
def test_the_checks_name_unsaved_state_and_leave_it_as_it_was(recipe, name):
    with pytest.raises(unbroken.InputError, match=f"would lose self.{name}"):
        train("refused", recipe)
    train("plain", recipe, audit_every_updates=None)
    every_step = {"checkpoint_every_updates": 1}
    unbroken.train(recipe, every_step, run_dir="run", local=True, inexact=True)
    assert (bits("run")["log"], read_status("run").audits.exact) == (bits("plain")["log"], False)


class RenewsItsIterator(Iterates):
    def load_state_dict(self, state):
        self.sources = {"scales": iter(range(1 + self.step, 7))}


class WindsItsIterator(Iterates):
    def load_state_dict(self, state):
        for _ in range(self.step):
            next(self.sources["scales"])


class LoadsByExtending(Scaled):
    def __init__(self):
        self.history = collections.deque()

    def before_step(self, model):
        self.history.append(self.step)

    def scale(self):
        return len(self.history)

    def state_dict(self):
        return {"history": list(self.history)}

    def load_state_dict(self, state):
        self.history.extend(state["history"])


class CatchesUp(HasALargeTeacher):
    def before_step(self, model):
        self.teacher += self.step + 1 - self.teacher[0].item()


@pytest.mark.parametrize(
    "recipe", [RenewsItsIterator, WindsItsIterator, LoadsByExtending, CatchesUp]
)
def test_what_a_new_recipe_can_restore_is_sound(recipe):
    test_what_changes_no_result_is_sound_and_the_search_changes_no_bit(recipe)


@pytest.mark.parametrize("recipe", [Counts, SavesItsTeacher, DampsMomentum])
def test_large_tensors_are_copied_only_once_a_check_has_written_them(recipe, monkeypatch):
    train("plain", recipe, audit_every_updates=None)
    monkeypatch.setattr(undo, "SMALL_BYTES", 0)
    copied, keeper = [], undo._tensor_keeper
    monkeypatch.setattr(undo, "_tensor_keeper", lambda each: copied.append(each) or keeper(each))
    train("run", recipe, stop_at=3)
    train("run", recipe)
    assert any(isinstance(each, nn.Parameter) for each in copied) == (recipe is DampsMomentum)
    assert (bits("run"), read_status("run").audits.exact) == (bits("plain"), True)


class Loud(Dataset):
    gain = 1.0

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return (torch.full((4,), index / 32 * self.gain),)


class GetsLouder(Scaled):
    def datasets(self):
        self.examples = Subset(Loud(), range(24))
        return self.examples, None

    def before_step(self, model):
        self.examples.dataset.gain *= 1.5


def test_a_check_takes_back_what_before_step_sets_on_a_data_set():
    train("checked", GetsLouder, checkpoint_every_updates=2)
    train("unchecked", GetsLouder, audit_every_updates=None)
    assert bits("checked") == bits("unchecked")
    with pytest.raises(unbroken.InputError, match="other inputs"):
        unbroken.resume("checked", {"max_steps": 8}, local=True)
