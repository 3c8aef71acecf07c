"""Fetching blocks ahead of the batches that need them. The order says which those are."""

import collections
import itertools
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from unbroken.datasets.cache.blocks import FETCHING_THREADS, MOST_BYTES_UNDER_WAY
from unbroken.datasets.order.arrangement import Block
from unbroken.errors import UnbrokenError
from unbroken.monitoring.events import EventSink, Warned

T = TypeVar("T")

OUTAGE_SECONDS = 900  # half of the default hang_timeout

_MOST_PLANNED = 4096  # batches
_PLANNED_AT_A_TIME = 16  # so that looking far ahead never holds up one batch
_CROWDED = 16  # warn once this many batches have had a block evicted before they read it


def with_blocks_fetched(
    requests: Iterable[T], blocks_of: Callable[[T], list[Block]], in_use: int, report: EventSink
) -> Generator[T, None, None]:
    """Yield each request once its blocks are in the cache.

    They stay there until `in_use` more requests have been asked for.
    """
    prefetcher = _Prefetcher(iter(requests), blocks_of, report)
    yielded: collections.deque[list[Block]] = collections.deque()
    try:
        while planned := prefetcher.next():
            yielded.append(planned[1])
            yield planned[0]
            if len(yielded) >= in_use:
                prefetcher.release(yielded.popleft())
    finally:
        prefetcher.close()


class _Prefetcher(Generic[T]):
    """Only downloads run on other threads. They start in the order in which blocks are needed."""

    def __init__(
        self, requests: Iterator[T], blocks_of: Callable[[T], list[Block]], report: EventSink
    ) -> None:
        self._requests, self._blocks_of, self._report = requests, blocks_of, report
        self._pool = ThreadPoolExecutor(FETCHING_THREADS, "prefetch")
        self._planned: collections.deque[tuple[T, list[Block]]] = collections.deque()
        self._uses: collections.Counter[Block] = collections.Counter()  # these blocks are pinned
        self._ahead: set[Block] = set()  # the pinned ones that no batch has needed yet
        self._queued: collections.deque[Block] = collections.deque()
        # A download stays here while it runs, if it failed, or while its block waits for room.
        self._downloads: dict[Block, Future[None]] = {}
        self._held: dict[Block, bytes] = {}  # those that wait for room
        self._has_new_room = False
        self._misses = 0

    def next(self) -> tuple[T, list[Block]] | None:
        self._look_ahead()
        if not self._planned:
            return None
        self._start_downloads()
        request, blocks = self._planned.popleft()
        for block in filter(self._ahead.__contains__, blocks):
            self._ahead.remove(block)
            self._wait_for(block)
            self._start_downloads()
        self._warn_if_crowded(blocks)
        return request, blocks

    def release(self, blocks: list[Block]) -> None:
        for block in blocks:
            self._uses[block] -= 1
            if not self._uses[block]:
                del self._uses[block]
                block.unpin()
                self._has_new_room = True

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        for block in self._uses:
            block.unpin()

    def _look_ahead(self) -> None:
        """Plan until as many blocks are ahead as in use, so the next window comes during this."""
        for _ in range(_PLANNED_AT_A_TIME):
            enough = max(len(self._uses) - len(self._ahead), 2 * FETCHING_THREADS)
            if self._planned and (len(self._ahead) >= enough or len(self._planned) > _MOST_PLANNED):
                return
            if (request := next(self._requests, None)) is None:
                return
            self._planned.append((request, blocks := self._blocks_of(request)))
            for block in blocks:
                if block not in self._uses:
                    block.pin()
                    self._ahead.add(block)
                    self._queued.append(block)
                self._uses[block] += 1

    def _start_downloads(self) -> None:
        may_have_room, self._has_new_room = self._has_new_room, False
        for block, download in list(self._downloads.items()):
            if not download.done() or download.exception():
                continue
            if block in self._held:
                may_have_room = may_have_room and block.store(self._held[block], is_urgent=False)
                if not may_have_room:
                    continue
                del self._held[block]
            del self._downloads[block]
        under_way = sum(block.size for block in self._downloads) if self._queued else 0
        while self._queued and len(self._downloads) < 2 * FETCHING_THREADS:
            under_way += self._queued[0].size
            if len(self._downloads) > 1 and under_way > MOST_BYTES_UNDER_WAY:
                return
            self._start(self._queued.popleft())

    def _start(self, block: Block) -> None:
        def take(entry: bytes) -> None:
            # Room that comes free is for the blocks that wait already, which are needed sooner.
            if self._held or not block.store(entry, is_urgent=False):
                self._held[block] = entry

        self._downloads[block] = self._pool.submit(block.download, take)

    def _wait_for(self, block: Block) -> None:
        if block not in self._downloads:
            return
        if self._downloads[block].exception():
            self._outlast_failure(block)
        self._downloads.pop(block).result()
        entry = self._held.pop(block, None)
        if entry is not None and not block.store(entry, is_urgent=False):
            block.store(entry, is_urgent=True)

    def _outlast_failure(self, block: Block) -> None:
        """Each download has its own retries. This waits out an outage that is longer than those."""
        deadline = time.monotonic() + OUTAGE_SECONDS
        for attempt in itertools.count():
            for failed, download in list(self._downloads.items()):
                if download.done() and download.exception():
                    self._start(failed)
            if not isinstance(error := self._downloads[block].exception(), OSError):
                return
            if time.monotonic() >= deadline:
                raise UnbrokenError(f"{error}\nResume the run once the storage is back.")
            if not attempt:
                self._report(Warned(f"{error}\nTrying for {OUTAGE_SECONDS // 60} more minutes."))

    def _warn_if_crowded(self, blocks: list[Block]) -> None:
        """Looks at one block of each batch. A reader fetches again whatever has been evicted."""
        if blocks and not blocks[0].is_cached():
            self._misses += 1
            if self._misses == _CROWDED:
                self._report(
                    Warned(
                        "The shard cache cannot hold the blocks that are being shuffled, so some "
                        "are fetched again and again. No batch changes. Raise UNBROKEN_CACHE_GB, "
                        "or start a new run with a lower shuffle_window."
                    )
                )
