"""Converting one image: upright, opaque, 8 bits deep, and in the target's size and channels."""

import contextlib
import functools
import io
import itertools
import re
import struct
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, ImageSequence, UnidentifiedImageError
from torch import Tensor

from unbroken.datasets.sources.examples import Example
from unbroken.datasets.sources.files import FileOpener, reading
from unbroken.errors import InputError
from unbroken.settings import limits

Shape = tuple[int, int, int]  # channels, height, width
Size = tuple[int, int]  # height, width
ValueRange = tuple[float, float]

MAX_PIXELS = limits.IMAGE_PIXELS.most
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
_METADATA = re.compile("exif|xmp", re.IGNORECASE)  # in the keys under which Pillow finds a turn
_QUARTER_TURNS = (5, 6, 7, 8)
_CHANNEL_COUNTS = (1, 3, 4)
_SUBFILE_TYPE, _REDUCED = 254, 1  # the TIFF tag, and its bit for a smaller copy of another page
_JPEG_START, _JPEG_SCAN = b"\xff\xd8", 0xFFDA
_JPEG_FRAMES = (0xFFC0, 0xFFC2)  # baseline and progressive
_JPEG_HEADERS = (*_JPEG_FRAMES, 0xFFC4, 0xFFDB, 0xFFDD, 0xFFE0, 0xFFFE)  # tables, JFIF, comments


class TooLargeError(InputError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} has more than {MAX_PIXELS:,} pixels. Shrink or remove it.")


def check_values(count: int, where: str) -> None:
    """For an array or a table, whose header says how many values each image has."""
    if count > MAX_PIXELS * max(_CHANNEL_COUNTS):
        raise TooLargeError(f"Each image in {where}")


class ImageInfo(NamedTuple):
    size: Size  # once upright
    has_colour: bool
    value_range: ValueRange | None = None  # for arrays that are not uint8


class TargetFormat(NamedTuple):
    shape: Shape
    black_and_white: ValueRange | None  # the values of black and white in arrays that are not uint8


def inspect_image(example: Example) -> ImageInfo:
    """The size and colour of an image, from its header alone where the format allows."""
    if isinstance(example.image, np.ndarray):
        array = _channels_last(example.image, example.name)
        value_range = None if array.dtype == np.uint8 else (float(array.min()), float(array.max()))
        if value_range and not np.isfinite(value_range).all():
            raise InputError(f"{example.name} holds NaN or infinity. Mend or remove it.")
        return ImageInfo((array.shape[0], array.shape[1]), array.shape[2] > 1, value_range)
    with _opened(example.image, example.name) as image:
        width, height = image.size
        if _orientation(image) in _QUARTER_TURNS:
            width, height = height, width
        return ImageInfo((height, width), _has_colour(image))


def convert_image(example: Example, target: TargetFormat) -> bytes:
    """The image as uint8 pixels of the target's shape, channels first."""
    if isinstance(example.image, np.ndarray):
        array = as_uint8(_channels_last(example.image, example.name), target, example.name)
        if (planes := array.transpose(2, 0, 1)).shape == target.shape:
            return planes.tobytes()
        image = Image.fromarray(array[..., 0] if len(planes) == 1 else array)
        return bytes(_resize(image, target.shape))
    with _opened(example.image, example.name) as image:
        return bytes(_resize(_upright(image, example.name), target.shape))


def decode_image(
    content: bytes, size: Size | None, channels: int | None, keeps_depth: bool = False
) -> Tensor:
    """A file's pixels as uint8 C×H×W. By default it keeps its size, and grey stays grey."""
    if (image := _plain_jpeg(content)) is None:
        image = _open(io.BytesIO(content), "it")
        if keeps_depth and image.mode.startswith(("I", "F")):
            return _deep_pixels(image, size, channels)
        image = _upright(image, "it")
    shape = channels or (3 if _has_colour(image) else 1), *(size or image.size[::-1])
    return torch.from_numpy(np.ndarray(shape, np.uint8, _resize(image, shape)))


def _plain_jpeg(content: bytes) -> Image.Image | None:
    """A colour JPEG with no metadata, without the sixth of the time that `Image.open` adds.

    It gives None for anything else, including a damaged file.
    """
    place, frames = 2, []
    with contextlib.suppress(struct.error, ValueError):
        while content.startswith(_JPEG_START):
            marker, length = struct.unpack_from(">HH", content, place)
            if marker in _JPEG_FRAMES:
                frames.append(struct.unpack_from(">BHHB", content, place + 4))
            elif marker == _JPEG_SCAN:
                ((bits, height, width, bands),) = frames
                if (bits, bands) == (8, 3) and 0 < height * width <= MAX_PIXELS:
                    return Image.frombytes("RGB", (width, height), content, "jpeg", "RGB", "")
            if marker not in _JPEG_HEADERS or length < 2:
                break
            place += 2 + length
    return None


