"""A run in MLflow. The store itself says which steps it has."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

from unbroken.credentials import without_credentials
from unbroken.run.layout import SAMPLES
from unbroken.settings.text import show_value
from unbroken.tracking.tracker import Identity, Step
from unbroken.wording import shortened

_KEY, _SENT, _STATE = "unbroken_key", "unbroken_step", "unbroken_state"
_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "killed": "KILLED"}
_MAX_VALUE = 6000  # MLflow's limit for a parameter


class MlflowRun:
    def __init__(self, identity: Identity) -> None:
        self._client, self._identity = MlflowClient(), identity
        self._experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or self._named_experiment()
        tags = {"unbroken_run_dir": identity.location}
        if identity.sweep:
            sweep = self._find(identity.sweep, identity.sweep, {})
            self._client.set_terminated(sweep.info.run_id)  # it only groups the trials
            tags["mlflow.parentRunId"] = sweep.info.run_id
        run = self._find(identity.key, identity.name, tags)
        self._id, self._params = run.info.run_id, dict(run.data.params)
        self._client.update_run(self._id, "RUNNING")
        self.sent = int(run.data.tags.get(_SENT, -1))
        # A kill may have come between a batch of metrics and the tag that counts it.
        self._newest = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        self.link = f"run {self._id} in {without_credentials(self._client.tracking_uri)}"

    def set_settings(self, settings: Mapping[str, Any]) -> None:
        """A parameter cannot change, so a later value becomes a tag."""
        values = {_name(k): shortened(show_value(v), _MAX_VALUE) for k, v in settings.items()}
        new = [Param(key, value) for key, value in values.items() if key not in self._params]
        self._params = values | self._params
        changed = [RunTag(f"now.{k}", v) for k, v in values.items() if v != self._params[k]]
        self._client.log_batch(self._id, params=new, tags=changed, synchronous=True)

    def log(self, steps: Sequence[Step]) -> None:
        metrics = []
        for step, elapsed_s, values, previews in steps:
            for path in previews:
                self._client.log_artifact(self._id, str(path), SAMPLES)
            milliseconds = int(1000 * (self._identity.started_at + elapsed_s))
            metrics += [Metric(_name(k), float(v), milliseconds, step) for k, v in values.items()]
        metrics = [each for each in metrics if each.step > self._newest.get(each.key, -1)]
        self._client.log_batch(self._id, metrics, synchronous=True)
        self._client.set_tag(self._id, _SENT, steps[-1].step, synchronous=True)

    def close(self, state: str) -> None:
        self._client.set_tag(self._id, _STATE, state, synchronous=True)
        if state != "running":
            self._client.set_terminated(self._id, _STATUSES.get(state, "FAILED"))

    def _named_experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "unbroken"
        found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found else self._client.create_experiment(name)

    def _find(self, key: str, name: str, tags: dict[str, str]) -> Any:
        """The run with this key, which is made if there is none."""
        query = f"tags.{_KEY} = '{(key := _name(key))}'"
        for run in self._client.search_runs([self._experiment], query, max_results=1):
            return run
        start = int(1000 * self._identity.started_at)
        return self._client.create_run(self._experiment, start, {_KEY: key, **tags}, name)


def _name(text: str) -> str:
    """With only what MLflow allows. Its names must also be plain paths."""
    return re.sub(r"[^\w/. -]|(?<![\w-])[/.]|/$", "_", text)[:240]


def open_run(identity: Identity) -> MlflowRun:
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # the sender tries again itself
    return MlflowRun(identity)
