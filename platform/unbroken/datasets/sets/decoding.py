"""Decoding all images into a cache entry: one pass chooses their shape, and one converts them."""

import collections
import itertools
import json
import math
import shutil
import warnings
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from unbroken.datasets.cache.entries import Record
from unbroken.datasets.sources.captions import CaptionEncoder, with_target_read
from unbroken.datasets.sources.examples import (
    Example,
    ImageOptions,
    ImageSource,
    validation_without_targets,
)
from unbroken.datasets.sources.files import DataFiles, reading
from unbroken.datasets.sources.formats.detection import read_images
from unbroken.datasets.sources.labels import LabelEncoder
from unbroken.datasets.sources.pixels import (
    Shape,
    Size,
    TargetFormat,
    TooLargeError,
    ValueRange,
    as_uint8,
    convert_image,
    decode_image,
    inspect_image,
)
from unbroken.errors import InputError
from unbroken.monitoring.progress_bar import progress_bar

T = TypeVar("T")

_DARK = bytes(range(17))  # masks of 0 and 1 stay within these, as do 12 bits stored in 16
_MAX_DEFAULT_SIDE = 256  # photos at full size would fill the disk, and no model takes them
_OVERSHOOT = 0.1  # how far bicubic scaling may leave a value outside its range, as a share of white
_RANGE_ADVICE = "Give the values of black and white, as in pixel_range="
_THREADS = 8  # Pillow and the object stores' clients release the GIL
_CHUNK = 16  # examples per task
_CHUNK_BYTES = 2**24  # large images come in smaller chunks, since several are held at once
_MAX_ERRORS = 10


class Contents(NamedTuple):
    """What an entry says of itself, in its last record."""

    root: str  # where the data is, for messages
    size: int  # the images of both splits
    own_validation: int  # how many of the last examples are the data's own validation split
    shards: tuple[int, list[int]] | None  # the training split's `ShardLayout`, if it has one
    shape: Shape
    classes: tuple[str, ...]
    is_captioned: bool
    origins: list[str]  # where each split was found, if the files have several
    had_other_splits: bool  # under the rules of version 1
    notes: list[str]


def decode(files: DataFiles, options: ImageOptions) -> Generator[Record, None, None]:
    """An entry's records: each image, then each caption or all labels in one, then `Contents`."""
    train, *validation = read_images(files, options)
    if not train.size:
        raise InputError(f"{files.root} holds no training images. Give another path.")
    if options.targets and validation and not _has_labels(validation[0]) and _has_labels(train):
        files.notes.append(validation_without_targets(files.root, options))
        validation = []
    whole = ImageSource.chain([train, *validation])
    if options.pixel_range:
        whole = _in_range(whole, *options.pixel_range)
    encoder = CaptionEncoder() if options.captions else LabelEncoder(train.class_names)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")  # Pillow's warnings name no file
        target = _choose_target(files, whole, options)
        for example, pixels in _converted(files, whole, target):
            encoder.add(example.name, example.label if options.targets else None)
            yield Record(pixels)
    classes: tuple[str, ...] = ()
    if isinstance(encoder, CaptionEncoder):
        files.notes += encoder.notes(files.root)
        yield from map(Record, encoder.texts)
    else:
        numbers, classes = encoder.finish()
        yield Record(numbers.astype("<i8").tobytes())
    contents = Contents(
        root=files.root,
        size=whole.size,
        own_validation=whole.size - train.size,
        shards=train.shards and (train.shards.stored_bytes, train.shards.counts.tolist()),
        shape=target.shape,
        classes=classes,
        is_captioned=bool(options.captions),
        origins=files.origins,
        had_other_splits=files.splitter.had_other_splits,
        notes=files.notes,
    )
    yield Record(json.dumps(contents._asdict()).encode())


