"""The examples that a format's reader returns: their splits, and their class numbers."""

import array
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from unbroken.datasets.order import Indices, permute
from unbroken.datasets.sources.files import DataFiles, FileOpener
from unbroken.errors import InputError
from unbroken.wording import listed

# Stored runs depend on these two numbers, and on the permutation's key in split_rows.
_HELD_OUT_ONE_IN = 10
_MAX_HELD_OUT = 2000
MAX_CLASSES = 100_000
_LABEL_ADVICE = "Mend the labels, or do without them: labels=false."


class Example(NamedTuple):
    name: str  # where the example is stored, for messages
    image: NDArray[Any] | FileOpener  # pixels, or a file such as a PNG
    label: object  # a class or a caption, as the file has it; None if there is none


class ExampleStream(NamedTuple):
    size: int
    examples: Callable[[], Iterator[Example]]  # each call starts from the first example
    class_names: Sequence[str] = ()  # if the format names its class numbers

    @classmethod
    def chain(cls, streams: Sequence[Self]) -> Self:
        size, class_names = sum(stream.size for stream in streams), streams[0].class_names
        return cls(size, lambda: (e for stream in streams for e in stream.examples()), class_names)


def held_out_count(count: int) -> int:
    return min(max(count // _HELD_OUT_ONE_IN, 1), _MAX_HELD_OUT)


def split_rows(count: int, own_validation: int) -> tuple[Indices, Indices]:
    """Training and validation rows. The data's own come last, or else a tenth is held out."""
    rows = np.arange(count)
    if own_validation or count == 1:
        return rows[: count - own_validation], rows[count - own_validation :]
    held_count = held_out_count(count)
    held = np.sort(permute(rows[:held_count], count, seed=0, epoch=-1))  # an epoch that no run has
    return np.delete(rows, held), held


def sorted_classes(names: Iterable[str]) -> list[str]:
    """By value, if all are digits."""
    classes = sorted(names)
    return sorted(classes, key=int) if all(map(str.isdecimal, classes)) else classes


class LabelEncoder:
    """Gives each label a class number. Numbers are kept, and texts are numbered in sorted order."""

    def __init__(self, class_names: Sequence[str]) -> None:
        self._class_names = list(class_names)
        self._codes: dict[int | str | None, int] = {}  # numbered in order of appearance
        self._coded = array.array("q")
        self._first: tuple[object, str] | None = None  # the first label's kind and description

    def add(self, name: str, raw: object) -> None:
        label = self._parse(name, raw)
        kind = type(label), len(raw) if isinstance(raw, list) else None
        if self._first is None:
            self._first = kind, _describe_label(name, raw)
        elif kind != self._first[0]:
            raise InputError(f"{self._first[1]}, but {_describe_label(name, raw)}. {_LABEL_ADVICE}")
        self._coded.append(self._codes.setdefault(label, len(self._codes)))

    def _parse(self, name: str, label: object) -> int | str | None:
        if isinstance(label, list) and len(label) == 1:
            label = label[0]
        elif isinstance(label, list) and label.count(1) == 1 and label.count(0) == len(label) - 1:
            label = label.index(1)  # one-hot
        if isinstance(label, bytes):
            label = label.decode(errors="replace")
        if label is None or isinstance(label, str):
            return label and unicodedata.normalize("NFC", label)
        limit = len(self._class_names) or MAX_CLASSES
        if isinstance(label, int | float) and 0 <= label < limit and label == int(label):
            return int(label)
        raise InputError(
            f"{name} has the label {label!r:.60}, which is not text, one-hot or a whole number "
            f"from 0 to {limit - 1:,}. {_LABEL_ADVICE}"
        )

    def finish(self, files: DataFiles, train_rows: Indices) -> tuple[NDArray[np.int64], list[str]]:
        """Each example's class number, and the names of the classes."""
        coded = np.frombuffer(self._coded, np.int64)
        if None in self._codes:
            return coded, []
        if integers := [label for label in self._codes if isinstance(label, int)]:
            classes = self._class_names or list(map(str, range(max(integers) + 1)))
            numbers = np.array(integers)[coded]
        else:
            classes = sorted_classes(map(str, self._codes))
            by_name = {name: number for number, name in enumerate(classes)}
            numbers = np.array([by_name[str(label)] for label in self._codes])[coded]
        unused = np.setdiff1d(np.arange(len(classes)), numbers[train_rows])
        if len(unused):
            names = listed([classes[number] for number in unused])
            files.notes.append(f"These classes have no training image in {files.root}: {names}.")
        return numbers, classes


def _describe_label(name: str, label: object) -> str:
    return f"{name} has no label" if label is None else f"{name} has the label {label!r:.60}"
