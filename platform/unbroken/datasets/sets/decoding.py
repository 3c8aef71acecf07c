"""Decoding all images into a cache entry: one pass chooses their shape, and one converts them."""

import array
import collections
import itertools
import math
import shutil
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from unbroken.datasets.sources.captions import CaptionEncoder, with_caption_read
from unbroken.datasets.sources.examples import Example, ExampleStream, LabelEncoder, split_rows
from unbroken.datasets.sources.files import DataFiles
from unbroken.datasets.sources.formats.detection import read_images
from unbroken.datasets.sources.pixels import (
    Shape,
    Size,
    TargetFormat,
    TooLargeError,
    ValueRange,
    convert_image,
    inspect_image,
)
from unbroken.datasets.sources.splits import Splits
from unbroken.errors import InputError
from unbroken.monitoring.progress_bar import progress_bar
from unbroken.storage.folder import Sink

T = TypeVar("T")
# Two rows: a hash of each image, and its label or a hash of its caption.
Digests = NDArray[np.uint64]

_DARK = bytes(range(17))  # all that masks of 0 and 1 hold, or 12-bit images stored in 16 bits
_MAX_DEFAULT_SIDE = 256  # photos at full size would fill the disk, and no model takes them
_OVERSHOOT = 0.1  # how far bicubic scaling may leave a value outside its range, as a share of white
_THREADS = 8  # Pillow and the object stores' clients release the GIL
_CHUNK = 16  # examples per task
_CHUNK_BYTES = 2**24  # large images come in smaller chunks, since several are held at once
_MAX_ERRORS = 10


@dataclass(frozen=True)
class DecodeOptions:
    size: Size | None
    channels: int | None
    labels: bool | str
    captions: bool | str = False
    splits: Splits | None = None


@dataclass(frozen=True)
class CacheIndex:
    """What a cache entry stores as JSON, beside the pixels and their labels or captions."""

    count: int
    own_validation: int  # how many of the last examples are the data's own validation split
    shape: Shape
    classes: list[str]
    fingerprints: list[str]  # of the training and the validation data
    notes: list[str]
    captioned: bool = False
    sources: list[str] | None = None  # where each split was found, if the files have several


def fingerprints_of(
    digests: Digests, shape: Shape, classes: list[str], own_validation: int
) -> list[str]:
    """Those of the training and the validation data."""
    layout = np.array([*shape, len(classes)], "<i8").tobytes()
    splits = split_rows(digests.shape[1], own_validation)
    return [xxhash.xxh3_128_hexdigest(layout + digests[:, rows].tobytes()) for rows in splits]


def decode(files: DataFiles, options: DecodeOptions, sink: Sink) -> tuple[CacheIndex, Digests]:
    """Write the pixels of all images to `sink`, and then all labels or all captions."""
    train, *validation = read_images(files, options.labels, options.captions)
    if not train.size:
        raise InputError(f"{files.root} holds no training images. Give another path.")
    wanted = "captions" if options.captions else "labels" if options.labels else None
    if wanted and validation and not _has_labels(validation[0]) and _has_labels(train):
        files.notes.append(
            f"The validation or test split of {files.root} has no {wanted}, so training images "
            f"are held out instead. {wanted}=false would use it."
        )
        validation = []
    whole = ExampleStream.chain([train, *validation])
    encoder = CaptionEncoder() if options.captions else LabelEncoder(train.class_names)
    hashes = array.array("Q")  # it grows with the images, whatever count the files declare
    is_dark = True

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")  # Pillow's warnings name no file
        target = _choose_target(files, whole, options)
        needed = whole.size * math.prod(target.shape)
        if needed > shutil.disk_usage(files.scratch).free:
            raise OSError(f"it has no room for {needed / 1e9:,.1f} GB of pixels")
        decoded = _map_examples(
            whole,
            lambda e: (with_caption_read(e), convert_image(e, target)),
            "Decoding images",
            min(math.ceil(_CHUNK_BYTES / math.prod(target.shape)), _CHUNK),
        )
        for example, pixels in decoded:
            encoder.add(example.name, example.label if wanted else None)
            hashes.append(xxhash.xxh3_64_intdigest(pixels))
            is_dark = is_dark and not pixels.strip(_DARK)
            sink.write(pixels)
    if is_dark:
        files.notes.append(
            f"All images in {files.root} are nearly black: no pixel is above {max(_DARK)} of 255. "
            "If that is not meant, scale them."
        )
    own_validation = whole.size - train.size
    splits = split_rows(whole.size, own_validation)
    classes: list[str] = []
    if isinstance(encoder, CaptionEncoder):
        stored, numbers = encoder.finish(files)
    else:
        numbers, classes = encoder.finish(files, splits[0])
        numbers = numbers.astype("<i8")
        stored = numbers.tobytes()
    sink.write(stored)

    digests = np.empty((2, whole.size), "<u8")
    digests[0], digests[1] = hashes, numbers
    fingerprints = fingerprints_of(digests, target.shape, classes, own_validation)
    described = files.notes, bool(options.captions), files.sources or None
    index = CacheIndex(whole.size, own_validation, target.shape, classes, fingerprints, *described)
    return index, digests


