"""A loss that depends on how the batch is cut is refused, with the line that settles it."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import unbroken
from tests.support.processes import gloo_workers, train_on_gloo
from tests.support.runs import bits, log, results, steps, train
from unbroken.launch.plan import plan_train
from unbroken.recipes.reference import find_recipe
from unbroken.worker.audit.cut import CutCheck


class Points(unbroken.Recipe):
    defaults = {"max_steps": 2, "batch_size": 16}

    def datasets(self):
        return torch.randn(40, 4), torch.randn(40, 4)

    def build_model(self):
        model = nn.Sequential(nn.Linear(4, 8), self.middle(), nn.Dropout(0.1), nn.Linear(8, 4))
        for weight in model[-1].parameters():
            nn.init.zeros_(weight)
        return model

    def middle(self):
        return nn.Tanh()

    def errors(self, model, batch):
        return (model(batch + torch.randn_like(batch)) - batch).square()

    def loss(self, model, batch):
        return self.errors(model, batch).mean()


class Masked(Points):
    def loss(self, model, batch):
        return self.errors(model, batch)[batch > -0.5].mean()


class Counted(Masked):
    def count_targets(self, batch):
        return (batch > -0.5).sum()


class Miscounted(Masked):
    def count_targets(self, batch):
        return (batch > 0).sum()


class Summed(Points):
    def loss(self, model, batch):
        return self.errors(model, batch).sum()


class Contrastive(Points):
    def loss(self, model, batch):
        first, second = (model(batch + torch.randn_like(batch) / 10) for _ in range(2))
        return cross_entropy(first @ second.T, torch.arange(len(batch)))


class Spread(Points):
    def loss(self, model, batch):
        return super().loss(model, batch) + model(batch).mean(0).square().sum()


class InSecondPhase(Masked):
    def build_phases(self, model):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        return {
            "plain": unbroken.Phase(lambda *given: Points.loss(self, *given), optimizer),
            "late": unbroken.Phase(self.loss, optimizer, start=100),
        }


class Quiet(Points):
    def loss(self, model, batch):
        return (model[0](batch)[:, :4] - batch).square().mean()


class Normalised(Points):
    def middle(self):
        return nn.BatchNorm1d(8)


class WithoutStatistics(Points):
    def middle(self):
        return nn.BatchNorm1d(8, track_running_stats=False)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (Masked, "def count_targets"),
        (Miscounted, "Correct count_targets"),
        (Summed, "return the mean"),
        (Contrastive, "in-batch negatives"),
        (Spread, "which examples share a batch"),
        (InSecondPhase, "phase late averages over"),
    ],
)
def test_it_is_refused_and_leaves_no_run_until_the_recipe_declares_it(recipe, message):
    with pytest.raises(unbroken.InputError, match=message) as refusal:
        train("run", recipe, microbatches=4, warmup_steps=1000, precision="bf16")
    assert "uses_microbatch_statistics = True" in str(refusal.value)
    assert not Path("run").exists()

    class Declared(recipe):
        uses_microbatch_statistics = True

    assert train("run", Declared, microbatches=4).status == "finished"


@pytest.mark.parametrize("sharding", ["optimizer", "model"])
def test_every_worker_refuses_it(sharding):
    with gloo_workers(2, "run", Masked, sharding=sharding) as group:
        assert all(process.wait() and "count_targets" in process.output for process in group)


@pytest.mark.parametrize("recipe", [Contrastive, Summed, Spread, Normalised, Counted])
def test_one_microbatch_is_no_cut(recipe):
    assert train("run", recipe).status == "finished"


def test_a_masked_val_loss_is_refused_unless_it_takes_one_pass():
    with pytest.raises(unbroken.InputError, match="val_loss would weight its batches wrongly"):
        train("run", Masked)
    train("run", Masked, val_batch_size=40)
    with pytest.raises(unbroken.InputError, match=r"(?s)count_targets.*--new-code"):
        unbroken.evaluate("run", {"val_batch_size": 8}, recipe=Masked)


@pytest.mark.parametrize("recipe", [Normalised, WithoutStatistics])
def test_batch_norm_needs_a_count_that_somebody_chose(recipe, monkeypatch):
    assert plan_train(find_recipe(recipe), {}, None, 4).is_cut_by_workers
    assert not plan_train(find_recipe(recipe), {"microbatches": 4}, None, 4).is_cut_by_workers
    assert train("chosen", recipe, microbatches=4).status == "finished"
    monkeypatch.setattr("unbroken.launch.plan.Plan.is_cut_by_workers", True)
    with pytest.raises(unbroken.InputError, match=r"BatchNorm.* set microbatches=4"):
        train("run", recipe, microbatches=4)


def test_an_audit_finds_a_term_that_begins_later():
    class Later(Masked):
        def loss(self, model, batch):
            return (Masked if self.step >= 3 else Points).loss(self, model, batch)

    with pytest.raises(unbroken.InputError, match="count_targets"):
        train("run", Later, microbatches=2, max_steps=9, audit_every_updates=4, val_every_updates=2)
    assert steps("run")[-1] == 4


def test_the_check_changes_no_bits(monkeypatch):
    class Caching(Normalised):
        def __init__(self):
            self.scales = {}

        def loss(self, model, batch):
            scale = self.scales.setdefault(batch[0, 0].item(), model(batch).abs().mean().item())
            return super().loss(model, batch) + scale / 1e6

    settings = {"microbatches": 2, "max_steps": 7, "audit_every_updates": 1, "precision": "bf16"}
    train("checked", Caching, **settings)
    monkeypatch.setattr(CutCheck, "after_step", lambda self: None)
    train("plain", Caching, **settings)
    assert bits("checked") == bits("plain")


def as_if_by_an_earlier_release(run):
    attempt = json.loads((path := Path(run, "attempts/0001.json")).read_text())
    attempt["environment"]["unbroken"] = "0.2.0"
    path.write_text(json.dumps(attempt))


@pytest.mark.usefixtures("without_ray")
def test_a_sweep_of_an_earlier_release_gets_new_trials(monkeypatch):
    def sweep(*rates):
        space = {"recipe": Masked, "settings": {"microbatches": 2}, "space": {"lr": list(rates)}}
        unbroken.sweep(space, run_dir="sweep")

    with monkeypatch.context() as earlier:
        earlier.setattr(CutCheck, "after_step", lambda self: None)
        sweep(0.1, 0.2)
    as_if_by_an_earlier_release("sweep/trials/0001")
    sweep(0.1, 0.2, 0.3)
    assert steps("sweep/trials/0003")[-1] == 2


def test_a_run_of_an_earlier_release_goes_on_with_its_bits(monkeypatch, capsys):
    settings = {"microbatches": 2, "max_steps": 4}
    with monkeypatch.context() as earlier:
        earlier.setattr(CutCheck, "after_step", lambda self: None)
        train("straight", Masked, **settings)
        train("run", Masked, stop_at=2, **settings)
    with pytest.raises(unbroken.InputError, match="count_targets"):
        train("run", Masked, **settings)
    as_if_by_an_earlier_release("run")
    train("run", Masked, **settings)
    assert "count_targets" in capsys.readouterr().err
    assert bits("run") == bits("straight")


def test_a_run_grows_from_one_microbatch_to_more_workers():
    settings = {"max_steps": 7, "log_every_updates": 1}
    train("uncut", Quiet, **settings)
    train("run", Quiet, stop_at=2, **settings)
    unbroken.resume("run", {"microbatches": 3}, change=True, local=True, stop_at=3, recipe=Quiet)
    train_on_gloo(3, "run", Quiet, **settings)
    train("planned", Quiet, changes={2: {"microbatches": 3}}, **settings)
    assert results("run") == results("planned")
    cut, uncut = ([row["train_loss"] for row in log(run, "train")] for run in ("run", "uncut"))
    assert cut != uncut
    assert cut == pytest.approx(uncut, rel=1e-5)


def test_a_change_to_several_microbatches_is_checked():
    settings = {"max_steps": 4, "audit_every_updates": None, "changes": {2: {"microbatches": 2}}}
    with pytest.raises(unbroken.InputError, match="in-batch negatives"):
        train("run", Contrastive, **settings)
