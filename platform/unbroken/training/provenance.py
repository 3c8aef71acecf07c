"""Whether the workers have the same data and machines as each other and as their checkpoint."""

from collections.abc import Mapping
from typing import Any

from unbroken.checkpointing.manifest import Details, Manifest, Provenance
from unbroken.datasets.batches import BatchRequest
from unbroken.determinism.numerics import describe_environment
from unbroken.errors import InputError
from unbroken.migrations.corrections import added_parts, changed_kernels
from unbroken.recipes.reads import settings_read
from unbroken.recipes.setup import Setup
from unbroken.settings.changes import changes_in_fork, refused_by_checkpoint
from unbroken.settings.config import Config
from unbroken.training.corrected import corrected_training
from unbroken.training.state import State


def provenance_of(setup: Setup) -> Provenance:
    return Provenance(
        environment=describe_environment(setup.device),
        train_size=setup.data.order.size,
        fingerprints=setup.data.fingerprints,
    )


def check_workers(everyone: list[Provenance]) -> str:
    """Refuses other data. Returns how the workers' machines differ, if they do."""
    first, unlike = everyone[0], ""
    for rank, own in enumerate(everyone):
        if difference := _difference(_data_of(first), _data_of(own)):
            raise InputError(
                f"Worker {rank} has other data than worker 0 ({difference}). "
                "Give every node the same copy."
            )
        if difference := _difference(first.environment, own.environment):
            unlike = unlike or f"worker {rank} is unlike worker 0 ({difference})"
    return unlike


def check_checkpoint(manifest: Manifest, setup: Setup, inexact: bool) -> list[str]:
    """Refuses another run's settings or data. Returns what else may change the bits."""
    step, stored = manifest.step, manifest.run_details
    require_same_settings(manifest, setup.config)
    here = provenance_of(setup)
    require_same_data(stored, here, step, inexact)
    changed, moved = _changed_data(stored, here, step), machine_change(stored, here)
    return [*filter(None, [changed, moved and f"step {step} was saved elsewhere ({moved})"])]


def machine_change(stored: Provenance, here: Provenance) -> str:
    return _difference(stored.machine, here.machine)


def require_same_settings(manifest: Manifest, config: Config) -> None:
    if foreign := refused_by_checkpoint(manifest.run_details.settings, config, manifest.position):
        step = manifest.step
        raise InputError(f"The checkpoint of step {step} belongs to another run ({foreign[0]}).")


def require_same_data(
    stored: Provenance, here: Provenance, step: int, inexact: bool = False
) -> None:
    if stored.train_size != here.train_size:
        raise InputError(
            f"The run was trained on {stored.train_size} examples, and the data now has "
            f"{here.train_size}. Restore the data, or start a new run."
        )
    if not inexact and (changed := _changed_data(stored, here, step)):
        raise InputError(f"T{changed[1:]}. Restore the data, or start a new run.")


def _changed_data(stored: Provenance, here: Provenance, step: int) -> str:
    for role, old in stored.fingerprints.items():
        if (new := here.fingerprints.get(role, old)) != old:
            since = f"since step {step} was saved"
            return f"the {role} data has changed {since} (fingerprint {old} -> {new})"
    return ""


def corrections_since(manifest: Manifest, state: State) -> list[str]:
    """How the steps after this checkpoint are computed otherwise than those before it."""
    stored = manifest.run_details
    found = added_parts(manifest.parts, state)
    if state.setup.counts_targets and not stored.counts_targets:
        found.append("microbatches are weighted by count_targets()")
    if stored.settings_read is None:
        found += corrected_training(state, has_masters="master" in manifest.parts)
        data = state.setup.data
        if data.train.draws_privately(BatchRequest((0,), data.order.batch(manifest.step))):
            found.append("the data set's own random generators are seeded for each microbatch")
    return found + changed_kernels(stored.environment.get("unbroken", ""), state.model)


def differences_from(source: Details, setup: Setup) -> list[str]:
    """Everything but code that could give this run other bits than the one that saved `source`."""
    here = provenance_of(setup)
    is_longer = source.settings["max_steps"] != setup.settings.max_steps
    was_read = settings_read(source.settings_read, type(setup.recipe))
    differences = [
        *map(str, changes_in_fork(source.settings, setup.config)),
        _difference(_data_of(source), _data_of(here)),
        _difference(source.machine, here.machine),
        "the recipe reads max_steps" if is_longer and was_read.get("max_steps") else "",
        "" if source.counts_targets == setup.counts_targets else "only one has count_targets",
        *changed_kernels(source.environment.get("unbroken", ""), setup.model),
    ]
    return list(filter(None, differences))


def _data_of(provenance: Provenance) -> dict[str, Any]:
    prints = {f"fingerprint of {role}": value for role, value in provenance.fingerprints.items()}
    return {"training examples": provenance.train_size, **prints}


def _difference(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    keys = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    return ", ".join(f"{key}: {old.get(key)} -> {new.get(key)}" for key in keys)
