"""A shard: the safetensors file in which one worker stores its rows of every tensor.

The library can only write a whole file to a path, or build it in memory. A shard has to stream to
any storage with no second copy, so its header is made here, as safetensors' README specifies.
"""

import json
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from unbroken.checkpointing.manifest import FileRecord
from unbroken.checkpointing.parts import HashingSink
from unbroken.checkpointing.rows import Rows, map_leaves
from unbroken.determinism.digests import KeyPath, is_plain
from unbroken.storage.folder import Folder, Sink

CHUNK_BYTES = 2**20  # how much of a tensor one checksum covers
CHECKSUM_DIGITS = 16

_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class Piece(NamedTuple):
    """Some rows of a tensor, and where a shard has them."""

    start: int
    stop: int
    rank: int
    offset: int  # in the file
    checksums: str  # of each chunk, counted from the piece's first byte


class Receipt(NamedTuple):
    """What a worker tells rank 0 once its shard is durable. It is stored as plain tuples."""

    file: tuple[int, str] | None  # the shard's size and checksum, unless it had nothing to hold
    header: tuple[int, str]  # the same for its header
    states: dict[str, Any]  # by part, with None in the place of each tensor that is in a shard
    # By part and path: the dtype, the whole shape, the order of the axes in memory, and a Piece.
    tensors: dict[str, dict[KeyPath, tuple[Any, ...]]]


def chunk_checksum(chunk: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(chunk)


def write_shard(folder: Folder, path: str, rank: int, parts: Mapping[str, Any]) -> Receipt:
    """Store the tensors of each staged part that holds Rows. Tied ones are stored once."""
    states, shares = {}, {}
    for part, state in parts.items():
        states[part], shares[part] = _take_rows(state)
    names: dict[int, str] = {}
    tensors: dict[str, Rows] = {}
    for part, found in shares.items():
        for keys, rows in found.items():
            if rows.values.numel() and id(rows.values) not in names:
                name = f"{part}/{'.'.join(map(str, keys))}[{rows.start}:{_stop(rows)}]"
                while name in tensors:  # the keys 1 and "1" are written alike
                    name += "'"
                names[id(rows.values)], tensors[name] = name, rows
    # The widest elements go first, so that every tensor is aligned with no padding.
    values = {name: rows.values for name, rows in tensors.items()}
    values = dict(sorted(values.items(), key=lambda item: -item[1].itemsize))
    header, offsets = _header(values)
    record, checksums = _write(folder, path, header, values) if values else (None, {})

    def described(rows: Rows) -> tuple[Any, ...]:
        own, name = rows.values, names.get(id(rows.values), "")
        piece = rows.start, _stop(rows), rank, offsets.get(name, 0), checksums.get(name, "")
        order = sorted(range(own.ndim), key=own.stride().__getitem__, reverse=True)
        return own.dtype, rows.shape, tuple(order), piece

    return Receipt(
        (record.size, record.xxh3_128) if record else None,
        (len(header), chunk_checksum(header)),
        states,
        {part: {keys: described(rows) for keys, rows in shares[part].items()} for part in parts},
    )


def _stop(rows: Rows) -> int:
    return rows.start + len(rows.values)


def _take_rows(state: Any) -> tuple[Any, dict[KeyPath, Rows]]:
    """Scalars and sparse tensors stay in the state, as does all of a part with no Rows."""
    found: dict[KeyPath, Rows] = {}
    is_split = False

    def take(keys: KeyPath, leaf: Any) -> Any:
        nonlocal is_split
        if isinstance(leaf, Rows):
            is_split = True
            if not is_plain(leaf.values) and leaf.shape == leaf.values.shape:
                return leaf.values  # such as the momentum of a sparse embedding
            found[keys] = leaf
        elif isinstance(leaf, Tensor) and leaf.ndim and is_plain(leaf):
            found[keys] = Rows(leaf, 0, len(leaf))
        return None if keys in found else leaf

    rest = map_leaves(state, take)
    return (rest, found) if is_split else (state, {})


def _header(tensors: Mapping[str, Tensor]) -> tuple[bytes, dict[str, int]]:
    """The start of the file, and each tensor's offset in the file."""
    entries, end = {}, 0
    for name, tensor in tensors.items():
        dtype, shape = _DTYPE_NAMES.get(tensor.dtype), list(tensor.shape)
        if dtype is None:  # such as complex128, which is stored as its bytes
            dtype, shape = "U8", [*shape, tensor.itemsize]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    text = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":"))
    text += " " * (-len(text) % 8)
    header = struct.pack("<Q", len(text)) + text.encode()
    starts: Any = {name: entry["data_offsets"] for name, entry in entries.items()}
    return header, {name: len(header) + start for name, (start, _) in starts.items()}


def _write(
    folder: Folder, path: str, header: bytes, tensors: Mapping[str, Tensor]
) -> tuple[FileRecord, dict[str, str]]:
    records, checksums = [], {}

    def stream(sink: Sink) -> None:
        hashing = HashingSink(sink)
        hashing.write(header)
        for name, tensor in tensors.items():
            data, sums = bytes_of(tensor.contiguous()), []
            for start in range(0, len(data), CHUNK_BYTES):
                hashing.write(chunk := data[start : start + CHUNK_BYTES])
                sums.append(chunk_checksum(chunk))
            checksums[name] = "".join(sums)
        records.append(hashing.record())

    folder.write(path, stream, cached=False)
    return records[-1], checksums


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous tensor, not a copy."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data
