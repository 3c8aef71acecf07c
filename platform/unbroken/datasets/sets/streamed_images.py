"""Images that are streamed from shards, and decoded each time that they are read."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow.compute
import torch
from torch import Tensor

from unbroken.datasets.order import Indices
from unbroken.datasets.order.arrangement import checked_indices, digest
from unbroken.datasets.order.windows import InBlocks
from unbroken.datasets.rules import Rules
from unbroken.datasets.sets.decoding import most_common_size
from unbroken.datasets.sets.image_set import FoundImages, ImageSet
from unbroken.datasets.sets.shards import ShardSet, open_stores, uneven_fields
from unbroken.datasets.sources.captions import caption_column, plain_caption
from unbroken.datasets.sources.examples import ImageOptions, validation_without_targets
from unbroken.datasets.sources.fields import CLASS, IMAGE, JSON, KEY, TEXT, Decoder
from unbroken.datasets.sources.formats import img2dataset
from unbroken.datasets.sources.formats.parquet_images import IMAGE_NAMES, choose_target
from unbroken.datasets.sources.hold_out import held_out_rows
from unbroken.datasets.sources.labels import LABEL_ADVICE, MAX_CLASSES, Classes, plain_label
from unbroken.datasets.sources.listing import Listing, is_tar
from unbroken.datasets.sources.pixels import Shape
from unbroken.datasets.sources.shard_store import ShardStore
from unbroken.datasets.sources.split_names import by_name, splits_line
from unbroken.datasets.sources.targets import Target, nested_target
from unbroken.errors import DamagedExampleError, InputError
from unbroken.wording import counted, listed

# For the size and colour, where they are not given. Stored runs depend on both numbers.
_INSPECTED_BLOCKS, _INSPECTED_IN_A_BLOCK = 8, 8


@dataclasses.dataclass(frozen=True)
class _Pairing:
    """Makes (image, label or caption) of an example's stored values."""

    decoder: Decoder
    images: tuple[str, ...]  # an example has one of these fields, as in a mix of .jpg and .png
    target: Target
    classes: Classes | None  # None for captions
    rules: Rules
    absent: str | None = None  # the caption of an example that has none, if that is no damage

    def __call__(self, stored: dict[str, Any]) -> tuple[Tensor, Any]:
        target = self.label_or_caption(stored)
        return self.image(stored), target if self.classes is None else torch.tensor(target)

    def image(self, stored: dict[str, Any]) -> Tensor:
        if (field := next((n for n in self.images if stored.get(n) is not None), None)) is None:
            raise DamagedExampleError("it has no image")
        return self.decoder(field, stored[field])

    def label_or_caption(self, stored: dict[str, Any]) -> Any:
        if self.classes is None:
            if not isinstance(caption := plain_caption(self._target(stored)), str):
                raise DamagedExampleError(f"its caption is {caption!r:.60}, and not text")
            return caption
        if self.target.column is None:
            return 0
        value = self._target(stored)
        value = value.tolist() if isinstance(value, Tensor) else value  # one-hot
        number = self.classes.number_of(plain_label(value, self.rules.normalizes_labels))
        if number is None:
            raise DamagedExampleError(f"its label is {value!r:.60}, which is none of the classes")
        return number

    def _target(self, stored: dict[str, Any]) -> Any:
        field = self.target.column or ""
        value = self.target.inside(self.decoder(field, stored.get(field)))
        if value is None and self.absent is None:
            raise DamagedExampleError(f"it has no {self.target}")
        return self.absent if value is None else value


class StreamedImages(ShardSet, ImageSet):
    def __init__(
        self, store: ShardStore, pairing: _Pairing, only: Indices | None, without: Indices | None
    ) -> None:
        """It has `only` those rows of the store, or else all but those in `without`."""
        super().__init__(store, pairing.decoder, None)
        decoder, self._pairing, self._only = pairing.decoder, pairing, only
        assert decoder.channels
        assert decoder.image_size
        self.shape = decoder.channels, *decoder.image_size
        self.classes = pairing.classes.names if pairing.classes else ()
        self._is_captioned = pairing.classes is None
        target = pairing.target.column and str(pairing.target)
        self.fingerprint = digest(self.fingerprint, target, self.classes, only, without)
        # For each row that is left out, the number of rows before it that are not.
        self._gaps = None if without is None else without - np.arange(len(without))
        counts = store.counts
        if (held := without if only is None else only) is not None:
            taken = np.bincount(counts.cumsum().searchsorted(held, "right"), minlength=len(counts))
            counts = counts - taken if only is None else taken
        self._arrangement = InBlocks(counts, store.block, self.fingerprint)

    def _captions(self) -> Sequence[str]:
        return _Captions(self)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return list(self._mapped(self._pairing, self._stored(indices)))

    def column(self, field: str) -> Any:
        values, rows = super().column(field), self._stored(range(len(self)))
        return values[rows] if isinstance(values, np.ndarray) else [values[row] for row in rows]

    def _stored(self, indices: Sequence[int]) -> Indices:
        own = checked_indices(indices, len(self), "ImageSet")
        if self._only is not None:
            return self._only[own]
        return own if self._gaps is None else own + self._gaps.searchsorted(own, "right")

    __repr__ = ImageSet.__repr__


