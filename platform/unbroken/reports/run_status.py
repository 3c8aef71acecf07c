"""Where a run stands, from its small files alone."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from unbroken.checkpointing.manifest import Manifest
from unbroken.checkpointing.retention import ranked
from unbroken.checkpointing.shelf import Shelf
from unbroken.errors import DamageError
from unbroken.rundir.attempts import all_attempts, last_attempt
from unbroken.rundir.directory import RunRecord
from unbroken.rundir.ownership import is_owned
from unbroken.rundir.reading import reached_step
from unbroken.storage.folder import Folder
from unbroken.training.ranking import BY_DEFAULT

State = Literal["running", "stopped", "killed", "failed", "diverged", "finished"]


class Best(NamedTuple):
    metric: str
    value: float  # as it was logged
    step: int


@dataclass(frozen=True)
class RunStatus:
    folder: Folder
    recipe: str
    settings: dict[str, Any]
    lineage: dict[str, Any] | None
    state: State
    reason: str | None
    step: int
    max_steps: int
    best: Best | None
    checkpoints: list[int]
    damage: list[str]
    attempts: list[dict[str, Any]]

    @property
    def restarts(self) -> int:
        return max(len(self.attempts) - 1, 0)

    @property
    def origin(self) -> str | None:
        """The lineage, in words."""
        if not self.lineage:
            return None
        source, layout, step = self.lineage.values()
        return f"{source} ({layout}{'' if step is None else f', step {step}'})"

    def as_json(self) -> dict[str, Any]:
        metric, score, step = self.best or (None, None, None)
        return {
            "kind": "run",
            "path": str(self.folder),
            "state": self.state,
            "reason": self.reason,
            "recipe": self.recipe,
            "step": self.step,
            "max_steps": self.max_steps,
            "score_metric": metric,
            "best_score": score,
            "best_step": step,
            "checkpoints": self.checkpoints,
            "restarts": self.restarts,
            "lineage": self.lineage,
            "damage": self.damage,
        }


def run_status(folder: Folder) -> RunStatus | None:
    """None if the folder is no run."""
    if not (record := RunRecord.read(folder)):
        return None
    lineage = record.lineage
    is_live, attempts = _owned_and_attempts(folder)
    manifests, damage = _manifests(Shelf(folder))
    last, max_steps = attempts[-1] if attempts else {}, record.settings["max_steps"]
    step, reason = reached_step(folder, last, manifests), last.get("reason")

    state: State = last.get("status", "killed")
    if is_live:
        state, reason = "running", None
    elif state == "finished" and step < max_steps:  # it was raised, and no worker has started since
        state = "stopped"
    elif not last and max_steps in manifests and manifests[max_steps].details.get("observed"):
        state = "finished"  # a copy without attempts/

    return RunStatus(
        folder=folder,
        recipe=record.recipe["target" if record.recipe["kind"] == "name" else "class_name"],
        settings=record.settings,
        lineage=lineage and {key: lineage.get(key) for key in ("source", "layout", "step")},
        state=state,
        reason=reason or None,
        step=step,
        max_steps=max_steps,
        best=_best(manifests),
        checkpoints=list(manifests),
        damage=damage,
        attempts=attempts,
    )


def _owned_and_attempts(folder: Folder) -> tuple[bool, list[dict[str, Any]]]:
    """Both of one moment, or a run that starts or ends meanwhile would pass for killed."""
    while True:
        attempts, is_live = all_attempts(folder), is_owned(folder)
        if is_live or last_attempt(folder) == (attempts[-1] if attempts else {}):
            return is_live, attempts


def _manifests(shelf: Shelf) -> tuple[dict[int, Manifest], list[str]]:
    """The sound ones by step, and what is wrong with the others."""
    manifests, damage = {}, []
    for step in shelf.steps():
        try:
            if manifest := shelf.unless_pruned(shelf.manifest, step):
                manifests[step] = manifest
        except DamageError as error:
            damage.append(str(error))
    return manifests, damage


def _best(manifests: dict[int, Manifest]) -> Best | None:
    for step in ranked({step: manifest.score for step, manifest in manifests.items()}):
        details = manifests[step].details
        metrics = {"score": manifests[step].score} | details.get("metrics", {})
        names = (details.get("score_metric", ""), *BY_DEFAULT, "score")
        name = next(n for n in names if n in metrics)
        return Best(name, metrics[name], step)
    return None
