"""The code, data and machine that trained a run, against those that replay it."""

from collections.abc import Mapping
from typing import Any

from unbroken.checkpointing.manifest import Manifest
from unbroken.debugging.diff import differences
from unbroken.errors import InputError
from unbroken.inspection.stored_run import StoredRun
from unbroken.launching.plan import newest_manifest
from unbroken.recipes.reference import RecipeReference
from unbroken.rundir.attempts import all_attempts
from unbroken.rundir.directory import CODE, RunRecord, code_path
from unbroken.rundir.reading import readable
from unbroken.settings.config import resolve
from unbroken.storage import Location, open_folder
from unbroken.training.compatibility import Facts, check_checkpoint


def open_with_stored_code(location: Location, free_changes: Mapping[str, Any]) -> StoredRun:
    folder = open_folder(location)
    record = RunRecord.require(folder)
    if record.code is None:
        raise InputError(
            "The run stores no code, as its recipe was not given as a file. "
            "Leave out --stored-code."
        )
    with readable(folder.show(record.code)):
        source = folder.read(record.code).decode(errors="replace")
    recipe = RecipeReference(**record.recipe, source=source)
    if code_path(recipe) != record.code:  # the name holds a digest
        raise InputError(f"{folder.show(record.code)} has changed since the run stored it.")
    recipe_type = recipe.load()
    config = resolve(recipe_type.Options, {}, record.settings)
    return StoredRun(folder, recipe_type, config).changed(free_changes)


def any_witness(run: StoredRun) -> Manifest | None:
    """What tells of the run's data and machine. Until its first checkpoint, an attempt does."""
    if manifest := newest_manifest(run.folder):
        return manifest
    for attempt in reversed(all_attempts(run.folder)):
        if attempt.keys() >= {"environment", "train_size"}:
            return Manifest(step=0, files={}, details=attempt | {"settings": run.config.values()})
    return None


def doubts_about(
    run: StoredRun, witness: Manifest | None, here: Facts, stored_code: bool
) -> list[str]:
    """Known reasons why the bits might differ from the run's. Other data is an error."""
    doubts = []
    if witness:
        check_checkpoint(witness, run.config, here, lambda _: None)
        unlike = differences(witness.details["environment"], here["environment"])
        doubts += [f"{key} was {old}, and is {new} here" for key, (old, new) in unlike.items()]
    record = RunRecord.require(run.folder)
    if not stored_code and code_path(record.find_recipe(run.folder)[0]) != record.code:
        doubts.append(
            f"{record.recipe['target']} has been edited "
            f"(--stored-code replays with the run's own {record.code})"
        )
    versions = {f"{CODE}/{name}" for name in run.folder.list(CODE) if name[0] != "."}
    if earlier := sorted(versions - {record.code}):
        doubts.append(f"earlier steps may have been trained with {' or '.join(earlier)}")
    if not run.config.settings.deterministic:
        doubts.append("the run has deterministic=false")
    return doubts
