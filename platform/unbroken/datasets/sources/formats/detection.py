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
    img2dataset,
    json_lines,
    parquet,
    parquet_images,
    tfrecord,
    webdataset,
)
from unbroken.datasets.sources.formats.shard_format import ShardFormat, TableFormat
from unbroken.datasets.sources.former_splits import HUB_SHARD
from unbroken.datasets.sources.listing import (
    Listing,
    is_arrow,
    is_metadata_table,
    is_parquet,
    is_tar,
    parquet_only_describes_tars,
)
from unbroken.datasets.sources.partitions import partitions_of
from unbroken.datasets.sources.split_names import splits_line
from unbroken.errors import InputError
from unbroken.wording import listed


class _Format(NamedTuple):
    """A format whose images can be read from first to last, to be decoded into the cache."""

    matches: Callable[[str], object]
    read: Callable[[DataFiles, list[str], ImageOptions], list[ImageSource]]  # one for each split
    companions: tuple[str, ...] = ()  # files that come with the data, and so get no warning


_IMAGE_FILES = _Format(image_files.is_image, image_files.read, image_files.COMPANIONS)
_PARQUET = _Format(is_parquet, parquet_images.read, parquet_images.COMPANIONS)
_TFRECORD = _Format(tfrecord.is_tfrecord, tfrecord.read)
_CIFAR = _Format(cifar.BATCH_NAME.fullmatch, cifar.read, cifar.COMPANIONS)
_FORMATS = (
    _CIFAR,
    _Format(arrays.IDX_NAME.fullmatch, arrays.read_idx),
    _IMAGE_FILES,
    _Format(lambda name: name.lower().endswith(".npy"), arrays.read_npy),
    _PARQUET,
)
_UNREADABLE = (  # pictures that would be missed
    *(".heic", ".heif", ".jxl", ".jp2", ".tga", ".exr", ".hdr", ".dcm"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"),
)


def shard_format(name: str) -> ShardFormat:
    return webdataset if is_tar(name) else table_format(name)


def table_format(name: str) -> TableFormat:
    return parquet if is_parquet(name) else arrow if is_arrow(name) else json_lines


def streams_images(listing: Listing, rules: Rules) -> bool:
    """For a pattern, and where the only data is several tars, Arrow or partitioned Parquet."""
    names = listing.stamps
    if listing.pattern:
        return True
    if parquets := list(filter(is_parquet, names)):
        is_sharded = rules.converts_values and all(partitions_of(parquets).values())
    else:
        is_sharded = any(map(is_arrow, names))
    if tars := sum(map(is_tar, names)):
        is_download = bool(img2dataset.side_files(names))
        is_sharded = (tars > 1 and parquet_only_describes_tars(names)) or is_download
    others = (each.matches(name) for name in names for each in _FORMATS if each is not _PARQUET)
    return is_sharded and not any(others)


def read_images(files: DataFiles, options: ImageOptions) -> list[ImageSource]:
    """The training examples and, if the files have any, the validation examples."""
    reader, names = _detect(files)
    img2dataset.check_finished(files.root, files.names, files.rules, files.notes)
    matched = {*names, *img2dataset.side_files(files.names)}
    if reader is _IMAGE_FILES:
        matched |= caption_files.side_files(files, names)
        is_looked_at = caption_files.holds_captions if options.captions else is_metadata_table
        matched |= set(filter(is_looked_at, files.names))
        matched |= _doubt_unreadable(files, names)
    if rest := [n for n in files.names if n not in matched and not n.endswith(reader.companions)]:
        files.notes.append(f"Files in {files.root} that are not data are left out: {listed(rest)}.")
    if options.captions and reader not in (_IMAGE_FILES, _PARQUET, _TFRECORD):
        raise InputError(
            f"{files.root} has no captions: only image files and Parquet, Arrow, tar or TFRecord "
            "shards can have them. Store it as one of those, or do without captions."
        )
    if isinstance(options.labels, str) and reader is _CIFAR:
        raise InputError(
            f"labels={options.labels} names a column, and CIFAR-10 has none. Remove it."
        )
    return reader.read(files, names, options)


def _doubt_unreadable(files: DataFiles, images: list[str]) -> set[str]:
    """A camera's raw file beside its JPEG is no loss."""
    if files.splits or not (found := [n for n in files.names if n.lower().endswith(_UNREADABLE)]):
        return set()
    stems = {name.rpartition(".")[0] for name in images}
    if lost := [name for name in found if name.rpartition(".")[0] not in stems]:
        files.doubt(
            f"Some pictures in {files.root} have a format that cannot be read: {listed(lost)}.",
            f"Convert or remove them, or name the rest, as in {splits_line(['**'])}.",
        )
    return set(lost)


def _detect(files: DataFiles) -> tuple[_Format, list[str]]:
    found = {reader: list(filter(reader.matches, files.names)) for reader in _FORMATS}
    side_files = img2dataset.side_files(files.names)
    found[_PARQUET] = [name for name in found[_PARQUET] if name not in side_files]
    if not any(found.values()):  # beside other data, they are a copy of it
        found[_TFRECORD] = list(filter(_TFRECORD.matches, files.names))
    if any(map(HUB_SHARD.fullmatch, found[_PARQUET])):
        del found[_IMAGE_FILES]  # in a Hugging Face data set, these illustrate the README
    if sum(map(len, found.values())) > 1:  # metadata.parquet may only describe the other files
        found[_PARQUET] = [
            name
            for name in found[_PARQUET]
            if not is_metadata_table(name)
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
