"""Clean-up of one image: upright, opaque, 8 bits, and in the wanted size and channels."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from unbroken.errors import InputError
from unbroken.image_sets.source import Example, Opener, reading

Shape = tuple[int, int, int]  # channels, height, width
Span = tuple[float, float]

MOST_PIXELS = 80_000_000
SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
)

_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")  # not EPS: it runs programs
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_QUARTER_TURNS = (5, 6, 7, 8)
_CHANNEL_COUNTS = (1, 3, 4)


class TooLargeError(InputError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} has more than {MOST_PIXELS:,} pixels. Shrink or remove it.")


class Look(NamedTuple):
    size: tuple[int, int]  # height and width, once upright
    has_colour: bool
    span: Span | None = None  # the least and greatest value, if they are not bytes


class Target(NamedTuple):
    shape: Shape
    black_and_white: Span | None  # in arrays that are not of bytes


def look_at(example: Example) -> Look:
    """What an image is like, from its header where that tells."""
    if isinstance(example.image, np.ndarray):
        array = _channels_last(example.image, example.name)
        span = None if array.dtype == np.uint8 else (float(array.min()), float(array.max()))
        if span and not np.isfinite(span).all():
            raise InputError(f"{example.name} holds NaN or infinity. Mend or remove it.")
        return Look((array.shape[0], array.shape[1]), array.shape[2] > 1, span)
    with _opened(example.image, example.name) as image:
        width, height = image.size
        if _orientation(image) in _QUARTER_TURNS:
            width, height = height, width
        return Look((height, width), _has_colour(image))


def clean(example: Example, target: Target) -> bytes:
    """The pixels, channels first."""
    if isinstance(example.image, np.ndarray):
        array = _as_bytes(_channels_last(example.image, example.name), target, example.name)
        if (ready := array.transpose(2, 0, 1)).shape == target.shape:
            return ready.tobytes()
        return _fit(Image.fromarray(array[..., 0] if len(ready) == 1 else array), target.shape)
    with _opened(example.image, example.name) as image:
        image.load()
        turn, plain = _UPRIGHT.get(_orientation(image)), _with_8_bits(image, example.name)
        return _fit(plain if turn is None else plain.transpose(turn), target.shape)


@contextlib.contextmanager
def _opened(opener: Opener, name: str) -> Iterator[Image.Image]:
    Image.init()
    with reading(name), opener() as file:
        try:
            image = Image.open(file, formats=[known for known in _FORMATS if known in Image.OPEN])
        except Image.DecompressionBombError:
            raise TooLargeError(name) from None
        except UnidentifiedImageError:
            raise OSError("it is not an image in a known format") from None
        if image.width * image.height > MOST_PIXELS:
            raise TooLargeError(name)
        # An MPO is a camera's JPEG, with a preview or a depth map after the photo.
        if getattr(image, "is_animated", False) and image.format != "MPO":
            raise InputError(f"{name} has several frames. Save the one that you want by itself.")
        yield image


def _orientation(image: Image.Image) -> int:
    """Cameras and editors write much faulty EXIF, and that does not spoil a photo."""
    if image.format == "PNG":
        image.load()  # its EXIF may follow its pixels, and damage to those must not be hidden
    if image.format != "TIFF":  # Pillow turns those itself
        with contextlib.suppress(Exception):
            return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _has_colour(image: Image.Image) -> bool:
    if image.mode not in ("P", "PA"):
        return Image.getmodebase(image.mode) != "L"
    palette = image.getpalette() or []
    return not palette[0::3] == palette[1::3] == palette[2::3]


def _with_8_bits(image: Image.Image, name: str) -> Image.Image:
    """Pillow would clip deeper values at 255."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise InputError(f"{name} has 32-bit pixels, of no known range. Save it with 8 or 16 bits.")
    return image


def _fit(image: Image.Image, shape: Shape) -> bytes:
    channels, height, width = shape
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != (mode := "L" if channels == 1 else "RGB"):  # or a whole photo is copied
        image = image.convert(mode)
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.LANCZOS)
    return b"".join(band.tobytes() for band in image.split())


def _channels_last(array: NDArray[Any], name: str) -> NDArray[Any]:
    if array.dtype.kind not in "biuf" or not array.size:
        raise InputError(f"{name} holds no pixels, but {array.size} of {array.dtype}. Remove it.")
    if array.ndim == 2:
        return array[..., None]
    if array.ndim == 3:
        is_first, is_last = array.shape[0] in _CHANNEL_COUNTS, array.shape[2] in _CHANNEL_COUNTS
        if is_first and is_last and array.shape[0] != array.shape[2]:  # images are mostly square
            is_first, is_last = array.shape[1] == array.shape[2], array.shape[0] == array.shape[1]
        if is_first != is_last:
            return array.transpose(1, 2, 0) if is_first else array
    raise InputError(
        f"Cannot tell the height, width and channels of {name}, whose shape is {array.shape}. "
        "Store each image as H×W, or with 1, 3 or 4 channels at just one end."
    )


def _as_bytes(array: NDArray[Any], target: Target, name: str) -> NDArray[np.uint8]:
    if array.dtype == np.uint8:
        return array
    if target.black_and_white is None:
        raise InputError(f"{name} is {array.dtype}, unlike the first image. Store all as uint8.")
    black, white = target.black_and_white
    scaled = (array.astype(np.float64) - black) * (255 / (white - black))
    return np.rint(scaled).clip(0, 255).astype(np.uint8)
