"""A small float64 run, against numbers from an independent implementation."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import unbroken
from tests.support.runs import log, part, steps, table, train

REFERENCE = json.loads((Path(__file__).parents[1] / "data" / "trainer.json").read_text())


def tensors(values):
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}


class Regression(unbroken.Recipe):
    defaults = REFERENCE["settings"] | {
        "betas": REFERENCE["optimizer"]["betas"],
        "val_batch_size": REFERENCE["val_batch_size"],
        "shuffle": False,
    }

    def datasets(self):
        return [TensorDataset(*tensors(REFERENCE[split]).values()) for split in ("train", "val")]

    def build_model(self):
        model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()
        model.load_state_dict(tensors(REFERENCE["initial_weights"]))
        return model

    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1])


@pytest.mark.parametrize("microbatches", [1, 2, 3, 4])
def test_the_reference_run(microbatches):
    train("run", Regression, microbatches=microbatches, keep_last=None, log_every_updates=1)

    assert ",".join(table("run")[0]) == ",".join([*REFERENCE["log"][0], "elapsed_s"])
    for row, expected in zip(table("run"), REFERENCE["log"], strict=True):
        found = {key: float(row[key]) for key in expected if row[key]}
        computed = {key: value for key, value in expected.items() if value is not None}
        assert found == pytest.approx(computed, abs=1e-10, rel=0)
    for ours, theirs in [("train_loss", "loss"), ("grad_norm_max", "grad_norm"), ("lr", "lr")]:
        found = [row[ours] for row in log("run", "train")]
        assert found == pytest.approx(REFERENCE["updates"][theirs], abs=1e-10, rel=0)
    for ours, theirs in [("model", "model"), ("model-ema", "ema")]:
        expected = tensors(REFERENCE["final"][theirs])
        torch.testing.assert_close(dict(part("run", ours)), expected, atol=1e-10, rtol=0)
    assert steps("run") == REFERENCE["checkpoint_steps"]
