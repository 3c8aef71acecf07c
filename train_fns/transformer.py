"""A causal transformer over sequences of codes that start with a label."""

import torch
from torch import Tensor, nn
from torch.nn import functional

Cache = dict[nn.Module, Tensor]  # each attention layer's keys and values so far


class CausalAttention(nn.Module):
    """With a cache, `hidden` is one new position, which sees all that the cache holds."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Linear(width, 3 * width)
        self.leave = nn.Linear(width, width)

    def forward(self, hidden: Tensor, cache: Cache | None) -> Tensor:
        parts = self.project(hidden).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        query, key, value = parts.unbind()  # each N×heads×positions×channels
        if cache is not None:
            known = torch.cat([cache[self], parts[1:]], dim=3) if self in cache else parts[1:]
            key, value = cache[self] = known
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=cache is None)
        return self.leave(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = CausalAttention(width, heads)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden: Tensor, cache: Cache | None) -> Tensor:
        hidden = hidden + self.dropout(self.attention(self.norm(hidden), cache))
        return hidden + self.dropout(self.feed_forward(hidden))


class Transformer(nn.Module):
    """Predicts each code from those before it. The label equal to `classes` means "no class"."""

    def __init__(
        self,
        vocabulary: int,
        length: int,
        classes: int,
        width: int,
        blocks: int,
        heads: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.code = nn.Embedding(vocabulary, width)
        self.label = nn.Embedding(classes + 1, width)
        self.position = nn.Parameter(torch.empty(length, width))
        for weight in (self.code.weight, self.label.weight, self.position):
            nn.init.normal_(weight, std=0.1)
        self.layers = nn.ModuleList(Layer(width, heads, dropout) for _ in range(blocks))
        self.leave = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, codes: Tensor, labels: Tensor, cache: Cache | None = None) -> Tensor:
        """Logits for each position of `codes` and for the next, each given the earlier codes.

        With a cache, start with no codes and add one per call. Only the next position is computed.
        """
        before = functional.pad(self.code(codes), (0, 0, 1, 0))
        hidden = before + self.position[: before.shape[1]] + self.label(labels)[:, None]
        if cache is not None:
            hidden = hidden[:, -1:]
        for layer in self.layers:
            hidden = layer(hidden, cache)
        return self.leave(hidden)
