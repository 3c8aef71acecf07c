"""Telling the format from the files' names."""

from unbroken.errors import InputError
from unbroken.image_sets.files import ARCHIVES, Files
from unbroken.image_sets.formats import cifar, idx, image_files, npy, parquet
from unbroken.image_sets.source import Source, some

_FORMATS = (cifar, idx, image_files, npy, parquet)


def read_source(files: Files, labels: bool | str) -> Source:
    claims = {reader: list(filter(reader.claims, files.names)) for reader in _FORMATS}
    if any(map(parquet.SHARD.fullmatch, claims[parquet])):
        del claims[image_files]  # those of a Hugging Face data set's README
    claims = {reader: names for reader, names in claims.items() if names}
    archives = [name for name in files.names if name.lower().endswith(ARCHIVES)]
    if not claims and archives:
        raise InputError(f"Give the path of the archive itself, as in {files.show(archives[0])}.")
    if not claims:
        raise InputError(
            f"Found no images in {files.show('')}, only {some(files.names) or 'hidden files'}. "
            "Give image files, Parquet, .npy, .npz, IDX or CIFAR-10, loose or in a zip or tar."
        )
    if len(claims) > 1:
        raise InputError(
            f"{files.root} holds data in several formats: "
            f"{some([names[0] for names in claims.values()])}. Give the path of just one."
        )
    ((reader, names),) = claims.items()
    if isinstance(labels, str) and reader is not parquet:
        raise InputError(f"labels={labels} names a column, and only Parquet has those. Remove it.")
    claimed = set(names)
    if rest := [n for n in files.names if n not in claimed and not n.endswith(reader.COMPANIONS)]:
        files.notes.append(f"These files in {files.root} are not data, and left out: {some(rest)}.")
    return reader.read(files, names, labels)
