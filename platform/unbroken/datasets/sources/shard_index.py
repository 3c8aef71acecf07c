"""The index: where each shard's blocks lie, and their checksums. Building it reads every byte once.

It is kept on each node, and beside the shards if their folder can be written, so that other nodes
need not read them all again. What it says of a shard counts only while that has the same name,
size and times. Each shard's part is saved in pieces/ as soon as it is made. So a build goes on
after a kill, and nodes that build at the same time share the work.
"""

import contextlib
import io
import json
import random
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import IO, NamedTuple, TypeVar

import numpy as np
import pyarrow

from unbroken.datasets.cache.folder import INDEXES, alone_in, own_folder, using_cache
from unbroken.datasets.order.arrangement import digest
from unbroken.datasets.sources.formats.detection import shard_format
from unbroken.datasets.sources.formats.shard_format import Description
from unbroken.datasets.sources.listing import is_parquet, is_tar
from unbroken.errors import InputError
from unbroken.monitoring.progress_bar import progress_bar
from unbroken.storage.disk import DiskFolder
from unbroken.storage.folder import Folder, Stamp, read_errors_as_input
from unbroken.wording import printable, shortened

T = TypeVar("T")

BESIDE_THE_SHARDS = ".unbroken-index"
THREADS = 16  # they mostly wait for the storage
BLOCK = np.dtype(
    [(name, "<i8") for name in ("start", "stop", "examples", "first_group")] + [("checksum", "V16")]
)

_FORMAT = 2  # increase this whenever the same shard would be indexed differently
_READ_BYTES = 2**23
_MOST_ERRORS = 10


class IndexedShard(NamedTuple):
    stamp: Stamp
    description: Description
    blocks: np.ndarray  # of BLOCK


@contextlib.contextmanager
def opened_shard(folder: Folder, name: str) -> Iterator[IO[bytes]]:
    """What goes wrong in reading it becomes an InputError."""
    where = printable(folder.show(name))
    try:
        with read_errors_as_input(where), folder.open(name) as file:
            # The others are read in small pieces, and each read of a bucket is a request.
            yield file if is_parquet(name) else io.BufferedReader(file, _READ_BYTES)  # type: ignore[type-var]
    except (ValueError, pyarrow.ArrowException) as error:
        reason = printable(shortened(error, 300)).rstrip(".")
        raise InputError(f"Cannot read {where}: {reason}. Mend or remove it.") from None


