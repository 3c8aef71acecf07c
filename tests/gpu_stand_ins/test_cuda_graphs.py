"""`cuda_graph=true`, with a stand-in that freezes what a CUDA graph freezes."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils.data import Subset, TensorDataset

import unbroken
from tests.gpu_stand_ins.stand_ins import Graph, use_graphs
from tests.support.processes import gloo_group, start_job, work
from tests.support.runs import bits, train
from tests.train_fns.building import SHORT, SMALL, TEXT, save_documents, save_images
from unbroken.launch.plan import plan_train
from unbroken.parallel.group import WorkerGroup
from unbroken.recipes.reference import find_recipe
from unbroken.run.run import RunReader
from unbroken.storage import open_folder

GLOBAL = {"factor": 1.0}


@pytest.fixture(autouse=True)
def _graphs(monkeypatch):
    use_graphs(monkeypatch.setattr)


class Noisy(unbroken.Recipe):
    """Epochs of four batches, of which the last is short."""

    class Options(unbroken.Options):
        noise: unbroken.Changeable[float] = 0.1

    defaults = {"max_steps": 12, "batch_size": 12, "microbatches": 3, "lr": 0.05}
    defaults |= {"max_grad_norm": 0.5, "val_every_updates": 5, "log_every_updates": 1}

    def datasets(self):
        return TensorDataset(torch.randn(42, 4)), TensorDataset(torch.randn(6, 4))

    def build_model(self):
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 4))
        model.unused = nn.Parameter(torch.ones(2))
        return model

    def loss(self, model, batch):
        error = model(batch[0] + self.options.noise * torch.randn_like(batch[0])) - batch[0]
        return {"loss": error.square().mean() * self.factor(), "l1": error.abs().mean()}

    def factor(self):
        return 1


class Counted(Noisy):
    uses_microbatch_statistics = True  # the counts only vary the weights

    def count_targets(self, batch):
        return (batch[0] > 0).sum()


class InBuckets(Noisy):
    def datasets(self):
        examples = Subset([(torch.randn(4),) for _ in range(60)], range(60))
        return unbroken.Buckets(examples, [index % 2 for index in range(60)]), None

    def build_model(self):
        return nn.Linear(4, 4)


class AnnealedInPlace(Noisy):
    def __init__(self):
        self.weight = torch.ones(())

    def before_step(self, model):
        self.weight.fill_(1 + self.step / 10)

    def factor(self):
        return self.weight


class InStages(Noisy):
    weight = 1.0

    def before_step(self, model):
        self.unread = self.step
        if self.step >= 4:
            self.weight = float(2)
        model[0].requires_grad_(self.step < 8)

    def factor(self):
        return self.weight


class ReplacesAWeight(Noisy):
    def before_step(self, model):
        if self.step == 5:
            model[0].weight.data = model[0].weight.data / 2


class Epochs(Noisy):
    def before_step(self, model):
        self.weight = 1 + self.step // 5

    def factor(self):
        return self.weight


class Helper:
    weight = 1

    def loss(self, model, batch):
        return model(batch[0]).square().mean() * self.weight


class Hidden(Noisy):
    """In step 6, a number changes in one of the places that are no attribute of its own."""

    class Options(Noisy.Options):
        place: str

    table = {"weight": 1}

    def build_phases(self, model):
        weight, self.array, self.helper = 1, np.ones(1), Helper()
        self.table["weight"] = 1
        hooks = []

        def loss(model, batch):
            return self.loss(model, batch)["loss"] * weight * self.table["weight"] * self.array[0]

        def change():
            nonlocal weight
            match self.options.place:
                case "class":
                    self.table["weight"] = 2
                case "array":
                    self.array[0] = 2
                case "hook" if not hooks:
                    hooks.append(model[0].register_forward_pre_hook(lambda _, x: x[0].tanh()))
                case "helper":
                    self.helper.weight = 2
                case "cell":
                    weight = 2

        self.change = change
        own = self.helper.loss if self.options.place == "helper" else loss
        return {"only": unbroken.Phase(own, self.build_optimizer(model))}

    def before_step(self, model):
        if self.step >= 5:
            self.change()


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        (Noisy, {"microbatches": 1}),
        (Noisy, {"precision": "bf16", "buffer_rule": "mean"}),
        (Noisy, {"precision": "fp16"}),
        (Noisy, {"changes": {4: {"noise": 0.5}, 5: {"lr": 0.01}, 6: {"batch_size": 18}}}),
        (Counted, {}),
        (InBuckets, {}),
        (AnnealedInPlace, {}),
        (InStages, {}),
        (ReplacesAWeight, {}),
        (Epochs, {"microbatches": 1, "max_steps": 32, "batch_size": 10}),
        *(
            (Hidden, {"place": p, "drop_last": True})
            for p in ["class", "array", "hook", "helper", "cell"]
        ),
        *((name, SHORT | SMALL[name] | {"max_steps": 12}) for name in ("edm", "flow", "gan")),
        ("lm", TEXT | {"max_steps": 9, "blocks": 1}),
    ],
)
def test_replays_have_the_bits_of_eager_code(recipe, settings):
    save_images("set.npz")
    save_documents("text.jsonl")
    train("eager", recipe, **settings)
    assert Graph.replays == 0
    train("run", recipe, stop_at=7, cuda_graph=True, **settings)
    train("run", recipe, cuda_graph=True, **settings)
    assert Graph.replays >= 4
    assert bits("run") == bits("eager")
    assert RunReader("run").last_attempt().audits.exact


def work_with_graphs(job):
    use_graphs()
    work(job)
    assert Graph.replays


@pytest.mark.parametrize("sharding", ["none", "optimizer"])
def test_on_several_workers(sharding):
    train("eager", Noisy)
    settings = {"cuda_graph": True, "sharding": sharding}
    plan = plan_train(find_recipe(Noisy), settings, open_folder("run"), 2)
    with start_job(plan, 11) as job, gloo_group(2, work_with_graphs, job) as group:
        assert all(process.succeeds() for process in group)
    train("run", Noisy, cuda_graph=False)
    assert bits("run") == bits("eager")


def with_factor(factor, before_step=unbroken.Recipe.before_step, **attributes):
    class Frozen(Noisy):
        def __init__(self):
            vars(self).update(attributes)

    Frozen.factor, Frozen.before_step = factor, before_step
    return Frozen


class Averaging(Noisy):
    def loss(self, model, batch):
        model[1].running_mean = model[1].running_mean * 0.9
        return super().loss(model, batch)


class Captioned(Noisy):
    def collate(self, examples):
        return [torch.stack([x for (x,) in examples]), {"text": "a cat"}]


REFUSED = {
    "draws from the module random": with_factor(lambda _: random.random()),
    "draws from np.random": with_factor(lambda _: np.random.rand()),
    "draws from self.own": with_factor(lambda s: s.own.random(), own=np.random.default_rng(0)),
    "reads self.step": with_factor(lambda self: 1 + (self.step > 1000)),
    "uses self.weight, which keeps changing": with_factor(
        lambda self: self.weight, lambda self, _: setattr(self, "weight", torch.rand(())), weight=1
    ),
    "uses self.table['beta'], which keeps changing": with_factor(
        lambda self: self.table["beta"],
        lambda self, _: self.table.update(beta=self.step / 10),
        table={"beta": 0},
    ),
    "changes model.1.running_mean": Averaging,
    "holds a str, as batch[1]['text'] is": Captioned,
    "such as .item()": with_factor(lambda _: torch.rand(()).item()),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_loss_that_a_graph_would_freeze_is_refused_by_name(reason):
    with pytest.raises(unbroken.InputError, match="cuda_graph=true cannot replay") as refusal:
        train("run", REFUSED[reason], cuda_graph=True, audit_every_updates=None)
    assert reason in str(refusal.value)
    assert "__getattribute__" not in vars(REFUSED[reason])


def test_an_audit_finds_what_only_a_global_variable_holds(monkeypatch):
    monkeypatch.setitem(GLOBAL, "factor", 1.0)
    recipe = with_factor(lambda _: GLOBAL["factor"], lambda s, _: GLOBAL.update(factor=s.step + 1))
    with pytest.raises(unbroken.InputError, match="The steps after 1 may be wrong"):
        train("run", recipe, cuda_graph=True, drop_last=True, checkpoint_every_updates=1)
    assert RunReader("run").last_attempt().audits.exact is False


def test_a_failed_capture_is_refused():
    def factor(_):
        if isinstance(_get_current_dispatch_mode(), Graph):
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        return 1

    with pytest.raises(unbroken.InputError, match=r"(?s)not permitted.*whose capture has failed"):
        train("run", with_factor(factor), cuda_graph=True)


def test_a_split_model_is_refused():
    with pytest.raises(unbroken.InputError, match="cannot replay sharding=model"):
        train("run", Noisy, cuda_graph=True, sharding="model")


def test_it_does_nothing_on_a_cpu(monkeypatch):
    monkeypatch.setattr("unbroken.worker.training_function.WorkerGroup", WorkerGroup)
    assert train("run", REFUSED["reads self.step"], cuda_graph=True).status == "finished"
    assert Graph.replays == 0
