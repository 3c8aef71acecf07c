"""`train --dry-run`: start the workers that the plan asks for, and say what the run would be."""

import dataclasses
import tempfile
from typing import Any

from unbroken.errors import DivergedError, UnbrokenError
from unbroken.launch.launcher import Launcher
from unbroken.launch.plan import Plan
from unbroken.launch.signals import StopFlag
from unbroken.monitoring.events import Event, EventSink, Info, Warned
from unbroken.monitoring.timing import Timing
from unbroken.run.ownership import own
from unbroken.settings.text import show_value
from unbroken.storage import open_folder
from unbroken.wording import counted, listed, printable
from unbroken.worker.dry_run import DryRun, Measured


def dry_run(plan: Plan, launcher: Launcher, report: EventSink, stop: StopFlag) -> dict[str, Any]:
    """Returns what it prints."""

    def without_progress(event: Event) -> None:
        if isinstance(event, Info | Warned):
            report(event)

    values = plan.config.values()
    for warning in plan.warnings:
        report(Warned(warning))
    # Before the workers start, since they may run out of memory.
    lines = [f"  {key}: {show_value(value)}" for key, value in values.items()]
    report(Info("\n".join(["Settings:", *lines])))
    with tempfile.TemporaryDirectory() as scratch, own(folder := open_folder(scratch)) as ticket:
        job = dataclasses.replace(
            plan.job(folder, ticket), is_dry=True, inexact=launcher.options.inexact
        )
        function = DryRun(plan.folder.location if plan.folder and plan.record else None)
        outcome = launcher.train(function, job, plan.config, without_progress, stop)
    if outcome.signal:
        raise SystemExit(128 + outcome.signal)
    if outcome.status == "diverged":
        raise DivergedError(f"The dry run diverged: {outcome.reason}.")
    if not isinstance(outcome, Measured):
        raise UnbrokenError(f"The dry run was cut short ({outcome.reason}).")
    report(Info("\n".join(map(printable, _in_words(plan, outcome.facts)))))
    return {"settings": values, **outcome.facts}


def _in_words(plan: Plan, facts: dict[str, Any]) -> list[str]:
    code = plan.recipe.code
    memory = Timing(peak_memory=facts["peak_memory"], peak_gpu_memory=facts["peak_gpu_memory"])
    where = f", on the fullest of {facts['workers']} workers" if facts["workers"] > 1 else ""
    lines = ["Data:", *(f"  {key}: {text}" for key, text in facts["data"].items())]
    if code:
        lines.append(f"Code: {listed(map(code.place, code.sources))}")
    lines += [
        f"Weights: {facts['weights']:,}, of which {facts['trainable_weights']:,} are trained",
        f"Peak memory: {memory.memory_in_words}{where}",
        f"Checkpoint size: {_size(facts['checkpoint_size'])}",
    ]
    if plan.record:
        changes = f", with {listed(plan.differences)}" if plan.differences else ""
        lines.append(f"{plan.folder} has {counted(plan.saved_step, 'step')} done{changes}.")
    return [*lines, "This was a dry run, so no run was written."]


def _size(count: int) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"