class _Captions(Sequence[str]):
    """Read only when they are indexed. One that is missing or damaged is empty."""

    def __init__(self, images: StreamedImages) -> None:
        self._images = images

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return self._read([index])[0]
        return self._read(range(len(self))[index])

    def _read(self, indices: Sequence[int]) -> list[str]:
        store, pairing = self._images._store, self._images._pairing
        captions = []
        for record in store.records(self._images._stored(indices)):
            try:
                captions.append(pairing.label_or_caption(store.stored_values(record)))
            except DamagedExampleError:
                captions.append("")
        return captions


def stream_images(listing: Listing, options: ImageOptions, rules: Rules) -> FoundImages:
    notes: list[str] = []
    if options.pixel_range:
        raise InputError(
            f"{listing} is streamed, and pixel_range is for data that is decoded. "
            "Scale the values in a transform of load_shards."
        )
    if not listing.pattern:
        img2dataset.check_finished(str(listing), listing.stamps, rules, notes)
    train, *own = stores = open_stores(listing, options.splits, notes, rules)
    where = listing.folder.show(train.names[0])
    kinds = {field: kind for store in (*own, train) for field, kind in store.kinds.items()}
    images = _image_fields(kinds, where)
    target = _choose_target(train, images[0], options, where, rules, notes)
    is_download = not is_tar(where) and img2dataset.has_failed_rows(kinds, images[0], rules)
    kept = {
        store: img2dataset.fetched(store.column(img2dataset.STATUS)) if is_download else None
        for store in stores
    }
    classes = None if options.captions else _classes(kept, target, rules, where)
    absent = "" if is_download and options.captions else None  # as in the download's other forms
    pairing = _Pairing(Decoder(kinds), images, target, classes, rules, absent)
    channels, height, width = _shape(train, pairing, options, str(listing), notes)
    pairing = dataclasses.replace(pairing, decoder=Decoder(kinds, (height, width), channels))
    if rules.refuses_doubt and is_tar(where) and not options.splits:
        _refuse_splits_inside(train, str(listing))
    if own and target.column and not _has_targets(own[0], pairing):
        notes.append(validation_without_targets(str(listing), options))
        own = []
    origins = [f"streamed from {counted(len(store.names), 'shard')}" for store in (train, *own)]
    notes += uneven_fields(train, [target.column] if target.column else [])
    if (count := sum(train.field_counts.get(field, 0) for field in pairing.images)) < train.size:
        notes.append(
            f"Of the {train.size:,} training examples, only {count:,} have {listed(pairing.images)}"
            ". A file's extension starts at the first dot of its name."
        )
    if options.labels is True and not target.column and is_tar(where):
        notes.append(
            f"The examples in {listing} have no .cls file, so they have no classes. The names of "
            "shards and of folders in them are not read as labels. labels=false confirms that."
        )
    failed = {s: None if rows is None else np.flatnonzero(~rows) for s, rows in kept.items()}
    if own or not len(held := _held_out(train, kept[train], rules)):
        sets = [StreamedImages(store, pairing, None, failed[store]) for store in (train, *own)]
        return FoundImages(sets, origins, notes)
    without = held if (others := failed[train]) is None else np.union1d(held, others)
    sets = [StreamedImages(train, pairing, *rows) for rows in ((None, without), (held, None))]
    return FoundImages(sets, [*origins, "held out"], notes)


def _held_out(store: ShardStore, kept: Indices | None, rules: Rules) -> Indices:
    """`kept` says of each row whether it is an example at all. None means that all are."""
    if kept is None:
        return held_out_rows(store.size, store.layout, rules)
    if not len(rows := np.flatnonzero(kept)):
        raise InputError(f"Every download in {listed(store.names)} has failed.")
    counts = np.diff(rows.searchsorted(np.append(0, store.counts.cumsum())))
    return rows[held_out_rows(len(rows), store.layout._replace(counts=counts), rules)]


def _image_fields(kinds: dict[str, str], where: str) -> tuple[str, ...]:
    found = [field for field, kind in kinds.items() if kind == IMAGE]
    if is_tar(where):  # a.jpg comes before a.mask.png
        plain = [field for field in found if "." not in field]
        if plain:
            return tuple(sorted(plain))
    found = [field for field in found if field.lower() in IMAGE_NAMES] or found
    if len(found) != 1:
        problem = f"has images in {listed(found)}" if found else "has no image files"
        raise InputError(
            f"{where} {problem}. Its fields are {listed(kinds)}. A recipe can choose among them "
            "with load_shards, and flow takes latents with latent_column=NAME."
        )
    return tuple(found)


