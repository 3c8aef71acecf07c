"""Loading an untrusted checkpoint file. Nothing in it is run, and tensors are memory-mapped."""

import argparse
import contextlib
import pickle
import re
import tempfile
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
import safetensors.torch
import torch
import xxhash

from unbroken.errors import InputError
from unbroken.monitoring.events import EventSink, Warned, ignore
from unbroken.settings import limits
from unbroken.storage.disk import DiskFolder
from unbroken.storage.folder import Folder
from unbroken.wording import listed, printable

FileFormat = Literal["zip", "legacy", "safetensors"]

FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".th")
OTHER_SUFFIXES = (".bin", ".ckpt")  # these are read too, but other programs use them as well

_LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_CHUNK = 2**24
_ENTRY_HEADER = 2**12  # an upper bound on the size of a zip entry's header
_NUMPY_BUILDERS = (np.empty(0).__reduce__()[0], np.float64().__reduce__()[0])
_SAFE_GLOBALS: list[Any] = [
    argparse.Namespace,
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in np.typecodes["All"]},
    *(
        (builder, f"numpy.{core}.multiarray.{builder.__name__}")  # type: ignore[union-attr]
        for builder in _NUMPY_BUILDERS
        for core in ("core", "_core")  # NumPy 1, NumPy 2
    ),
]


class _UnsafeError(InputError):
    """The file holds more than tensors and plain values."""


class CheckpointFiles:
    """Loads the files of one checkpoint, and remembers which they were."""

    def __init__(
        self,
        folder: Folder,
        shapes_only: bool,
        weights_only: bool = False,
        report: EventSink = ignore,
    ) -> None:
        """With `shapes_only`, large tensors in a bucket are not downloaded, and read as 0."""
        self.folder, self.report = folder, report
        self._shapes_only, self._weights_only = shapes_only, weights_only
        self.fingerprints: dict[str, str] = {}
        self.unloaded: list[str] = []  # the classes and functions that stubs have replaced
        self.are_in_order = True  # safetensors sorts its names

    def load_extra(self, name: str, is_needed: bool = True) -> Any:
        """A file without weights. None if it is damaged, and the caller can do without it."""
        try:
            return self.load(name, shapes_only=self._weights_only)
        except InputError as error:
            if is_needed and not self._weights_only:
                raise
            self.report(Warned(f"{error} The weights do not need it."))
            return None

    def refuse_if_unloaded(self, shown: str) -> None:
        """For when no weights were found, since they may be in such an object."""
        if self.unloaded:
            raise _unsafe_error(f"{shown} asks for {listed(self.unloaded, 3)}")

    def load(self, name: str, shapes_only: bool = False) -> Any:
        shown = printable(self.folder.show(name))
        with self.folder.open(name) as file:
            size = file.seek(0, 2)
            kind = _detect_format(file, size, shown)
            entries = _zip_entries(file, size, shown) if kind == "zip" else []
            # A zip lists each tensor's checksum. Other formats go by size and time, to save a read.
            checks = [e.CRC for e in entries if e.CRC] or (self.folder.stamp(name) or ())[:2]
            self.fingerprints[name] = xxhash.xxh3_128_hexdigest(str([size, *checks]).encode())
            self.are_in_order &= kind != "safetensors"
            mappable = kind == "zip" and not any(entry.compress_type for entry in entries)
            if isinstance(self.folder, DiskFolder):
                return _load_local(self.folder.path / name, kind, mappable, shown, self.unloaded)
            holes = (
                _tensor_ranges(file, size, kind, entries)
                if shapes_only or self._shapes_only
                else []
            )
            with _local_copy(file, size, holes) as copy:
                return _load_local(copy, kind, mappable, shown, self.unloaded)


def _detect_format(file: IO[bytes], size: int, shown: str) -> FileFormat:
    file.seek(0)
    head = file.read(64)
    if not head:
        raise InputError(f"{shown} is empty. Copy it again.")
    if head.startswith(b"version https://git-lfs"):
        raise InputError(
            f"{shown} is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`."
        )
    if head.startswith(b"PK"):
        return "zip"
    if _LEGACY_MAGIC in head:
        return "legacy"
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        if 8 + int.from_bytes(head[:8], "little") > size:
            raise _truncated_error(shown)
        return "safetensors"
    if re.match(rb"\x80[\x02-\x05]", head):
        raise _unsafe_error(f"{shown} is a plain pickle")
    raise InputError(
        f"{shown} is not a checkpoint: neither torch.save nor safetensors wrote it. "
        f"It starts with {head[:16]!r}."
    )


