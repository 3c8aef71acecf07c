"""No logged value takes the place of another."""

import pytest
import torch
from torch import nn

import unbroken
from tests.support.runs import train


def recipe_with(in_loss=(), in_metrics=(), phases=()):
    class Named(unbroken.Recipe):
        defaults = {"max_steps": 1, "batch_size": 4}

        def datasets(self):
            return torch.randn(8, 2), torch.randn(4, 2)

        def build_model(self):
            return nn.Linear(2, 2)

        def loss(self, model, batch):
            return {"loss": model(batch).square().mean(), **dict.fromkeys(in_loss, 7.0)}

        def metrics(self, model):
            return dict.fromkeys(in_metrics, 9.0)

    class Phased(Named):
        def build_phases(self, model):
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            return {name: unbroken.Phase(self.loss, optimizer) for name in phases}

    return Phased if phases else Named


@pytest.mark.parametrize("max_steps", [1, 1000], ids=["validation", "rehearsal"])
@pytest.mark.parametrize(
    ("names", "clash"),
    [
        ({"in_metrics": ["loss"]}, "val_loss"),
        ({"in_metrics": ["loss_ema"]}, "val_loss_ema"),
        ({"in_metrics": ["fid", "fid_ema2"]}, "val_fid_ema2"),
        ({"in_loss": ["kl"], "in_metrics": ["kl"]}, "val_kl"),
        ({"in_loss": ["loss_ema"]}, "loss_ema"),
        ({"in_loss": ["loss_finite"]}, "train_loss_finite"),
        ({"in_loss": ["eval_loss"]}, "train_eval_loss"),
        ({"in_loss": ["grad_norm"], "phases": ["a"]}, "grad_norm"),
        ({"in_loss": ["b_loss"], "phases": ["a", "a_b"]}, "a_b_loss"),
    ],
    ids=str,
)
def test_a_clash_is_refused_by_the_first_step(names, clash, max_steps):
    with pytest.raises(unbroken.InputError, match=rf" {clash}\b.* Rename"):
        train("run", recipe_with(**names), max_steps=max_steps, stop_at=2)


def test_similar_names_are_kept_apart():
    metrics = train("run", recipe_with(["code_ema", "eval_gap", "grad_norm"], ["fid"])).metrics
    assert (metrics["val_code_ema"], metrics["train_eval_gap"], metrics["val_fid_ema"]) == (7, 7, 9)
