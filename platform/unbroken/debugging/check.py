"""`unbroken check`: short runs that prove that a recipe keeps the promises, or show where not."""

import contextlib
import dataclasses
import pickle
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from unbroken.batches.order import DataOrder
from unbroken.debugging import experiments
from unbroken.debugging.diagnosis import Diagnosis, diagnose
from unbroken.debugging.experiments import WORKERS, Experiment, Lab, open_lab
from unbroken.debugging.logs import LogLines
from unbroken.debugging.text import counted, listed, printable, say
from unbroken.debugging.tracing import Trace
from unbroken.errors import InputError, UnbrokenError
from unbroken.events import Report, Warned
from unbroken.launching.plan import Plan, plan_train
from unbroken.recipes.recipe import Recipe
from unbroken.recipes.reference import RecipeReference, find_recipe, refuse_while_importing_a_recipe
from unbroken.rundir.attempts import last_attempt
from unbroken.settings.schema import Settings
from unbroken.settings.text import read_mapping
from unbroken.storage import Location
from unbroken.storage.folder import Folder

_USUAL_STEPS = 6
_LONGEST_EPOCH = 30  # in steps, that a check goes through to meet its short batch and the next
_PATIENCE = 60.0  # seconds that a launch gets, besides twenty times what the first run took

# All free, so every schedule stays as it is.
_WATCHING = {
    "checkpoint_every_updates": 1,
    "checkpoint_every_seconds": None,
    "keep_last": 1,
    "keep_best": None,
    "keep_every_updates": None,
    "ema_snapshots": None,
    "log_every_updates": 1,
    "log_loss_every_epochs": None,
    "val_every_updates": None,
    "preview_count": 2,
    "loader_workers": 0,
    "diverge_after_skips": None,
}


def check(
    recipe: str | Path | type[Recipe],
    settings: Mapping[str, Any] | None = None,
    *,
    config: Location | None = None,
    steps: int | None = None,
) -> None:
    """Prove in a few steps that `recipe` is repeatable, exact on resume and alike on 3 workers.

    Returns quietly if it is. Otherwise raises UnbrokenError, with the first step and tensor that
    differ and the likely cause. `settings` lie over those in the YAML file `config`.
    """
    __tracebackhide__ = True  # pytest then shows the diagnosis under the user's own line
    if failure := find_faults(plan_check(recipe, settings, config), steps, lambda _: None):
        raise UnbrokenError(failure)


def plan_check(
    recipe: str | Path | type[Recipe], settings: Mapping[str, Any] | None, config: Location | None
) -> Plan:
    refuse_while_importing_a_recipe()
    given = (read_mapping(config) if config is not None else {}) | dict(settings or {})
    return plan_train(find_recipe(recipe), given, None, WORKERS)


def find_faults(
    plan: Plan, steps: int | None, report: Report, lab: Lab | None = None
) -> str | None:
    """The whole diagnosis, if there is anything to diagnose."""
    if steps is not None and (not isinstance(steps, int) or steps < 2):
        raise InputError(f"A check needs at least 2 steps, to resume in between, not {steps!r}.")
    with (
        contextlib.nullcontext(lab) if lab else open_lab() as place,
        _sendable(plan.recipe) as recipe,
    ):
        faults = _Check(place, recipe, plan, steps, report).faults()
    if not faults:
        return None
    lines, causes = [f"{plan.recipe.class_name} does not keep the promises."], []
    for experiment, fault in faults:
        lines += ["", f"{experiment.name}: {fault.headline}.", *(f"  {e}" for e in fault.evidence)]
        if fault.cause:
            lines.append(f"  Likely cause: {'as above.' if fault.cause in causes else fault.cause}")
            causes.append(fault.cause)
    return printable("\n".join(lines))


