"""Writing what `unbroken sample` draws to its --out: one file, or a folder."""

import contextlib
import functools
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from unbroken.errors import InputError, os_errors_as_input
from unbroken.run.layout import require_fit_for_output, write_output
from unbroken.run.outputs import sole_writer
from unbroken.samples import Clips, Images, Samples, Texts
from unbroken.samples.kinds import json_lines
from unbroken.settings import limits
from unbroken.storage import open_folder
from unbroken.storage.folder import Folder, Sink
from unbroken.storage.location import Location, LocationLike

_INCOMPLETE = ".unbroken-incomplete"  # lies in a folder of samples until the last is written
_OWN_FILE = re.compile(r"\d{6,}\.(png|txt|wav)|dataset\.json|metadata\.jsonl")


def sample_writer(out: str, count: int, subject: str) -> Callable[[Iterator[Samples]], str]:
    """The function that writes to --out. A bad --out is refused here, before any sampling.

    `subject` says where the `count` came from, for a message.
    """
    location = Location.parse(out)
    ending = "" if location.names_a_folder else PurePosixPath(location.name).suffix.lower()
    (limits.SHOWN_SAMPLES if ending == ".png" else limits.SAMPLES).check(count, subject)
    if any(ending in kind.endings for kind in (Images, Texts, Clips)):
        return functools.partial(_write_file, out, ending, count, subject)
    if ending:
        raise InputError(
            "--out must end in .png or .npz (images), .txt or .jsonl (text), .wav (audio) "
            f"or / (a folder), not in {ending!r}."
        )
    _leftovers(folder := open_folder(out))
    return functools.partial(_fill_folder, folder)


def _leftovers(folder: Folder) -> list[str]:
    """What a killed command has written. Anything else in the folder is refused."""
    with os_errors_as_input(f"Cannot use {folder} as a folder"):
        names = folder.list()
    found = [name for name in names if not name.startswith(".")]
    if found and not (_INCOMPLETE in names and all(map(_OWN_FILE.fullmatch, found))):
        raise InputError(f"{folder} is not empty, and samples would mix with what is there.")
    return found


def _fill_folder(folder: Folder, batches: Iterator[Samples]) -> str:
    """All of the samples or none, since a part of them would be scored as if it were all."""
    require_fit_for_output(folder, _INCOMPLETE)
    with sole_writer(folder):
        _remove(folder, _leftovers(folder))
        write_output(folder.child(_INCOMPLETE).location, b"")
        try:
            _write_folder(folder, batches)
        except Exception:
            with contextlib.suppress(InputError):  # the marker then stays, for the next command
                _remove(folder, [*_leftovers(folder), _INCOMPLETE])
            raise
        _remove(folder, [_INCOMPLETE])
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


def _write_folder(folder: Folder, batches: Iterator[Samples]) -> None:
    """One flat folder, as scoring tools expect. Labels and captions go where `data=` reads them."""
    numbers = itertools.count()
    with _draft(folder.location) as labels, _draft(folder.location) as captions:
        for batch in batches:
            for index in range(len(batch.items)):
                name = f"{next(numbers):06d}{batch.endings[0]}"
                write_output(folder.child(name).location, batch.encode_item(index))
                if batch.labels:
                    before = b", " if labels.tell() else b'{"labels": ['
                    labels.write(before + json.dumps([name, batch.labels[index]]).encode())
                if batch.captions:
                    captions.write(json_lines([{"file_name": name, "text": batch.captions[index]}]))
        if labels.tell():
            labels.write(b"]}")
            _publish(labels, folder.child("dataset.json").location)
        if captions.tell():
            _publish(captions, folder.child("metadata.jsonl").location)


def _draft(out: Location) -> IO[bytes]:
    """Output grows in a temporary file, since an upload that is retried must start again.

    It lies on the output's own disk where it can, since /tmp is often small or held in memory.
    """
    near = () if out.is_uri else (Path(out.address), *Path(out.address).parents)
    with os_errors_as_input(f"Cannot write {out.without_query()}"):
        return tempfile.TemporaryFile(dir=next(filter(Path.is_dir, near), None), prefix=".")


def _publish(draft: IO[bytes], location: LocationLike) -> str:
    def copy(sink: Sink) -> None:
        draft.seek(0)
        shutil.copyfileobj(draft, sink)

    return write_output(location, copy)