def _has_labels(stream: ExampleStream) -> bool:
    """Hugging Face writes -1 for the secret labels of a test split."""
    return any(example.label not in (None, -1) for example in stream.examples())


def _choose_target(files: DataFiles, stream: ExampleStream, options: DecodeOptions) -> TargetFormat:
    """Inspect the images for what the caller left open: size, channels and range of values."""
    size, channels = options.size, options.channels
    first = next(stream.examples()).image
    if size and channels and not (isinstance(first, np.ndarray) and first.dtype != np.uint8):
        return TargetFormat((channels, *size), None)
    sizes: collections.Counter[Size] = collections.Counter()
    has_colour, least, greatest = False, math.inf, -math.inf
    for info in _map_examples(stream, inspect_image, "Checking images"):
        sizes[info.size] += 1
        has_colour |= info.has_colour
        if info.value_range:
            least, greatest = min(least, info.value_range[0]), max(greatest, info.value_range[1])
        if size and has_colour and not isinstance(first, np.ndarray):
            break  # nothing is left to find out
    shape = (
        channels or (3 if has_colour else 1),
        *(size or most_common_size(files.root, sizes, files.notes)),
    )
    return TargetFormat(shape, _value_range(files, least, greatest) if least <= greatest else None)


def most_common_size(root: str, sizes: collections.Counter[Size], notes: list[str]) -> Size:
    height, width = min(sizes, key=lambda size: (-sizes[size], math.prod(size), size))
    if max(height, width) > _MAX_DEFAULT_SIDE:
        raise InputError(
            f"The images in {root} are large, such as {height}×{width}. "
            "Say what size to train at, as in image_size=64."
        )
    if len(sizes) > 1:
        notes.append(
            f"The images in {root} have {len(sizes):,} sizes. All are scaled and cropped to "
            f"the commonest, {height}×{width}; image_size chooses another."
        )
    return height, width


def _value_range(files: DataFiles, least: float, greatest: float) -> ValueRange:
    found = f"The pixels in {files.root} run from {least:g} to {greatest:g}"
    for black, white in ((0, 1), (-1, 1), (0, 255)):
        if black - _OVERSHOOT * white <= least and greatest <= white + _OVERSHOOT * white:
            files.notes.append(f"{found}, so {black} is taken for black and {white} for white.")
            return black, white
    raise InputError(f"{found}. Store them as uint8, or scale them to [0, 1] or [-1, 1].")


def _map_examples(
    stream: ExampleStream, work: Callable[[Example], T], title: str, chunk_size: int = _CHUNK
) -> Iterator[T]:
    """Yield `work(example)` in order. Continue past bad images, so that one error names several."""

    def try_chunk(chunk: list[Example]) -> tuple[list[T], list[str]]:
        results, failures = [], []
        for example in chunk:
            try:
                results.append(work(example))
            except TooLargeError:
                raise
            except InputError as error:
                failures.append(str(error))
        return results, failures

    errors: list[str] = []
    with (
        progress_bar(title, stream.size, always=True) as advance,
        ThreadPoolExecutor(_THREADS) as pool,
    ):
        for results, failures in _map_chunks(pool, try_chunk, stream.examples(), chunk_size):
            advance(len(results) + len(failures))
            errors += failures
            if len(errors) >= _MAX_ERRORS:
                raise InputError("\n".join([*errors[:_MAX_ERRORS], "There may be more."]))
            if not errors:
                yield from results
    if errors:
        raise InputError("\n".join(errors))


def _map_chunks(
    pool: ThreadPoolExecutor,
    work: Callable[[list[Example]], T],
    examples: Iterator[Example],
    size: int,
) -> Iterator[T]:
    """Unlike `pool.map`, this reads only a few chunks ahead, which bounds the memory in use."""
    pending: collections.deque[Future[T]] = collections.deque()
    while chunk := list(itertools.islice(examples, size)):
        if not pending and isinstance(chunk[0].image, np.ndarray):
            yield work(chunk)  # arrays need no decoding, so threads would only slow them down
            continue
        pending.append(pool.submit(work, chunk))
        if len(pending) > _THREADS:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
