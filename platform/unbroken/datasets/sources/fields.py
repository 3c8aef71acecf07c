"""Decoding the files that make up an example. Nothing in them can run code."""

import io
import json
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from unbroken.datasets.sources.pixels import SUFFIXES, Size, decode_image
from unbroken.errors import DamagedExampleError
from unbroken.wording import shortened

KEY = "__key__"  # the field that holds the name of a tar's example, as in WebDataset
IMAGE, TEXT, JSON, ARRAY, CLASS, PLAIN = "image", "text", "json", "npy", "cls", "plain"

_KINDS = {
    **{suffix[1:]: IMAGE for suffix in SUFFIXES},
    **dict.fromkeys(("txt", "text", "caption", "transcript"), TEXT),
    **dict.fromkeys(("cls", "cls2"), CLASS),
    "json": JSON,
    "npy": ARRAY,
}


def kind_by_name(field: str) -> str:
    return _KINDS.get(field.rpartition(".")[2].lower(), PLAIN)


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


@dataclass(frozen=True)
class Decoder:
    kinds: dict[str, str]  # a field that is not here stays as it is stored
    image_size: Size | None = None
    channels: int | None = None

    def __call__(self, field: str, stored: Any) -> Any:
        if (kind := self.kinds.get(field, PLAIN)) == PLAIN or stored is None:
            return stored
        content = file_content(field, stored)
        try:
            return self._decode(kind, content)
        except MemoryError:  # which is no damage: a machine with more memory would decode it
            raise
        except Exception as error:  # noqa: BLE001 (decoders raise many kinds)
            reason = shortened(error, 200).rstrip(".") or type(error).__name__
            raise DamagedExampleError(f"its {field} cannot be decoded ({reason})") from None

    def _decode(self, kind: str, content: bytes) -> Any:
        if kind == IMAGE:
            return decode_image(content, self.image_size, self.channels)
        if kind == ARRAY:
            return _array(content)
        text = content.decode("utf-8-sig")
        return json.loads(text) if kind == JSON else int(text) if kind == CLASS else text


def _array(content: bytes) -> np.ndarray:
    """`np.load` would allocate whatever the header declares."""
    file = io.BytesIO(content)
    shape, is_fortran, dtype = npy_header(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which could run code")
    values = np.frombuffer(content, dtype, offset=file.tell())
    native = dtype.newbyteorder("=")  # torch takes no other
    return values.reshape(shape, order="F" if is_fortran else "C").astype(native, order="C")
