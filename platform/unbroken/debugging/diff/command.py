"""`unbroken diff`: whether two runs have the same bits, and if not, where they differ."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from unbroken.checkpointing.manifest import Manifest, Provenance
from unbroken.checkpointing.reader import CheckpointReader
from unbroken.debugging.diff.checkpoints import CheckpointComparison, compare_checkpoints
from unbroken.debugging.diff.logs import LogComparison, RunLog, compare_logs
from unbroken.debugging.text import differences, say, table
from unbroken.errors import DamageError, InputError
from unbroken.monitoring.events import EventSink
from unbroken.run.attempts import Attempt
from unbroken.run.record import RunRecord
from unbroken.run.run import Kind, RunReader, checkpoints_in, kind_of
from unbroken.run.stored_code import are_other_versions, folder_of
from unbroken.settings.changes import affects_evaluation, is_free
from unbroken.settings.config import PREFIX, RESERVED
from unbroken.settings.schema import Settings
from unbroken.storage.folder import read_errors_as_input
from unbroken.storage.location import LocationLike
from unbroken.wording import counted, listed, printable_lines

_MAX_LISTED = 10


@dataclass(frozen=True)
class Side:
    """One of the two things that are compared: a run, or the folder of one checkpoint."""

    run: RunReader  # a checkpoint's folder reads as a run with no record, attempts or log
    is_run: bool
    checkpoints: CheckpointReader
    steps: list[int]  # of the checkpoints that may be compared
    reached: int  # the step that the run got to
    record: RunRecord | None
    last_attempt: Attempt
    manifest: Manifest | None = None  # of the checkpoint that was chosen for the comparison

    @classmethod
    def open(cls, location: LocationLike, step: int | None) -> Self:
        """The run as it is now, or as if it had stopped at `step`."""
        run, record = RunReader(location), None
        with read_errors_as_input(run.folder):
            if (kind := kind_of(run.folder)) in (Kind.OTHER, Kind.CHECKPOINTS):
                raise InputError(f"{run.folder} is neither a run nor a checkpoint's folder.")
            checkpoints = checkpoints_in(run.folder, kind)
            with contextlib.suppress(InputError):  # the bits can be compared without the record
                record = run.read_record()
            attempt, steps = run.last_attempt(), checkpoints.steps()
            if step is None:
                reached = run.reached_step(attempt, steps)
                return cls(run, kind is Kind.RUN, checkpoints, steps, reached, record, attempt)
        if step not in steps:
            others = listed(steps[::-1], 10) or "none"
            raise InputError(f"{run.folder} has no checkpoint of step {step}. It has {others}.")
        return cls(run, kind is Kind.RUN, checkpoints, [step], step, record, Attempt())

    def __str__(self) -> str:
        ending = f", diverged: {self.last_attempt.reason}" if self.has_diverged else ""
        return f"{self.run.folder.show_relative()}, step {self.reached}{ending}"

    @property
    def has_diverged(self) -> bool:
        return self.last_attempt.status == "diverged"

    def with_checkpoint(self, step: int | None) -> Self:
        return self if step is None else replace(self, manifest=self.checkpoints.manifest(step))

    def settings(self) -> dict[str, Any]:
        """The checkpoint's, or else the run's. Snapshots and a Checkpointer's folders have none."""
        source = self.manifest.details if self.manifest else self.record
        return source.settings if source else {}

    def provenance(self) -> Provenance | None:
        return self.manifest.details if self.manifest else self.last_attempt.provenance

    def log(self) -> RunLog:
        # Find the last step whose rows must all exist. Rows are written in order, and before
        # the checkpoint of their step.
        complete = [self.run.logged_step() - 1]
        if (manifest := self.manifest) and manifest.details:
            complete.append(manifest.step if manifest.details.observed else manifest.step - 1)
        if self.last_attempt.status in ("finished", "diverged"):
            complete.append(self.reached)
        first_step = ((self.record and self.record.lineage) or {}).get("first_step")
        return RunLog(self.run, max(complete), first_step or -1, self.settings())


def diff(first: LocationLike, second: LocationLike, step: int | None, report: EventSink) -> bool:
    """Whether two runs or checkpoints are bit-identical, as they are now or at `step`."""
    while True:
        a, b = Side.open(first, step), Side.open(second, step)
        common = {*a.steps} & {*b.steps}
        chosen = [(side, max(common or side.steps, default=None)) for side in (a, b)]
        try:
            with read_errors_as_input(f"{a.run.folder} or {b.run.folder}"):
                a, b = (side.with_checkpoint(n) for side, n in chosen)
                same, lines = _compare(a, b, step)
        except DamageError as error:
            if any(n is not None and side.checkpoints.was_pruned(n) for side, n in chosen):
                continue  # a live run has pruned the checkpoint, so choose again
            advice = "--step compares another checkpoint."
            raise DamageError(printable_lines(f"{error}. {advice}")) from None
        say(report, *lines)
        return same


