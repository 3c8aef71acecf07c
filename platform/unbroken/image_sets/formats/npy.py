"""NumPy's .npy files. An .npz is a zip of them."""

import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from unbroken.errors import InputError
from unbroken.image_sets.files import Files
from unbroken.image_sets.formats.arrays import StoredArray, pair_up, read_rows
from unbroken.image_sets.source import Source, reading

COMPANIONS = ()


def claims(name: str) -> bool:
    return name.lower().endswith(".npy")


def read(files: Files, names: list[str], labels: bool | str) -> Source:
    return pair_up(files, {name: _array(files, name) for name in names}, bool(labels))


def _array(files: Files, name: str) -> StoredArray:
    where = files.show(name)
    with reading(where), files.open(name) as file:
        is_old = npy_format.read_magic(file) == (1, 0)
        header = npy_format.read_array_header_1_0 if is_old else npy_format.read_array_header_2_0
        shape, is_fortran, dtype = header(file)
        start = file.tell()

    def rows() -> Iterator[Any]:
        with reading(where), files.open(name) as file:
            if dtype.hasobject:
                raise InputError(
                    f"{where} holds pickled objects, which could run code. "
                    "Save it as numbers, or as text with .astype(str)."
                )
            file.seek(start)
            if not is_fortran:
                yield from read_rows(file, shape, dtype)
                return
            with tempfile.TemporaryFile(dir=files.scratch) as copy:  # each row is all over the file
                shutil.copyfileobj(file, copy)
                copy.flush()
                yield from map(np.array, np.memmap(copy, dtype, "r", shape=shape, order="F"))

    return StoredArray(shape, rows)
