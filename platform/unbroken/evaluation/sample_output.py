"""Writing what `unbroken sample` draws to its --out: one file, or a folder."""

import contextlib
import functools
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np

from unbroken.datasets.sources.listing import INCOMPLETE
from unbroken.errors import InputError, os_errors_as_input
from unbroken.run.layout import require_fit_for_output, write_output
from unbroken.run.outputs import sole_writer
from unbroken.samples import Clips, Images, Samples, Texts, npz
from unbroken.samples.kinds import json_lines
from unbroken.settings import limits
from unbroken.storage import open_folder, open_parent
from unbroken.storage.folder import UNFINISHED, Folder, Sink
from unbroken.storage.location import Location, LocationLike

_STAGING = f"{UNFINISHED}-samples"
_WRITERS = 16  # threads, as each file waits for the disk or the bucket
_OWN_FILE = re.compile(r"\d{6,}\.(png|txt|wav)|dataset\.json|metadata\.jsonl")


def sample_writer(
    out: str, count: int, subject: str, adm: bool = False
) -> Callable[[Iterator[Samples]], str]:
    """The function that writes to --out. A bad --out is refused here, before any sampling.

    `subject` says where the `count` came from, for a message.
    """
    location = Location.parse(out)
    ending = "" if location.names_a_folder else PurePosixPath(location.name).suffix.lower()
    (limits.SHOWN_SAMPLES if ending == ".png" else limits.SAMPLES).check(count, subject)
    if adm and ending != ".npz":
        raise InputError("ADM's evaluator takes an .npz, so --out must end in that.")
    if ending:
        require_fit_for_output(*open_parent(out))
    if adm:
        return functools.partial(_write_for_adm, out, count)
    if any(ending in kind.endings for kind in (Images, Texts, Clips)):
        return functools.partial(_write_file, out, ending, count, subject)
    if ending:
        raise InputError(
            "--out must end in .png or .npz (images), .txt or .jsonl (text), .wav (audio) "
            f"or / (a folder), not in {ending!r}."
        )
    require_fit_for_output(folder := open_folder(out), INCOMPLETE)
    _leftovers(folder)
    return functools.partial(_fill_folder, folder)


def _leftovers(folder: Folder) -> list[str]:
    """What a killed command has written. Anything else in the folder is refused."""
    with os_errors_as_input(f"Cannot use {folder} as a folder"):
        names = folder.list()
    found = [name for name in names if not name.startswith(".")]
    if found and not (INCOMPLETE in names and all(map(_OWN_FILE.fullmatch, found))):
        raise InputError(f"{folder} is not empty, and samples would mix with what is there.")
    return found


def _fill_folder(folder: Folder, batches: Iterator[Samples]) -> str:
    """All of the samples or none, since a part of them would be scored as if it were all.

    On a disk they gather in a hidden folder. A bucket cannot move files, and has only the marker.
    """
    with sole_writer(folder):
        _remove(folder, _leftovers(folder))
        write_output(folder.child(INCOMPLETE).location, b"")
        try:
            staging = folder.child(_STAGING) if folder.moves_atomically else folder
            with ThreadPoolExecutor(_WRITERS) as threads:
                names = _write_folder(staging, batches, threads)
            with os_errors_as_input(f"Cannot write to {folder}"):
                for name in names if folder.moves_atomically else ():
                    folder.move(f"{_STAGING}/{name}", name)
        except BaseException:
            with contextlib.suppress(InputError):  # the marker then stays, for the next command
                _remove(folder, [*_leftovers(folder), INCOMPLETE])
            raise
        _remove(folder, [INCOMPLETE])
    return folder.show()


def _remove(folder: Folder, names: list[str]) -> None:
    with os_errors_as_input(f"Cannot write to {folder}"):
        folder.clear_unfinished()
        for name in names:
            folder.delete(name)


def _write_file(out: str, ending: str, count: int, subject: str, batches: Iterator[Samples]) -> str:
    first = next(batches)
    if ending not in first.endings:
        raise InputError(
            f"sample() returns {first.noun}, so --out must end in {', '.join(first.endings)} "
            f"or / (a folder), not in {ending!r}."
        )
    first.check_room(count, ending, subject)
    with _draft(Location.parse(out)) as draft:
        first.write(itertools.chain([first], batches), count, ending, draft)
        return _publish(draft, out)


def _write_for_adm(out: str, count: int, batches: Iterator[Samples]) -> str:
    def in_colour(batch: Samples) -> npz.Batch:
        if not isinstance(batch, Images) or batch.items[0].shape[2] not in (1, 3):
            raise InputError(
                f"ADM's evaluator takes grey or RGB images, but sample() returns {batch.form}."
            )
        images = np.stack(batch.items)
        return images.repeat(3 // images.shape[3], axis=3), batch.labels, batch.captions

    with _draft(Location.parse(out)) as draft:
        npz.write_npz(map(in_colour, batches), count, draft, npz.ADM)
        return _publish(draft, out)


def _write_folder(folder: Folder, batches: Iterator[Samples], threads: Executor) -> Iterator[str]:
    """One flat folder, as scoring tools expect. Labels and captions go where `data=` reads them.

    Returns the names of the files.
    """

    def write(batch: Samples, index: int, name: str) -> None:
        write_output(folder.child(name).location, batch.encode_item(index))

    count, pattern, lists = 0, "", []
    with _draft(folder.location) as labels, _draft(folder.location) as captions:
        for batch in batches:
            pattern, indices = "{:06d}" + batch.endings[0], range(len(batch.items))
            names = [pattern.format(count + index) for index in indices]
            count += len(list(threads.map(functools.partial(write, batch), indices, names)))
            for name, label in zip(names, batch.labels, strict=False):
                before = b", " if labels.tell() else b'{"labels": ['
                labels.write(before + json.dumps([name, label]).encode())
            texts = zip(names, batch.captions, strict=False)
            captions.write(json_lines({"file_name": name, "text": text} for name, text in texts))
        labels.write(b"]}" if labels.tell() else b"")
        for name, draft in (("dataset.json", labels), ("metadata.jsonl", captions)):
            if draft.tell():
                _publish(draft, folder.child(name).location)
                lists.append(name)
    return itertools.chain(map(pattern.format, range(count)), lists)


def _draft(out: Location) -> IO[bytes]:
    """Output grows in a temporary file, since an upload that is retried must start again.

    It lies on the output's own disk where it can, since /tmp is often small or held in memory.
    """
    near = () if out.is_uri else (Path(out.address), *Path(out.address).parents)
    with os_errors_as_input(f"Cannot write {out.without_query()}"):
        return tempfile.TemporaryFile(dir=next(filter(Path.is_dir, near), None), prefix=".")


def _publish(draft: IO[bytes], location: LocationLike) -> str:
    is_torn = False

    def copy(sink: Sink) -> None:
        nonlocal is_torn
        is_torn = True
        draft.seek(0)
        shutil.copyfileobj(draft, sink)
        is_torn = False

    try:
        return write_output(location, copy)
    finally:
        folder, name = open_parent(location)
        if is_torn and not folder.moves_atomically:  # a bucket keeps the part that it was sent
            with contextlib.suppress(OSError):
                folder.delete(name)