def _choose_target(
    store: ShardStore, image: str, options: ImageOptions, where: str, rules: Rules, notes: list[str]
) -> Target:
    # In a tar, only these can hold others. A table's column may be a struct, or JSON as text.
    holders = [f for f, k in store.kinds.items() if (k == JSON if is_tar(where) else k != IMAGE)]

    def sample() -> Iterator[dict[str, Any]]:
        for stored in _inspected(store) if holders else ():
            with contextlib.suppress(DamagedExampleError):
                yield {field: Decoder(store.kinds)(field, stored.get(field)) for field in holders}

    if not is_tar(where):
        schema = store.schema()
        return choose_target(schema, store.kinds, image, sample, options, where, rules, notes)
    labels, kinds = options.labels, (TEXT,) if options.captions else (CLASS, TEXT)
    fields = [field for field, kind in store.kinds.items() if kind in kinds]
    fields = [field for field in fields if field == "cls" or labels is not True]
    if nested := nested_target(fields, sample, options, where, rules):
        return nested
    if options.captions:
        return Target(caption_column(fields, options.captions, where, rules, notes))
    if not isinstance(labels, str):
        return Target("cls" if labels and fields else None)
    if labels not in fields:
        raise InputError(f"{where} has no labels in {labels!r}. It has {listed(store.kinds)}.")
    return Target(labels)


def _classes(
    kept: dict[ShardStore, Indices | None], target: Target, rules: Rules, where: str
) -> Classes:
    field = target.column
    labelled = [store for store in kept if field in store.kinds]
    if len({dict(named).get(str(field)) for own in labelled for named in own.class_names}) > 1:
        raise InputError(f"{where} names other classes in {field} than another shard. Remove one.")
    if field is None or target.class_names:
        return Classes(names=target.class_names)
    if field == "cls" and is_tar(where):  # the index has noted it, which spares a pass
        labels: list[Any] = [store.largest_cls for store in labelled]
    else:
        found = (value for store in labelled for value in _distinct(store, kept[store], target))
        labels = [plain_label(value, rules.normalizes_labels) for value in found]
    types = set(map(type, labels))
    if types != {str} and not (types == {int} and 0 <= max(labels) < MAX_CLASSES):
        raise InputError(
            f"The labels in {target} of {where} are neither text, one-hot nor whole numbers from 0 "
            f"to {MAX_CLASSES - 1:,}. {LABEL_ADVICE}"
        )
    return Classes(set(labels))


def _distinct(store: ShardStore, kept: Indices | None, target: Target) -> list[Any]:
    field, decoder, values = str(target.column), Decoder(store.kinds), {}
    column = store.column(field) if kept is None else store.column(field).filter(kept)
    if not pyarrow.types.is_nested(column.type):  # Arrow cannot compare lists
        column = pyarrow.compute.unique(column)
    for stored in column.drop_null():
        with contextlib.suppress(DamagedExampleError):  # it is named when training comes to it
            if (value := target.inside(decoder(field, stored.as_py()))) is not None:
                values[repr(value)] = value
    return list(values.values())


def _inspected(store: ShardStore) -> list[dict[str, Any]]:
    """The stored values of a few examples from all over the shards."""
    starts = store.counts.cumsum() - store.counts
    blocks = np.unique(np.linspace(0, len(starts) - 1, _INSPECTED_BLOCKS).astype(np.int64))
    rows = [starts[b] + np.arange(min(store.counts[b], _INSPECTED_IN_A_BLOCK)) for b in blocks]
    found = []
    for record in store.records(np.concatenate(rows)):
        with contextlib.suppress(DamagedExampleError):
            found.append(store.stored_values(record))
    return found


def _refuse_splits_inside(store: ShardStore, root: str) -> None:
    """As in archives of folders called train and test, which were taken for shards."""
    keys = [stored[KEY].rpartition("/")[0] + "/image" for stored in _inspected(store)]
    with contextlib.suppress(InputError):  # keys that raise a doubt are refused below
        if not keys or len(by_name(root, keys, are_images=True)) == 1:
            return
    raise InputError(
        f"The tars in {root} hold several splits inside them. Unpack them, and give that folder. "
        f"To train on all of it, give {splits_line(['**'])}."
    )


def _has_targets(store: ShardStore, pairing: _Pairing) -> bool:
    """Hugging Face writes -1 for the secret labels of a test split."""
    for stored in _inspected(store):
        with contextlib.suppress(DamagedExampleError):
            pairing.label_or_caption(stored)
            return True
    return False


def _shape(
    store: ShardStore, pairing: _Pairing, options: ImageOptions, root: str, notes: list[str]
) -> Shape:
    if options.size and options.channels:
        return options.channels, *options.size
    shapes: list[torch.Size] = []
    for stored in _inspected(store):
        with contextlib.suppress(DamagedExampleError):
            shapes.append(pairing.image(stored).shape)
    if not shapes:
        raise InputError(f"None of the first images in {root} can be decoded.")
    sizes = collections.Counter((height, width) for _, height, width in shapes)
    size = options.size or most_common_size(root, sizes, notes)
    return options.channels or max(shape[0] for shape in shapes), *size
