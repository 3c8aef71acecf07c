"""CIFAR-10's batches, from its Python or its binary archive."""

import contextlib
import io
import pickle
import pickletools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unbroken.datasets.sources.examples import Example, ImageOptions, ImageSource
from unbroken.datasets.sources.files import DataFiles, reading
from unbroken.datasets.sources.split_names import TEST, TRAIN, splits_line
from unbroken.errors import InputError
from unbroken.wording import listed

COMPANIONS = ("batches.meta", "batches.meta.txt", "readme.html")

BATCH_NAME = re.compile(r"(.*/)?(data_batch_\d|test_batch)(\.bin)?")
_SHAPE = (3, 32, 32)
_VALUES = 3 * 32 * 32
_TRAINING_BATCHES = 5


class _ArrayStub:
    """Takes the place of NumPy's arrays and dtypes, and only keeps what it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _SafeUnpickler(pickle.Unpickler):
    """Imports nothing and calls nothing that the file names, not even NumPy."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _ArrayStub
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes for Python 2
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which CIFAR-10 does not")


def read(files: DataFiles, names: list[str], options: ImageOptions) -> list[ImageSource]:
    if len({(name.rpartition("/")[0], name.endswith(".bin")) for name in names}) > 1:
        raise InputError(f"{files.root} holds CIFAR-10 twice. Give the folder of one copy.")
    tests = [name for name in names if name.rpartition("/")[2].startswith("test")]
    batches = [name for name in names if name not in tests]
    known = {TRAIN: batches, TEST: tests} if batches else {TRAIN: tests}
    groups, classes = files.by_split(names, known=known), _class_names(files)
    sources = [ImageSource.chain([_source(files, n, classes) for n in group]) for group in groups]
    if len(groups[0]) < _TRAINING_BATCHES and not files.splits and files.splitter.chosen == "*":
        there = splits_line(["**/data_batch_*", *tests] if batches else tests)
        files.doubt(
            f"{files.root} is only a part of CIFAR-10: {listed(groups[0])}.",
            f"Fetch the rest, or take what is there with {there}.",
        )
    return sources


def _unpickle(files: DataFiles, name: str) -> dict[str, Any]:
    with files.open(name) as file:
        data = file.read()
    _check_declared_sizes(data)
    content = _SafeUnpickler(io.BytesIO(data), encoding="bytes").load()
    return {_text(key): value for key, value in content.items()}


def _check_declared_sizes(data: bytes) -> None:
    """An unpickler allocates whatever a length or an index asks for. `genops` checks lengths."""
    with contextlib.suppress(UnicodeError):  # it cannot read protocol 0's binary strings
        for opcode, argument, _ in pickletools.genops(data):
            if opcode.name.endswith("PUT") and (argument or 0) > len(data):
                raise ValueError("it declares more objects than it can hold")


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _class_names(files: DataFiles) -> list[str]:
    for name in files.names:
        with reading(files.show(name)):
            if name.endswith("batches.meta"):
                return list(map(_text, _unpickle(files, name)["label_names"]))
            if name.endswith("batches.meta.txt"):
                with files.open(name) as file:
                    return file.read().decode().split()
    return []


def _batch(files: DataFiles, name: str) -> tuple[NDArray[np.uint8], list[Any]]:
    with reading(files.show(name)):
        if name.endswith(".bin"):
            with files.open(name) as file:
                data = np.frombuffer(file.read(), np.uint8)
            if len(data) % (1 + _VALUES):
                raise EOFError("it ends in the middle of an image")
            records = data.reshape(-1, 1 + _VALUES)
            return records[:, 1:].reshape(-1, *_SHAPE), records[:, 0].tolist()
        batch = _unpickle(files, name)
        _, shape, dtype, is_fortran, content = batch["data"].state
        if shape != (len(batch["labels"]), _VALUES) or _text(dtype.arguments[0]) != "u1":
            raise ValueError(f"it does not hold {_VALUES:,} bytes for each label")
        rows = np.frombuffer(content, np.uint8).reshape(shape, order="F" if is_fortran else "C")
        return rows.reshape(-1, *_SHAPE), batch["labels"]


def _source(files: DataFiles, name: str, class_names: list[str]) -> ImageSource:
    def examples() -> Iterator[Example]:
        for row, (image, label) in enumerate(zip(*_batch(files, name), strict=True)):
            yield Example(f"{files.show(name)} row {row}", image, label)

    return ImageSource(len(_batch(files, name)[1]), examples, class_names)