def _deep_pixels(image: Image.Image, size: Size | None, channels: int | None) -> Tensor:
    """uint16, int32 or float32. Scaling picks pixels, since a mean of two depths is neither."""
    dtype = np.uint16 if _has_16_bits(image) else np.int32 if image.mode == "I" else np.float32
    turn = _UPRIGHT.get(_orientation(image))
    image = Image.fromarray(np.asarray(image).astype(np.float32 if image.mode == "F" else np.int32))
    image = image if turn is None else image.transpose(turn)
    if size and size != image.size[::-1]:
        image = ImageOps.fit(image, size[::-1], Image.Resampling.NEAREST)
    return torch.from_numpy(np.asarray(image).astype(dtype)[None].repeat(channels or 1, 0))


def looks_like_an_image(content: bytes) -> bool:
    with contextlib.suppress(Exception):
        return bool(_open(io.BytesIO(content), "it"))
    return False


def height_and_width(size: Any) -> Size | None:
    match (size, size) if isinstance(size, int) else size:
        case None:
            return None
        case (int(height), int(width)) if height > 0 and 0 < height * width <= MAX_PIXELS:
            return height, width
    raise InputError(f"image_size={size!r}: it should be a side such as 32, or [height,width].")


def checked_channels(channels: int | None) -> int | None:
    if channels not in (None, 1, 3):
        raise InputError(f"channels={channels!r}: it should be 1 for grey or 3 for colour.")
    return channels


@contextlib.contextmanager
def _opened(opener: FileOpener, name: str) -> Iterator[Image.Image]:
    with reading(name), opener() as file:
        yield _open(file, name)


@functools.cache
def _formats() -> list[str]:
    Image.init()
    return [known for known in _FORMATS if known in Image.OPEN]


def _open(file: IO[bytes], name: str) -> Image.Image:
    try:
        image = Image.open(file, formats=_formats())
    except Image.DecompressionBombError:
        raise TooLargeError(name) from None
    except UnidentifiedImageError:
        raise OSError("it is not an image in a known format") from None
    if image.width * image.height > MAX_PIXELS:
        raise TooLargeError(name)
    if _has_several_pictures(image):
        raise InputError(f"{name} has several frames. Save the one that you want by itself.")
    return image


def _has_several_pictures(image: Any) -> bool:
    """A camera's MPO has a preview or a depth map after the photo, and a TIFF may have copies."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return False
    if image.format != "TIFF":
        return True
    pages: Any = itertools.islice(ImageSequence.Iterator(image), 1, None)
    is_one = all(page.tag_v2.get(_SUBFILE_TYPE, 0) & _REDUCED for page in pages)
    image.seek(0)
    return not is_one


def _upright(image: Image.Image, name: str) -> Image.Image:
    image.load()
    turn = _UPRIGHT.get(_orientation(image))
    plain = _with_8_bits(image, name)
    return plain if turn is None else plain.transpose(turn)


def _orientation(image: Image.Image) -> int:
    """The EXIF orientation. Faulty EXIF is common and leaves the photo usable, so it is ignored."""
    if image.format == "PNG":
        image.load()  # EXIF may follow the pixels, and errors in those must not be suppressed below
    # Pillow rotates a TIFF by itself. Asking for absent EXIF takes a third of a small image's time.
    if image.format != "TIFF" and _METADATA.search(" ".join(map(str, image.info))):
        with contextlib.suppress(Exception):
            return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _has_colour(image: Image.Image) -> bool:
    if image.mode not in ("P", "PA"):
        return Image.getmodebase(image.mode) != "L"
    palette = image.getpalette() or []
    return not palette[0::3] == palette[1::3] == palette[2::3]


def _has_16_bits(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))


def _with_8_bits(image: Image.Image, name: str) -> Image.Image:
    """Scale 16-bit images here, since Pillow's own conversion would clip them at 255."""
    if _has_16_bits(image):
        return Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise InputError(f"{name} has 32-bit pixels, of no known range. Save it with 8 or 16 bits.")
    return image


def _resize(image: Image.Image, shape: Shape) -> bytearray:
    channels, height, width = shape
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != (mode := "L" if channels == 1 else "RGB"):  # convert() always copies
        image = image.convert(mode)
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.LANCZOS)
    return bytearray().join(image.tobytes("raw", band) for band in mode)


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


def as_uint8(array: NDArray[Any], target: TargetFormat, name: str) -> NDArray[np.uint8]:
    if array.dtype == np.uint8:
        return array
    if target.black_and_white is None:
        raise InputError(f"{name} is {array.dtype}, unlike the first image. Store all as uint8.")
    black, white = target.black_and_white
    scaled = (array.astype(np.float64) - black) * (255 / (white - black))
    return np.rint(scaled).clip(0, 255).astype(np.uint8)
