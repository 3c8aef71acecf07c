"""A sharded part's index: its state dict without the tensors, and where the shards have those.

Rank 0 makes it from the workers' receipts. A reader finds in it the chunks that hold the rows it
needs, and their checksums.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unbroken.checkpointing.manifest import Manifest
from unbroken.checkpointing.parts import check_size, read_committed
from unbroken.checkpointing.shards import (
    CHECKSUM_DIGITS,
    CHUNK_BYTES,
    Piece,
    Receipt,
    bytes_of,
    chunk_checksum,
)
from unbroken.determinism.digests import KeyPath, name_of
from unbroken.errors import DamageError, UnbrokenError
from unbroken.storage.folder import Folder

_READ_BYTES = 16 * 2**20  # neighbouring chunks are read together, up to this much
_NOWHERE = memoryview(bytearray())  # the target of a chunk that is only verified


class StoredTensor(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    order: tuple[int, ...]  # of the axes in memory, outermost first
    pieces: tuple[Piece, ...]


def merged_state(part: str, receipts: Sequence[Receipt]) -> Any:
    """The workers' states of one part as one."""
    return _merged([receipt.states[part] for receipt in receipts if part in receipt.states])


def make_index(part: str, receipts: Sequence[Receipt]) -> dict[str, Any] | None:
    """As plain values, which load with `weights_only=True`. None if the part is in no shard."""
    shares = defaultdict(list)
    for receipt in receipts:
        for path, share in receipt.tensors.get(part, {}).items():
            shares[path].append(share)
    if not shares:
        return None
    return {
        "state": merged_state(part, receipts),
        "tensors": {path: _joined(name_of(part, path), each) for path, each in shares.items()},
        "block_bytes": CHUNK_BYTES,
        "headers": {rank: each.header for rank, each in enumerate(receipts) if each.file},
    }


def _merged(states: list[Any]) -> Any:
    first = next((state for state in states if state is not None), None)
    if len(states) == 1 or not isinstance(first, dict):
        return first
    values = defaultdict(list)
    for state in filter(None, states):
        for key, value in state.items():
            values[key].append(value)
    # An optimizer's state is keyed by its parameters' numbers, whichever worker has them.
    keys = sorted(values) if all(type(key) is int for key in values) else values
    merged = copy(first)
    merged.clear()
    for key in keys:
        merged[key] = _merged(values[key])
    return merged


def _joined(name: str, shares: list[tuple[Any, ...]]) -> tuple[Any, ...]:
    """One tensor from the workers' shares. If several have the same rows, the first is used."""
    holding = [share for share in shares if share[3][1] > share[3][0]]
    dtype, shape, order, _ = (holding or shares)[0]
    pieces = sorted({share[3][:2]: share[3] for share in reversed(holding)}.values())
    starts, stops = [piece[0] for piece in pieces], [piece[1] for piece in pieces]
    if [*starts, shape[0]] != [0, *stops] or any(s[:2] != (dtype, shape) for s in holding):
        raise UnbrokenError(
            f"The workers' rows of {name} do not make up one tensor, so it cannot be saved."
        )
    return dtype, shape, order, tuple(pieces)


class _Chunk(NamedTuple):
    """A checksummed range of a shard, of which `target` takes the bytes from `skip` on."""

    offset: int
    size: int
    checksum: str
    skip: int
    target: memoryview


