"""The training function: what each worker runs, under TorchTrainer or in a local process."""

import contextlib
from typing import Any

from unbroken.checkpointing.shelf import FOLDER, Checkpoint, Shelf
from unbroken.checkpointing.staging import Staging
from unbroken.checkpointing.store import Store
from unbroken.errors import InputError, UnbrokenError
from unbroken.events import Outcome, Said, Started, Warned
from unbroken.recipes.recipe import instantiate
from unbroken.reduction.team import Team
from unbroken.rundir.attempts import last_attempt
from unbroken.rundir.ownership import Fence, require_launch
from unbroken.settings.config import Config, resolve
from unbroken.storage import open_folder
from unbroken.storage.folder import Folder
from unbroken.training.arithmetic import arithmetic, environment
from unbroken.training.cadence import Cadence
from unbroken.training.evaluation import Evaluator
from unbroken.training.job import Job, Worker
from unbroken.training.loop import Loop
from unbroken.training.recorder import Recorder, is_observed
from unbroken.training.state import Data, State
from unbroken.training.step import Stepper

_NO_PROMISE = "Training goes on, but the same bits are not promised."


def run_job(job: Job, worker: Worker) -> Outcome:
    """Take the run from its newest good checkpoint to its end, or to a stop."""
    folder = open_folder(job.location)
    require_launch(folder, job.launch)
    recipe_type = job.recipe.load()
    config = resolve(recipe_type.Options, {}, job.values)
    settings = config.settings
    team = Team(worker.rank, worker.world_size, worker.device)

    with arithmetic(settings, worker.device), contextlib.ExitStack() as cleanup:
        recipe = instantiate(recipe_type, config, worker.device)
        data = Data(recipe)
        state = State(recipe, team)
        evaluator = Evaluator(state, data, team, worker)
        recorder, observed = _restore(job, worker, folder, config, team, state, data)
        try:
            last_step = (
                settings.max_steps if job.stop_at is None else min(settings.max_steps, job.stop_at)
            )
            stepper = Stepper(state, data, team, worker, last_step)
            cleanup.callback(stepper.close)
            cadence = Cadence(settings, data.order.steps_per_epoch)
            loop = Loop(state, data.order, cadence, stepper, evaluator, recorder, worker.report)
            outcome = loop.run(last_step, observed)
            if recorder:
                recorder.close(outcome)
        except BaseException as error:
            if recorder:
                recorder.close_after_failure(error)
            raise
    return outcome


def _restore(
    job: Job, worker: Worker, folder: Folder, config: Config, team: Team, state: State, data: Data
) -> tuple[Recorder | None, bool]:
    """Rank 0 picks the checkpoint, tells the rest, and becomes the run's writer."""
    here = environment(worker.device)
    everyone = team.gather((here, data.order.size))
    fingerprints = team.gather(data.fingerprints)
    if worker.rank:
        step = team.gather(None)[0]
        checkpoint = None if step is None else Shelf(folder).load(step)
        if checkpoint:
            state.load(checkpoint.parts)
        return None, is_observed(checkpoint)

    facts = {"settings": config.values(), "environment": here, "train_size": data.order.size}
    facts["fingerprints"] = data.fingerprints
    _check_workers(everyone, worker)
    _check_same_data(fingerprints)
    fence = Fence(folder, job.launch)
    store = Store(folder, fence.guard)
    checkpoint = store.recover(worker.report)
    if checkpoint:
        _check_checkpoint(checkpoint, config, facts, worker)
        state.load(checkpoint.parts)
    else:
        _check_fresh_start(folder, worker)
        Staging().copy({"state_dict()": state.recipe.state_dict()})  # fail now, not in an hour
    team.gather(checkpoint.manifest.step if checkpoint else None)

    attempt = {"workers": team.size, "environment": here, "changes": job.changes}
    cadence = Cadence(config.settings, data.order.steps_per_epoch)
    recorder = Recorder(
        folder, fence, store, state, cadence, checkpoint, worker.report, facts, attempt
    )
    max_steps = config.settings.max_steps
    worker.report(Started(state.progress.step, max_steps, team.size, here["device"]))
    return recorder, is_observed(checkpoint)


def _check_workers(workers: list[tuple[dict[str, str], int]], worker: Worker) -> None:
    first_environment, first_size = workers[0]
    for rank, (its_environment, size) in enumerate(workers):
        if size != first_size:
            raise InputError(f"Worker 0 has {first_size} training examples, worker {rank} {size}.")
        if difference := _difference(first_environment, its_environment):
            worker.report(Warned(f"Worker {rank} is unlike worker 0 ({difference}). {_NO_PROMISE}"))


def _check_same_data(fingerprints: list[dict[str, str]]) -> None:
    for rank, its_own in enumerate(fingerprints):
        if difference := _difference(fingerprints[0], its_own):
            raise InputError(
                f"Worker {rank} has other data than worker 0 (fingerprint of {difference}). "
                "Give every node the same copy."
            )


def _check_checkpoint(
    checkpoint: Checkpoint, config: Config, facts: dict[str, Any], worker: Worker
) -> None:
    step, stored = checkpoint.manifest.step, checkpoint.manifest.details
    changes = config.changes_from(stored["settings"])
    if foreign := [c for c in changes if not config.is_free(c.key) and c.key != "max_steps"]:
        raise InputError(f"The checkpoint of step {step} belongs to another run ({foreign[0]}).")
    if stored["train_size"] != facts["train_size"]:
        raise InputError(
            f"The run was trained on {stored['train_size']} examples, and the data now has "
            f"{facts['train_size']}. Restore the data, or start a new run."
        )
    for role, old in stored.get("fingerprints", {}).items():
        if (new := facts["fingerprints"].get(role, old)) != old:
            raise InputError(
                f"The {role} data has changed since step {step} was saved (fingerprint {old} -> "
                f"{new}). Restore the data, or start a new run."
            )
    if difference := _difference(stored["environment"], facts["environment"]):
        worker.report(Warned(f"Step {step} was saved elsewhere ({difference}). {_NO_PROMISE}"))


def _check_fresh_start(folder: Folder, worker: Worker) -> None:
    earlier = last_attempt(folder)
    if earlier.get("checkpoint") is not None:
        raise UnbrokenError(
            f"The run had a checkpoint at step {earlier['checkpoint']}, but {folder.show(FOLDER)} "
            "holds none now. Restore it, or train in a new --run-dir."
        )
    if earlier:
        worker.report(Said("The run has no checkpoint yet, so it starts again from step 0."))


def _difference(old: dict[str, str], new: dict[str, str]) -> str:
    keys = [key for key in old | new if old.get(key) != new.get(key)]
    return ", ".join(f"{key}: {old.get(key)} -> {new.get(key)}" for key in keys)
