"""Which layers are in train mode."""

from torch import nn

from unbroken.training.modes import Modes


def test_a_frozen_block_keeps_checkpointing_without_its_dropout():
    block = nn.Sequential(nn.Linear(2, 2), nn.Dropout()).requires_grad_(False)
    block.gradient_checkpointing = True
    model = nn.Sequential(nn.Linear(2, 2), block).eval()
    Modes(model, list(model.parameters()))
    assert (block.training, block[1].training) == (True, False)
