"""Saving what a run takes from its source as the run's first checkpoint."""

import secrets
from typing import Any

from unbroken.checkpointing.frozen import FrozenWeights, without_weights
from unbroken.checkpointing.joint_save import JointSave
from unbroken.checkpointing.staging import Staging
from unbroken.checkpointing.writer import CheckpointWriter
from unbroken.errors import InputError
from unbroken.interop.init_from.lineage import Lineage
from unbroken.interop.init_from.scores import continued_manifest, inherited_scores
from unbroken.interop.init_from.transfer import StateTransfer
from unbroken.interop.source import NATIVE
from unbroken.monitoring.events import EventSink, Info, ignore
from unbroken.parallel.group import WorkerGroup
from unbroken.run.run import RunReader
from unbroken.training.details import checkpoint_details
from unbroken.training.state import State


def commit_first_checkpoint(
    lineage: Lineage,
    state: State,
    group: WorkerGroup,
    writer: CheckpointWriter,
    frozen: FrozenWeights,
    report: EventSink,
) -> None:
    """On rank 0: load the source into `state` and save it. The run then resumes like any other."""
    summary = load_source(lineage, state, report)
    frozen.begin(None)
    left_out, joint = frozen.unchanged(), None
    staged = Staging().copy(without_weights(state.own_parts(), left_out))
    _require_unchanged(lineage)
    if state.is_sharded:
        joint = JointSave(secrets.token_hex(8), 0, group.size)
        group.gather((joint.token, left_out))
        group.gather(None)  # the others have written their shards
        joint.note_all_written()

    # Unless a stop came first, the source has logged this step. val_extra_steps asks to repeat it.
    source = continued_manifest(lineage, state.setup)
    observed = state.step > 0 and state.step not in (state.setup.settings.val_extra_steps or ())
    observed = observed and (source is None or source.run_details.observed)
    score, scores = inherited_scores(source, state.setup, observed) if source else (None, {})
    details = checkpoint_details(state, observed, 0.0, {}).model_copy(update=scores)
    writer.commit(state.step, staged, score, details, frozen.store(), joint)
    if source:
        summary.append("keep_best and early stopping count the source's validations too.")
    elif lineage.init.keep_progress and lineage.best_score is not None:
        summary.append(
            f"The source's best score, {lineage.best_score:.6g}, is kept in the lineage. "
            "keep_best ranks this run's own validations."
        )
    if joint:
        writer.tidy(state.step, joint)
    for line in summary:
        report(Info(f"  {line}"))


def contribute_first_shard(
    lineage: Lineage, state: State, group: WorkerGroup, run: RunReader
) -> None:
    """What the other workers of a sharded run do during `commit_first_checkpoint`."""
    load_source(lineage, state, ignore)
    from_rank_0: Any = group.gather(None)[0]
    token, left_out = from_rank_0
    staged = Staging().copy(without_weights(state.own_parts(), left_out))
    _require_unchanged(lineage)
    joint = JointSave(token, group.rank, group.size)
    joint.contribute(run.folder, run.checkpoints.path(state.step), staged)
    group.gather(None)


def load_source(lineage: Lineage, state: State, report: EventSink) -> list[str]:
    """Returns what was carried over, and what was not."""
    source = lineage.reopen(shapes_only=False)
    report(Info(f"Starting from {source}."))
    transfer = StateTransfer(source, lineage.init, state, report)
    parts = transfer.own_share()
    try:
        state.load_state_dict(parts)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"The recipe cannot take the source's state ({type(error).__name__}: {error}). "
            "Leave out --keep-progress."
        ) from error
    return transfer.summary()


def _require_unchanged(lineage: Lineage) -> None:
    """Another trainer's files are mapped, not copied, and it may have overwritten them since."""
    if lineage.layout != NATIVE:
        lineage.reopen(shapes_only=True)
