"""One trial, inside a Tune actor that is reused for the next.

Each Tune step trains up to the next rung, saves and returns. Resuming is exact, so that costs no
bit, and whenever Tune stops a trial there is nothing running to kill and nothing left to leak.
"""

import contextlib
import dataclasses
import gc
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from ray import tune

from unbroken.errors import explain
from unbroken.events import AT_STEP
from unbroken.launching.launch import execute
from unbroken.launching.on_ray.link import Link, prepare_process, switch
from unbroken.launching.plan import newest_manifest, plan_train
from unbroken.launching.request import Request
from unbroken.recipes.reference import RecipeReference
from unbroken.rundir.ownership import require_launch
from unbroken.storage import open_folder
from unbroken.sweeps.ledger import trial_path


@dataclass(frozen=True)
class Shared:
    """What every trial of a sweep is given."""

    location: str
    launch: str
    recipe: RecipeReference
    request: Request
    rungs: list[int]
    relay: Any
    working_directory: str


class Interrupted(Exception):
    """Only this trial was told to stop. Tune starts it again, in a new actor."""


class TrialActor(tune.Trainable):
    def setup(self, config: dict[str, Any], shared: Shared) -> None:  # type: ignore[override]
        self._shared = shared
        self._passed = 0

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._passed = 0
        return True

    def step(self) -> dict[str, Any]:
        link = Link(self._shared.relay, self.config["number"])
        with link.open(), _leaving_no_trace(self._shared):
            try:
                news = self._train(link)
            except torch.AcceleratorError:
                raise  # this process cannot use its GPU again
            except (Exception, SystemExit) as error:  # noqa: BLE001
                news = {"status": "failed", "error": explain(error)}
        if news["status"] == "interrupted" and not link.driver_stop:
            raise Interrupted
        return {"news": json.dumps(news)}  # the scheduler ends the trial, once it has recorded this

    def _train(self, link: Link) -> dict[str, Any]:
        if switch():
            return {"status": "interrupted"}
        shared = self._shared
        sweep = open_folder(shared.location)
        require_launch(sweep, shared.launch)
        folder = sweep.child(trial_path(self.config["number"]))
        recipe = dataclasses.replace(shared.recipe, loaded=shared.recipe.load())
        plan = plan_train(recipe, json.loads(self.config["given"]), folder, None)

        saved = newest_manifest(folder)
        first = max(saved.step if saved else 0, self._passed + 1)
        rung = next((r for r in shared.rungs if first <= r < plan.config.settings.max_steps), None)
        request = dataclasses.replace(shared.request, stop_at=rung)
        _, outcome = execute(plan, request, link.send, switch)

        if outcome.status == "diverged":
            return {"status": "diverged", "step": outcome.step, "error": outcome.reason}
        if outcome.status == "stopped" and outcome.reason != AT_STEP.reason:
            return {"status": "interrupted"}
        self._passed = outcome.step
        manifest = newest_manifest(folder)
        assert manifest
        status = "finished" if outcome.status == "finished" else "at rung"
        return {"status": status, "step": outcome.step, "metrics": manifest.details["metrics"]}


@contextlib.contextmanager
def _leaving_no_trace(shared: Shared) -> Iterator[None]:
    """The training function restores generators and torch's switches. This does the rest."""
    variables = dict(os.environ)
    prepare_process(shared.working_directory)  # each time, as Tune moves the actor for each trial
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(variables)
        shared.recipe.forget()
        if "torch._dynamo" in sys.modules:
            torch.compiler.reset()
        gc.collect()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
