"""The Tune actor that holds one trial's hardware, and trains leg after leg on it.

Each Tune step trains one leg, saves and returns. So a trial that is pruned, or has to wait at a
rung, leaves no running training to kill, and the process and its workers serve the next.
"""

import functools
import gc
import json
import pickle
import time
from dataclasses import dataclass
from typing import Any

import ray
import torch
from ray import tune

from unbroken.errors import explain
from unbroken.interop.init_from.lineage import Lineage
from unbroken.launch.gpu_errors import explain_device_assert
from unbroken.launch.launcher import launcher_for
from unbroken.launch.on_ray import private
from unbroken.launch.on_ray.relay import RelayClient, process_stop_flag
from unbroken.launch.on_ray.shipping import prepare_process, restoring_process_state
from unbroken.launch.options import LaunchOptions
from unbroken.monitoring.events import PREEMPTED, Stop
from unbroken.run.ownership import require_launch
from unbroken.storage import open_folder
from unbroken.storage.location import Location
from unbroken.sweeps.legs import train_leg
from unbroken.sweeps.trial_manager import Leg

_DRAIN_POLL_SECONDS = 3.0
_IDLE_SECONDS = 0.1


@dataclass(frozen=True)
class TrialContext:
    """What all trials of a sweep have in common."""

    location: Location
    launch: str
    recipe: bytes  # a pickled RecipeReference, so that each trial gets a class of its own
    lineage: Lineage | None
    options: LaunchOptions
    relay: Any
    working_directory: str


class TrialInterrupted(Exception):
    """Only this trial was asked to stop, not the sweep. Tune starts a new actor."""


class TrialActor(tune.Trainable):
    def setup(self, config: dict[str, Any], context: TrialContext) -> None:  # type: ignore[override]
        self._context = context
        self._launcher = launcher_for(context.options, keeps_workers=True)
        self._must_restart = self._has_frozen = False

    def cleanup(self) -> None:
        self._launcher.close()

    def step(self) -> dict[str, Any]:
        if self._must_restart:
            raise RuntimeError("After a device-side assert, only a new process can use the GPU.")
        context = self._context
        prepare_process(context.working_directory)
        if (ordered := ray.get(context.relay.ordered.remote(self.config["slot"]))) is None:
            time.sleep(_IDLE_SECONDS)
            return {"update": None, "must_restart": False}
        leg = Leg(**ordered)
        client = RelayClient(context.relay, leg.number, also_watch=_node_is_draining)
        with client.open():
            try:
                with restoring_process_state():
                    update = self._train(leg, client)
            except (Exception, SystemExit) as error:
                # A group of workers has explained its own assert, and runs in other processes.
                device_assert = context.options.local and explain_device_assert(error)
                if isinstance(error, torch.AcceleratorError) and not device_assert:
                    raise  # this process cannot use its GPU again
                self._must_restart = bool(device_assert)
                update = {"status": "failed", "error": device_assert or explain(error)}
        if update["status"] != "failed" and not self._has_frozen:
            # What the first leg has left is the libraries, which each later one would scan again.
            gc.freeze()
            self._has_frozen = True
        if update["status"] == "interrupted" and not client.driver_stop:
            raise TrialInterrupted
        # The update goes as text, which Tune does not flatten.
        return {"update": json.dumps(update), "must_restart": self._must_restart}

    def _train(self, leg: Leg, client: RelayClient) -> dict[str, Any]:
        if process_stop_flag():
            return {"status": "interrupted"}
        context = self._context
        require_launch(sweep := open_folder(context.location), context.launch)
        recipe, lineage = pickle.loads(context.recipe), context.lineage
        return train_leg(
            leg, sweep, recipe, lineage, self._launcher, client.send, process_stop_flag
        )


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
