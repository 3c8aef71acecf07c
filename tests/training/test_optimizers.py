"""The optimizers and dtypes that people bring, with the real libraries."""

import prodigyopt
import pytest
import schedulefree
import torch
from torch import nn
from torch.utils.data import TensorDataset

import unbroken
from tests.support.plain import Plain
from tests.support.processes import train_on_gloo
from tests.support.runs import bits, log, part, train

POINTS = torch.linspace(-2, 2, 24).view(8, 3)


def rateless(model):
    from transformers import Adafactor  # slow to import

    return Adafactor(model.parameters())


OPTIMIZERS = {
    "prodigy": lambda model: prodigyopt.Prodigy(model.parameters(), d0=0.01),
    "schedule-free": lambda model: schedulefree.AdamWScheduleFree(model.parameters(), 0.05),
    "wrapper": lambda model: schedulefree.ScheduleFreeWrapper(torch.optim.SGD(model.parameters())),
    "rateless": rateless,
    "muon": lambda model: [torch.optim.Muon([model.weight]), torch.optim.AdamW([model.bias])],
    "lbfgs": lambda model: torch.optim.LBFGS(model.parameters()),
    "scheduler": lambda model: (
        (sgd := torch.optim.SGD(model.parameters())),
        torch.optim.lr_scheduler.StepLR(sgd, 1),
    ),
}


class Brought(Plain):
    class Options(unbroken.Options):
        kind: str

    defaults = {"max_steps": 6, "batch_size": 8, "shuffle": False, "val_extra_steps": [0, 3]}

    def datasets(self):
        return TensorDataset(POINTS), TensorDataset(POINTS)

    def build_optimizer(self, model):
        return OPTIMIZERS[self.options.kind](model)


@pytest.mark.parametrize("kind", ["prodigy", "schedule-free", "wrapper", "rateless", "muon"])
def test_it_gives_a_plain_loops_bits_and_so_do_a_resume_and_a_fork(kind):
    train("run", Brought, kind=kind, keep_last=None)
    model = nn.Linear(3, 3)
    model.load_state_dict(part("run", "model", 0))
    built = OPTIMIZERS[kind](model)
    if has_modes := hasattr(built, "eval"):
        built.train()
    for _ in range(6):
        model.zero_grad()
        model(POINTS).square().mean().backward()
        for optimizer in built if kind == "muon" else [built]:
            optimizer.step()
    if has_modes:
        built.eval()
    torch.testing.assert_close(part("run", "model"), model.state_dict(), rtol=0, atol=0)
    assert log("run", "validation")[-1]["val_loss"] == model(POINTS).square().mean().item()

    train("resumed", Brought, stop_at=4, kind=kind)
    train("resumed", Brought, kind=kind)
    assert bits("resumed") == bits("run")
    flags = {"init_from": "run", "init_step": 3, "keep_progress": True}
    unbroken.train(Brought, {"kind": kind}, run_dir="fork", local=True, **flags)
    assert bits("fork")["checkpoint"] == bits("run")["checkpoint"]


def test_a_fork_takes_settings_from_its_recipe_and_running_values_from_the_source():
    class Decayed(Brought):
        def build_optimizer(self, model):
            return prodigyopt.Prodigy(model.parameters(), d0=0.01, weight_decay=0.5)

    train("run", Brought, kind="prodigy")
    flags = {"init_from": "run", "keep_progress": True, "stop_at": 6}
    unbroken.train(Decayed, {"kind": "", "max_steps": 9}, run_dir="fork", local=True, **flags)
    old, new = (part(run, "opt")["param_groups"][0] for run in ("run", "fork"))
    assert old["d"] > 0.01
    assert new == old | {"weight_decay": 0.5}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kind": "lbfgs"}, "needs a closure"),
        ({"kind": "scheduler"}, "A scheduler has no place"),
        ({"kind": "rateless", "warmup_steps": 2}, "has no learning rate"),
    ],
)
def test_it_is_refused_before_step_1(settings, message):
    with pytest.raises(unbroken.InputError, match=message):
        train("run", Brought, stop_at=0, **settings)


class Sparse(Plain):
    def build_model(self):
        return nn.Embedding(4, 3, sparse=True)

    def build_optimizer(self, model):
        return torch.optim.SparseAdam(model.parameters(), 0.1)

    def loss(self, model, batch):
        rows = batch[0].argmax(1) if self.step else torch.tensor([3])
        return model(rows).square().mean()


def test_a_sparse_optimizer_moves_only_the_rows_in_use():
    train("run", Sparse, val_extra_steps=[1], keep_last=None)
    first, last = part("run", "model", 1)["weight"], part("run", "model")["weight"]
    assert (first != last).all(1).tolist() == [True, True, True, False]
    train_on_gloo(2, "shared", Sparse, val_extra_steps=[1])
    assert bits("shared") == bits("run")


class Narrow(Plain):
    class Options(unbroken.Options):
        dtype: str = "bfloat16"

    def build_model(self):
        model = nn.Linear(3, 3)
        nn.init.constant_(model.weight, 0.5)
        return model.to(getattr(torch, self.options.dtype))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_small_updates_add_up_in_16_bit_weights(dtype):
    settings = {"lr": 1e-4, "max_steps": 40}
    train("narrow", Narrow, dtype=dtype, **settings)
    train("wide", Narrow, dtype="float32", **settings)
    wide, weight = part("wide", "model")["weight"], part("narrow", "model")["weight"]
    assert weight.dtype == getattr(torch, dtype)
    assert (weight < 0.5).all()
    torch.testing.assert_close(part("narrow", "master")["weight"], wide, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", [prodigyopt.Prodigy, schedulefree.AdamWScheduleFree])
def test_they_add_up_under_another_librarys_optimizer_too(kind):
    class Foreign(Narrow):
        def build_optimizer(self, model):
            slow = {"d0": 1e-4, "growth_rate": 1} if kind is prodigyopt.Prodigy else {"lr": 2e-4}
            return kind(model.parameters(), **slow)

    train("wide", Foreign, dtype="float32", max_steps=40)
    train("narrow", Foreign, max_steps=40)
    weight = part("narrow", "model")["weight"]
    assert (weight < 0.5).all()
    torch.testing.assert_close(weight.float(), part("wide", "model")["weight"], rtol=0, atol=1e-3)
    for stop in (7, None):
        train("resumed", Foreign, stop_at=stop, max_steps=40)
    assert bits("resumed") == bits("narrow")


def test_fp16_precision_refuses_fp16_weights():
    with pytest.raises(unbroken.InputError, match=r"Call \.float\(\)"):
        train("run", Narrow, dtype="float16", precision="fp16")