def _zip_entries(file: IO[bytes], size: int, shown: str) -> list[zipfile.ZipInfo]:
    try:
        entries = zipfile.ZipFile(file).infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise _truncated_error(shown) from None
    if any(limits.declares_too_much(entry, size) for entry in entries):
        raise _truncated_error(shown, "it declares more than it can hold")
    names = {entry.filename.partition("/")[2] for entry in entries}
    if "constants.pkl" in names:
        raise InputError(f"{shown} is a TorchScript program, not weights. Save its state_dict().")
    if "data.pkl" not in names:
        raise InputError(f"{shown} is a zip archive that torch.save did not write. Unpack it.")
    return entries


def _tensor_ranges(
    file: IO[bytes], size: int, kind: FileFormat, entries: list[zipfile.ZipInfo]
) -> list[range]:
    """The byte ranges that hold only the values of large tensors, which `shapes_only` skips."""
    if kind == "safetensors":
        file.seek(0)
        return [range(8 + int.from_bytes(file.read(8), "little"), size)]
    return [
        range(entry.header_offset + _ENTRY_HEADER, entry.header_offset + entry.file_size)
        for entry in sorted(entries, key=lambda entry: entry.header_offset)
        if "/data/" in entry.filename
        and entry.file_size > _ENTRY_HEADER
        and not entry.compress_type
    ]


@contextlib.contextmanager
def _local_copy(file: IO[bytes], size: int, holes: list[range]) -> Iterator[Path]:
    """Download all but `holes` to a temporary file. Memory maps stay valid once it is deleted."""
    with tempfile.NamedTemporaryFile(prefix="unbroken-") as copy:
        copy.truncate(size)
        position = 0
        for hole in [*holes, range(size, size)]:
            file.seek(position)
            copy.seek(position)
            for start in range(position, hole.start, _CHUNK):
                copy.write(file.read(min(_CHUNK, hole.start - start)))
            position = hole.stop
        copy.flush()
        yield Path(copy.name)


def _load_local(
    path: Path, kind: FileFormat, mappable: bool, shown: str, unloaded: list[str]
) -> Any:
    try:
        content = _parse(path, kind, mappable, shown)
    except _UnsafeError as refusal:  # trainers save their settings, paths and the like too
        try:
            names = sorted(set(_globals_in(path)))
            content = _parse(path, kind, mappable, shown, [(_Stub, name) for name in names])
        except (InputError, ValueError, RuntimeError, pickle.UnpicklingError):
            raise refusal from None
        if not content:
            raise refusal from None
        unloaded += [name for name in names if name not in unloaded]
    # A tensor with a stride of 0 repeats what is stored, and takes its full size once it is copied.
    repeated = (
        max(t.numel() * t.itemsize - t.untyped_storage().nbytes(), 0)
        for t in _dense_tensors(content)
    )
    limits.REPEATED_BYTES.check(sum(repeated), shown)
    return content


class _Stub:
    """Takes the place of any class or function. It gives a dict, which can take its items."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def _globals_in(path: Path) -> list[str]:
    with torch.serialization.safe_globals(_SAFE_GLOBALS):
        return torch.serialization.get_unsafe_globals_in_checkpoint(path)


def _dense_tensors(content: Any) -> Iterator[torch.Tensor]:
    """Each of them once, also where a container holds itself."""
    pending, seen = [content], set()
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict | list | tuple):
            pending += value.values() if isinstance(value, dict) else value
        elif type(value) in (torch.Tensor, torch.nn.Parameter) and _is_dense(value):
            yield value


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _parse(
    path: Path, kind: FileFormat, mappable: bool, shown: str, more: Sequence[Any] = ()
) -> Any:
    try:
        if kind == "safetensors":
            return safetensors.torch.load_file(path)
        with (
            torch.serialization.safe_globals([*_SAFE_GLOBALS, *more]),
            warnings.catch_warnings(action="ignore"),
        ):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    except pickle.UnpicklingError as error:
        if wanted := re.search(r"GLOBAL (\S+)", str(error)):
            raise _unsafe_error(f"{shown} asks for {printable(wanted[1])}") from None
        reason = re.sub(r"(?s).*WeightsUnpickler error:|Check the documentation.*", "", str(error))
        raise InputError(
            f"{shown} is damaged, or needs more than tensors and plain values in pickle protocol 2 "
            f"({printable(reason.strip()[-200:])})."
        ) from None
    except Exception as error:  # noqa: BLE001 (bad bytes can trip a parser in any way)
        raise _truncated_error(shown, str(error).partition("\n")[0][:200]) from None


def _truncated_error(shown: str, detail: str = "") -> InputError:
    because = f" ({printable(detail)})" if detail else ""
    return InputError(f"{shown} is truncated or damaged{because}. Copy it again.")


def _unsafe_error(finding: str) -> InputError:
    return _UnsafeError(
        f"{finding}, which could run code, so it is not loaded. "
        "Where you trust it, torch.save it again with state dicts and plain values only."
    )