def _compare(a: Side, b: Side, until: int | None) -> tuple[bool, list[str]]:
    """Whether the sides are identical, and the lines to print."""
    settings = differences(a.settings(), b.settings()) if a.settings() and b.settings() else {}
    lines = [f"A: {a}", f"B: {b}", *_setup_lines(a, b, settings)]
    logs = LogComparison()
    if a.is_run and b.is_run:
        logs, about_logs = _log_lines(a, b, set(settings), until)
        lines += ["", *about_logs]

    in_a, in_b = a.manifest, b.manifest
    if not (in_a and in_b):
        lacking = "neither has a" if in_a is in_b else f"{'B' if in_a else 'A'} has no"
        verdict = "Not identical" if logs.first else "Not shown to be identical"
        return False, [*lines, "", f"{verdict}: {lacking} checkpoint, so no tensor is compared."]
    step, same_step = in_a.step, in_a.step == in_b.step
    # Two checkpoint folders are compared whatever their steps. Runs need a step in common.
    if not same_step and (a.is_run or b.is_run):
        verdict = "Not identical: no step has a checkpoint in both, so no tensor is compared."
        return False, [*lines, "", verdict]
    checkpoints = compare_checkpoints((a.checkpoints, in_a), (b.checkpoints, in_b))
    heading = f"Checkpoints of step {step}" if same_step else "Checkpoints"
    lines += ["", *_checkpoint_lines(heading, checkpoints), ""]

    if checkpoints.differing or logs.first or not same_step:
        return False, [*lines, "Not identical."]
    if a.is_run and b.is_run and (lead := _describe_lead(a, b)):
        verdict = f"Not identical: they agree at step {step}, but {lead}."
        return False, [*lines, f"{verdict} --step {step} compares only that far."]
    if logs.unreadable:
        verdict = f"Not shown to be identical: the checkpoints of step {step} agree"
        return False, [*lines, f"{verdict}, but some other files could not be read."]
    return True, [*lines, f"Bit-identical at step {step}."]


def _describe_lead(a: Side, b: Side) -> str | None:
    """Describe how one run is ahead of the other, if it is."""
    if a.reached != b.reached:
        name, side = ("A", a) if a.reached > b.reached else ("B", b)
        ending = " and diverged" if side.has_diverged else ""
        return f"{name} went on to step {side.reached}{ending}"
    if a.steps[-1] != b.steps[-1]:
        return f"only {'A' if a.steps[-1] > b.steps[-1] else 'B'} has a later checkpoint"
    return None


def _setup_lines(a: Side, b: Side, settings: Mapping[str, tuple[str, str]]) -> list[str]:
    """Differences in the set-up, which may explain other bits but never decide the verdict."""
    rows = []
    first, second = (side.record.recipe["class_name"] if side.record else "" for side in (a, b))
    if first and second and first != second:
        rows.append(("recipe", first, second, ""))
    first, second = ((side.record and side.record.code) or "" for side in (a, b))
    if are_other_versions(first, second):
        rows.append(("code", folder_of(first), folder_of(second), ""))
    for key, pair in settings.items():
        is_harmless = is_free(_in_full(key, a, b), values=pair)
        rows.append((key, *pair, "never touches the weights" if is_harmless else ""))
    if (of_a := a.provenance()) and (of_b := b.provenance()):
        for role, pair in differences(of_a.fingerprints, of_b.fingerprints).items():
            rows.append((f"{role} data", *pair, ""))
        for key, pair in differences(of_a.environment, of_b.environment).items():
            matters = key in of_a.machine | of_b.machine
            rows.append((key, *pair, "so the same bits are not promised" if matters else ""))
    return ["", "Set up differently:", *table([("", "A", "B", ""), *rows])] if rows else []


def _in_full(key: str, a: Side, b: Side) -> str:
    """`unbroken.KEY`, if the records show that no recipe's option has this newer setting's name."""
    records = [side.record for side in (a, b) if key in side.settings() or not side.settings()]
    is_ours = all(r and r.options is not None and key not in r.options for r in records)
    return PREFIX + key if is_ours and key in Settings.model_fields.keys() - RESERVED else key


def _log_lines(
    a: Side, b: Side, differing_keys: set[str], until: int | None
) -> tuple[LogComparison, list[str]]:
    of_a, of_b = a.log(), b.log()
    keys = differing_keys | of_a.changed_keys | of_b.changed_keys
    eval_keys = sorted(key for key in keys if affects_evaluation(_in_full(key, a, b)))
    logs = compare_logs(of_a, of_b, until, evaluations=not eval_keys, same_cadence=not keys)
    if logs.first:
        lines = [f"Logs: first differ at step {logs.first.step}: {logs.first.text}."]
    elif logs.rows or logs.previews:
        previews = f" and {counted(logs.previews, 'preview')}" if logs.previews else ""
        both = counted(logs.rows, "row") + previews
        lines = [f"Logs: identical in the {both} that both have, up to step {logs.last_step}."]
    else:
        lines = ["Logs: no row in common."]
    if eval_keys:
        lines.append(f"  Validation and previews are left out, because of {listed(eval_keys)}.")
    lines += [f"  Not compared: {problem}." for problem in logs.unreadable[:_MAX_LISTED]]
    if (more := len(logs.unreadable) - _MAX_LISTED) > 0:
        lines.append(f"  Not compared: {more:,} more.")
    return logs, lines


def _checkpoint_lines(heading: str, found: CheckpointComparison) -> list[str]:
    if not found.differing:
        return [f"{heading}: identical in {listed(found.identical, 20)}."]
    files = [*found.differing.items(), *((file, "identical") for file in found.identical)]
    lines = [f"{heading}:", *table(files)]
    if found.values:
        rows = [(value.name, value.text) for value in found.values[:_MAX_LISTED]]
        lines += ["", "Differing most, raw weights first:", *table(rows)]
    return lines