def _converted(
    files: DataFiles, source: ImageSource, target: TargetFormat
) -> Iterator[tuple[Example, bytes]]:
    length = math.prod(target.shape)
    if (needed := source.size * length) > shutil.disk_usage(files.scratch).free:
        raise OSError(f"it has no room for {needed / 1e9:,.1f} GB of pixels")
    is_dark = True
    for example, pixels in _map_examples(
        source,
        lambda example: (with_target_read(example), convert_image(example, target)),
        "Decoding images",
        min(math.ceil(_CHUNK_BYTES / length), _CHUNK),
    ):
        is_dark = is_dark and not pixels.strip(_DARK)
        yield example, pixels
    if is_dark:
        problem = (
            f"All images in {files.root} are nearly black: no pixel is above {max(_DARK)} of 255."
        )
        if _stored_pixels(next(source.examples())).dtype == np.uint16:
            files.doubt(problem, f"They have 16 bits. {_RANGE_ADVICE}[0,4095].")
        else:
            files.notes.append(f"{problem} If that is not meant, give pixel_range.")


def _stored_pixels(example: Example) -> NDArray[Any]:
    if isinstance(example.image, np.ndarray):
        return example.image
    with reading(example.name), example.image() as file:
        planes = decode_image(file.read(), None, None, keeps_depth=True).numpy()
    return planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0)


def _in_range(source: ImageSource, black: float, white: float) -> ImageSource:
    """The same examples as uint8 arrays. Values past black or white are clipped."""

    def scaled(example: Example) -> Example:
        pixels = _stored_pixels(example)
        inspect_image(example._replace(image=pixels))  # which refuses NaN
        target = TargetFormat((0, 0, 0), (black, white))
        return example._replace(image=as_uint8(pixels.astype(np.float64), target, example.name))

    return source._replace(examples=lambda: map(scaled, source.examples()))


def _has_labels(source: ImageSource) -> bool:
    """Hugging Face writes -1 for the secret labels of a test split."""
    return any(with_target_read(own).label not in (None, -1) for own in source.examples())


def _choose_target(files: DataFiles, source: ImageSource, options: ImageOptions) -> TargetFormat:
    """Inspect the images for what the caller left open: size, channels and range of values."""
    size, channels = options.size, options.channels
    first = next(source.examples()).image
    if size and channels and not (isinstance(first, np.ndarray) and first.dtype != np.uint8):
        return TargetFormat((channels, *size), None)
    sizes: collections.Counter[Size] = collections.Counter()
    has_colour, least, greatest = False, math.inf, -math.inf
    for info in _map_examples(source, inspect_image, "Checking images"):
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
    are_whole = isinstance(first, np.ndarray) and first.dtype.kind != "f"
    is_scaled = least <= greatest
    return TargetFormat(
        shape, _value_range(files, least, greatest, are_whole) if is_scaled else None
    )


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


def _value_range(files: DataFiles, least: float, greatest: float, are_whole: bool) -> ValueRange:
    """One of the usual ranges, if the values fill it. Standardised ones lie within [-25, 255]."""
    found = f"The pixels in {files.root} run from {least:g} to {greatest:g}"
    advice = f"{_RANGE_ADVICE}[{least:g},{greatest:g}], or store them as uint8."
    for black, white in ((0, 1), (-1, 1), (0, 255)):
        if black - _OVERSHOOT * white <= least and greatest <= white + _OVERSHOOT * white:
            dim = min(max(_DARK), white / 2) if are_whole else white / 2
            if files.rules.refuses_doubt and 0 < max(-least, greatest) <= dim:
                break
            files.notes.append(f"{found}, so {black} is taken for black and {white} for white.")
            return black, white
    raise InputError(f"{found}, which is no known range. {advice}")


def _map_examples(
    source: ImageSource, work: Callable[[Example], T], title: str, chunk_size: int = _CHUNK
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
        progress_bar(title, source.size, always=True) as advance,
        ThreadPoolExecutor(_THREADS) as pool,
    ):
        for results, failures in _map_chunks(pool, try_chunk, source.examples(), chunk_size):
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
