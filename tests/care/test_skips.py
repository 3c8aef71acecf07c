"""A run that skips a large share of its updates fails, and names the examples."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import unbroken
from tests.support.runs import log, train


class Spoilt(unbroken.Recipe):
    class Options(unbroken.Options):
        rows: tuple[int, ...] = ()
        value: float = 0.0
        start: int = 0
        factor: float = 1.0

    defaults = {"max_steps": 40, "batch_size": 8, "microbatches": 2, "ema_halflife_kimg": None}

    def datasets(self):
        points = torch.rand(64, 2) + 1
        points[list(self.options.rows)] = self.options.value
        return TensorDataset(points), None

    def build_model(self):
        return nn.Linear(2, 2)

    def loss(self, model, batch):
        is_safe = not model.training or self.step < self.options.start
        points = batch[0].clamp(min=1) if is_safe else batch[0]
        return model(points.log()).float().square().mean() * self.options.factor


@pytest.mark.parametrize(
    "settings", [{}, {"max_steps": 1000}, {"precision": "fp16"}, {"sharding": "model"}]
)
def test_the_examples_are_named_although_their_values_are_finite(settings):
    with pytest.raises(unbroken.DivergedError, match=r"2 training examples, by index: 5 and 41\."):
        train("run", Spoilt, rows=[5, 41], **settings)
    assert log("run", "diverged")[0]["step"] < 130


def test_a_fault_that_begins_late_is_not_hidden_by_the_good_steps_before():
    settings = {"start": 300, "val_every_updates": 300, "max_steps": 999}
    with pytest.raises(unbroken.DivergedError, match=r"25 of the last \d+ losses"):
        train("run", Spoilt, rows=[5, 41], **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"rows": [5], "batch_size": 2, "max_steps": 200},
        {"rows": [5, 41], "diverge_after_skips": None},
        {"skip_steps": list(range(2, 30))},
        {"precision": "fp16", "factor": 1e4},
    ],
)
def test_rare_listed_and_allowed_skips_and_the_search_for_a_scale_are_no_faults(settings):
    assert train("run", Spoilt, **settings).status == "finished"
    assert len(log("run", "skip")) >= 5
