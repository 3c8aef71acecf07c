"""A program that a release's own code runs: it makes all that the tests need from that release.

Everything is made twice: `NAME/whole` to its end, and `NAME/begun` part of the way. Importing
torch is most of the cost, so this is one process, and groups of workers are forked from it.
"""

import itertools
import json
import multiprocessing
import os
import pickle
import runpy
import sys
from pathlib import Path

import torch

# Imported later, its default arguments would keep gloo's threads alive, which can abort the exit.
import torch.distributed.nn

import train_fns
import unbroken
from tests.support import processes  # the release's own

ROOT = Path(unbroken.__file__).parents[2]


def train_own_loop():
    torch.set_num_threads(1)
    train = runpy.run_path(str(ROOT / "examples/gan.py"))["train"]
    for directory, steps in (("own-loop/whole", 9), ("own-loop/begun", 4)):
        train({"directory": directory, "steps": steps})


def sweep_without_ray(space, run_dir, legs):
    """Exits after so many legs, as a killed driver would."""
    from unbroken.launching.options import LaunchOptions
    from unbroken.launching.signals import StopFlag

    from unbroken.sweeps import sweep
    from unbroken.sweeps.legs import train_leg

    def run_trials(manager, _launch, _address, display):
        plan, options = manager.plan, LaunchOptions(local=True)
        for done in itertools.count():
            if not (leg := manager.next_leg()):
                return
            if done == legs:
                os._exit(0)
            given = manager.folder, pickle.loads(plan.pickled_recipe), plan.lineage, options
            manager.on_update(leg.number, train_leg(leg, *given, display, StopFlag()))

    sweep.run_trials = run_trials
    unbroken.sweep(space, run_dir=run_dir)


def main(runs, sweeps):
    import torch._dynamo  # noqa: F401 (each fork would import it for its first optimizer)

    # All forks come first, while this process has no threads.
    processes._FORKS = multiprocessing.get_context("fork")
    processes.run_on_gloo(3, train_own_loop)
    for name, (space, legs) in sweeps.items():
        for run, stop_after in (("whole", None), ("begun", legs)):
            processes.Process(sweep_without_ray, space, f"{name}/{run}", stop_after).succeeds()
    sharded = [name for name, (_, settings) in runs.items() if "sharding" in settings]
    for name in sharded:
        recipe, settings = runs[name]
        processes.train_on_gloo(2, f"{name}/begun", recipe, stop_at=3, **settings)
    for name, (recipe, settings) in runs.items():
        unbroken.train(recipe, settings, run_dir=f"{name}/whole", local=True)
        if name not in sharded:
            unbroken.train(recipe, settings, run_dir=f"{name}/begun", local=True, stop_at=3)


if __name__ == "__main__":
    print(ROOT, Path(train_fns.__file__).parents[1], sep="\n", flush=True)
    main(*map(json.loads, sys.argv[1:]))
