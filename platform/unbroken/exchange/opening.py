"""From what a user calls SOURCE to one checkpoint."""

import dataclasses
from dataclasses import dataclass

from unbroken.errors import InputError
from unbroken.events import Report, Warned
from unbroken.exchange.candidates import (
    LATEST,
    OURS,
    Candidate,
    NoCheckpointError,
    find_series,
    several,
    tagged_latest,
)
from unbroken.exchange.files import Files
from unbroken.exchange.layouts import FIVE_FILE, SPLIT, read_layout
from unbroken.exchange.own import is_checkpoint, is_own, read_own, weights_in
from unbroken.exchange.source import Source
from unbroken.storage import Location, open_folder, open_parent
from unbroken.storage.folder import Folder
from unbroken.wording import listed


def open_source(
    location: Location,
    report: Report,
    step: str | None = None,
    *,
    weights_only: bool = False,
    outline: bool = False,
    runs_below: bool = True,
) -> Source:
    """Open a file, a folder, a five-file prefix, or one of our runs or checkpoints.

    `step` is last, best or a step. None is the last, or the file that the layout calls its best.
    An `outline` is for shapes and counters: large tensors in an object store are left as zeros.
    With `runs_below`, a folder stands for the one run of ours that lies further down in it.
    """
    check_step(step)
    folder = open_folder(location)
    try:
        source = _Opener(step, weights_only, outline, runs_below, report).open(folder)
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror or error}.") from None
    if step and step.isdecimal() and source.step != int(step):
        raise InputError(f"{source} is not a checkpoint of step {step}.")
    return source


def check_step(step: str | None) -> None:
    if step not in (None, "last", "best") and not str(step).isdecimal():
        raise InputError(f"Expected last, best or a step, not {step!r}.")


@dataclass(frozen=True)
class _Opener:
    step: str | None
    weights_only: bool
    outline: bool
    runs_below: bool
    report: Report

    def open(self, place: Folder) -> Source:
        if place.stamp(""):
            return self._unchosen(place, self._open_file(*open_parent(place.location)))
        if names := place.list():
            if is_own(place, names):
                source = read_own(place, self.step, self.weights_only, self.report)
                return self._unchosen(place, source) if is_checkpoint(names) else source
            return self._read(place, self._choose(place, find_series(place, self.runs_below)))
        folder, prefix = open_parent(place.location)
        for name in (f"{prefix.removesuffix('-')}-{part}.th" for part in ("model", "model-ema")):
            if folder.stamp(name):
                return self._unchosen(place, self._read(folder, name))
        raise NoCheckpointError(str(place), "it is empty or does not exist")

    def _unchosen(self, place: Folder, source: Source) -> Source:
        """`place` names `source` alone, so `step` has had nothing to choose from."""
        if self.step == "best" and not open_parent(place.location)[1].startswith("best"):
            self.report(Warned(f"{place} is one checkpoint, so it is used, best or not."))
        return source

    def _open_file(self, folder: Folder, name: str) -> Source:
        if name == LATEST and (path := tagged_latest(folder)):
            return self._read(folder, path)
        if weights_in(name) and is_checkpoint(folder.list()):
            source = read_own(folder, None, self.weights_only, self.report)
            pointed_at = weights_in(name)
            return dataclasses.replace(source, location=folder.uri(name), pointed_at=pointed_at)
        match = FIVE_FILE.fullmatch(name)
        in_split = next((kind for kind, file in SPLIT.items() if file == name), None)
        pointed_at = weights_in(match[2]) if match else in_split
        return dataclasses.replace(self._read(folder, name), pointed_at=pointed_at)

    def _read(self, root: Folder, path: str) -> Source:
        if not root.stamp(path):
            return self.open(root.child(path))
        folder, name = open_parent(root.child(path).location)
        files = Files(folder, self.outline)
        source = read_layout(files, name, self.weights_only, self.report)
        marks = {folder.show(file): mark for file, mark in files.fingerprints.items()}
        return dataclasses.replace(source, location=folder.uri(name), files=marks)

    def _choose(self, folder: Folder, series: list[Candidate]) -> str:
        def tagged(tag: str) -> str | None:
            paths = [candidate.path for candidate in series if candidate.tag == tag]
            if len(paths) > 1:
                raise several(folder, paths)
            return next(iter(paths), None)

        if self.step in (None, "best") and (best := tagged("best")):
            return best
        if self.step == "best" and series[0].series[0] != OURS:
            self.report(Warned(f"{folder} marks no checkpoint as its best, so its last is used."))
        if len(series) == 1:
            return series[0].path
        if self.step and self.step.isdecimal():
            return _at_step(folder, series, int(self.step))
        if last := tagged("last") or tagged_latest(folder, series[0].series[1]):
            return last
        newest = max(series, key=lambda candidate: candidate.number or 0)
        rivals = [c.path for c in series if c.number is None or c is newest]
        return max(rivals, key=lambda path: _rank(folder, path))


def _rank(folder: Folder, path: str) -> tuple[int, bool]:
    """The checkpoint's step, and whether it has an optimizer."""
    source = open_source(folder.child(path).location, lambda _: None, outline=True)
    return source.step or 0, source.optimizer is not None


def _at_step(folder: Folder, series: list[Candidate], step: int) -> str:
    likely = [c.path for c in series if c.number in (None, step)]
    for paths in (likely, [candidate.path for candidate in series]):
        ranks = {path: _rank(folder, path) for path in paths}
        if matching := [path for path in paths if ranks[path][0] == step]:
            return max(matching, key=ranks.__getitem__)
    steps = listed(sorted({found for found, _ in ranks.values()}), 20)
    raise InputError(f"{folder} has no checkpoint of step {step}. It has {steps}.")
