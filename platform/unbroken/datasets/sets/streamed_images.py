"""`load_images` for shards, which are streamed where other images are decoded into one file."""

import collections
import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np
import pyarrow.compute
import torch
from torch import Tensor

from unbroken.datasets.cache.store import ShardStore
from unbroken.datasets.order import Indices, permute
from unbroken.datasets.order.arrangement import checked_indices, digest
from unbroken.datasets.order.windows import InBlocks
from unbroken.datasets.sets.decoding import DecodeOptions, most_common_size
from unbroken.datasets.sets.image_set import ImageSet
from unbroken.datasets.sets.shards import ShardSet, open_stores, uneven_fields
from unbroken.datasets.sources.captions import caption_column, cleaned
from unbroken.datasets.sources.examples import MAX_CLASSES, held_out_count, sorted_classes
from unbroken.datasets.sources.fields import CLASS, IMAGE, TEXT, Decoder
from unbroken.datasets.sources.formats import parquet
from unbroken.datasets.sources.formats.parquet_images import (
    class_names_in,
    label_column,
    text_columns,
)
from unbroken.datasets.sources.listing import ShardListing, is_tar
from unbroken.datasets.sources.pixels import Shape
from unbroken.errors import DamagedExampleError, InputError
from unbroken.wording import counted, listed

# Stored runs depend on these three numbers.
_INSPECTED_BLOCKS, _INSPECTED_IN_A_BLOCK = 8, 8  # for the size and colour, where not given
_HELD_OUT_BLOCKS = 64  # at least. A validation fetches each block that has a held-out example.


@dataclasses.dataclass(frozen=True)
class _Pairing:
    """Makes (image, label or caption) of an example's stored values."""

    decoder: Decoder
    images: tuple[str, ...]  # an example has one of these fields, as in a mix of .jpg and .png
    target: str | None
    classes: tuple[str, ...] | None  # None for captions
    numbers: dict[str, int]  # of the classes, if labels are text

    def __call__(self, stored: dict[str, Any]) -> tuple[Tensor, Any]:
        target = self.caption(stored) if self.classes is None else torch.tensor(self.label(stored))
        return self.image(stored), target

    def image(self, stored: dict[str, Any]) -> Tensor:
        if (field := next((n for n in self.images if stored.get(n) is not None), None)) is None:
            raise DamagedExampleError("it has no image")
        return self.decoder(field, stored[field])

    def label(self, stored: dict[str, Any]) -> int:
        if not self.classes:
            return 0
        value = self._target(stored)
        number = self.numbers.get(value) if isinstance(value, str) else value
        if not (_is_whole(number) and 0 <= number < len(self.classes)):
            raise DamagedExampleError(f"its label is {value!r:.60}, which is none of the classes")
        return int(number)

    def caption(self, stored: dict[str, Any]) -> str:
        value = self._target(stored)
        if not isinstance(value := value[0] if value and isinstance(value, list) else value, str):
            raise DamagedExampleError(f"its caption is {value!r:.60}, and not text")
        return cleaned(value)

    def _target(self, stored: dict[str, Any]) -> Any:
        if self.target is None or stored.get(self.target) is None:
            raise DamagedExampleError(f"it has no {self.target}")
        return self.decoder(self.target, stored[self.target])


class StreamedImages(ShardSet, ImageSet):
    def __init__(
        self, store: ShardStore, pairing: _Pairing, only: Indices | None, without: Indices | None
    ) -> None:
        """Where validation is held out of the same shards, `only` or `without` lists that."""
        super().__init__(store, pairing.decoder, None)
        decoder, self._pairing, self._only = pairing.decoder, pairing, only
        assert decoder.channels
        assert decoder.image_size
        self.shape, self.classes = (decoder.channels, *decoder.image_size), pairing.classes or ()
        self.fingerprint = digest(self.fingerprint, pairing.target, self.classes, only, without)
        self._gaps = None if without is None else without - np.arange(len(without))
        counts = store.counts
        if (held := without if only is None else only) is not None:
            taken = np.bincount(counts.cumsum().searchsorted(held, "right"), minlength=len(counts))
            counts = counts - taken if only is None else taken
        self._arrangement = InBlocks(counts, store.block, self.fingerprint)

    @property
    def captions(self) -> Sequence[str]:
        """Read as they are indexed. One that is missing or damaged is empty."""
        return _Captions(self) if self._pairing.classes is None else ()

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

    def __repr__(self) -> str:
        return ImageSet.__repr__(self)

    def _is_captioned(self) -> bool:
        return self._pairing.classes is None


class _Captions(Sequence[str]):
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
                captions.append(pairing.caption(store.stored_values(record)))
            except DamagedExampleError:
                captions.append("")
        return captions


def stream_images(
    listing: ShardListing, options: DecodeOptions
) -> tuple[list[ImageSet], list[str], list[str]]:
    """The training and validation images, where each was found, and warnings."""
    train, *own = open_stores(listing, options.splits)
    where, notes = listing.folder.show(train.names[0]), listing.notes
    target, classes, numbers = _target([train, *own], options, where, notes)
    kinds = {field: kind for store in (*own, train) for field, kind in store.kinds.items()}
    pairing = _Pairing(Decoder(kinds), _image_fields(kinds, where), target, classes, numbers)
    channels, *size = _shape(train, pairing, options, str(listing), notes)
    pairing = dataclasses.replace(pairing, decoder=Decoder(kinds, (size[0], size[1]), channels))
    if own and target and not _has_targets(own[0], pairing):
        wanted = "captions" if options.captions else "labels"
        notes.append(
            f"The validation or test split of {listing} has no {wanted}, so training images are "
            f"held out instead. {wanted}=false would use it."
        )
        own = []
    sources = [f"streamed from {counted(len(store.names), 'shard')}" for store in (train, *own)]
    notes += uneven_fields(train, [target] if target else [])
    if (count := sum(train.field_counts.get(field, 0) for field in pairing.images)) < train.size:
        notes.append(
            f"Of the {train.size:,} training examples, only {count:,} have {listed(pairing.images)}"
            ". A file's extension starts at the first dot of its name."
        )
    if options.labels is True and not target and is_tar(where):
        notes.append(
            f"The examples in {listing} have no .cls file, so they have no classes. The names of "
            "shards and of folders in them are not read as labels. labels=false confirms that."
        )
    if own or train.size == 1:
        return [StreamedImages(s, pairing, None, None) for s in (train, *own)], sources, notes
    held = _held_out(train.counts)
    sets: list[ImageSet] = [
        StreamedImages(train, pairing, *r) for r in ((None, held), (held, None))
    ]
    return sets, [*sources, "held out"], notes


