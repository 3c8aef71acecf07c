"""Deciding which trial runs next, and whether a running trial continues or is pruned."""

import json
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler, TrialScheduler

from unbroken.events import Stop
from unbroken.launching.signals import StopFlag
from unbroken.run.run import Run
from unbroken.storage.folder import Folder
from unbroken.sweeps.plan import SweepPlan, Values
from unbroken.sweeps.records import Trial, TrialStore, trial_path

NO_METRIC = Stop("the metric is missing")


class TrialManager:
    """The state of a running sweep. Tune calls it from one thread, through driver.py."""

    def __init__(
        self,
        plan: SweepPlan,
        folder: Folder,
        store: TrialStore,
        stop_flag: StopFlag,
        on_end: Callable[[Trial], None],
    ) -> None:
        self.plan = plan
        self.folder = folder
        self._store = store
        self.stop_flag = stop_flag
        self._on_end = on_end
        self.pending = plan.trials_to_run(store.trials())
        self.running: set[int] = set()
        self._saved_steps: dict[int, int] = {}
        self._asha = _Asha(plan)
        for trial in store.trials().values():
            for rung, score in trial.rungs.items():
                self._asha.allows(trial.number, rung, score)

    def next_config(self) -> dict[str, Any] | None:
        while self.pending and not self.stop_flag():
            number = self.pending.pop(0)
            trial = self._store.trials().get(number)
            values = trial.values if trial else self._new_values(number)
            if values is not None:
                trial = trial or Trial(number=number, values=values)
                self._store.save(trial, status="unfinished", error=None)
                given = self.plan.trial_settings(values)
                resolved = self.plan.config(values).values()
                settings = {key: resolved[key] for key in (*given, "microbatches")}
                # Pass JSON text, or Tune would merge, flatten and search the values again.
                return {"number": number, "settings": json.dumps(settings)}
        return None

    def on_update(self, number: int, update: dict[str, Any]) -> bool:
        """Record what a trial reports, and return whether it should train further."""
        trial, status = self._store[number], update.pop("status")
        if status == "interrupted":
            return False
        metric, score = self.plan.space.metric, self.plan.score(update.get("metrics", {}))
        if status == "at rung":
            rung = update["step"]
            passes = rung in trial.rungs or self._asha.allows(number, rung, score)
            status = "unfinished" if passes else "pruned"
            update["rungs"] = trial.rungs | {rung: score}
        if status in ("diverged", "failed"):
            update["metrics"] = {}
        elif metric not in update["metrics"]:
            status, update["error"] = "failed", f"It has no metric {metric!r}."
            if not any(other.status == "finished" for other in self._store.trials().values()):
                self.stop_flag.request(NO_METRIC)  # no other trial will have the metric either
        elif score is None:
            status, update["error"] = "diverged", f"{metric} is not finite"
        trial = self._store.save(trial, status=status, **update)
        if status != "unfinished":
            self._on_end(trial)
        return status == "unfinished"

    def has_advanced(self, number: int) -> bool:
        """Whether the trial has saved a later step since the last call."""
        before = self._saved_steps.get(number, 0)
        self._saved_steps[number] = self._run(number).checkpoints.newest_step()
        return self._saved_steps[number] > before

    def has_stopped(self) -> bool:
        return bool(self.stop_flag()) and not self.running

    def _run(self, number: int) -> Run:
        return Run(self.folder.child(trial_path(number)))

    def _new_values(self, number: int) -> Values | None:
        if self.plan.space.search != "optuna":
            return self.plan.trainings[number - 1]
        if record := self._run(number).read_record():  # the trial's own record was lost
            return {axis.key: record.settings[axis.key] for axis in self.plan.axes}
        from unbroken.sweeps.optuna_search import suggest

        return suggest(self.plan, self._store.trials().values(), number)


class _Asha:
    """Tune's ASHA, keyed by our trial numbers because Tune's ids do not survive a restart."""

    def __init__(self, plan: SweepPlan) -> None:
        self._known: set[int] = set()
        self._scheduler: Any = plan.space.asha and ASHAScheduler(
            time_attr="step",
            metric="score",
            mode=plan.space.mode,
            max_t=plan.max_steps,
            grace_period=plan.rungs()[0],
            reduction_factor=plan.space.asha.reduction_factor,
            stop_last_trials=False,
        )

    def allows(self, number: int, rung: int, score: float | None) -> bool:
        if score is None:
            return False
        trial = SimpleNamespace(trial_id=number)
        if number not in self._known:
            self._known.add(number)
            self._scheduler.on_trial_add(None, trial)
        decision = self._scheduler.on_trial_result(None, trial, {"step": rung, "score": score})
        return decision == TrialScheduler.CONTINUE
