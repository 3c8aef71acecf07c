"""`unbroken.load_images`: decoding or streaming the images, and saying what was found."""

import math

from unbroken.datasets.rules import rules_for
from unbroken.datasets.sets.decoded_images import decode_images
from unbroken.datasets.sets.image_set import FoundImages, ImageSet
from unbroken.datasets.sets.shards import announce
from unbroken.datasets.sets.streamed_images import stream_images
from unbroken.datasets.sources.examples import ImageOptions
from unbroken.datasets.sources.formats.detection import streams_images
from unbroken.datasets.sources.listing import Listing
from unbroken.datasets.sources.pixels import checked_channels, height_and_width
from unbroken.datasets.sources.splits import GivenSplits, checked_splits
from unbroken.errors import InputError
from unbroken.storage.location import LocationLike
from unbroken.wording import listed, printable_lines


def load_images(
    location: LocationLike | None,
    *,
    image_size: int | tuple[int, int] | None = None,
    channels: int | None = None,
    labels: bool | str = True,
    captions: bool | str = False,
    splits: GivenSplits | None = None,
    pixel_range: tuple[float, float] | None = None,
    data_rules: int | None = None,
) -> tuple[ImageSet, ImageSet | None]:
    """The training and validation images at a path or URI, as `Recipe.datasets` returns them.

    `image_size` is a side, or (height, width); by default it is the commonest in the data.
    `channels` is 1 or 3; by default it is 1 if every image is grey. `labels` may be False, to
    ignore them, or the name of a column or of a key inside one, such as of each image's .json. With
    `captions`, which is True or such a name, each image comes with its text in place of a label.
    `splits` names the files or folders for "train" and "validation". Validation is None only for a
    set of one image. `pixel_range` has the stored values of black and white. `data_rules` is the
    setting of that name, by default that of the run whose recipe makes this call.

    Folders of tars, Arrow or partitioned Parquet are streamed, as are the shards that a pattern
    names. Other data is decoded once into the cache. Parquet holds out the same either way.
    """
    if not location:
        raise InputError("There are no images to load. Add data=PATH.")
    if captions and isinstance(labels, str):
        raise InputError(f"An image has a label or a caption. Remove labels={labels} or captions.")
    options = ImageOptions(
        height_and_width(image_size),
        checked_channels(channels),
        False if captions else labels,
        captions or False,
        checked_splits(splits),
        _checked_range(pixel_range),
    )
    try:
        listing = Listing.of(location)
        is_streamed = streams_images(listing, rules_for(data_rules, is_streamed=True))
        load = stream_images if is_streamed else decode_images
        found = load(listing, options, rules_for(data_rules, is_streamed))
    except InputError as error:  # file names and labels may hold terminal escape codes
        raise InputError(printable_lines(str(error))) from None
    train, *validation = found.sets
    summary = _summary(str(listing), found, bool(captions))
    announce(summary, found.notes)
    return train, validation[0] if validation else None


def _summary(root: str, found: FoundImages, is_captioned: bool) -> str:
    sets, purposes = found.sets, ("training", "validation")
    counts = [
        f"{len(images):,} for {purpose}{f' ({origin})' if origin else ''}"
        for images, purpose, origin in zip(sets, purposes, found.origins, strict=False)
    ]
    shape, classes = "×".join(map(str, sets[0].shape)), sets[0].classes
    targets = "captions" if is_captioned else "no classes"
    if classes:
        targets = f"{len(classes):,} {'classes' if classes[1:] else 'class'}: {listed(classes)}"
    return f"Images in {root}: {' and '.join(counts)}, {shape}, with {targets}."


def _checked_range(given: object) -> tuple[float, float] | None:
    match given:
        case None:
            return None
        case (int() | float() as black, int() | float() as white) if 0 < white - black < math.inf:
            return float(black), float(white)
    raise InputError(f"pixel_range={given!r:.60}: it should be [black,white], as in [0,4095].")
