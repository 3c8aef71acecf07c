"""Which trials a sweep starts, and which of them it lets go on at a rung.

Each decision uses the scores of a fixed set of other trials, such as those with lower numbers, and
waits until they are known. So no decision depends on the concurrency, on which trial was quicker,
or on kills.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from unbroken.sweeps.plan import SweepPlan
from unbroken.sweeps.records import Trial

Trials = Mapping[int, Trial]


class Search:
    """A grid or random draws, which the plan lists in advance, with ASHA if the space has it."""

    def __init__(self, plan: SweepPlan) -> None:
        self.plan = plan

    def propose(self, trials: Trials) -> list[Trial]:
        """Further trials that can be chosen by now."""
        return []

    def still_to_propose(self, trials: Trials) -> int:
        return 0

    def may_retry(self, trials: Trials, number: int) -> bool:
        """Whether a trial that failed in an earlier command is still wanted."""
        return True

    def start_step(self, number: int) -> int:
        """The step at which PBT made the trial, or 0. It is judged only at later rungs."""
        return 0

    def verdicts(self, trials: Trials, lengths: Mapping[int, int]) -> dict[int, bool]:
        """For the waiting trials whose turn has come, whether they go on."""
        found: dict[int, bool] = {}
        for rung in {trial.waits_at for trial in trials.values() if trial.waits_at}:
            found |= self._asha(trials, lengths, rung)
        return found

    def _asha(self, trials: Trials, lengths: Mapping[int, int], rung: int) -> dict[int, bool]:
        """A setting goes on if it is in the top share of those with lower trial numbers.

        That is the decision of Ray Tune's ASHA when it runs one trial at a time (Li et al. 2020).
        """
        space, settings = self.plan.space, defaultdict(list)
        assert space.asha
        for number in sorted(trials):
            settings[self.plan.setting_of(trials[number].values)].append(trials[number])
        sign, share = 1 if space.mode == "max" else -1, 1 - 1 / space.asha.reduction_factor
        found: dict[int, bool] = {}
        earlier: list[float] = []
        for replicates in settings.values():
            due = (trial for trial in replicates if lengths[trial.number] > rung)
            if any(trial.status == "unfinished" and rung not in trial.rungs for trial in due):
                break
            scores = [score for trial in replicates if (score := trial.rungs.get(rung)) is not None]
            if not scores:
                continue
            mean = sign * float(np.mean(scores))
            if waiting := [trial.number for trial in replicates if trial.waits_at == rung]:
                passes = not earlier or mean >= np.percentile(earlier, 100 * share)
                found |= dict.fromkeys(waiting, bool(passes))
            earlier.append(mean)
        return found
