"""The state of a running sweep: which trial trains next, how far, and from whose checkpoint."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from unbroken.launch.signals import StopFlag
from unbroken.monitoring.events import Stop
from unbroken.run.run import RunReader
from unbroken.settings.secret_options import secret_keys
from unbroken.storage.folder import Folder
from unbroken.sweeps.pbt import PopulationSearch
from unbroken.sweeps.plan import SweepPlan
from unbroken.sweeps.records import Trial, TrialStore, trial_path
from unbroken.sweeps.search import Search
from unbroken.sweeps.tree import Tree
from unbroken.sweeps.variants import Variant

NO_METRIC = Stop("the metric is missing")

_MAX_CRASHES = 2  # of a trial's process, not counting crashes that follow a new checkpoint


@dataclass(frozen=True)
class Leg:
    """A trial's training up to its next rung, or to its end, and the scoring of its variants."""

    number: int
    settings: dict[str, Any]
    metric: str
    rung: int | None = None
    kept_steps: tuple[int, ...] = ()  # where other trials may branch off
    source: tuple[int, int] | None = None  # a trial, and the step that this takes over from it
    has_chosen_cut: bool = True  # or else `microbatches` is only the trial's number of workers
    variants: Sequence[Variant] = ()  # to score if it finishes
    rung_variants: Sequence[Variant] = ()
    ended_at: int | None = None  # the trial has ended, and only its `variants` at this step are due


def search_for(plan: SweepPlan) -> Search:
    if plan.space.search == "optuna":
        from unbroken.sweeps.optuna_search import TpeSearch  # Optuna is an extra

        return TpeSearch(plan)
    return PopulationSearch(plan) if plan.space.search == "pbt" else Search(plan)