class Index:
    def __init__(self, shards: Folder, block_bytes: int) -> None:
        self._shards, self._block_bytes = shards, block_bytes
        self._node = DiskFolder(own_folder(INDEXES) / digest(shards.uri("")))
        self._shared: Folder = shards.child(BESIDE_THE_SHARDS)
        self._may_share = True
        self._name = f"{_FORMAT}-{block_bytes}.zip"
        self._former_name = f"1-{block_bytes}.zip"

    def shards(self, stamps: Mapping[str, Stamp]) -> dict[str, IndexedShard]:
        """Shards that are new or have changed are read now."""
        known = _current(self._read(self._node, self._name), stamps)
        if not known.keys() >= stamps.keys():
            with self._alone_on_the_node():
                known = self._completed(stamps)
        return {name: known[name] for name in stamps}

    def forget(self, shard: str) -> None:
        """For a shard that has changed though its size and times have not."""
        for place in (self._node, self._shared):
            with contextlib.suppress(OSError):
                place.delete(self._former_name)
            if (known := self._read(place, self._name)).pop(shard, None):
                with contextlib.suppress(OSError):
                    place.write(self._name, _encoded(known))

    def made_once(self, name: str, make: Callable[[], bytes], parse: Callable[[bytes], T]) -> T:
        """Any other result of a pass over all shards, such as a column, stored like the index."""

        def stored(place: Folder) -> tuple[bytes, T] | None:
            with contextlib.suppress(OSError, ValueError):
                return (content := place.read(name)), parse(content)
            return None

        if found := stored(self._node):
            return found[1]
        with self._alone_on_the_node():
            if not (found := stored(self._node) or stored(self._shared)):
                found = (content := make()), parse(content)
                self._share(name, content)
            self._write_on_node(name, found[0])
        return found[1]

    def read_each(self, title: str, names: list[str], read: Callable[[str], T]) -> list[T]:
        """`read` for each shard, in parallel. Goes on past a bad one, so as to name several."""
        errors: list[str] = []
        is_over = threading.Event()

        def attempt(name: str) -> T | None:
            try:
                return None if is_over.is_set() or len(errors) >= _MOST_ERRORS else read(name)
            except InputError as error:
                errors.append(str(error))
                return None

        results = []
        with (
            progress_bar(title, len(names), always=True) as advance,
            ThreadPoolExecutor(THREADS) as pool,
        ):
            try:
                for result in pool.map(attempt, names):
                    results.append(result)
                    advance(1)
            finally:
                is_over.set()
        if errors:
            raise InputError("\n".join(sorted(errors)[:_MOST_ERRORS]))
        return results  # type: ignore[return-value]

    def opened(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        return opened_shard(self._shards, name)

    def _completed(self, stamps: Mapping[str, Stamp]) -> dict[str, IndexedShard]:
        known = _current(self._read(self._node, self._name), stamps)
        if known.keys() >= stamps.keys():  # another process of this node has done it
            return known
        shared_stamp = self._shared_stamp()
        known |= _current(self._read(self._shared, self._name), stamps)
        for place in (self._node, self._shared):  # format 1 only lacks the types of tables
            if not known.keys() >= stamps.keys() and any(map(is_tar, stamps)):
                former = _current(self._read(place, self._former_name), stamps)
                known = {name: own for name, own in former.items() if is_tar(name)} | known

        def piece_name(shard: str) -> str:
            return f"pieces/{digest(self._name, shard, stamps[shard])}.zip"

        def index(shard: str) -> None:
            nonlocal shared_stamp
            piece = self._read(self._node, name := piece_name(shard))
            piece = piece or self._read(self._shared, name)
            if not piece and (stamp := self._shared_stamp()) != shared_stamp:
                # Another node has finished, and deleted the pieces.
                known.update(_current(self._read(self._shared, self._name), stamps))
                shared_stamp = stamp
            if not piece and shard not in known:
                piece = {shard: self._scan(shard, stamps[shard])}
                if not self._share(name, content := _encoded(piece)):
                    self._write_on_node(name, content)
            known.update(piece)

        if missing := [shard for shard in stamps if shard not in known]:
            random.Random().shuffle(missing)  # so that each node starts elsewhere
            self.read_each("Indexing shards", missing, index)
        self._write_on_node(self._name, content := _encoded(known))
        if missing:
            places = (
                [self._node, self._shared] if self._share(self._name, content) else [self._node]
            )
            for place in places:
                with contextlib.suppress(OSError):
                    place.delete_folder("pieces")
        return known

    def _scan(self, shard: str, stamp: Stamp) -> IndexedShard:
        with self.opened(shard) as file:
            description, spans = shard_format(shard).scan(file, stamp[0], self._block_bytes)
        return IndexedShard(stamp, description, np.array(spans, BLOCK))

    def _shared_stamp(self) -> Stamp | None:
        with contextlib.suppress(OSError):
            return self._shared.stamp(self._name)
        return None

    def _read(self, place: Folder, name: str) -> dict[str, IndexedShard]:
        """Nothing if the file is absent or damaged. A zip has checksums."""
        with contextlib.suppress(OSError, ValueError, LookupError, EOFError, *_ZIP_ERRORS):
            return _decoded(place.read(name))
        return {}

    def _write_on_node(self, name: str, content: bytes) -> None:
        with using_cache():
            self._node.write(name, content)

    def _share(self, name: str, content: bytes) -> bool:
        if self._may_share:
            try:
                self._shared.write(name, content)
            except OSError:  # as in a public bucket
                self._may_share = False
        return self._may_share

    def _alone_on_the_node(self) -> contextlib.AbstractContextManager[bool]:
        return alone_in(self._node, f"read {self._shards.location.without_query()}")


_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, NotImplementedError, RuntimeError)


def _current(
    indexed: dict[str, IndexedShard], stamps: Mapping[str, Stamp]
) -> dict[str, IndexedShard]:
    """Drops the shards that have changed. Unlisted ones stay, for another pattern or split."""
    return {name: e for name, e in indexed.items() if stamps.get(name, e.stamp) == e.stamp}


def _encoded(indexed: Mapping[str, IndexedShard]) -> bytes:
    shards = [(name, e.stamp, e.description, len(e.blocks)) for name, e in indexed.items()]
    blocks = np.concatenate([np.empty(0, BLOCK), *(own.blocks for own in indexed.values())])
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("shards.json", json.dumps(shards), zipfile.ZIP_DEFLATED)
        archive.writestr("blocks", blocks.tobytes())
    return content.getvalue()


def _decoded(content: bytes) -> dict[str, IndexedShard]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        shards, blocks = json.loads(archive.read("shards.json")), archive.read("blocks")
    table, indexed, start = np.frombuffer(blocks, BLOCK), {}, 0
    for name, stamp, description, count in shards:
        indexed[name] = IndexedShard(
            tuple(stamp), Description(*description), table[start : start + count]
        )
        start += count
    return indexed
