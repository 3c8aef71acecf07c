"""Which tokens make each sequence: a pure function of its number. Stored runs depend on it."""

import bisect
import itertools
import json
from collections.abc import Generator, Iterator
from pathlib import Path

import numpy as np

from unbroken.datasets.cache.entries import Record
from unbroken.datasets.cache.kept import KeptRecords
from unbroken.datasets.order.arrangement import digest
from unbroken.datasets.text.corpus import Corpus, Split

Span = tuple[int, int]  # of the corpus' tokens

_WINDOW = 1024  # chats that are fitted together


class EndToEnd:
    """The split's tokens, cut every `length`. A short last part is kept only if it is all."""

    def __init__(self, split: Split, length: int) -> None:
        self._spans, self._length = split.spans, length
        self._starts = [0, *itertools.accumulate(stop - start for start, stop in split.spans)]
        self.count = max(self._starts[-1] // length, 1)

    def spans(self, sequence: int) -> Iterator[Span]:
        start = sequence * self._length
        stop = min(start + self._length, self._starts[-1])
        while start < stop:
            number = bisect.bisect_right(self._starts, start) - 1
            end = min(stop, self._starts[number + 1])
            shift = self._spans[number][0] - self._starts[number]
            yield start + shift, end + shift
            start = end


class WholeDocuments:
    """Only a document longer than a sequence is cut. The plan is made once, and kept."""

    def __init__(self, corpus: Corpus, number: int, length: int) -> None:
        self._corpus, self._split, self._length = corpus, corpus.splits[number], length
        subject, work = digest(corpus.subject, number, length), f"pack {corpus.name}"
        self._plan = KeptRecords(subject, corpus.version, self._records, work)
        self._starts = json.loads(self._plan.last)  # the first sequence of each window
        self.count = self._starts[-1]

    def spans(self, sequence: int) -> Iterator[Span]:
        window = bisect.bisect_right(self._starts, sequence) - 1
        table = np.frombuffer(self._plan.record(window), "<i8").reshape(-1, 3)
        for _, start, stop in table[table[:, 0] == sequence - self._starts[window]].tolist():
            yield start, stop

    def _records(self, scratch: Path) -> Generator[Record, None, None]:
        pieces, starts = self._pieces(), [0]
        while window := list(itertools.islice(pieces, _WINDOW)):
            table = _best_fit(window, self._length)
            starts.append(starts[-1] + table[-1][0] + 1)
            yield Record(np.array(table, "<i8").tobytes())
        yield Record(json.dumps(starts).encode())

    def _pieces(self) -> Iterator[Span]:
        for span in self._split.spans:
            for start, stop in itertools.pairwise(self._edges(*span)):
                for first in range(start, stop, self._length):
                    yield first, min(first + self._length, stop)

    def _edges(self, start: int, stop: int) -> Iterator[int]:
        for tokens in self._corpus.parts(start, stop):
            yield from (start + np.flatnonzero(tokens.begins)).tolist()
            start += len(tokens.ids)
        yield stop


def _best_fit(pieces: list[Span], length: int) -> list[tuple[int, int, int]]:
    """Each piece with its sequence: the longest first, into the fullest one that has room."""
    rooms: list[tuple[int, int]] = []  # sorted, each with its sequence
    table = []
    for start, stop in sorted(pieces, key=lambda piece: piece[0] - piece[1]):
        place = bisect.bisect_left(rooms, (stop - start, 0))
        room, sequence = rooms.pop(place) if place < len(rooms) else (length, len(rooms))
        bisect.insort(rooms, (room - (stop - start), sequence))
        table.append((sequence, start, stop))
    return sorted(table)
