"""`unbroken.load_shards`, and the data sets that it returns."""

import contextlib
import contextvars
import dataclasses
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow
import torch.distributed as dist

from unbroken.datasets.order import Indices
from unbroken.datasets.order.arrangement import Arranged, checked_indices, digest
from unbroken.datasets.order.windows import InBlocks
from unbroken.datasets.rules import Rules, rules_for
from unbroken.datasets.sources.column_types import (
    MIXED,
    ColumnType,
    common_type,
    item_type,
    type_name,
)
from unbroken.datasets.sources.fields import KEY, PLAIN, Decoder
from unbroken.datasets.sources.listing import Listing, is_arrow, is_parquet, is_tar
from unbroken.datasets.sources.partitions import partitions_of, without_partitions
from unbroken.datasets.sources.pixels import checked_channels, height_and_width
from unbroken.datasets.sources.precomputed import require_finished
from unbroken.datasets.sources.shard_store import ShardStore
from unbroken.datasets.sources.split_names import refuse_mixed_rows
from unbroken.datasets.sources.splits import GivenSplits, Splits, Splitter, checked_splits
from unbroken.errors import DamagedExampleError, InputError
from unbroken.storage.location import LocationLike
from unbroken.wording import counted, did_you_mean, listed, printable, printable_lines

Transform = Callable[[dict[str, Any]], Any]

_is_quiet = contextvars.ContextVar("is_quiet", default=False)


class ShardSet(Arranged[Any]):
    """The examples of some shards, in their stored order. `load_shards` makes these."""

    fields: tuple[str, ...]
    """The extensions or columns."""

    fingerprint: str
    """A hash of the shards' bytes, and of the images' size and channels."""

    def __init__(self, store: ShardStore, decoder: Decoder, transform: Transform | None) -> None:
        self._store, self._decoder, self._transform = store, decoder, transform
        self._nulls = dict.fromkeys(decoder.types)  # for the columns that a shard or a line lacks
        self.fields = tuple(store.kinds)
        self.fingerprint = digest(store.fingerprint, decoder.image_size, decoder.channels)
        self._arrangement = InBlocks(store.counts, store.block, self.fingerprint)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return list(self._mapped(self._item, checked_indices(indices, len(self), "ShardSet")))

    def column(self, field: str) -> Any:
        """One field of every example, such as the keys for `Buckets`, before any `transform`.

        A NumPy array if it holds numbers, or else a list, with None where an example lacks it.
        The first call reads that column of Parquet shards, or the whole of others, and keeps it.
        """
        known = [*self.fields, KEY] if is_tar(self._store.names[0]) else self.fields
        if field not in known:
            raise InputError(f"The shards have no field {field!r}.{did_you_mean(field, known)}")
        stored = self._store.column(field)
        is_number = pyarrow.types.is_integer(stored.type) or pyarrow.types.is_floating(stored.type)
        if is_number and not stored.null_count:
            return stored.to_numpy()
        decoder = dataclasses.replace(self._decoder, types={})  # lists stay lists, to serve as keys
        values = [_decoded_or_none(decoder, field, value) for value in stored.to_pylist()]
        return np.array(values) if all(type(value) is int for value in values) else values

    def _item(self, stored: dict[str, Any]) -> Any:
        item = self._nulls | stored
        for field in self._decoder.changed_fields:
            if field in stored:
                item[field] = self._decoder(field, stored[field])
        return self._transform(item) if self._transform else item

    def _mapped(self, make: Callable[[dict[str, Any]], Any], indices: Indices) -> Iterator[Any]:
        """`make` of each example's stored values. An error names the example."""
        store = self._store
        for index, record in zip(indices.tolist(), store.records(indices), strict=True):
            stored: dict[str, Any] = {}
            try:
                yield make(stored := store.stored_values(record))
            except DamagedExampleError as error:
                raise DamagedExampleError(
                    printable(error.reason), store.describe(index, stored)
                ) from None
            except Exception as error:
                error.add_note(f"The example was {store.describe(index, stored)}.")
                raise

    def __repr__(self) -> str:
        shards = counted(len(self._store.names), "shard")
        return f"<ShardSet of {len(self):,} examples in {shards}: {listed(self.fields)}>"


def _decoded_or_none(decoder: Decoder, field: str, stored: Any) -> Any:
    try:
        return decoder(field, stored)
    except DamagedExampleError:
        return None


