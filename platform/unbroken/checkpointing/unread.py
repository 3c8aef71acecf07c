"""Tensors of a sharded checkpoint that stay in storage until their values are needed."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from unbroken import torch_private
from unbroken.checkpointing.index import ShardReader, StoredTensor, stored_tensors
from unbroken.checkpointing.rows import Selection, map_leaves, select_rows
from unbroken.determinism.digests import KeyPath
from unbroken.torch_private import tree_map_only


class UnreadTensor(Tensor):
    """Has a shape, a dtype and strides, but no memory. An operation on it reads it anew."""

    stored: StoredTensor
    shards: ShardReader

    @staticmethod
    def __new__(cls, stored: StoredTensor, shards: ShardReader) -> "UnreadTensor":  # noqa: ANN001
        strides = torch.empty_permuted(stored.shape, stored.order, device="meta").stride()
        tensor: Any = torch_private.make_wrapper_subclass(
            cls, stored.shape, strides, dtype=stored.dtype, device=torch.device("cpu")
        )
        tensor.stored, tensor.shards = stored, shards
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, read_tensors, (args, kwargs or {}))
        return operation(*args, **kwargs)


def unread_state(index: Mapping[str, Any], shards: ShardReader) -> Any:
    """A part's state dict, with an UnreadTensor for each tensor that is in the shards."""
    stored = stored_tensors(index)
    tensors = {each: UnreadTensor(each, shards) for each in set(stored.values())}
    return map_leaves(
        index["state"], lambda path, leaf: tensors[stored[path]] if path in stored else leaf
    )


def read_tensors(state: Any, part: str = "", select: Selection | None = None) -> Any:
    """`state` with all its tensors in memory, cut to the selected rows. Tied ones stay tied."""
    wanted: dict[ShardReader, dict[KeyPath, tuple[StoredTensor, range]]] = defaultdict(dict)

    def take(path: KeyPath, leaf: Any) -> Any:
        if not isinstance(leaf, UnreadTensor):
            return leaf
        rows, every = select(part, path, leaf.stored.shape) if select else None, range(len(leaf))
        rows = every if rows is None else every[rows.start : rows.stop]
        wanted[leaf.shards][path] = leaf.stored, rows
        return None

    rest = map_leaves(state, take)
    loaded: dict[KeyPath, Tensor] = {}
    for shards, by_path in wanted.items():
        tensors = shards.read(by_path.values())
        loaded |= {path: tensors[key] for path, key in by_path.items()}
    if select:
        rest = select_rows(part, rest, select)
    return map_leaves(rest, loaded.get) if loaded else rest