class _Check:
    def __init__(
        self, lab: Lab, recipe: RecipeReference, plan: Plan, steps: int | None, report: Report
    ) -> None:
        """Makes the reference run."""
        self._lab, self._recipe, self._report = lab, recipe, report
        self._settings = settings = plan.config.settings
        self._values = plan.config.values() | _WATCHING | experiments.UNWATCHED.settings
        self._steps = min(steps or self._enough_steps(settings), settings.max_steps)
        say(
            report,
            f"Checking {recipe.class_name}: {counted(self._steps, 'step')}, each in {settings.microbatches} microbatch{'es' * (settings.microbatches > 1)}.",
        )
        if settings.microbatches == 1:
            report(Warned("With microbatches=1 only one worker computes. Try microbatches=3 too."))

        # Step 0 shows the initial weights. After the other, training has time to feel its effects.
        middle = max(self._steps // 2, 1)
        self._values |= {"val_extra_steps": [0, middle]}
        if settings.sample_every_updates:
            self._values["sample_every_updates"] = middle
        started = time.monotonic()
        self._reference = self._first_run(self._steps)
        self._seconds = _PATIENCE + 20 * (time.monotonic() - started)
        for warning in self._reference[1].warnings:
            report(Warned(printable(warning)))
        if (
            sum(line.event == "skip" for line in LogLines(self._reference[0]).after(0))
            == self._steps
        ):
            raise UnbrokenError(
                f"None of the {self._steps} steps was finite, so there is no update to compare. "
                "Under fp16, check more steps. Otherwise train, and replay step 1 with --anomaly."
            )

    def faults(self) -> list[tuple[Experiment, Diagnosis]]:
        # Where a run does not even repeat, every other experiment would fail for that one reason.
        if rehashed := self._try(experiments.REHASHED):
            repeated = self._try(experiments.REPEATED)
            return [
                (experiments.REPEATED, repeated) if repeated else (experiments.REHASHED, rehashed)
            ]
        stops = sorted({min(1, self._steps - 1), max(self._steps - 2, min(1, self._steps - 1))})
        name = f"Resumed after step{'s' * (len(stops) > 1)} {listed(stops)}"
        resumed = dataclasses.replace(experiments.RESUMED, name=name, stops=tuple(stops))
        rest = (resumed, experiments.UNWATCHED, experiments.PREFETCHED, experiments.SPREAD)
        return [(experiment, fault) for experiment in rest if (fault := self._try(experiment))]

    def _try(self, experiment: Experiment) -> Diagnosis | None:
        outcome = self._lab.conduct(
            experiment, self._recipe, self._values, self._steps, self._seconds
        )
        fault = diagnose(experiment, self._reference, outcome)
        verdict = fault.headline if fault else "the same bits"
        # Data that cannot go to loader workers breaks no promise, unless the run asks for them.
        if (
            experiment is experiments.PREFETCHED
            and not self._settings.loader_workers
            and fault
            and not fault.cause
        ):
            fault, verdict = None, f"not possible ({fault.evidence[-1].strip()})"
        say(self._report, f"  {experiment.name}: {verdict}")
        return fault

    def _first_run(self, steps: int) -> tuple[Folder, Trace]:
        folder, trace = self._lab.conduct(experiments.REFERENCE, self._recipe, self._values, steps)
        if trace.error:
            raise (InputError if trace.is_bad_input else UnbrokenError)(trace.error)
        return folder, trace

    def _enough_steps(self, settings: Settings) -> int:
        """The size of the data takes a process of its own to learn: the caller's must stay clean."""
        size = last_attempt(self._first_run(0)[0])["train_size"]
        epoch = DataOrder(
            size, settings.batch_size, 0, drop_last=settings.drop_last
        ).steps_per_epoch
        return max(epoch + 2, _USUAL_STEPS) if epoch <= _LONGEST_EPOCH else _USUAL_STEPS


@contextlib.contextmanager
def _sendable(recipe: RecipeReference) -> Iterator[RecipeReference]:
    """A class that no other process can import travels by value, with what it uses of its module."""
    has_no_name = recipe.kind == "module" and not recipe.target.replace(".", "_").isidentifier()
    portable = recipe if has_no_name else recipe.portable()
    home = portable.loaded and sys.modules.get(portable.loaded.__module__)
    with contextlib.ExitStack() as stack:
        if home and home.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(home)
            stack.callback(cloudpickle.unregister_pickle_by_value, home)
        try:
            cloudpickle.dumps(portable)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise InputError(
                f"{recipe.class_name} cannot be sent to another process: {error}. "
                "Define it at the top level of a file, and give that file."
            ) from None
        yield portable
