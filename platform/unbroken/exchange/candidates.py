"""The checkpoints that a folder holds, going by the names of their files."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from unbroken.errors import InputError
from unbroken.exchange.files import ENDINGS
from unbroken.exchange.layouts import DEEPSPEED, FIVE_FILE, SPLIT
from unbroken.exchange.own import is_own
from unbroken.storage.folder import Folder
from unbroken.wording import listed, printable

LATEST = "latest"  # DeepSpeed's text file that names a tag
OURS = "unbroken"  # the kind of series of a run or checkpoint of ours

_DEPTH = 2  # as in checkpoints/TAG/FILE
_TAG_BYTES = 255
# What one training leaves behind as it goes. `home` is the folder that its series is named by.
_SERIES = [
    re.compile(rf"(?P<home>(?:.*?/)??){pattern}")
    for pattern in (
        r"(?:checkpoints(?:-meta)?/)?checkpoint(?:_(?P<number>\d+))?\.pth",
        r"(?:restart_latest|checkpoint(?:_step(?P<number>\d+))?)\.pt",
        r"(?:(?P<tag>best|last)[^/]*|(?P<number>\d+)_)snapshot\.pth",
        rf"(?:(?:[^/]*?(?P<number>\d+)[^/\d]*|[^/]+)/)?{re.escape(DEEPSPEED)}",
    )
]


class NoCheckpointError(InputError):
    """Its arguments are the place and the cause."""

    def __str__(self) -> str:
        place, cause = self.args
        return f"There is no checkpoint at {place}: {cause}."


@dataclass(frozen=True)
class Candidate:
    path: str  # of its main file, or of a run or checkpoint of ours
    series: tuple[str, str]
    number: int | None = None  # orders a series, but need not be the step
    tag: str | None = None  # best or last


def find_series(folder: Folder, runs_below: bool) -> list[Candidate]:
    """The checkpoints of the one training in `folder`."""
    found = list(_search(folder, "", _DEPTH))
    if not found:
        raise NoCheckpointError(str(folder), f"it has no file that ends in {', '.join(ENDINGS)}")
    if not runs_below and all(candidate.series[0] == OURS for candidate in found):
        paths = listed([candidate.path for candidate in found], 20)
        raise NoCheckpointError(str(folder), f"look further down, at {paths}")
    series: dict[tuple[str, str], list[Candidate]] = {}
    for candidate in found:
        series.setdefault(candidate.series, []).append(candidate)
    if len(series) > 1:
        homes = [home for _, home in series]
        raise several(
            folder,
            [
                home if home and len(members) > 1 and homes.count(home) == 1 else members[0].path
                for (_, home), members in series.items()
            ],
        )
    return found


def several(folder: Folder, paths: list[str]) -> InputError:
    return InputError(f"{folder} holds several checkpoints. Give one of them: {listed(paths, 20)}")


def tagged_latest(folder: Folder, home: str = "") -> str | None:
    """The path of the checkpoint that DeepSpeed's `latest` names, if there is such a file."""
    stamp = folder.stamp(home + LATEST)
    if not stamp or not 0 < stamp[0] <= _TAG_BYTES:
        return None
    tag = folder.read(home + LATEST).decode(errors="replace").strip()
    if tag not in folder.list(home.rstrip("/")) or not folder.stamp(f"{home}{tag}/{DEEPSPEED}"):
        raise InputError(
            f"{folder.show(home + LATEST)} names the tag {printable(tag)}, which has no "
            f"{DEEPSPEED}. Give the folder of another tag."
        )
    return f"{home}{tag}/{DEEPSPEED}"


def _search(folder: Folder, above: str, depth: int) -> Iterator[Candidate]:
    entries = folder.list(above.rstrip("/"))
    if above and is_own(folder.child(above.rstrip("/")), entries):
        yield Candidate(above.rstrip("/"), (OURS, above))
        return
    for name, entry in sorted(entries.items()):
        if name.startswith("."):
            continue
        if entry.is_folder and depth:
            yield from _search(folder, f"{above}{name}/", depth - 1)
        elif not entry.is_folder and _is_main_file(name, entries):
            yield _classify(above + name)


def _is_main_file(name: str, beside: Collection[str]) -> bool:
    if match := FIVE_FILE.fullmatch(name):
        has_model = f"{match[1]}-model.th" in beside
        return match[2] == ("model" if has_model else "model-ema")
    if name == SPLIT["ema"]:
        return SPLIT["raw"] not in beside
    return name.endswith(ENDINGS) and (DEEPSPEED not in beside or name == DEEPSPEED)


def _classify(path: str) -> Candidate:
    for pattern in _SERIES:
        if match := pattern.fullmatch(path):
            number = int(match["number"]) if match["number"] else None
            series = (pattern.pattern, match["home"])
            return Candidate(path, series, number, match.groupdict().get("tag"))
    return Candidate(path, (path, ""))
