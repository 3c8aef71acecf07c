"""The real manager and searches, on a simulated cluster whose trials' scores are a formula."""

import contextlib
import heapq
import math
import random

import pytest

from tests.steering.test_changes import Line
from tests.support.cases import cases
from unbroken.launch.signals import StopFlag
from unbroken.monitoring.events import ignore
from unbroken.storage import open_folder
from unbroken.sweeps.planning import plan_sweep
from unbroken.sweeps.records import TrialStore
from unbroken.sweeps.space import read_space
from unbroken.sweeps.trial_manager import TrialManager


def loss(settings, step):
    for at, entry in (settings.get("changes") or {}).items():
        settings = settings | (entry if int(at) < step else {})
    noise = random.Random(f"{settings['lr']} {step} {settings.get('seed')}").random() / 20
    return abs(settings["lr"] - 0.8) + noise


def simulate(space, folder, slots, kill_every=math.inf):
    """Returns the trials, and the share of the time for which the slots were busy."""
    plan = plan_sweep(read_space({"recipe": Line, **space}), {})
    folder, clock, busy = open_folder(folder), 0, 0
    while True:
        store = TrialStore(folder, contextlib.nullcontext, ignore)
        manager, running, ended = TrialManager(plan, folder, store, StopFlag(), ignore), [], 0
        while ended < kill_every:
            while len(running) < slots and (leg := manager.next_leg()):
                settings, trial = leg.settings, store[leg.number]
                step = leg.rung or settings["max_steps"]
                born = max(map(int, settings.get("changes") or [0]))
                seconds = step - max(trial.step, born)
                seconds *= random.Random(f"{slots} {leg.number}").uniform(0.8, 1.2)
                heapq.heappush(running, (clock + seconds, leg.number, seconds, step, leg))
            if not running:
                assert (manager.is_done(), manager.trials_left) == (True, 0)
                return store.trials(), busy / slots / clock
            clock, number, seconds, step, leg = heapq.heappop(running)
            settings = leg.settings
            metrics = {"val_loss_ema": loss(settings, step)}
            status = "diverged" if settings["lr"] < 0.04 else "at rung" if leg.rung else "finished"
            manager.on_update(number, {"status": status, "step": step, "metrics": metrics})
            busy, ended = busy + seconds, ended + 1


LR = {"lr": {"uniform": [0, 1]}}
FIXED = {"settings": {"max_steps": 90}, "space": LR}
UNEVEN = {"space": LR | {"max_steps": {"randint": [10, 100]}}}
SPACES = {
    "asha": FIXED | {"search": "random", "samples": 60, "asha": True},
    "asha, uneven": UNEVEN | {"search": "random", "samples": 60, "asha": True},
    "optuna, uneven": UNEVEN | {"search": "optuna", "samples": 40},
    "optuna and asha": FIXED | {"search": "optuna", "samples": 60, "asha": True},
    "replicates": FIXED | {"search": "optuna", "samples": 20, "asha": True, "replicates": 3},
    "pbt": FIXED | {"search": "pbt", "samples": 12, "pbt": {"interval_steps": 15}},
}


@pytest.mark.parametrize("name", cases(SPACES, quick=["optuna, uneven", "asha", "pbt"]))
def test_no_decision_depends_on_the_concurrency_or_on_kills(name):
    alone, _ = simulate(SPACES[name], "alone", 1)
    together, busy = simulate(SPACES[name], "together", 4)
    assert together == alone
    assert busy >= 0.85
    assert simulate(SPACES[name], "killed", 7, kill_every=11)[0] == alone
    statuses = {trial.status for trial in alone.values()}
    assert statuses - {"diverged"} == {"finished"} | (
        {"pruned"} if name != "optuna, uneven" else set()
    )


def test_asha_decides_as_ray_tunes_does_one_trial_at_a_time():
    from types import SimpleNamespace

    from ray.tune.schedulers import ASHAScheduler

    theirs = ASHAScheduler("step", "score", "min", 90, 10, 3, stop_last_trials=False)
    for number, trial in simulate(SPACES["asha"], "sweep", 5)[0].items():
        theirs.on_trial_add(None, own := SimpleNamespace(trial_id=number))
        for rung, score in trial.rungs.items():
            decision = theirs.on_trial_result(None, own, {"step": rung, "score": score})
            assert (decision == "STOP") == ((trial.status, trial.step) == ("pruned", rung))


def test_replicates_are_pruned_together():
    trials = simulate(SPACES["replicates"], "sweep", 2)[0].values()
    assert len({(t.values["lr"], t.values["seed"]) for t in trials}) == 60
    assert len({(t.values["lr"], t.status, t.step) for t in trials}) == 20


@pytest.mark.parametrize("more", [{}, {"asha": True}, {"search_lag": 1}])
def test_optuna_learns(more):
    trials, _ = simulate(FIXED | {"search": "optuna", "samples": 40} | more, "sweep", 1)
    errors = sorted(abs(trials[n].values["lr"] - 0.8) for n in range(21, 41))
    assert errors[10] < 0.15  # random draws have 0.3


def test_optuna_never_repeats_a_training():
    axes = {"betas": [[0, 0], [0.5, 0]], "lr": [1, 2, 3], "eps": [1, 1, 2]}
    space = FIXED | {"search": "optuna", "space": axes, "paired": ["lr", "eps"]}
    trials = simulate(space, "sweep", 2)[0].values()
    assert len({repr(trial.values) for trial in trials}) == len(trials) == 6
    assert {(trial.values["lr"], trial.values["eps"]) for trial in trials} == {
        (1, 1),
        (2, 1),
        (3, 2),
    }


def test_pbt_keeps_its_population_and_moves_it_towards_the_best():
    trials = simulate(SPACES["pbt"] | {"pbt": {"interval_steps": 9, "fraction": 0.5}}, "sweep", 3)[
        0
    ]
    last = [t.metrics["val_loss_ema"] for t in trials.values() if t.status == "finished"]
    first = [t.rungs[9] for t in trials.values() if 9 in t.rungs]
    assert len(last) == 12
    assert sum(sorted(last)[:6]) < 0.7 * sum(sorted(first)[:6])
