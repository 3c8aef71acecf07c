"""Our ledger, as the searcher and the scheduler that Ray Tune runs."""

import json
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from unbroken.events import Stop
from unbroken.launching.plan import newest_manifest
from unbroken.launching.signals import StopSwitch
from unbroken.rundir.directory import RunRecord
from unbroken.storage.folder import Folder
from unbroken.sweeps.design import Design, Values, sample_count
from unbroken.sweeps.ledger import Ledger, Trial, trial_path
from unbroken.sweeps.scoring import best_score

CRASHES_ALLOWED = 2  # deaths of a trial's process that no new checkpoint came before
NO_METRIC = Stop("the metric is missing")


class Campaign:
    """Which trial comes next, and what becomes of each. Tune calls this from one thread."""

    def __init__(
        self,
        design: Design,
        folder: Folder,
        ledger: Ledger,
        switch: StopSwitch,
        on_end: Callable[[Trial], None],
    ) -> None:
        self._design = design
        self._folder = folder
        self._ledger = ledger
        self._switch = switch
        self._on_end = on_end
        self._weights = list(design.variants())
        self.to_do = unsettled_numbers(design, ledger.trials())
        self.running: set[int] = set()
        self._saved: dict[int, int] = {}
        self._asha = _Asha(design)
        for trial in ledger.trials().values():
            for rung, score in trial.rungs.items():
                self._asha.allows(trial.number, rung, score)

    def next_config(self) -> dict[str, Any] | None:
        while self.to_do and not self._switch():
            number = self.to_do.pop(0)
            trial = self._ledger.trials().get(number)
            values = trial.values if trial else self._new_values(number)
            if values is not None:
                trial = trial or Trial(number=number, values=values)
                self._ledger.record(trial, status="unfinished", error=None)
                # As text, or Tune would merge, flatten and search the values again.
                given = self._design.given(values)
                resolved = self._design.config(values).values()
                settings = {key: resolved[key] for key in (*given, "microbatches")}
                return {"number": number, "given": json.dumps(settings)}
        return None

    def goes_on(self, number: int, news: dict[str, Any]) -> bool:
        """Record what a trial reports, and decide whether it trains further."""
        trial, status = self._ledger[number], news.pop("status")
        if status == "interrupted":
            return False
        if status == "at rung":
            rung = news["step"]
            score = best_score(news["metrics"], self._weights, self._design.space)
            passes = rung in trial.rungs or self._asha.allows(number, rung, score)
            status, news["rungs"] = (
                "unfinished" if passes else "pruned",
                trial.rungs | {rung: score},
            )
        if status in ("diverged", "failed"):
            news["metrics"] = {}
        elif self._design.space.metric not in news["metrics"]:
            status, news["error"] = "failed", f"It has no metric {self._design.space.metric!r}."
            if not any(other.status == "finished" for other in self._ledger.trials().values()):
                self._switch.request(NO_METRIC)  # no other will have it either
        elif best_score(news["metrics"], self._weights, self._design.space) is None:
            status, news["error"] = "diverged", f"{self._design.space.metric} is not finite"
        trial = self._ledger.record(trial, status=status, **news)
        if status != "unfinished":
            self._on_end(trial)
        return status == "unfinished"

    def has_advanced(self, number: int) -> bool:
        """Whether the trial has saved a later step since this was last asked."""
        saved = newest_manifest(self._folder.child(trial_path(number)))
        before, self._saved[number] = self._saved.get(number, 0), saved.step if saved else 0
        return self._saved[number] > before

    def has_stopped(self) -> bool:
        return bool(self._switch()) and not self.running

    def _new_values(self, number: int) -> Values | None:
        if self._design.space.search != "optuna":
            return self._design.trainings[number - 1]
        if record := RunRecord.read(self._folder.child(trial_path(number))):  # its entry was lost
            return {axis.key: record.settings[axis.key] for axis in self._design.axes}
        from unbroken.sweeps.optuna_search import suggest

        return suggest(self._design, self._ledger.trials().values(), number)


def planned_count(design: Design) -> int:
    is_drawn = design.space.search != "optuna"
    return len(design.trainings) if is_drawn else sample_count(design.space, design.axes)


def unsettled_numbers(design: Design, trials: dict[int, Trial]) -> list[int]:
    numbers = sorted({*range(1, planned_count(design) + 1), *trials})
    return [number for number in numbers if number not in trials or not trials[number].is_settled]


class _Asha:
    """Tune's ASHA, told our trial numbers, which outlast a killed driver as Tune's ids do not."""

    def __init__(self, design: Design) -> None:
        self._known: set[int] = set()
        self._scheduler: Any = design.space.asha and ASHAScheduler(
            time_attr="step",
            metric="score",
            mode=design.space.mode,
            max_t=design.longest,
            grace_period=design.rungs()[0],
            reduction_factor=design.space.asha.reduction_factor,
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


class _NeverSaved:
    """Tune pickles its helpers into snapshots that we never read."""

    def __init__(self, campaign: Campaign) -> None:
        super().__init__()
        self.campaign = campaign

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def __deepcopy__(self, _: Any) -> Any:
        return self


class LedgerSearcher(_NeverSaved, Searcher):
    def set_search_properties(self, *_: Any, **__: Any) -> bool:
        return True

    def suggest(self, trial_id: str) -> Any:
        return self.campaign.next_config() or Searcher.FINISHED

    def on_trial_complete(self, *_: Any, **__: Any) -> None:
        """The scheduler has recorded it."""


class LedgerScheduler(_NeverSaved, FIFOScheduler):
    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        goes_on = self.campaign.goes_on(trial.config["number"], json.loads(result["news"]))
        return TrialScheduler.CONTINUE if goes_on else TrialScheduler.STOP


class LedgerCallback(_NeverSaved, tune.Callback):
    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self.campaign.running.add(trial.config["number"])

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self.campaign.running.discard(trial.config["number"])

    def on_trial_recover(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self.campaign.running.discard(trial.config["number"])
        # A long trial may lose any number of spot nodes, as long as it gets somewhere.
        trial.max_failures += self.campaign.has_advanced(trial.config["number"])

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self.campaign.running.discard(trial.config["number"])
        error = f"Its process keeps dying: {trial.get_error()}"
        self.campaign.goes_on(trial.config["number"], {"status": "failed", "error": error})


class LedgerStopper(_NeverSaved, tune.Stopper):
    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.campaign.has_stopped()
