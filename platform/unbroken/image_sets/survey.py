"""Choosing what the caller left open, by a look at every image."""

import collections
import math

import numpy as np

from unbroken.errors import InputError
from unbroken.image_sets.files import Files
from unbroken.image_sets.passes import each_example
from unbroken.image_sets.pixels import Span, Target, look_at
from unbroken.image_sets.source import Part

_LONGEST_UNASKED_SIDE = 256  # photos at full size would fill the disk, and no model takes them
_OVERSHOOT = 0.1  # of white; bicubic scaling leaves some


def choose_target(
    files: Files, part: Part, size: tuple[int, int] | None, channels: int | None
) -> Target:
    first = next(part.examples()).image
    if size and channels and not (isinstance(first, np.ndarray) and first.dtype != np.uint8):
        return Target((channels, *size), None)
    sizes: collections.Counter[tuple[int, int]] = collections.Counter()
    has_colour, least, greatest = False, math.inf, -math.inf
    for look in each_example(part, look_at, "Checking images"):
        sizes[look.size] += 1
        has_colour |= look.has_colour
        if look.span:
            least, greatest = min(least, look.span[0]), max(greatest, look.span[1])
        if size and has_colour and not isinstance(first, np.ndarray):
            break  # nothing is left to find out
    shape = (channels or (3 if has_colour else 1), *(size or _commonest(files, sizes)))
    return Target(shape, _black_and_white(files, least, greatest) if least <= greatest else None)


def _commonest(files: Files, sizes: collections.Counter[tuple[int, int]]) -> tuple[int, int]:
    height, width = min(sizes, key=lambda size: (-sizes[size], math.prod(size), size))
    if max(height, width) > _LONGEST_UNASKED_SIDE:
        raise InputError(
            f"The images in {files.root} are large, such as {height}×{width}. "
            "Say what size to train at, as in image_size=64."
        )
    if len(sizes) > 1:
        files.notes.append(
            f"The images in {files.root} have {len(sizes):,} sizes. All are scaled and cropped to "
            f"the commonest, {height}×{width}; image_size chooses another."
        )
    return height, width


def _black_and_white(files: Files, least: float, greatest: float) -> Span:
    found = f"The pixels in {files.root} run from {least:g} to {greatest:g}"
    for black, white in ((0, 1), (-1, 1), (0, 255)):
        if black - _OVERSHOOT * white <= least and greatest <= white + _OVERSHOOT * white:
            files.notes.append(f"{found}, so {black} is taken for black and {white} for white.")
            return black, white
    raise InputError(f"{found}. Store them as uint8, or scale them to [0, 1] or [-1, 1].")
