"""Arranging sampled images in one picture."""

import io
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from unbroken.settings import limits

Pixels = NDArray[np.uint8]  # H×W×C

_LEGIBLE_HEIGHT = 32  # smaller images are enlarged in grids
_GAP = 2
_BACKGROUND = 64
_CAPTION_WIDTH = 128  # the least, in pixels
_CAPTION_LINES = 4
_MARGIN = 6


def as_png(image: Pixels) -> bytes:
    from PIL import Image

    picture = io.BytesIO()
    Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image).save(picture, "PNG")
    return picture.getvalue()


def check_grid(image: Pixels, count: int, subject: str, zoom: int | None = None) -> None:
    """Refuse a grid of `count` images like this one. That is known before they are drawn."""
    height, width, _ = image.shape
    zoom = zoom or _legible_zoom(image)
    limits.GRID_PIXELS.check(count * height * width * zoom**2, subject)


def _legible_zoom(image: Pixels) -> int:
    return math.ceil(_LEGIBLE_HEIGHT / len(image))


def grid(images: Sequence[Pixels], classes: int = 1) -> Pixels:
    """A squarish grid. If the images cycle through a few `classes`, each column has one class."""
    count, side = len(images), math.ceil(math.sqrt(len(images)))
    columns = side if classes > max(side, 16) else min(count, math.ceil(side / classes) * classes)
    return _tile(images, columns, _legible_zoom(images[0]))


def captioned_grid(images: Sequence[Pixels], captions: Sequence[str]) -> Pixels:
    """A small grid for each distinct caption, with the caption above it."""
    import matplotlib
    from PIL import Image, ImageDraw, ImageFont

    groups = _grouped(captions)
    columns = math.ceil(math.sqrt(max(len(own) for _, own in groups)))
    zoom = max(_legible_zoom(images[0]), math.ceil(_CAPTION_WIDTH / (columns * images[0].shape[1])))
    check_grid(images[0], len(images), "The grid with its captions", zoom)
    blocks = [_tile([images[index] for index in own], columns, zoom) for _, own in groups]
    height, width, channels = max(block.shape for block in blocks)

    # Pillow's own font lacks accents, and its other layout engine depends on system libraries.
    file, size = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), max(12, width // 28)
    font = ImageFont.truetype(file, size, layout_engine=ImageFont.Layout.BASIC)
    wrapped = [_wrap(text, lambda line: font.getlength(line) <= width - _GAP) for text, _ in groups]
    line_height = size * 5 // 4
    top = _MARGIN + max(map(len, wrapped)) * line_height

    cards = np.full((len(blocks), top + height, width + _MARGIN, channels), _BACKGROUND, np.uint8)
    for card, block, lines in zip(cards, blocks, wrapped, strict=True):
        heading = Image.new("L", (width, top), _BACKGROUND)
        for number, line in enumerate(lines, -len(lines)):
            ImageDraw.Draw(heading).text((_GAP, top + number * line_height), line, 255, font)
        card[:top, :width] = np.asarray(heading)[..., None]
        card[:top, :, 3:] = 255  # opaque, where there is an alpha channel
        card[top : top + len(block), :width] = block
    return _tile(list(cards), math.ceil(math.sqrt(len(cards))))


def _grouped(captions: Sequence[str]) -> list[tuple[str, list[int]]]:
    """The images of each caption. All blocks have one size, so a frequent caption gets several."""
    groups: dict[str, list[int]] = {}
    for index, caption in enumerate(captions):
        groups.setdefault(caption, []).append(index)
    size = math.ceil(len(captions) / len(groups))
    return [
        (caption, own[start : start + size])
        for caption, own in groups.items()
        for start in range(0, len(own), size)
    ]


def _tile(tiles: Sequence[Pixels], columns: int, zoom: int = 1) -> Pixels:
    count, (height, width, channels) = len(tiles), tiles[0].shape
    height, width = height * zoom, width * zoom
    down, across = height + _GAP, width + _GAP
    shape = (math.ceil(count / columns) * down + _GAP, columns * across + _GAP, channels)
    picture = np.full(shape, _BACKGROUND, np.uint8)
    for index, tile in enumerate(tiles):
        top, left = index // columns * down + _GAP, index % columns * across + _GAP
        picture[top : top + height, left : left + width] = tile.repeat(zoom, 0).repeat(zoom, 1)
    return picture


def _wrap(text: str, fits: Callable[[str], bool]) -> list[str]:
    """Break at spaces where there are any. What is too long ends in an ellipsis."""
    lines: list[str] = []
    rest = " ".join(text.split())
    while rest and len(lines) < _CAPTION_LINES:
        end = next((n for n in range(1, len(rest)) if not fits(rest[: n + 1])), len(rest))
        if end < len(rest) and " " in rest[: end + 1]:
            end = rest.rindex(" ", 0, end + 1)
        lines.append(rest[:end])
        rest = rest[end:].lstrip()
    return [*lines[:-1], lines[-1][:-1] + "…"] if rest else lines
