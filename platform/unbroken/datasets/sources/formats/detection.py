"""Detecting the data's format from the names of its files."""

from collections.abc import Callable
from typing import NamedTuple

from unbroken.datasets.rules import Rules
from unbroken.datasets.sources.examples import ImageOptions, ImageSource
from unbroken.datasets.sources.files import ARCHIVES, DataFiles
from unbroken.datasets.sources.formats import (
    arrays,
    arrow,
    caption_files,
    cifar,
    image_files,
    json_lines,
    parquet,
    parquet_images,
    webdataset,
)
from unbroken.datasets.sources.formats.shard_format import ShardFormat
from unbroken.datasets.sources.listing import (
    Listing,
    is_arrow,
    is_parquet,
    is_tar,
    parquet_only_describes_tars,
)
from unbroken.datasets.sources.partitions import partitions_of
from unbroken.datasets.sources.splits import HUB_SHARD
from unbroken.errors import InputError
from unbroken.wording import listed


class _Format(NamedTuple):
    """A format whose images can be read from first to last, to be decoded into the cache."""

    matches: Callable[[str], object]
    read: Callable[[DataFiles, list[str], ImageOptions], list[ImageSource]]  # one for each split
    companions: tuple[str, ...] = ()  # files that come with the data, and so get no warning


_IMAGE_FILES = _Format(image_files.is_image, image_files.read, image_files.COMPANIONS)
_PARQUET = _Format(is_parquet, parquet_images.read, parquet_images.COMPANIONS)
_FORMATS = (
    _Format(cifar.BATCH_NAME.fullmatch, cifar.read, cifar.COMPANIONS),
    _Format(arrays.IDX_NAME.fullmatch, arrays.read_idx),
    _IMAGE_FILES,
    _Format(lambda name: name.lower().endswith(".npy"), arrays.read_npy),
    _PARQUET,
)


def shard_format(name: str) -> ShardFormat:
    if is_tar(name):
        return webdataset
    return parquet if is_parquet(name) else arrow if is_arrow(name) else json_lines


def streams_images(listing: Listing, rules: Rules) -> bool:
    """For a pattern, and where the only data is several tars, Arrow or partitioned Parquet."""
    names = listing.stamps
    if listing.is_pattern:
        return True
    if parquets := list(filter(is_parquet, names)):
        is_sharded = rules.converts_values and all(partitions_of(parquets).values())
    else:
        is_sharded = any(map(is_arrow, names))
    if tars := sum(map(is_tar, names)):
        is_sharded = tars > 1 and parquet_only_describes_tars(names)
    others = (each.matches(name) for name in names for each in _FORMATS if each is not _PARQUET)
    return is_sharded and not any(others)


def read_images(files: DataFiles, options: ImageOptions) -> list[ImageSource]:
    """The training examples and, if the files have any, the validation examples."""
    labels, captions = options.labels, options.captions
    reader, names = _detect(files)
    matched = set(names)
    rest = [n for n in files.names if n not in matched and not n.endswith(reader.companions)]
    if captions and reader is _IMAGE_FILES:
        rest = [name for name in rest if not caption_files.holds_captions(name)]
    if rest:
        files.notes.append(f"Files in {files.root} that are not data are left out: {listed(rest)}.")
    if any(name.endswith(".cls") for name in rest):
        files.notes.append("To read a WebDataset shard with its labels, give a pattern: *.tar.")
    if captions and reader not in (_IMAGE_FILES, _PARQUET):
        raise InputError(
            f"{files.root} has no captions: only image files and Parquet can have them. "
            "Store it as one of those, or do without captions."
        )
    if isinstance(labels, str) and reader is not _PARQUET:
        raise InputError(f"labels={labels} names a column, and only Parquet has those. Remove it.")
    return reader.read(files, names, options)


def _detect(files: DataFiles) -> tuple[_Format, list[str]]:
    found = {reader: list(filter(reader.matches, files.names)) for reader in _FORMATS}
    if any(map(HUB_SHARD.fullmatch, found[_PARQUET])):
        del found[_IMAGE_FILES]  # in a Hugging Face data set, these illustrate the README
    if sum(map(len, found.values())) > 1:  # metadata.parquet may only describe the other files
        found[_PARQUET] = [
            name
            for name in found[_PARQUET]
            if not caption_files.is_table(name)
            or (not found.get(_IMAGE_FILES) and parquet_images.has_images(files, name))
        ]
    found = {reader: names for reader, names in found.items() if names}
    archives = [name for name in files.names if name.lower().endswith(ARCHIVES)]
    if not found and archives:
        raise InputError(
            f"Give the path of the archive itself, as in {files.show(archives[0])}. "
            f"WebDataset shards take a pattern, as in {files.show('*.tar')}."
        )
    if not found:
        raise InputError(
            f"Found no images in {files.show('')}, only {listed(files.names) or 'hidden files'}. "
            "Give image files, Parquet, .npy, .npz, IDX or CIFAR-10, loose or in a zip or tar."
        )
    if len(found) > 1:
        raise InputError(
            f"{files.root} holds data in several formats: "
            f"{listed([names[0] for names in found.values()])}. Give the path of just one."
        )
    return found.popitem()
