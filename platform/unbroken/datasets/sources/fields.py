"""Decoding the files that make up an example. Nothing in them can run code."""

import dataclasses
import functools
import io
import json
import pickle
import zipfile
from collections.abc import Mapping
from typing import IO, Any

import msgpack
import numpy as np
import torch
from numpy.lib import format as npy_format

from unbroken.datasets.sources.column_types import (
    BOOL,
    BYTES,
    FLOAT,
    INT,
    STRING,
    ColumnType,
    item_type,
)
from unbroken.datasets.sources.column_types import IMAGE as IMAGE
from unbroken.datasets.sources.column_types import JSON as JSON
from unbroken.datasets.sources.compression import ENDINGS, decompressed, without_ending
from unbroken.datasets.sources.pixels import SUFFIXES, Size, decode_image
from unbroken.errors import DamagedExampleError
from unbroken.wording import shortened

KEY = "__key__"  # the field that holds the name of a tar's example, as in WebDataset
TEXT, ARRAY, CLASS, PLAIN = "text", "npy", "cls", "plain"
_ARRAYS, _TORCH, _MSGPACK = "npz", "pth", "msgpack"

_KINDS = {
    **{suffix[1:]: IMAGE for suffix in SUFFIXES},
    **dict.fromkeys(("txt", "text", "caption", "transcript"), TEXT),
    **dict.fromkeys(("cls", "cls2"), CLASS),
    "json": JSON,
    "npy": ARRAY,
}
_KINDS_IN_TARS = _KINDS | {  # as webdataset has them. A column's name would not say as much.
    **dict.fromkeys(("id", "index", "inx"), CLASS),
    **dict.fromkeys(("mp", "msg"), _MSGPACK),
    "jsn": JSON,
    "npz": _ARRAYS,
    "pth": _TORCH,
}
_DTYPES = {BOOL: np.bool_, INT: np.int64, FLOAT: np.float32}  # as `datasets` gives them to torch
_MOST_UNPACKED_BYTES = 2**30  # in one field


def kind_by_name(field: str) -> str:
    return _KINDS.get(field.rpartition(".")[2].lower(), PLAIN)


def kind_in_tar(field: str) -> str:
    inner = without_ending(f".{field}")
    return _KINDS_IN_TARS.get(inner.rpartition(".")[2], PLAIN if inner == f".{field}" else BYTES)


def file_content(field: str, stored: Any) -> bytes:
    """Hugging Face stores a file as a dict of its bytes and its path."""
    if (content := stored["bytes"] if isinstance(stored, dict) else stored) is None:
        raise DamagedExampleError(f"its {field} has only the path of a file, and not its bytes")
    return content


def npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the order is Fortran's, and the dtype."""
    if npy_format.read_magic(file) == (1, 0):
        return npy_format.read_array_header_1_0(file)
    return npy_format.read_array_header_2_0(file)


@dataclasses.dataclass(frozen=True)
class Decoder:
    kinds: dict[str, str]  # a field that is not here stays as it is stored
    image_size: Size | None = None
    channels: int | None = None
    keeps_depth: bool = False  # of images with more than 8 bits
    types: Mapping[str, ColumnType] = dataclasses.field(default_factory=dict)  # of the columns

    @functools.cached_property
    def changed_fields(self) -> list[str]:
        """Any other field is given as it is stored."""
        files = [field for field, kind in self.kinds.items() if kind != PLAIN]
        columns = [f for f, kind in self.types.items() if kind not in (None, BOOL, INT, STRING)]
        return list(dict.fromkeys(files + columns))

    def __call__(self, field: str, stored: Any) -> Any:
        if stored is None:
            return None
        if (kind := self.kinds.get(field, PLAIN)) == PLAIN:
            return self._converted(field, self.types.get(field), stored)
        return self._file(field, kind, stored)

    def _converted(self, field: str, kind: ColumnType, value: Any) -> Any:
        if value is None or kind is None:
            return value
        if isinstance(kind, dict):
            return {name: self._converted(field, kind[name], own) for name, own in value.items()}
        if isinstance(kind, list):
            if (inner := item_type(kind)) in (BOOL, INT, FLOAT):
                return _tensor(value, _DTYPES[inner])
            return [self._converted(field, kind[0], own) for own in value]
        if kind in (IMAGE, JSON):
            return self._file(field, kind, value.encode() if isinstance(value, str) else value)
        return float(value) if kind == FLOAT else value

    def _file(self, field: str, kind: str, stored: Any) -> Any:
        content = file_content(field, stored)
        try:
            if f".{field}".endswith(ENDINGS):
                with decompressed(io.BytesIO(content)) as file:
                    content = _limited(file)
            return self._decode(kind, content)
        except MemoryError:  # which is no damage: a machine with more memory would decode it
            raise
        except Exception as error:  # noqa: BLE001 (decoders raise many kinds)
            reason = shortened(error, 200).rstrip(".") or type(error).__name__
            raise DamagedExampleError(f"its {field} cannot be decoded ({reason})") from None

    def _decode(self, kind: str, content: bytes) -> Any:
        if kind == IMAGE:
            return decode_image(content, self.image_size, self.channels, self.keeps_depth)
        if kind in _BINARY_DECODERS:
            return _BINARY_DECODERS[kind](content)
        text = content.decode("utf-8-sig")
        return json.loads(text) if kind == JSON else int(text) if kind == CLASS else text


def _tensor(numbers: Any, dtype: Any) -> Any:
    """They stay a list if they have gaps, or rows of unequal length."""
    try:
        array = numbers.numpy() if isinstance(numbers, torch.Tensor) else np.array(numbers)
    except ValueError:
        return numbers
    # Whole numbers that NumPy can only hold as floats are too large for int64.
    is_plain = array.dtype.kind in ("biuf" if dtype is np.float32 or not array.size else "biu")
    return torch.from_numpy(array.astype(dtype, copy=False)) if is_plain else numbers


def _limited(file: IO[bytes]) -> bytes:
    parts: list[bytes] = []
    while part := file.read(2**20):
        if len(parts) * 2**20 >= _MOST_UNPACKED_BYTES:
            raise ValueError("it unpacks to more than 1 GiB")
        parts.append(part)
    return b"".join(parts)


def _arrays(content: bytes) -> dict[str, np.ndarray]:
    archive = zipfile.ZipFile(io.BytesIO(content))
    return {n.removesuffix(".npy"): _array(_limited(archive.open(n))) for n in archive.namelist()}


def _tensors(content: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:  # torch's message advises a way that would run the file's code
        raise ValueError("it holds more than tensors. Name it in raw= to get its bytes") from None


def _array(content: bytes) -> np.ndarray:
    """`np.load` would allocate whatever the header declares."""
    file = io.BytesIO(content)
    shape, is_fortran, dtype = npy_header(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which could run code")
    values = np.frombuffer(content, dtype, offset=file.tell())
    native = dtype.newbyteorder("=")  # torch takes no other
    return values.reshape(shape, order="F" if is_fortran else "C").astype(native, order="C")


_BINARY_DECODERS: dict[str, Any] = {
    ARRAY: _array,
    BYTES: bytes,
    _ARRAYS: _arrays,
    _MSGPACK: msgpack.unpackb,
    _TORCH: _tensors,
}
