"""The Tune actor that runs a trial, and is then reused for the next.

Each Tune step trains up to the next rung, saves and returns. Resuming is exact, so this changes no
bit, and when Tune stops a trial there is no running training to kill or to leak resources.
"""

import contextlib
import dataclasses
import functools
import json
import os
import pickle
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import torch
from ray import tune

from unbroken.errors import explain
from unbroken.events import AT_STEP, PREEMPTED, Stop
from unbroken.launching.launch import execute_plan
from unbroken.launching.on_ray import private
from unbroken.launching.on_ray.relay import RelayClient, process_stop_flag
from unbroken.launching.on_ray.shipping import find_users_modules, prepare_process
from unbroken.launching.options import LaunchOptions
from unbroken.launching.plan import plan_train
from unbroken.numerics import release_memory
from unbroken.recipes.reference import RecipeReference, imported_from
from unbroken.run.ownership import require_launch
from unbroken.run.run import Run
from unbroken.storage import open_folder
from unbroken.storage.location import Location, local_path
from unbroken.sweeps.records import trial_path

_DRAIN_POLL_SECONDS = 3.0


@dataclass(frozen=True)
class TrialContext:
    """What all trials of a sweep have in common."""

    location: Location
    launch: str
    recipe: bytes  # a pickled RecipeReference, so that each trial gets a class of its own
    search_path: str | None
    options: LaunchOptions
    rungs: list[int]
    relay: Any
    working_directory: str


class TrialInterrupted(Exception):
    """Only this trial was asked to stop, not the sweep. Tune restarts it in a new actor."""


class TrialActor(tune.Trainable):
    def setup(self, config: dict[str, Any], context: TrialContext) -> None:  # type: ignore[override]
        self._context = context
        self._reported_step = 0

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._reported_step = 0
        return True

    def step(self) -> dict[str, Any]:
        prepare_process(self._context.working_directory)  # Tune changes it for each trial
        client = RelayClient(
            self._context.relay, self.config["number"], also_watch=_node_is_draining
        )
        with client.open():
            try:
                with _restoring_process_state(self._context.search_path):
                    update = self._train(pickle.loads(self._context.recipe), client)
            except torch.AcceleratorError:
                raise  # this process cannot use its GPU again
            except (Exception, SystemExit) as error:  # noqa: BLE001
                update = {"status": "failed", "error": explain(error)}
        if update["status"] == "interrupted" and not client.driver_stop:
            raise TrialInterrupted
        return {"update": json.dumps(update)}  # the scheduler records it, and may end the trial

    def _train(self, recipe: RecipeReference, client: RelayClient) -> dict[str, Any]:
        if process_stop_flag():
            return {"status": "interrupted"}
        context = self._context
        sweep = open_folder(context.location)
        require_launch(sweep, context.launch)
        folder = sweep.child(trial_path(self.config["number"]))
        recipe = dataclasses.replace(recipe, loaded=recipe.load())
        plan = plan_train(recipe, json.loads(self.config["settings"]), folder, None)

        first = max(Run(folder).checkpoints.newest_step(), self._reported_step + 1)
        rung = next((r for r in context.rungs if first <= r < plan.config.settings.max_steps), None)
        options = dataclasses.replace(context.options, stop_at=rung)
        _, outcome = execute_plan(plan, options, client.send, process_stop_flag)

        if outcome.status == "diverged":
            return {"status": "diverged", "step": outcome.step, "error": outcome.reason}
        if outcome.status == "stopped" and outcome.reason != AT_STEP.reason:
            return {"status": "interrupted"}
        self._reported_step = outcome.step
        manifest = Run(folder).checkpoints.newest_manifest()
        assert manifest
        status = "finished" if outcome.status == "finished" else "at rung"
        return {"status": status, "step": outcome.step, "metrics": manifest.run_details.metrics}


@contextlib.contextmanager
def _restoring_process_state(search_path: str | None) -> Iterator[None]:
    """Undo what a trial changed, besides generators and torch's flags, which training restores."""
    variables = dict(os.environ)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(variables)
        _forget_users_modules(search_path)
        release_memory()


def _forget_users_modules(search_path: str | None) -> None:
    """Make the next trial import the user's modules afresh, without whatever they cached."""
    folders = [
        Path(local_path(folder)) for folder in (search_path, *find_users_modules()) if folder
    ]
    names = {name for folder in folders for name in imported_from(folder)}
    names |= {name for name in sys.modules if name.partition(".")[0] == "train_fns"}
    for name in names - {"__main__"}:
        del sys.modules[name]


def _node_is_draining() -> Stop | None:
    return PREEMPTED if _draining_at(int(time.monotonic() / _DRAIN_POLL_SECONDS)) else None


@functools.lru_cache(maxsize=1)
def _draining_at(_period: int) -> bool:
    """The argument is only the cache key, so that Ray is asked once in each period."""
    try:
        draining = private.draining_node_ids()
    except ray.exceptions.RayError:
        return False
    return ray.get_runtime_context().get_node_id() in draining
