"""A resume proves that it computes what the run did, or is refused, or says it is not exact."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import unbroken
from tests.support.adversarial import Adversarial
from tests.support.processes import train_on_gloo
from tests.support.recipes import Awkward
from tests.support.runs import all_files, bits, results, train
from unbroken.reports.status import read_status
from unbroken.run.run import RunReader
from unbroken.training import provenance, undo
from unbroken.worker.audit import witness


def world(key, default):
    """What lies outside the run: its data, its libraries and its machine."""
    path = Path("world.json")
    return json.loads(path.read_text()).get(key, default) if path.exists() else default


def change(**values):
    Path("world.json").write_text(json.dumps(values))


class Exposed(unbroken.Recipe):
    defaults = {"max_steps": 6, "batch_size": 8, "microbatches": 2, "lr": 0.01}

    def datasets(self):
        points = torch.randn(32, 4).roll(world("roll", 0), 0)
        return TensorDataset(points * world("data_factor", 1)), None

    def build_model(self):
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 4))

    def loss(self, model, batch):
        if self.step == world("signal_in", None) and not Path("signalled").exists():
            Path("signalled").touch()
            os.kill(os.getpid(), signal.SIGTERM)
        hidden = model[:2](batch[0])
        output = model[2:](hidden.detach() if world("detach", False) else hidden)
        return (output - batch[0]).square().mean() * world("factor", 1)


class Derived(Exposed):
    """No checkpoint holds `weight`, and none needs to."""

    count = 0

    def before_step(self, model):
        self.count += 1
        self.weight = 1 + self.count / 10 + float(model[0].bias.detach().sum())
        model[0].weight.data *= 0.99

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]

    def loss(self, model, batch):
        return super().loss(model, batch) * (self.weight if model.training else 1)


def audits(run="run"):
    return read_status(run).audits


def witness_of(step, run="run"):
    return RunReader(run).checkpoints.manifest(step).run_details.witness


def contents(run="run"):
    return {name: Path(run, name).read_bytes() for name in all_files(run) if name[-1] != "/"}


def move_to(monkeypatch, **machine):
    describe = provenance.describe_environment
    monkeypatch.setattr(provenance, "describe_environment", lambda d: describe(d) | machine)


def test_the_witness_is_what_plain_torch_computes():
    class Plain(Exposed):
        def build_model(self):
            return nn.Linear(4, 4)

        def datasets(self):
            return TensorDataset(torch.arange(128.0).view(32, 4).sin()), None

        def loss(self, model, batch):
            return model(batch[0]).square().mean()

    train("run", Plain, stop_at=3, shuffle=False)
    model = nn.Linear(4, 4)
    model.load_state_dict(torch.load("run/checkpoints/step-00000003/model.th"))
    loss = model(torch.arange(128.0).view(32, 4).sin()[16:20]).square().mean()
    loss.backward()
    norm = nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    assert witness_of(3).results == {"": (loss.item(), pytest.approx(norm.item()))}


@pytest.mark.parametrize(
    ("changed", "settings", "finding"),
    [
        ({"roll": 1}, {}, "other inputs"),
        ({"factor": 1.001}, {}, "the loss is"),
        ({"factor": 1.2}, {"precision": "bf16"}, "the loss is"),
        ({"detach": True}, {}, "the gradient norm is"),
    ],
)
def test_another_function_is_refused_and_leaves_the_run_untouched(changed, settings, finding):
    train("run", Derived, stop_at=3, **settings)
    Path("run/checkpoints/step-00000004").mkdir()  # damaged, and not to be set aside yet
    Path("run/checkpoints/step-00000004/manifest.json").write_text("{")
    before = contents()
    change(**changed)
    for more in ({}, {"max_steps": 9}):
        with pytest.raises(unbroken.InputError, match=f"(?s)at step 3: .*{finding}.*--inexact"):
            unbroken.resume("run", more, recipe=Derived, local=True)
        assert contents() == before
    unbroken.resume("run", recipe=Derived, local=True, inexact=True, stop_at=5)
    assert unbroken.resume("run", recipe=Derived, local=True).status == "finished"
    assert audits().exact is False
    assert audits().finding.startswith("from step 4 on, the witness differs beyond rounding")


@pytest.mark.parametrize(
    ("changed", "precision"),
    [
        ({"factor": 1 + 1e-6}, "fp32"),
        ({"data_factor": 1 + 1e-6}, "fp32"),
        ({"factor": 1.005}, "bf16"),
        ({"data_factor": 1.002}, "bf16"),
        ({"factor": 1.001}, "fp16"),
    ],
)
def test_rounding_on_another_machine_goes_on_and_is_recorded(changed, precision, monkeypatch):
    train("run", Exposed, stop_at=3, precision=precision)
    change(**changed)
    move_to(monkeypatch, cpu="another")
    assert train("run", Exposed, precision=precision).status == "finished"
    assert audits().exact is False
    assert "-> another) and the witness differs within rounding" in audits().finding


def test_another_gpu_may_draw_other_noise_but_not_read_other_data(monkeypatch):
    train("run", Exposed, stop_at=3)
    move_to(monkeypatch, device="another GPU")
    change(roll=1)
    with pytest.raises(unbroken.InputError, match="other inputs"):
        train("run", Exposed)
    change(factor=1.5)  # as other dropout would
    train("run", Exposed)
    assert "other random numbers" in audits().finding


def test_another_machine_is_never_called_exact(monkeypatch):
    train("run", Exposed, stop_at=3)
    move_to(monkeypatch, torch="9.9")
    train("run", Exposed)
    assert (audits().exact, "saved elsewhere" in audits().finding) == (False, True)


@pytest.mark.parametrize(
    "recipe", [Derived, Awkward, pytest.param(Adversarial, marks=pytest.mark.thorough)]
)
def test_witnesses_change_no_bit_and_hold_at_every_step(recipe, monkeypatch):
    settings = {"checkpoint_every_updates": 1, "keep_last": None, "max_steps": 6}
    with monkeypatch.context() as without:
        without.setattr(witness, "_FREE_SECONDS", -1e9)
        train("plain", recipe, **settings)
    assert not witness_of(6, "plain").results
    monkeypatch.setattr(witness, "_FREE_SECONDS", 1e9)
    train("run", recipe, **settings)
    assert [witness_of(step).step for step in range(1, 7)] == [1, 2, 3, 4, 5, 6]
    for step in (4, 1):
        unbroken.resume("run", recipe=recipe, local=True, from_step=step)
    assert (bits("run"), audits().exact) == (bits("plain"), True)


@pytest.mark.parametrize("has_time", [True, False])
def test_a_run_that_a_signal_stopped_is_checked_as_far_as_time_allowed(has_time, monkeypatch):
    monkeypatch.setattr(witness, "_FREE_SECONDS", 1e9 if has_time else 0)
    change(signal_in=2)
    with pytest.raises(SystemExit):
        train("run", Derived)
    assert bool(witness_of(3).results) == has_time
    change(**{"factor": 2} if has_time else {"roll": 1})
    with pytest.raises(unbroken.InputError, match="does not compute"):
        train("run", Derived)
    change()
    train("run", Derived)
    train("plain", Derived)
    assert (bits("run"), audits().exact) == (bits("plain"), True)


def test_a_batch_may_hold_a_path_or_a_time():
    class Labelled(Exposed):
        def collate(self, examples):
            stamp = os.urandom(8) if world("stamps", False) else 0
            return [torch.stack([x for (x,) in examples]), world("path", "/a/b.png"), stamp]

    for run, stamps in (("run", False), ("stamped", True)):
        change(stamps=stamps)
        train(run, Labelled, stop_at=3)
        change(stamps=stamps, path="/elsewhere/b.png")
        train(run, Labelled)
        assert audits(run).exact


@pytest.mark.parametrize(
    "sharding", [pytest.param("optimizer", marks=pytest.mark.thorough), "model"]
)
def test_the_witness_holds_on_any_number_of_workers(sharding):
    settings = {"sharding": sharding, "checkpoint_every_updates": 2, "keep_last": None}
    train("plain", Derived, **settings)
    train_on_gloo(2, "run", Derived, **settings)
    assert witness_of(4) == witness_of(4, "plain")
    assert witness_of(6) == witness_of(6, "plain")
    shutil.copytree("run", "edited")
    unbroken.resume("run", recipe=Derived, local=True, from_step=4)
    assert (results("run"), audits().exact) == (results("plain"), True)
    change(factor=1.01)
    with pytest.raises(unbroken.InputError, match="the loss is"):
        unbroken.resume("edited", recipe=Derived, local=True, from_step=4)


class Tuned(Exposed):
    def build_optimizer(self, model):
        rate = self.settings.lr * world("lr", 1)
        return torch.optim.SGD(model.parameters(), rate, world("momentum", 0.9))

    def build_scheduler(self, optimizer):
        return torch.optim.lr_scheduler.StepLR(optimizer, world("step_size", 4))

    def lr_factor(self):
        return world("lr_factor", 1)


def test_an_edit_to_the_update_is_refused_and_a_change_of_the_rate_is_not():
    train("run", Tuned, stop_at=3)
    for name, value in {"lr": 2, "momentum": 0.5, "step_size": 5, "lr_factor": 0.5}.items():
        change(**{name: value})
        with pytest.raises(unbroken.InputError, match=f"at step 3: .*{name}"):
            train("run", Tuned)
    change()
    unbroken.resume("run", {"lr": 0.5, "max_steps": 8}, recipe=Tuned, local=True, change=True)
    assert unbroken.resume("run", recipe=Tuned, local=True, from_step=3).status == "finished"
    assert audits().exact


def test_older_inputs_are_not_compared_if_they_follow_the_recipes_state(monkeypatch):
    class Ramped(Derived):
        def collate(self, examples):
            return [torch.stack([x for (x,) in examples]) * (1 + self.count)]

    monkeypatch.setattr(witness, "_FREE_SECONDS", -1e9)
    train("plain", Ramped)
    train("run", Ramped, stop_at=3)
    train("run", Ramped)
    assert (witness_of(6).step, bits("run"), audits().exact) == (1, bits("plain"), True)


def test_a_wild_spread_is_not_taken_for_rounding():
    (found,) = witness._compare({"": (1.0, 1.0)}, {"": (1.3, 1.0)}, [{"": (9.0, 1.0)}], 2.0**-8)
    assert found.is_beyond_rounding


class DecaysUnseen(Exposed):
    defaults = Exposed.defaults | {"microbatches": 1, "audit_every_updates": None}

    def loss(self, model, batch):
        if model.training:
            model[0].weight.data.mul_(0.9)  # no version counter notices a write through `data`
        return super().loss(model, batch)


@pytest.mark.parametrize("sharding", ["none", "optimizer"])
def test_a_witness_changes_no_weight_that_it_has_not_copied(sharding, monkeypatch):
    train("plain", DecaysUnseen)
    if sharding == "none":
        monkeypatch.setattr(undo, "SMALL_BYTES", 0)
    train("run", DecaysUnseen, stop_at=3, checkpoint_every_updates=2, sharding=sharding)
    train("run", DecaysUnseen, checkpoint_every_updates=2, sharding=sharding)
    assert bits("run") == bits("plain")
