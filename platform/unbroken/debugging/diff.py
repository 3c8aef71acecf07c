"""`unbroken diff`: whether two runs have the same bits, and if not, where they part."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from unbroken.checkpointing.manifest import Manifest
from unbroken.checkpointing.shelf import Shelf
from unbroken.debugging.log_diff import changed_on_resume, compare_logs
from unbroken.debugging.shelves import LoneCheckpoint, is_checkpoint, is_run, readable, was_pruned
from unbroken.debugging.tensor_diff import CheckpointComparison, compare_checkpoints
from unbroken.debugging.text import say, table
from unbroken.errors import DamageError, InputError
from unbroken.events import Report
from unbroken.launching.launch import shown
from unbroken.rundir.directory import RunRecord
from unbroken.settings.fields import is_free
from unbroken.settings.schema import Settings
from unbroken.settings.text import show_value
from unbroken.storage import Location, open_folder
from unbroken.storage.folder import Folder
from unbroken.wording import counted, listed, printable_lines

_MOST_GAPS = 10
_SHAPE_EVALUATIONS = ("val_seed", "val_batch_size", "preview_count")


@dataclass(frozen=True)
class _Side:
    folder: Folder
    shelf: Shelf
    steps: list[int]

    @classmethod
    def open(cls, location: Location, step: int | None) -> Self:
        folder = open_folder(location)
        with readable(folder):
            if not is_run(folder) and not is_checkpoint(folder):
                raise InputError(f"{folder} is neither a run nor a checkpoint's folder.")
            shelf = Shelf(folder) if is_run(folder) else LoneCheckpoint(folder)
            steps = shelf.steps()
        if not steps:
            raise InputError(f"{folder} has no checkpoint yet.")
        if step is not None and step not in steps:
            raise InputError(
                f"{folder} has no checkpoint of step {step}. It has {listed(steps[::-1], 10)}."
            )
        return cls(folder, shelf, steps if step is None else [step])

    @property
    def is_run(self) -> bool:
        return not isinstance(self.shelf, LoneCheckpoint)

    def recipe(self) -> str | None:
        with contextlib.suppress(InputError):  # the bits can be compared without the record
            if self.is_run and (record := RunRecord.read(self.folder)):
                return record.recipe["class_name"]
        return None


def diff(first: Location, second: Location, step: int | None, report: Report) -> bool:
    """Whether two runs or checkpoints are bit-identical: as they stand, or at `step`."""
    while True:
        a, b = _Side.open(first, step), _Side.open(second, step)
        common = max({*a.steps} & {*b.steps}, default=None)
        chosen = [(side, side.steps[-1] if common is None else common) for side in (a, b)]
        try:
            with readable(f"{a.folder} or {b.folder}"):
                in_a, in_b = (side.shelf.manifest(at) for side, at in chosen)
                same, lines = _compare(a, b, in_a, in_b, step)
        except DamageError as error:
            if any(was_pruned(side.shelf, at) for side, at in chosen):
                continue  # a live run has moved on
            raise DamageError(
                printable_lines(f"{error}. --step compares another checkpoint.")
            ) from None
        say(report, *lines)
        return same


def differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """The keys whose values differ, with both as text."""

    def text(values: Mapping[str, Any], key: str) -> str:
        return show_value(values[key]) if key in values else "(absent)"

    pairs = {key: (text(a, key), text(b, key)) for key in {**a, **b}}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _compare(
    a: _Side, b: _Side, in_a: Manifest, in_b: Manifest, until: int | None
) -> tuple[bool, list[str]]:
    lines = [f"{n}: {shown(x.folder)}, step {x.steps[-1]}" for n, x in (("A", a), ("B", b))]
    lines += _set_up(a, b, in_a, in_b)
    logs_agree, step, at_one_step = True, in_a.step, in_a.step == in_b.step
    if a.is_run and b.is_run:
        logs_agree, about_logs = _logs(a.folder, b.folder, in_a, in_b, until)
        lines += ["", *about_logs]

    # Two checkpoints were named to be compared. Of runs, only one same step says anything.
    if not at_one_step and (a.is_run or b.is_run):
        verdict = "Not identical: no step has a checkpoint in both, so no tensor is compared."
        return False, [*lines, "", verdict]
    checkpoints = compare_checkpoints((a.shelf, in_a), (b.shelf, in_b))
    heading = f"Checkpoints of step {step}" if at_one_step else "Checkpoints"
    lines += ["", *_checkpoints(heading, checkpoints), ""]

    if checkpoints.differing or not logs_agree or not at_one_step:
        return False, [*lines, "Not identical."]
    if a.is_run and b.is_run and a.steps[-1] != b.steps[-1]:
        verdict = f"Not identical: they agree at step {step}, but one has gone further."
        return False, [*lines, f"{verdict} --step {step} compares only that far."]
    return True, [*lines, f"Bit-identical at step {step}."]


def _unlike(a: Manifest, b: Manifest, key: str) -> dict[str, tuple[str, str]]:
    if key not in a.details or key not in b.details:  # a snapshot, or from a user's own loop
        return {}
    return differences(a.details[key], b.details[key])


def _set_up(a: _Side, b: _Side, in_a: Manifest, in_b: Manifest) -> list[str]:
    """What may explain a difference. None of it is one by itself."""
    rows = []
    if (first := a.recipe()) and (second := b.recipe()) and first != second:
        rows.append(("recipe", first, second, ""))
    for key, pair in _unlike(in_a, in_b, "settings").items():
        rows.append((key, *pair, "never touches the weights" if _is_free(key) else ""))
    for role, pair in _unlike(in_a, in_b, "fingerprints").items():
        rows.append((f"{role} data", *pair, ""))
    for key, pair in _unlike(in_a, in_b, "environment").items():
        rows.append((key, *pair, "so the same bits are not promised"))
    return ["", "Set up differently:", *table([("", "A", "B", ""), *rows])] if rows else []


def _is_free(key: str) -> bool:
    return key in Settings.model_fields and is_free(Settings, key)


def _logs(
    a: Folder, b: Folder, in_a: Manifest, in_b: Manifest, until: int | None
) -> tuple[bool, list[str]]:
    changed = [*changed_on_resume(a).values(), *changed_on_resume(b).values()]
    keys = set(_unlike(in_a, in_b, "settings")).union(*changed)
    # Without the recipe's code, any option of its own may be a free one such as `guidance`.
    shaping = sorted(k for k in keys if k in _SHAPE_EVALUATIONS or k not in Settings.model_fields)
    logged = min(m.step - (not m.details.get("observed")) for m in (in_a, in_b))
    logs = compare_logs(a, b, until, not shaping, complete_until=-1 if keys else logged)
    if logs.first:
        lines = [f"Logs: first differ at step {logs.first.step}: {logs.first}."]
    elif logs.rows or logs.previews:
        both = counted(logs.rows, "row") + f" and {counted(logs.previews, 'preview')}" * bool(
            logs.previews
        )
        lines = [f"Logs: identical in the {both} that both have, up to step {logs.last_step}."]
    else:
        lines = ["Logs: no row in common."]
    if shaping:
        lines.append(f"  Validation and previews are left out, because of {listed(shaping)}.")
    return logs.first is None, lines


def _checkpoints(heading: str, found: CheckpointComparison) -> list[str]:
    if not found.differing:
        return [f"{heading}: identical in {listed(found.identical, 20)}."]
    files = [*found.differing.items(), *((file, "identical") for file in found.identical)]
    lines = [f"{heading}:", *table(files)]
    if found.gaps:
        gaps = [(gap.name, gap.text) for gap in found.gaps[:_MOST_GAPS]]
        lines += ["", "Differing most, raw weights first:", *table(gaps)]
    return lines
