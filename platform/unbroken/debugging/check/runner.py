"""Training a recipe's first steps as a reference, and comparing each experiment with them."""

import time
from typing import Any

from unbroken.datasets.order import DataOrder
from unbroken.debugging.check import experiments
from unbroken.debugging.check.experiments import Diagnosis, Experiment, diagnose
from unbroken.debugging.check.traced_runs import TracedRuns
from unbroken.debugging.check.tracing import Trace
from unbroken.debugging.text import say, warn
from unbroken.errors import InputError, UnbrokenError
from unbroken.monitoring.events import EventSink
from unbroken.recipes.reference import RecipeReference
from unbroken.run.run import RunReader
from unbroken.settings.config import PREFIX, Config
from unbroken.wording import counted

_DEFAULT_STEPS = 6
_LONGEST_EPOCH = 30  # a check runs past the end of an epoch that has at most this many steps
_BASE_TIMEOUT_SECONDS = 60.0

# Save and log every step. These are all free settings, so they change no weight or schedule.
_FREE_SETTINGS = {
    "checkpoint_every_updates": 1,
    "checkpoint_every_seconds": None,
    "keep_last": 1,
    "keep_best": None,
    "keep_every_updates": None,
    "ema_snapshots": None,
    "log_every_updates": 1,
    "log_loss_every_epochs": None,
    "val_every_updates": None,
    "val_extra_steps": None,
    "preview_count": 2,
    "loader_workers": 0,
    "diverge_after_skips": None,
    PREFIX + "audit_every_updates": None,  # an audit's second try would blur the comparison
}


class CheckRunner:
    def __init__(
        self,
        runs: TracedRuns,
        recipe: RecipeReference,
        config: Config,
        steps: int | None,
        report: EventSink,
    ) -> None:
        """Trains the reference run."""
        self._runs, self._recipe, self._config, self._report = runs, recipe, config, report
        self._settings = settings = config.settings
        self._free: dict[str, Any] = dict(_FREE_SETTINGS)
        self._steps = steps = min(steps or self._default_steps(), settings.max_steps)
        extent = f"{counted(steps, 'step')}, with microbatches={settings.microbatches}"
        say(report, f"Checking {recipe.class_name} over {extent}.")
        if settings.microbatches == 1:
            warn(report, "With microbatches=1 only one worker computes. Try microbatches=3 too.")

        middle = max(steps // 2, 1)  # evaluate early, so that side effects reach later steps
        self._free["val_extra_steps"] = [middle]
        self._free["sample_every_updates"] = settings.sample_every_updates and middle
        started = time.monotonic()
        self._reference = run, trace = self._train_reference(steps)
        self._timeout = _BASE_TIMEOUT_SECONDS + 20 * (time.monotonic() - started)
        for warning in trace.warnings:
            warn(report, warning)
        if len(run.read_log().skipped_steps()) == steps:
            raise UnbrokenError(
                f"None of the {steps} steps was finite, so there is no update to compare. "
                "Under fp16, check more steps. Otherwise train, and replay step 1 with --anomaly."
            )

    def check_locally(self) -> list[Diagnosis]:
        # If a run does not even repeat, every other experiment would fail for that one reason.
        if diagnosis := self.run(experiments.OTHER_HASH_SEED):
            return [self.run(experiments.REPEATED) or diagnosis]
        series = [experiments.resumed(self._steps), experiments.WITHOUT_EVALUATION]
        series += [experiments.LOADER_WORKERS, experiments.on_workers(experiments.LOCAL_WORKERS)]
        return [diagnosis for experiment in series if (diagnosis := self.run(experiment))]

    def check_on_ray(self, workers: int) -> list[Diagnosis]:
        """Stops at the first fault, since launches are slow and later ones would repeat it."""
        device = self._reference[0].last_attempt().environment["device"]
        say(self._report, f"  {experiments.REFERENCE.name}: on {device}")
        series = [experiments.REPEATED_ON_RAY]
        if workers > 1:
            series.append(experiments.on_workers(workers))
        series += [experiments.killed(workers, self._steps), experiments.LOADER_WORKERS]
        return next(([diagnosis] for diagnosis in map(self.run, series) if diagnosis), [])

    def run(self, experiment: Experiment) -> Diagnosis | None:
        outcome = self._runs.run(
            experiment, self._recipe, self._config, self._free, self._steps, self._timeout
        )
        # Data that cannot go to loader workers breaks no promise, unless the run asks for them.
        is_optional = experiment is experiments.LOADER_WORKERS and not self._settings.loader_workers
        if is_optional and (error := outcome[1].error):
            say(self._report, f"  {experiment.name}: not possible. {error.splitlines()[-1]}")
            return None
        fault = diagnose(experiment, self._reference, outcome)
        say(self._report, f"  {fault.headline if fault else f'{experiment.name}: the same bits'}")
        return fault

    def _train_reference(self, steps: int) -> tuple[RunReader, Trace]:
        run, trace = self._runs.run(
            experiments.REFERENCE, self._recipe, self._config, self._free, steps
        )
        if trace.error:
            raise (InputError if trace.is_bad_input else UnbrokenError)(trace.error)
        return run, trace

    def _default_steps(self) -> int:
        """The data's size comes from a run of 0 steps, since only workers train the recipe."""
        run, _ = self._train_reference(0)
        size, settings = run.last_attempt().train_size, self._settings
        assert size is not None
        order = DataOrder(size, settings.batch_size, settings.seed, drop_last=settings.drop_last)
        is_short = order.steps_per_epoch <= _LONGEST_EPOCH
        return max(order.steps_per_epoch + 2 if is_short else 0, _DEFAULT_STEPS)