class ShardReader:
    """Reads tensors from one checkpoint's shards, and verifies every byte that it reads."""

    def __init__(
        self, folder: Folder, path: str, manifest: Manifest, index: Mapping[str, Any]
    ) -> None:
        """All of a checkpoint's indexes agree on the chunk size and the headers, so any will do."""
        self._folder, self._path, self._manifest = folder, path, manifest
        self._files = manifest.shards
        self._chunk_bytes, self._headers = index["block_bytes"], index["headers"]
        self._opened: set[int] = set()

    def read(self, wanted: Iterable[tuple[StoredTensor, range]]) -> dict[Any, Tensor]:
        """Those rows of those tensors, under the same keys."""
        tensors, chunks = {}, defaultdict(list)
        for stored, rows in dict.fromkeys(wanted):
            shape = len(rows), *stored.shape[1:]
            tensor = tensors[stored, rows] = torch.empty(shape, dtype=stored.dtype, device="cpu")
            for rank, chunk in _chunks(stored, rows, bytes_of(tensor), self._chunk_bytes):
                chunks[rank].append(chunk)
        self._read_chunks(chunks)
        for key, tensor in tensors.items():
            tensors[key] = _laid_out(tensor, key[0].order)
        return tensors

    def verify(self, tensors: Iterable[StoredTensor]) -> None:
        chunks = defaultdict(list)
        for stored in set(tensors):
            for rank, chunk in _chunks(stored, range(stored.shape[0]), _NOWHERE, self._chunk_bytes):
                chunks[rank].append(chunk)
        self._read_chunks(chunks)

    def _read_chunks(self, chunks: dict[int, list[_Chunk]]) -> None:
        """Goes on past a bad shard, so that one DamageError names them all."""
        problems: list[str] = []
        for rank in sorted(chunks):
            try:
                self._open(rank, *self._headers[rank])
                self._fill(rank, chunks.pop(rank))
            except DamageError as error:
                problems += error.args
        if problems:
            raise DamageError(*problems)

    def _open(self, rank: int, header_size: int, checksum: str) -> None:
        """No tensor depends on the size or the header, but damage to them should be named too."""
        if rank not in self._opened:
            self._fill(rank, [_Chunk(0, header_size, checksum, 0, _NOWHERE)])
            file = self._files[rank]
            check_size(self._folder, f"{self._path}/{file}", self._manifest.files[file])
            self._opened.add(rank)

    def _fill(self, rank: int, chunks: list[_Chunk]) -> None:
        path = f"{self._path}/{self._files[rank]}"
        for group in _contiguous(chunks):
            start, stop = group[0].offset, group[-1].offset + group[-1].size
            data = memoryview(read_committed(self._folder, path, start, stop))
            for offset, size, checksum, skip, target in group:
                chunk = data[offset - start : offset - start + size]
                if chunk_checksum(chunk) != checksum:
                    check_size(self._folder, path, self._manifest.files[self._files[rank]])
                    raise DamageError(f"{self._folder.show(path)} does not match its checksum")
                target[:] = chunk[skip : skip + len(target)]


def stored_tensors(index: Mapping[str, Any]) -> dict[KeyPath, StoredTensor]:
    return {
        path: StoredTensor(dtype, shape, order, tuple(Piece(*piece) for piece in pieces))
        for path, (dtype, shape, order, pieces) in index["tensors"].items()
    }


def _chunks(
    stored: StoredTensor, rows: range, target: memoryview, chunk_bytes: int
) -> Iterator[tuple[int, _Chunk]]:
    """The chunks that hold `rows`, each with its shard's rank and its place in `target`."""
    row_bytes = math.prod(stored.shape[1:]) * stored.dtype.itemsize
    for piece in stored.pieces:
        # All of these count bytes from the start of the piece.
        size = (piece.stop - piece.start) * row_bytes
        origin = (rows.start - piece.start) * row_bytes
        first, last = max(origin, 0), min(origin + len(rows) * row_bytes, size)
        for start in range(first - first % chunk_bytes, last, chunk_bytes) if first < last else ():
            stop, at = min(start + chunk_bytes, size), start // chunk_bytes * CHECKSUM_DIGITS
            low, high = max(start, first), min(stop, last)
            checksum = piece.checksums[at : at + CHECKSUM_DIGITS]
            place = target[low - origin : high - origin]
            yield (
                piece.rank,
                _Chunk(piece.offset + start, stop - start, checksum, low - start, place),
            )


def _contiguous(chunks: list[_Chunk]) -> list[list[_Chunk]]:
    """Groups of chunks with no gap between them. In a bucket, each read is a request."""
    groups: list[list[_Chunk]] = []
    for chunk in sorted(chunks, key=lambda chunk: chunk.offset):
        touches = groups and chunk.offset <= groups[-1][-1].offset + groups[-1][-1].size
        if touches and chunk.offset + chunk.size - groups[-1][0].offset <= _READ_BYTES:
            groups[-1].append(chunk)
        else:
            groups.append([chunk])
    return groups


def _laid_out(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    """As it was in memory. A fused optimizer needs a moment to be laid out like its weight."""
    if list(order) == sorted(order):
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device="cpu").copy_(tensor)
