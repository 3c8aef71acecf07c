"""One pass over all examples: on several threads, in order, with its progress shown."""

import collections
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from unbroken.errors import InputError
from unbroken.image_sets.pixels import TooLargeError
from unbroken.image_sets.source import Example, Part
from unbroken.progress_bar import progress_bar

T = TypeVar("T")

_THREADS = 8  # Pillow and the object stores' clients release the interpreter's lock
_CHUNK = 16
_MOST_FAULTS = 10


def each_example(part: Part, work: Callable[[Example], T], title: str) -> Iterator[T]:
    """Goes on past a bad image, so that one message can name several."""

    def attempt(chunk: list[Example]) -> list[T | InputError]:
        results: list[T | InputError] = []
        for example in chunk:
            try:
                results.append(work(example))
            except TooLargeError:
                raise
            except InputError as fault:
                results.append(fault)
        return results

    faults: list[str] = []
    with (
        progress_bar(title, part.size, always=True) as advance,
        ThreadPoolExecutor(_THREADS) as pool,
    ):
        for results in _in_order(pool, attempt, part.examples()):
            advance(len(results))
            faults += [str(result) for result in results if isinstance(result, InputError)]
            if len(faults) >= _MOST_FAULTS:
                raise InputError("\n".join([*faults[:_MOST_FAULTS], "There may be more."]))
            if not faults:
                yield from (result for result in results if not isinstance(result, InputError))
    if faults:
        raise InputError("\n".join(faults))


def _in_order(
    pool: ThreadPoolExecutor, work: Callable[[list[Example]], T], examples: Iterator[Example]
) -> Iterator[T]:
    """Unlike `pool.map`, this reads only a little ahead."""
    pending: collections.deque[Future[T]] = collections.deque()
    while chunk := list(itertools.islice(examples, _CHUNK)):
        if not pending and isinstance(chunk[0].image, np.ndarray):
            yield work(chunk)  # with nothing to decode, threads only slow it down
            continue
        pending.append(pool.submit(work, chunk))
        if len(pending) > _THREADS:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
