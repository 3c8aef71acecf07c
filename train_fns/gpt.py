"""A GPT with rotary positions, normalised queries and keys, squared ReLU and no biases."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from train_fns.transformer import Cache

Rotation = tuple[Tensor, Tensor]  # cosines and sines, positions×1×channels


def rotation_at(positions: Tensor, channels: int) -> Rotation:
    """Rotary positions (Su et al. 2021). Channel i is paired with channel i + channels / 2."""
    exponents = torch.arange(0, channels, 2, device=positions.device) / channels
    angles = positions[:, None, None] * 10_000**-exponents
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], 2), torch.cat([-sin, sin], 2)


def document_mask(position_ids: Tensor) -> Tensor:
    """N×1×queries×keys: whether the key is in the query's document, and not after the query."""
    places = torch.arange(position_ids.shape[1], device=position_ids.device)
    distance = places[:, None] - places
    return (distance >= 0) & (distance <= position_ids[:, None, :, None])


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.query_norm = nn.LayerNorm(width // heads, bias=False)
        self.key_norm = nn.LayerNorm(width // heads, bias=False)
        self.leave = nn.Linear(width, width, bias=False)
        nn.init.zeros_(self.leave.weight)

    def forward(
        self, hidden: Tensor, rotation: Rotation, mask: Tensor | None, cache: Cache | None
    ) -> Tensor:
        query, key, value = (
            project(hidden).unflatten(2, (self.heads, -1))
            for project in (self.query, self.key, self.value)
        )
        query = _rotate(self.query_norm(query), rotation).to(value.dtype)
        key = _rotate(self.key_norm(key), rotation).to(value.dtype)
        is_causal = mask is None and key.shape[1] > 1
        if cache is not None:
            new = torch.stack([key, value])
            key, value = cache[self] = torch.cat([cache[self], new], 2) if self in cache else new
        mixed = functional.scaled_dot_product_attention(
            query.transpose(1, 2),
            key.transpose(1, 2),
            value.transpose(1, 2),
            attn_mask=mask,
            dropout_p=self.dropout if self.training else 0.0,
            is_causal=is_causal,
        )
        return self.leave(mixed.transpose(1, 2).flatten(2))


def _rotate(heads: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = rotation
    return torch.addcmul(heads * cos, heads.roll(heads.shape[3] // 2, 3), sin)


class Block(nn.Module):
    """It begins as the identity, since both of its last projections are zero."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.attention = Attention(width, heads, dropout)
        self.feed_forward_norm = nn.LayerNorm(width, bias=False)
        self.expand = nn.Linear(width, 4 * width, bias=False)
        self.contract = nn.Linear(4 * width, width, bias=False)
        nn.init.zeros_(self.contract.weight)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, hidden: Tensor, rotation: Rotation, mask: Tensor | None, cache: Cache | None
    ) -> Tensor:
        mixed = self.attention(self.attention_norm(hidden), rotation, mask, cache)
        hidden = hidden + self.dropout(mixed)
        active = self.expand(self.feed_forward_norm(hidden)).relu()
        # Not `square`, which autocast computes in fp32.
        return hidden + self.dropout(self.contract(active * active))


class GPT(nn.Module):
    def __init__(
        self, vocabulary: int, width: int, blocks: int, heads: int, dropout: float
    ) -> None:
        super().__init__()
        self.vocabulary, self.head_width = vocabulary, width // heads
        self.embedding = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.embedding_norm = nn.LayerNorm(width, bias=False)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(blocks))
        self.norm = nn.LayerNorm(width, bias=False)
        # A GPU's fast kernels need aligned sizes, which GPT-2's 50,257 tokens are not.
        self.head = nn.Linear(width, vocabulary + -vocabulary % 64, bias=False)
        nn.init.zeros_(self.head.weight)

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        targets: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """For each token, the logits of the next one; or their mean cross-entropy with `targets`.

        With `position_ids`, a token sees only its own document. With a cache, give a prompt and
        then one new token in each call. Only the last token's logits are returned.
        """
        seen = next(iter(cache.values())).shape[2] if cache else 0
        # Attention depends on distances alone, so the count need not restart with each document.
        positions = torch.arange(seen, seen + input_ids.shape[1], device=input_ids.device)
        rotation = rotation_at(positions, self.head_width)
        mask = None if position_ids is None else document_mask(position_ids)
        hidden = self.dropout(self.embedding_norm(self.embedding(input_ids)))
        for block in self.blocks:
            hidden = block(hidden, rotation, mask, cache)
        if cache is not None:
            hidden = hidden[:, -1:]
        logits = self.head(self.norm(hidden))[..., : self.vocabulary]
        if targets is None:
            return logits
        # The loss is in here, so that `compile` fuses it and stores no logits in fp32. It is flat,
        # because a GPU has no deterministic kernel for logits with three axes.
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
