"""`unbroken.load_images`."""

import os
import re
import sys
from typing import Any

from unbroken.errors import InputError
from unbroken.image_sets.cache import cached
from unbroken.image_sets.decoding import Wanted
from unbroken.image_sets.image_set import ImageSet
from unbroken.image_sets.listing import Listing
from unbroken.image_sets.pixels import MOST_PIXELS
from unbroken.image_sets.splits import split_rows
from unbroken.storage import Location


def load_images(
    location: Location | None,
    *,
    image_size: int | tuple[int, int] | None = None,
    channels: int | None = None,
    labels: bool | str = True,
) -> tuple[ImageSet, ImageSet | None]:
    """The training and validation images at a path or URI, as `Recipe.datasets` returns them.

    `image_size` is a side, or (height, width); by default it is the commonest in the data.
    `channels` is 1 or 3; by default it is 1 if every image is grey. `labels` may be False, to
    ignore them, or the name of a Parquet column. Only a single image leaves none to validate on.
    """
    if location is None or not os.fspath(location):
        raise InputError("There are no images to load. Add data=PATH.")
    if channels not in (None, 1, 3):
        raise InputError(f"channels={channels!r}: it should be 1 for grey or 3 for colour.")
    wanted = Wanted(_height_and_width(image_size), channels, labels)
    try:
        decoded = cached(Listing.of(location), wanted)
    except InputError as error:
        raise InputError(_without_escapes(str(error))) from None
    index = decoded.index
    for note in index.notes:
        print(f"Warning: {_without_escapes(note)}", file=sys.stderr, flush=True)
    splits = zip(split_rows(index.count, index.own_validation), index.fingerprints, strict=True)
    train, validation = (ImageSet(decoded, rows, fingerprint) for rows, fingerprint in splits)
    return train, validation if len(validation) else None


def _without_escapes(message: str) -> str:
    """File names and labels must not steer the terminal."""
    return re.sub(r"[\0-\t\v-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], message)


def _height_and_width(size: Any) -> tuple[int, int] | None:
    match (size, size) if isinstance(size, int) else size:
        case None:
            return None
        case (int(height), int(width)) if height > 0 and 0 < height * width <= MOST_PIXELS:
            return height, width
    raise InputError(f"image_size={size!r}: it should be a side such as 32, or [height,width].")
