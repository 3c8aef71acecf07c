"""Every use of Ray's private API, which Ray may change in any release.

pyproject.toml allows only the minor version of Ray that the tests have run. Each
function imports what it needs, because Ray Train's controller must start without torch.
"""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from typing import Any

HEAD_NODE = "node:__internal_head__"  # a resource that only the head node has


def free_resources_by_node() -> list[dict[str, float]]:
    from ray._private.state import available_resources_per_node

    return list(available_resources_per_node().values())


def draining_node_ids() -> list[str]:
    from ray._private.state import state

    return list(state.get_draining_nodes())


def session_folder() -> str:
    """This node's folder for the cluster's logs and sockets."""
    import ray

    return ray.get_runtime_context().worker.node.get_session_dir_path()


def submitted_job_id() -> str | None:
    """The id that `ray job` knows this command by, if it was submitted. It needs no connection."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        config = json.loads(os.environ["RAY_JOB_CONFIG_JSON_ENV_VAR"])
        return str(config["metadata"]["job_submission_id"])
    return None


def temp_folder_option(path: str) -> dict[str, Any]:
    """The argument of `ray.init` that sets Ray's temporary folder."""
    return {"_temp_dir": path}


def has_preemption_notice() -> bool:
    """Call on a Ray Train worker. The public `get_preemption_info` waits for all workers."""
    from ray.train.v2._internal.execution.context import get_train_context

    return get_train_context().preemption_context.preemption_info is not None


def torch_framework() -> Any:
    from ray.train.v2._internal.util import TrainingFramework

    return TrainingFramework.TORCH


def lean_torch_trainer() -> Any:
    """TorchTrainer, with a quicker start of each worker group. A restart takes a quarter less."""
    from ray.train.torch import TorchTrainer
    from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
    from ray.train.v2._internal.execution.callback import WorkerGroupCallback

    class AwaitFreedResources(WorkerGroupCallback):
        def after_worker_group_shutdown(self, worker_group_context: Any) -> None:
            # Nodes report every 0.1 s. A placement that is asked for sooner waits up to a second.
            time.sleep(0.15)

    class LeanTorchTrainer(TorchTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            # We pass no Ray Data sets, yet their callback starts a process for each group.
            usual = super()._create_default_callbacks()  # type: ignore[misc]
            return [*(c for c in usual if type(c) is not DatasetsCallback), AwaitFreedResources()]

    return LeanTorchTrainer


def start_autoscaling_coordinator() -> None:
    """Ray Train's controller needs this actor, but starts it only after its own long imports."""
    from ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator import (
        get_or_create_autoscaling_coordinator,
    )

    get_or_create_autoscaling_coordinator()


@contextlib.contextmanager
def as_loopback_client() -> Iterator[None]:
    """Apply an embedded Ray's settings and token, even if the user's script imported Ray first."""
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    AuthenticationTokenLoader.instance().reset_cache()
    try:
        with _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False):
            yield
    finally:
        AuthenticationTokenLoader.instance().reset_cache()


def with_entrypoint(command: str) -> contextlib.AbstractContextManager[None]:
    """Have `ray.init` record this in place of the process's command line."""
    from ray._private import utils

    return _replaced(utils, "get_entrypoint_name", lambda: command)


def put_package(client: Any, name: str, content: bytes) -> None:
    """Upload through a JobSubmissionClient. Its public methods would go through a file."""
    response = client._do_request("PUT", f"/api/packages/gcs/{name}", data=content)
    if response.status_code != 200:
        client._raise_error(response)


def take_package(address: str, name: str) -> bytes | None:
    """Read an upload and delete it, without joining the cluster as a driver."""
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    store, key = GcsClient(address=address), f"gcs://{name}".encode()
    content = store.internal_kv_get(key)
    store.internal_kv_del(key, False)
    return content


def without_death_notices() -> contextlib.AbstractContextManager[None]:
    """Silence the paragraph that Ray prints for each dead process, despite `log_to_driver`."""
    from ray._private import worker

    return _replaced(worker, "print_to_stdstream", lambda *_, **__: None)


@contextlib.contextmanager
def _replaced(module: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)
