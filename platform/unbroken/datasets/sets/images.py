"""`unbroken.load_images`: decoding or streaming the images, and saying what was found."""

import itertools
import os
from collections.abc import Sequence

from unbroken.datasets.sets.decoded_images import CachedImages
from unbroken.datasets.sets.decoding import DecodeOptions
from unbroken.datasets.sets.image_set import ImageSet
from unbroken.datasets.sets.shards import announce
from unbroken.datasets.sets.streamed_images import stream_images
from unbroken.datasets.sources.examples import split_rows
from unbroken.datasets.sources.files import FileListing
from unbroken.datasets.sources.formats.detection import has_loose_data
from unbroken.datasets.sources.listing import ShardListing, is_tar, only_describes_tars
from unbroken.datasets.sources.pixels import checked_channels, height_and_width
from unbroken.datasets.sources.splits import GivenSplits, checked_splits
from unbroken.errors import InputError
from unbroken.storage.location import Location, LocationLike, is_pattern
from unbroken.wording import listed, printable_lines


def load_images(
    location: LocationLike | None,
    *,
    image_size: int | tuple[int, int] | None = None,
    channels: int | None = None,
    labels: bool | str = True,
    captions: bool | str = False,
    splits: GivenSplits | None = None,
) -> tuple[ImageSet, ImageSet | None]:
    """The training and validation images at a path or URI, as `Recipe.datasets` returns them.

    `image_size` is a side, or (height, width); by default it is the commonest in the data.
    `channels` is 1 or 3; by default it is 1 if every image is grey. `labels` may be False, to
    ignore them, or the name of a Parquet column. With `captions`, which is True or the name of a
    column, each image comes with its text in place of a label. `splits` names the files or folders
    for "train" and "validation". Validation is None only for a set of one image.

    A folder of tar shards is streamed, and so are the shards that a pattern names.
    """
    if location is None or not os.fspath(location):
        raise InputError("There are no images to load. Add data=PATH.")
    if captions and isinstance(labels, str):
        raise InputError(f"An image has a label or a caption. Remove labels={labels} or captions.")
    options = DecodeOptions(
        height_and_width(image_size),
        checked_channels(channels),
        False if captions else labels,
        captions or False,
        checked_splits(splits),
    )
    try:
        listing = _listing(location)
        load = stream_images if isinstance(listing, ShardListing) else _decode_images
        sets, sources, notes = load(listing, options)  # type: ignore[arg-type]
    except InputError as error:  # file names and labels may hold terminal escape codes
        raise InputError(printable_lines(str(error))) from None
    train, *validation = sets
    summary = _summary(str(listing), sets, sources, bool(captions))
    announce(summary, [*notes, *_doubt_of_classes(str(listing), train.classes)])
    return train, validation[0] if validation else None


def _listing(location: LocationLike) -> FileListing | ShardListing:
    try:
        files = FileListing.of(location)
    except InputError:
        if not is_pattern(Location.parse(location).address):
            raise
        return ShardListing.of(location)
    names = list(files.stamps)
    if sum(map(is_tar, names)) > 1 and only_describes_tars(names) and not has_loose_data(names):
        return ShardListing.among(files.folder, files.stamps)
    return files


def _decode_images(
    listing: FileListing, options: DecodeOptions
) -> tuple[list[ImageSet], list[str], list[str]]:
    """The sets, where each was found, and warnings."""
    cache = CachedImages(listing, options)
    index = cache.index
    splits = zip(split_rows(index.count, index.own_validation), index.fingerprints, strict=True)
    sets = [ImageSet(cache, rows, fingerprint) for rows, fingerprint in splits if len(rows)]
    sources = [f"from {source}" for source in index.sources or ()] or ["", ""]
    return sets, sources if index.own_validation else [sources[0], "held out"], index.notes


def _summary(root: str, sets: list[ImageSet], sources: list[str], is_captioned: bool) -> str:
    counts = [
        f"{len(images):,} for {purpose}{f' ({source})' if source else ''}"
        for images, purpose, source in zip(sets, ("training", "validation"), sources, strict=False)
    ]
    shape, classes = "×".join(map(str, sets[0].shape)), sets[0].classes
    targets = "captions" if is_captioned else "no classes"
    if classes:
        targets = f"{len(classes):,} {'classes' if classes[1:] else 'class'}: {listed(classes)}"
    return f"Images in {root}: {' and '.join(counts)}, {shape}, with {targets}."


def _doubt_of_classes(root: str, classes: Sequence[str]) -> list[str]:
    """Large sets are filed in folders such as 00000, 01000 and 02000, or 00000, 00001 and 00002."""
    if len(classes) < 2 or not all(name.isdecimal() and len(name) < 20 for name in classes):
        return []
    steps = {int(b) - int(a) for a, b in itertools.pairwise(classes)}
    if not (all(step % 100 == 0 for step in steps) or (len(classes[0]) > 3 and steps == {1})):
        return []
    return [
        f"The classes in {root} are {listed(classes)}, which may only be folders that the images "
        "were filed in. If so, set labels=false."
    ]