class TrialManager:
    """Hands out legs. A trial that waits, for a verdict or a shared checkpoint, holds no actor."""

    def __init__(
        self,
        plan: SweepPlan,
        folder: Folder,
        store: TrialStore,
        stop_flag: StopFlag,
        on_change: Callable[[Trial], None],
    ) -> None:
        self.plan, self.folder, self.stop_flag = plan, folder, stop_flag
        self._store, self._on_change = store, on_change
        self._search, self._tree, self._rungs = search_for(plan), Tree(plan), plan.rungs()
        self._trials = plan.planned | store.trials()
        failed = [trial for trial in self._trials.values() if trial.status == "failed"]
        for trial in [each for each in failed if self._search.may_retry(self._trials, each.number)]:
            self._trials[trial.number] = trial.model_copy(update={"status": "unfinished"})
        for trial in self._trials.values():
            self._tree.add(trial.number, trial.values)
        self._unscored = {n for n, trial in self._trials.items() if trial.lacks(plan.variants)}
        self._running: dict[int, Leg] = {}
        self._saved: dict[int, set[int]] = {}  # each trial's checkpoints, once they were needed
        self._newest_at_start: dict[int, int] = {}  # of each trial's latest leg
        self._crashes: Counter[int] = Counter()
        self._is_stuck = False  # no leg was ready at the last look, and nothing has changed since
        self._lock = threading.RLock()

    @property
    def trials_left(self) -> int:
        with self._lock:
            return self.trainings_left + len(self._unscored)

    @property
    def trainings_left(self) -> int:
        """Under PBT, whose later trials are not known yet, how many can train at a time."""
        with self._lock:
            unfinished = sum(trial.status == "unfinished" for trial in self._trials.values())
            return unfinished + self._search.still_to_propose(self._trials)

    def next_leg(self) -> Leg | None:
        """None if all that is left must wait for the legs that are running."""
        with self._lock:
            if self._is_stuck or self.stop_flag():
                return None
            self._judge()
            if unscored := self._unscored - self._running.keys():
                return self._begin_scoring(self._trials[min(unscored)])
            while True:
                ready = (t for _, t in sorted(self._trials.items()) if self._is_ready(t))
                if trial := next(ready, None):
                    return self._begin(trial)
                # A search learns from the scores, so it waits for those that are being added.
                if self._unscored or not (proposed := self._search.propose(self._trials)):
                    self._is_stuck = True
                    return None
                for trial in proposed:
                    self._tree.add(trial.number, trial.values)
                    self._save(trial)

    def is_done(self) -> bool:
        return not self._running and (self._is_stuck or bool(self.stop_flag()))

    def on_saved(self, number: int, step: int) -> None:
        with self._lock:
            if (leg := self._running.get(number)) and step in leg.kept_steps:
                self._checkpoints(number).add(step)
                self._is_stuck = False

    def on_update(self, number: int, update: dict[str, Any]) -> None:
        """Record how a leg has ended."""
        with self._lock:
            self._release(number)
            trial, status = self._trials[number], update.pop("status")
            if status == "interrupted":
                return
            if number in self._unscored:
                self._end_scoring(trial, update.get("scored", {}), update.get("error"))
                return
            metric, is_at_rung = self.plan.space.metric, status == "at rung"
            status = "unfinished" if is_at_rung else status
            update = {"metrics": {}, "scored": {}} | update
            score = self.plan.score(trial.model_copy(update=update | {"status": status}))
            if is_at_rung:
                update["rungs"] = trial.rungs | {update["step"]: score}
                update["waits_at"] = None if score is None else update["step"]
            if status in ("diverged", "failed"):
                pass
            elif metric not in update["metrics"]:
                status, update["error"] = "failed", f"It has no metric {metric!r}."
                if not any(other.status == "finished" for other in self._trials.values()):
                    self.stop_flag.request(NO_METRIC)  # no other trial will have it either
            elif score is None:
                status, update["error"] = "diverged", f"{metric} is not finite"
            self._save(trial, status=status, **update)

    def on_crash(self, number: int, error: object) -> None:
        """A long trial may lose any number of spot nodes, as long as it keeps saving."""
        with self._lock:
            before = self._newest_at_start[number]
            self._release(number)
            self._crashes[number] += max(self._checkpoints(number), default=0) <= before
            if self._crashes[number] > _MAX_CRASHES:
                text = f"Its process keeps dying: {error}"
                if number in self._unscored:
                    self._end_scoring(self._trials[number], {}, text)
                else:
                    self._save(
                        self._trials[number], status="failed", error=text, metrics={}, scored={}
                    )

    def _judge(self) -> None:
        """Prune or promote the trials at a rung. It repeats, as one verdict can settle the next."""
        lengths = {number: self._tree.length(number) for number in self._trials}
        while self._rungs and (verdicts := self._search.verdicts(self._trials, lengths)):
            for number, passes in verdicts.items():
                status = "unfinished" if passes else "pruned"
                self._save(self._trials[number], status=status, waits_at=None)
                if self._trials[number].lacks(self.plan.variants):  # it waited while the sweep grew
                    self._unscored.add(number)

    def _is_ready(self, trial: Trial) -> bool:
        number = trial.number
        if trial.status != "unfinished" or trial.waits_at or number in self._running:
            return False
        for other, leg in self._running.items():
            if leg.ended_at or (shared := self._tree.shared(number, other)) <= self.plan.first_step:
                continue
            wanted = min(shared, self._next_rung(trial) or shared, leg.rung or shared)
            begun_at = leg.source[1] if leg.source else self._search.start_step(other)
            reached = max([begun_at, *self._checkpoints(number), *self._checkpoints(other)])
            if reached < wanted and wanted in (*leg.kept_steps, leg.rung):
                return False  # the other is on its way to a checkpoint that this one can use
        return True

    def _begin(self, trial: Trial) -> Leg:
        number, rung = trial.number, self._next_rung(trial)
        relatives, length = self._tree.relatives(number), self._tree.length(number)
        offers = [
            (step, -other)
            for other, shared in relatives.items()
            for step in self._checkpoints(other)
            if self.plan.first_step < step <= min(shared, rung or shared)
        ]
        source = (-max(offers)[1], max(offers)[0]) if offers else None

        furthest = max(relatives.values(), default=0)
        kept = {*relatives.values(), *(step for step in self._rungs if step <= furthest)}
        if self.plan.space.search == "pbt":  # a new trial branches off at one of the last two rungs
            kept = {*sorted([*trial.rungs, self._search.start_step(number)])[-2:]}
        elif self.plan.sweeps_length:
            kept.add(self._tree.growth_step(number))  # for a longer trial that is added later
        steps = tuple(sorted(step for step in kept if self.plan.first_step < step < length))
        leg = self._start(
            trial, rung=rung, kept_steps=steps, source=source, variants=self.plan.variants
        )
        self._save(trial, error=None)
        return leg

    def _begin_scoring(self, trial: Trial) -> Leg:
        """The user may have trained the run further, so this leg only reads its cited step."""
        return self._start(trial, variants=trial.lacks(self.plan.variants), ended_at=trial.step)

    def _end_scoring(self, trial: Trial, scored: dict[str, Any], error: str | None) -> None:
        self._unscored.remove(trial.number)
        self._save(trial, scored=trial.scored | scored, error=error)

    def _start(self, trial: Trial, **task: Any) -> Leg:
        plan, number, recipe_type = self.plan, trial.number, self.plan.recipe.load()
        given, resolved = plan.trial_settings(trial.values), plan.config(trial.values).values()
        secret = secret_keys(recipe_type.Options)  # the environment may have given one
        self._newest_at_start[number] = max(self._checkpoints(number), default=0)
        self._running[number] = Leg(
            number,
            settings={key: resolved[key] for key in (*given, "microbatches", *sorted(secret))},
            metric=plan.space.metric,
            has_chosen_cut="microbatches" in {*given, *recipe_type.defaults},
            rung_variants=plan.rung_variants,
            **task,
        )
        return self._running[number]

    def _next_rung(self, trial: Trial) -> int | None:
        passed = max([*trial.rungs, self._search.start_step(trial.number)])
        first = max([passed + 1, *self._checkpoints(trial.number)])
        length = self._tree.length(trial.number)
        return next((rung for rung in self._rungs if first <= rung < length), None)

    def _checkpoints(self, number: int) -> set[int]:
        if number not in self._saved:
            run, has_begun = RunReader(self.folder.child(trial_path(number))), number in self._store
            self._saved[number] = set(run.checkpoints.steps() if has_begun else ())
        return self._saved[number]

    def _release(self, number: int) -> None:
        del self._running[number], self._saved[number]
        self._is_stuck = False

    def _save(self, trial: Trial, **changes: Any) -> None:
        self._trials[trial.number] = trial = self._store.save(trial, **changes)
        self._on_change(trial)