def load_shards(
    location: LocationLike | None,
    transform: Transform | None = None,
    *,
    splits: GivenSplits | None = None,
    image_size: int | tuple[int, int] | None = None,
    channels: int | None = None,
    raw: Collection[str] = (),
    data_rules: int | None = None,
) -> tuple[ShardSet, ShardSet | None]:
    """The training and validation examples in WebDataset tars, Parquet, Arrow or JSON Lines.

    `location` is a folder, a file, a glob or a brace pattern, on a disk, S3 or GCS. An item is a
    dict by extension or column, passed through `transform`. Images are uint8 C×H×W tensors, scaled
    and cropped if `image_size` is given. The fields in `raw` stay as they are stored. `splits`
    names the shards for "train" and "validation", where their own names do not say. Validation is
    None if no shard is for that. `data_rules` is as for `load_images`.
    """
    if not location:
        raise InputError("There are no shards to load. Add data=PATH.")
    if not (transform is None or callable(transform)):
        raise InputError(f"transform must be a function of an item, not {transform!r:.60}.")
    size, raw = height_and_width(image_size), [raw] if isinstance(raw, str) else raw
    checked_channels(channels)
    listing = Listing.of(location)
    notes: list[str] = []
    rules = rules_for(data_rules, is_streamed=True)
    stores = open_stores(listing, checked_splits(splits), notes, rules)
    if unknown := [field for field in raw if field not in stores[0].kinds]:
        raise InputError(f"raw names {listed(unknown)}. The shards have {listed(stores[0].kinds)}.")

    types = _column_types(stores, raw) if rules.converts_values else {}

    def opened(store: ShardStore) -> ShardSet:
        kinds = {field: kind for field, kind in store.kinds.items() if field not in raw}
        decoder = Decoder(kinds, size, channels, rules.converts_values, types)
        return ShardSet(store, decoder, transform)

    train, *validation = map(opened, stores)
    counts = [
        f"{len(s):,} in {counted(len(s._store.names), 'shard')}" for s in (train, *validation)
    ]
    validates = f"{counts[1]} for validation" if validation else "none for validation"
    summary = f"Examples in {listing}: {counts[0]} for training, {validates}, with "
    announce(
        f"{summary}{listed(train.fields, 12)}.",
        notes + uneven_fields(stores[0], train.fields),
    )
    return train, validation[0] if validation else None


def _column_types(stores: list[ShardStore], raw: Collection[str]) -> dict[str, ColumnType]:
    """One for each column, in both splits. It is None for those that stay as they are stored."""
    types: dict[str, ColumnType] = {}
    for field in dict.fromkeys(field for store in stores for field in store.types):
        types[field] = None
        if field in raw or stores[0].is_precomputed:  # its tensors come back with their dtypes
            continue
        own = {name: kind for s in stores for name, kind in s.types.get(field, {}).items()}
        types[field] = common_type(own.values())
        disagree = item_type(types[field]) == MIXED and MIXED not in map(item_type, own.values())
        is_file = any(store.kinds.get(field, PLAIN) != PLAIN for store in stores)
        advice = f"Store it alike, or take it as it is with load_shards(raw=[{field!r}])."
        if disagree and not is_file:
            named = {type_name(kind): name for name, kind in own.items() if kind is not None}
            found = listed([f"as {kind} in {name}" for kind, name in named.items()])
            raise InputError(printable_lines(f"The column {field!r} is stored {found}. {advice}"))
        if len({dict(n).get(field) for store in stores for n in store.class_names} - {None}) > 1:
            raise InputError(f"The shards name different classes in {field!r}. {advice}")
    return types


def split_shards(
    listing: Listing, names: list[str], splits: Splits | None, notes: list[str], rules: Rules
) -> list[list[str]]:
    """The names for training and, if there are any, those for validation."""
    root = listing.folder.location.without_query()
    splitter = Splitter(root, splits, rules, notes, listing.chosen)
    splitter.check_formats(names, listing.stamps)
    groups = splitter.split(names)
    rules.note_other_splits(splitter.had_other_splits)
    if is_parquet(names[0]) or is_arrow(names[0]):
        has_partitions = rules.converts_values and partitions_of(names)
        plain = map(without_partitions, groups[0]) if has_partitions else groups[0]
        splitter.check_folders(plain, are_chosen=bool(listing.pattern))
    return groups


def open_stores(
    listing: Listing, splits: Splits | None, notes: list[str], rules: Rules
) -> list[ShardStore]:
    """The training shards and, if there are any, the validation shards."""
    root, names = listing.folder.location.without_query(), listing.shard_names()
    is_precomputed = require_finished(listing.folder, names)
    groups = split_shards(listing, names, splits, notes, rules)
    partitions = partitions_of(names) if rules.converts_values and not is_tar(names[0]) else {}
    stamps = [{name: listing.stamps[name] for name in group} for group in groups]
    stores = [ShardStore(listing.folder, own, rules, partitions, is_precomputed) for own in stamps]
    for store in stores:
        if not store.size:
            raise InputError(f"There are no examples in {listed(store.names)} of {root}.")
    if rules.refuses_doubt and not splits and stores[0].types.get("split"):
        with contextlib.suppress(pyarrow.ArrowNotImplementedError):  # it holds lists or the like
            refuse_mixed_rows(root, stores[0].column("split").unique().to_pylist())
    return stores


def uneven_fields(store: ShardStore, fields: Sequence[str]) -> list[str]:
    counts = [(field, store.field_counts[field]) for field in fields]
    uneven = [f"{count:,} have {field}" for field, count in counts if count < store.size]
    return [f"Of the {store.size:,} training examples, only {listed(uneven)}."] if uneven else []


@contextlib.contextmanager
def unannounced() -> Iterator[None]:
    """For a look at data that the run itself will load, and announce, again."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def announce(summary: str, notes: Sequence[str]) -> None:
    """Say what was understood. File names may hold terminal escape codes."""
    if _is_quiet.get() or (dist.is_initialized() and dist.get_rank()):  # all load the same data
        return
    for line in (summary, *(f"Warning: {note}" for note in notes)):
        print(printable_lines(line), file=sys.stderr, flush=True)
