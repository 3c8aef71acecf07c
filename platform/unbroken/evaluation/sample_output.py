"""Writing what `unbroken sample` draws to its --out: one file, or a folder."""

import functools
import itertools
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from unbroken.errors import InputError, os_errors_as_input
from unbroken.run.layout import write_output
from unbroken.samples import Clips, Images, Samples, Texts
from unbroken.samples.kinds import json_lines
from unbroken.settings import limits
from unbroken.storage import open_folder
from unbroken.storage.folder import Folder, Sink
from unbroken.storage.location import Location, LocationLike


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
    folder = open_folder(out)
    with os_errors_as_input(f"Cannot use {folder} as a folder"):
        found = [name for name in folder.list() if not name.startswith(".")]
    if found:
        raise InputError(f"{folder} is not empty, and samples would mix with what is there.")
    return functools.partial(_write_folder, folder)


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


def _write_folder(folder: Folder, batches: Iterator[Samples]) -> str:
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
    return folder.show()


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
