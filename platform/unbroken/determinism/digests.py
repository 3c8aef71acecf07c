"""Flattening nested values and hashing their bits, so that NaN equals NaN and -0.0 is not 0.0."""

import dataclasses
import random
from collections import UserDict, deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

KeyPath = tuple[Any, ...]  # the keys and positions that lead to a value

_MAX_DEPTH = 16  # a user's container may hold itself
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
_WORDS = (torch.int64, torch.int32, torch.int16, torch.int8)


def leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    # Other Mappings are not entered, since they may load a file for every key.
    if isinstance(value, dict | UserDict | list | tuple | deque) and len(path) < _MAX_DEPTH:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path, value


def name_of(part: str, path: KeyPath) -> str:
    return f"{part}.th {'.'.join(map(str, path))}".rstrip()


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, Tensor)]


def dense(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def element_bytes(tensor: Tensor) -> Tensor:
    """A row of bytes for each element."""
    flat = dense(tensor).flatten().clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).view(len(flat), flat.element_size())


def digest(leaf: Any) -> str:
    """Equal bits give equal digests in any process. An unknown object gives its type's name."""
    match leaf:
        case Tensor() if leaf.layout in _SPARSE:  # it may be far too large to make dense
            sparse = _coalesced(leaf)
            return joint_digest([leaf.shape, sparse.indices(), sparse.values()])
        case Tensor() if not (leaf.is_nested or leaf.is_meta):
            content = xxhash.xxh3_128_hexdigest(element_bytes(leaf).numpy().data)
            return f"{leaf.dtype} {leaf.shape} {content}"
        case np.ndarray() | np.generic() if not leaf.dtype.hasobject:
            return f"{leaf.dtype} {leaf.shape} {xxhash.xxh3_128_hexdigest(leaf.tobytes())}"
        case None | int() | float() | complex() | str() | bytes() | torch.dtype() | torch.device():
            return repr(leaf)
        case set() | frozenset():
            return joint_digest(sorted(map(joint_digest, leaf)))
        case random.Random() if not isinstance(leaf, random.SystemRandom):
            return joint_digest(repr(leaf.getstate()))
        case np.random.RandomState():
            return joint_digest(leaf.get_state(legacy=False))
        case np.random.Generator():
            return joint_digest(leaf.bit_generator.state)
        case torch.Generator():
            return digest(leaf.get_state())
    return type(leaf).__name__


def joint_digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(ascii([digest(leaf) for _, leaf in leaves(value)]).encode())


def checksums(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Sums of each tensor's words, taken on its own device. Any one flipped bit changes the sum."""
    sums = {name: _sum_of_words(tensor.detach()) for name, tensor in tensors.items()}
    return {name: int(total) for name, total in sums.items()}  # only now, to wait for a GPU once


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory simply holds its values."""
    is_special = tensor.is_quantized or tensor.is_meta or tensor.is_nested
    return type(tensor.detach()) is Tensor and tensor.layout == torch.strided and not is_special


def _coalesced(tensor: Tensor) -> Tensor:
    return tensor.detach().to_sparse_coo().coalesce()


def _sum_of_words(tensor: Tensor) -> Tensor | int:
    tensor = _coalesced(tensor).values() if tensor.layout in _SPARSE else tensor
    if not is_plain(tensor) or not tensor.numel():
        return 0
    flat = tensor.resolve_conj().resolve_neg().contiguous().as_strided([tensor.numel()], [1])
    word = next(word for word in _WORDS if flat.nbytes % word.itemsize == 0)
    if flat.storage_offset() * flat.itemsize % word.itemsize:
        flat = flat.clone()
    return flat.view(torch.uint8).view(word).sum(dtype=word)
