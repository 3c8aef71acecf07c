"""Finding the checkpoints in a folder by the names of their files, without opening any."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from unbroken.errors import InputError
from unbroken.interop.files import FILE_SUFFIXES, OTHER_SUFFIXES
from unbroken.interop.folders import is_one_checkpoint, may_be_weights
from unbroken.interop.layouts import DEEPSPEED, FIVE_FILE, SPLIT
from unbroken.run.run import Kind, kind_of
from unbroken.storage.folder import Folder
from unbroken.wording import listed, printable

LATEST = "latest"  # DeepSpeed's text file that names a tag
NATIVE_KINDS = (Kind.RUN, Kind.CHECKPOINTS, Kind.CHECKPOINT)  # what Unbroken itself writes

_DEPTH = 2  # as in checkpoints/TAG/FILE
_MAX_TAG_BYTES = 255
# A series is the checkpoints of one training. They match one pattern, with the same `home` folder.
_SERIES = [
    re.compile(rf"(?P<home>(?:.*?/)??){pattern}")
    for pattern in (
        r"(?:checkpoints(?:-meta)?/)?checkpoint(?:_(?P<number>\d+))?\.pth",
        r"(?:restart_latest|checkpoint(?:_step(?P<number>\d+))?)\.pt",
        r"(?:(?P<tag>best|last)[^/]*|(?P<number>\d+)_)snapshot\.pth",
        rf"(?:(?:[^/]*?(?P<number>\d+)[^/\d]*|[^/]+)/)?{re.escape(DEEPSPEED)}",
        r"checkpoint[-_](?P<number>\d+)",
        r"(?:(?P<tag>last)|epoch=\d+-step=(?P<number>\d+))\.ckpt",
    )
]


class NoCheckpointError(InputError):
    """Raised as NoCheckpointError(place, cause), so that `status` can word it differently."""

    def __str__(self) -> str:
        place, cause = self.args
        return f"There is no checkpoint at {place}: {cause}."


@dataclass(frozen=True)
class Candidate:
    path: str  # of the checkpoint's main file, or of the folder if it is native
    pattern: str | None = None  # None if the checkpoint belongs to no series
    home: str = ""
    number: int | None = None  # from the name; it orders a series, but need not be the step
    tag: str | None = None  # best or last
    is_native: bool = False
    is_second_choice: bool = False  # a .bin or .ckpt, which counts only if there is nothing else


def find_series(folder: Folder, runs_below: bool) -> list[Candidate]:
    """The checkpoints of the one training in `folder`."""
    found = list(_search(folder, "", _DEPTH))
    found = [candidate for candidate in found if not candidate.is_second_choice] or found
    if not found:
        suffixes = ", ".join((*FILE_SUFFIXES, *OTHER_SUFFIXES))
        raise NoCheckpointError(str(folder), f"it has no file that ends in {suffixes}")
    if not runs_below and all(candidate.is_native for candidate in found):
        below = listed([candidate.path for candidate in found], 20)
        raise NoCheckpointError(str(folder), f"look further down, at {below}")
    series: dict[tuple[str, str], list[Candidate]] = {}
    for candidate in found:
        series.setdefault((candidate.pattern or candidate.path, candidate.home), []).append(
            candidate
        )
    if len(series) > 1:
        homes = [home for _, home in series]
        paths = [  # name a series by its folder if no other series shares that
            home if home and len(members) > 1 and homes.count(home) == 1 else members[0].path
            for (_, home), members in series.items()
        ]
        raise ambiguity_error(folder, paths)
    return found


def ambiguity_error(folder: Folder, paths: list[str]) -> InputError:
    return InputError(f"{folder} holds several checkpoints. Give one of them: {listed(paths, 20)}")


def tagged_latest(folder: Folder, home: str = "") -> str | None:
    """The path of the checkpoint that DeepSpeed's `latest` names, if there is such a file."""
    stamp = folder.stamp(home + LATEST)
    if not stamp or not 0 < stamp[0] <= _MAX_TAG_BYTES:
        return None
    tag = folder.read(home + LATEST).decode(errors="replace").strip()
    if tag not in folder.list(home.rstrip("/")) or not folder.stamp(f"{home}{tag}/{DEEPSPEED}"):
        raise InputError(
            f"{folder.show(home + LATEST)} names the tag {printable(tag)}, which has no "
            f"{DEEPSPEED}. Give the folder of another tag."
        )
    return f"{home}{tag}/{DEEPSPEED}"


def _search(folder: Folder, prefix: str, depth: int) -> Iterator[Candidate]:
    if prefix and kind_of(folder.child(prefix.rstrip("/"))) in NATIVE_KINDS:
        yield Candidate(prefix.rstrip("/"), home=prefix, is_native=True)
        return
    entries = folder.list(prefix.rstrip("/"))
    if prefix and is_one_checkpoint(entries):
        is_plain = any(name.endswith(FILE_SUFFIXES) for name in entries)
        yield replace(_classify(prefix.rstrip("/")), is_second_choice=not is_plain)
        return
    for name, entry in sorted(entries.items()):
        if name.startswith("."):
            continue
        if entry.is_folder and depth:
            yield from _search(folder, f"{prefix}{name}/", depth - 1)
        elif not entry.is_folder and _is_main_file(name, entries):
            yield replace(_classify(prefix + name), is_second_choice=name.endswith(OTHER_SUFFIXES))


def _is_main_file(name: str, siblings: Collection[str]) -> bool:
    """Whether `name` stands for its checkpoint. Of a set of files, exactly one does."""
    if match := FIVE_FILE.fullmatch(name):
        has_model = f"{match[1]}-model.th" in siblings
        return match[2] == ("model" if has_model else "model-ema")
    if name == SPLIT["ema"]:
        return SPLIT["raw"] not in siblings
    is_saved = name.endswith((*FILE_SUFFIXES, *OTHER_SUFFIXES)) and may_be_weights(name)
    return is_saved and (DEEPSPEED not in siblings or name == DEEPSPEED)


def _classify(path: str) -> Candidate:
    for pattern in _SERIES:
        if match := pattern.fullmatch(path):
            number = int(match["number"]) if match["number"] else None
            tag = match.groupdict().get("tag")
            return Candidate(path, pattern.pattern, match["home"], number, tag)
    return Candidate(path)
