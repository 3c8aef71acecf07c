"""The fused attention of each network, against its definition in plain matrix products."""

import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from train_fns import dit, transformer, unet


def plain_attention(query, key, value, heads, visible):
    """Of N×tokens×width, one head at a time. `visible` says which keys each query may see."""
    mixed = []
    for q, k, v in zip(*(part.chunk(heads, 2) for part in (query, key, value)), strict=True):
        scores = (q @ k.mT / math.sqrt(q.shape[2])).where(visible, -math.inf)
        mixed.append(scores.softmax(2) @ v)
    return torch.cat(mixed, 2)


@pytest.fixture(autouse=True)
def _only_the_fused_kernel():
    """Inputs that it cannot take raise, where torch would else store the whole score matrix."""
    torch.manual_seed(0)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        yield


def assert_same_values_and_gradients(layer, found, expected):
    torch.testing.assert_close(found, expected)
    weights, direction = list(layer.parameters()), torch.randn_like(found)
    gradients = (torch.autograd.grad(result, weights, direction) for result in (found, expected))
    torch.testing.assert_close(*gradients)


def test_the_unet_attends_over_all_positions():
    layer, images = unet.Attention(8).double(), torch.randn(2, 8, 3, 5).double()
    layer.leave.reset_parameters()  # it starts at zero, which would hide the attention
    parts = layer.project(layer.norm(images).flatten(2).mT).chunk(3, 2)
    change = layer.leave(plain_attention(*parts, 1, torch.tensor(True))).mT.view(2, 8, 3, 5)
    assert_same_values_and_gradients(layer, layer(images), (images + change) / math.sqrt(2))


@pytest.mark.parametrize("lengths", [None, [1, 4]])
def test_the_dit_attends_to_the_tokens_that_are_not_masked(lengths):
    layer = dit.Attention(12, 3).double()
    hidden, source = torch.randn(2, 7, 12).double(), torch.randn(2, 5, 12).double()
    mask = torch.arange(5) < torch.tensor(lengths or [5, 5])[:, None]
    parts = layer.query(hidden), *layer.key_and_value(source).chunk(2, 2)
    expected = layer.leave(plain_attention(*parts, 3, mask[:, None]))
    assert_same_values_and_gradients(layer, layer(hidden, source, lengths and mask), expected)


def test_the_transformer_attends_to_the_past():
    layer, hidden = transformer.CausalAttention(12, 3).double(), torch.randn(2, 7, 12).double()
    past = torch.ones(7, 7, dtype=torch.bool).tril()
    expected = layer.leave(plain_attention(*layer.project(hidden).chunk(3, 2), 3, past))
    assert_same_values_and_gradients(layer, layer(hidden, None), expected)