def _image_fields(kinds: dict[str, str], where: str) -> tuple[str, ...]:
    found = [field for field, kind in kinds.items() if kind == IMAGE]
    if is_tar(where):  # a.jpg comes before a.mask.png
        plain = [field for field in found if "." not in field]
        if plain:
            return tuple(sorted(plain))
    found = [field for field in found if field.lower() in ("image", "img")] or found
    if len(found) != 1:
        problem = f"has images in {listed(found)}" if found else "has no image files"
        raise InputError(
            f"{where} {problem}. Its fields are {listed(kinds)}. A recipe can choose among them "
            "with load_shards, and flow takes latents with latent_column=NAME."
        )
    return tuple(found)


def _target(
    stores: list[ShardStore], options: DecodeOptions, where: str, notes: list[str]
) -> tuple[str | None, tuple[str, ...] | None, dict[str, int]]:
    """The field of the labels or captions, the classes, and each class's number if it is text."""
    store = stores[0]
    if is_tar(where):
        texts = [field for field, kind in store.kinds.items() if kind == TEXT]
        label, names = _label_file(store, options, where), []
    else:
        with store.index.opened(store.names[0]) as file:
            schema = parquet.opened(file).schema_arrow
        texts = text_columns(schema) + [f for f, kind in store.kinds.items() if kind == TEXT]
        label = label_column(schema, options.labels, _image_fields(store.kinds, where)[0], where)
        names = class_names_in(schema, label)
    if options.captions:
        return caption_column(notes, texts, options.captions, where), None, {}
    labelled = [own for own in stores if label in own.kinds]
    if len({dict(named).get(str(label)) for own in labelled for named in own.class_names}) > 1:
        raise InputError(f"{where} names other classes in {label} than another shard. Remove one.")
    if label is None or names:
        return label, tuple(names), {}
    if label == "cls" and is_tar(where):
        values: list[Any] = [own.largest_cls for own in labelled]
    else:
        values = list({value for own in labelled for value in _distinct(own, label)})
    if values and all(isinstance(value, str) for value in values):
        names = sorted_classes(values)
        return label, tuple(names), {name: number for number, name in enumerate(names)}
    if not values or not all(map(_is_whole, values)) or not 0 <= max(values) < MAX_CLASSES:
        raise InputError(
            f"The labels in {label} of {where} are neither text nor whole numbers from 0 to "
            f"{MAX_CLASSES - 1:,}. Mend the labels, or do without them: labels=false."
        )
    return label, tuple(map(str, range(int(max(values)) + 1))), {}


def _is_whole(value: Any) -> TypeGuard[float]:
    return isinstance(value, int) or (isinstance(value, float) and value.is_integer())


def _label_file(store: ShardStore, options: DecodeOptions, where: str) -> str | None:
    known = [field for field, kind in store.kinds.items() if kind in (CLASS, TEXT)]
    if isinstance(options.labels, str) and options.labels not in known:
        raise InputError(
            f"{where} has no labels in {options.labels!r}. It has {listed(store.kinds)}."
        )
    if options.labels is not True:
        return options.labels or None
    return "cls" if "cls" in known else None


def _distinct(store: ShardStore, field: str) -> list[Any]:
    decoder, values = Decoder(store.kinds), set()
    if pyarrow.types.is_nested((column := store.column(field)).type):
        return [None]  # which is no label
    for stored in pyarrow.compute.unique(column).drop_null().to_pylist():
        with contextlib.suppress(DamagedExampleError):  # it is named when training comes to it
            values.add(decoder(field, stored))
    return list(values)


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


def _has_targets(store: ShardStore, pairing: _Pairing) -> bool:
    """Hugging Face writes -1 for the secret labels of a test split."""
    for stored in _inspected(store):
        with contextlib.suppress(DamagedExampleError):
            pairing.caption(stored) if pairing.classes is None else pairing.label(stored)
            return True
    return False


def _shape(
    store: ShardStore, pairing: _Pairing, options: DecodeOptions, root: str, notes: list[str]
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


def _held_out(counts: Indices) -> Indices:
    """Random examples of a few random blocks, enough that at most half of those blocks goes."""
    wanted = held_out_count(int(counts.sum()))
    blocks = permute(np.arange(len(counts)), len(counts), seed=0, epoch=-1)
    enough = int(counts[blocks].cumsum().searchsorted(2 * wanted)) + 1
    blocks = blocks[: max(enough, _HELD_OUT_BLOCKS)]
    ends = counts[blocks].cumsum()
    places = permute(np.arange(wanted), int(ends[-1]), seed=0, epoch=-2)
    slots = ends.searchsorted(places, "right")
    return np.sort(counts.cumsum()[blocks[slots]] - ends[slots] + places)
