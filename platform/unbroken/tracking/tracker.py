"""What a tracker is told about a run, and what it must be able to do."""

import importlib
import importlib.util
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from unbroken.errors import InputError
from unbroken.wording import did_you_mean

_PACKAGES = {"mlflow": "mlflow-skinny", "wandb": "wandb"}


@dataclass(frozen=True)
class Identity:
    key: str  # finds the tracker's run again, wherever ours has moved
    name: str
    location: str
    started_at: float  # Unix time
    sweep: str | None


class Step(NamedTuple):
    """All rows of the log that have one step."""

    step: int
    elapsed_s: float
    values: dict[str, float]
    previews: list[Path]


class TrackerRun(Protocol):
    sent: int  # the last step that the tracker had when it was opened, or -1
    link: str

    def set_settings(self, settings: Mapping[str, Any]) -> None: ...

    def log(self, steps: Sequence[Step]) -> None: ...

    def close(self, state: str) -> None:
        """Returns once the tracker has everything."""


def open_tracker_run(tracker: str, identity: Identity) -> TrackerRun:
    return importlib.import_module(f"unbroken.tracking.{tracker}_run").open_run(identity)


def require_installed(trackers: Iterable[str]) -> None:
    for name in trackers:
        if name not in _PACKAGES:
            hint = did_you_mean(name, _PACKAGES)
            raise InputError(f"There is no tracker {name!r}.{hint} Give wandb or mlflow.")
        if importlib.util.find_spec(name) is None:
            raise InputError(
                f"The tracker {name} needs `pip install {_PACKAGES[name]}`. To train without it, "
                "set trackers=null. `unbroken track` can send the run later."
            )
