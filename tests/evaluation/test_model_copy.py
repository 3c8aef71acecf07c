import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import unbroken
from tests.support.runs import log, train

COPIES = []


class Counting(unbroken.Recipe):
    class Options(unbroken.Options):
        refers_to_itself: bool

    def datasets(self):
        return TensorDataset(torch.randn(8, 2)), TensorDataset(torch.randn(4, 2))

    def build_model(self):
        model = nn.Linear(2, 2)
        model.owners = [model] if self.options.refers_to_itself else []
        return model

    def loss(self, model, batch):
        return model(batch[0]).square().mean()

    def metrics(self, model):
        COPIES.append(weakref.ref(model))
        return {"copies": sum(copy() is not None for copy in COPIES)}


@pytest.mark.parametrize("refers_to_itself", [False, True])
def test_each_copy_is_freed_before_the_next_is_made(refers_to_itself):
    COPIES.clear()
    gc.disable()
    try:
        train("run", Counting, max_steps=3, val_every_updates=1, refers_to_itself=refers_to_itself)
    finally:
        gc.enable()
    assert len(COPIES) >= 6
    assert {row["val_copies_ema"] for row in log("run", "validation")} == {1}
