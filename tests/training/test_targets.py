"""With count_targets, a mean over tokens does not depend on how the batch is cut."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import unbroken
from tests.support.processes import train_on_gloo
from tests.support.runs import bits, log, part, train
from unbroken.run.run import RunReader

_GENERATOR = torch.Generator().manual_seed(0)
INPUTS, LABELS = torch.randint(10, (2, 6, 16), generator=_GENERATOR)
LABELS[torch.arange(16) >= torch.tensor([[0], [16], [1], [9], [0], [3]])] = -100


class Uncounted(unbroken.Recipe):
    defaults = {"max_steps": 1, "batch_size": 6, "shuffle": False, "val_extra_steps": [0]}

    def datasets(self):
        return TensorDataset(INPUTS, LABELS), TensorDataset(INPUTS, LABELS)

    def build_model(self):
        return nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 10))

    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), 1.0)

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


class Counted(Uncounted):
    def count_targets(self, batch):
        return (batch[1] != -100).sum()


@pytest.mark.parametrize(
    ("microbatches", "precision", "tolerance"),
    [(1, "fp32", 1e-5), (4, "fp32", 1e-5), (6, "fp32", 1e-5), (6, "fp16", 3e-3)],
)
def test_it_equals_one_plain_batch(microbatches, precision, tolerance):
    train("run", Counted, microbatches=microbatches, precision=precision, keep_last=None)
    model, before, after = Counted().build_model(), part("run", "model", 0), part("run", "model")
    model.load_state_dict(before)
    (loss := Counted().loss(model, (INPUTS, LABELS))).backward()
    for name, weight in model.named_parameters():
        assert (before[name] - after[name] - weight.grad).norm() < tolerance * weight.grad.norm()
    logged = [log("run", "train")[0]["train_loss"]]
    logged += [log("run", "validation")[0][key] for key in ("val_loss", "train_eval_loss")]
    assert logged == pytest.approx([loss.item()] * 3, rel=tolerance)


def test_a_batch_with_no_target_changes_nothing_on_any_worker():
    settings = {"batch_size": 1, "max_steps": 6, "log_every_updates": 1, "keep_last": None}
    train("run", Counted, checkpoint_every_updates=1, **settings)
    assert part("run", "model", 4)["1.bias"].equal(part("run", "model", 5)["1.bias"])
    assert not log("run", "skip")
    train_on_gloo(2, "shared", Counted, **settings)
    assert bits("shared") == bits("run")


def test_ignored_labels_without_it_are_refused():
    with pytest.raises(unbroken.InputError, match="count_targets"):
        train("run", Uncounted, microbatches=2)


def test_a_run_that_began_without_it_counts_from_then_on_and_says_so(monkeypatch):
    settings = {"microbatches": 3, "max_steps": 3}
    monkeypatch.setattr(Uncounted, "uses_microbatch_statistics", True)
    train("run", Uncounted, stop_at=1, **settings)
    unbroken.train(
        Counted, settings, run_dir="fork", init_from="run", keep_progress=True, local=True
    )
    monkeypatch.setattr(Uncounted, "count_targets", Counted.count_targets)
    train("run", Uncounted, **settings)
    assert bits("run")["checkpoint"] == bits("fork")["checkpoint"]
    audits = RunReader("run").last_attempt().audits
    assert audits.exact is False
    assert audits.finding == "from step 2 on, microbatches are weighted by count_targets()"


@pytest.mark.parametrize("answer", [None, -1, torch.ones(2), float("nan")], ids=str)
def test_a_bad_count_is_refused(answer):
    class Miscounted(Uncounted):
        def count_targets(self, batch):
            return answer

    with pytest.raises(unbroken.InputError, match="must return one number"):
        train("run", Miscounted)
