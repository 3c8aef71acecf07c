"""Detecting the data's format from the names of its files."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from unbroken.datasets.sources.examples import ExampleStream
from unbroken.datasets.sources.files import ARCHIVES, DataFiles
from unbroken.datasets.sources.formats import arrays, caption_files, cifar, image_files
from unbroken.datasets.sources.formats import parquet_images as parquet
from unbroken.errors import InputError
from unbroken.wording import listed

_Reader = Callable[[DataFiles, list[str], bool | str], list[ExampleStream]]


class _Format(NamedTuple):
    matches: Callable[[str], object]
    read: _Reader
    companions: tuple[str, ...] = ()  # files that come with the data, and so get no warning
    read_captioned: _Reader | None = None


_IMAGE_FILES = _Format(
    image_files.is_image, image_files.read, image_files.COMPANIONS, image_files.read_captioned
)
_PARQUET = _Format(parquet.is_parquet, parquet.read, parquet.COMPANIONS, parquet.read_captioned)
_FORMATS = (
    _Format(cifar.BATCH_NAME.fullmatch, cifar.read, cifar.COMPANIONS),
    _Format(arrays.IDX_NAME.fullmatch, arrays.read_idx),
    _IMAGE_FILES,
    _Format(lambda name: name.lower().endswith(".npy"), arrays.read_npy),
    _PARQUET,
)


def read_images(files: DataFiles, labels: bool | str, captions: bool | str) -> list[ExampleStream]:
    reader, names = _detect(files)
    matched = set(names)
    rest = [n for n in files.names if n not in matched and not n.endswith(reader.companions)]
    if captions and reader is _IMAGE_FILES:
        rest = [name for name in rest if not caption_files.holds_captions(name)]
    if rest:
        files.notes.append(f"Files in {files.root} that are not data are left out: {listed(rest)}.")
    if any(name.endswith(".cls") for name in rest):
        files.notes.append("To read a WebDataset shard with its labels, give a pattern: *.tar.")
    if captions:
        if reader.read_captioned is None:
            raise InputError(
                f"{files.root} has no captions: only image files and Parquet can have them. "
                "Store it as one of those, or do without captions."
            )
        return reader.read_captioned(files, names, captions)
    if isinstance(labels, str) and reader is not _PARQUET:
        raise InputError(f"labels={labels} names a column, and only Parquet has those. Remove it.")
    return reader.read(files, names, labels)


def has_loose_data(names: Iterable[str]) -> bool:
    """Whether any file is in a format other than Parquet, which may only describe tar shards."""
    return any(each.matches(name) for name in names for each in _FORMATS if each is not _PARQUET)


def _detect(files: DataFiles) -> tuple[_Format, list[str]]:
    found = {reader: list(filter(reader.matches, files.names)) for reader in _FORMATS}
    if any(map(parquet.SHARD.fullmatch, found[_PARQUET])):
        del found[_IMAGE_FILES]  # in a Hugging Face data set, these illustrate the README
    if sum(map(len, found.values())) > 1:  # metadata.parquet may only describe the other files
        found[_PARQUET] = [
            name
            for name in found[_PARQUET]
            if not caption_files.is_table(name)
            or (not found.get(_IMAGE_FILES) and parquet.has_images(files, name))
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
