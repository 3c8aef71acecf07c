"""What a fork takes of its source's validations: the best checkpoint and the early-stop count."""

import contextlib
from typing import Any

from unbroken.checkpointing.manifest import Details, Manifest, best_first
from unbroken.checkpointing.metrics import is_out_of_patience, ranking_of
from unbroken.checkpointing.reader import CHECKPOINTS
from unbroken.checkpointing.writer import CheckpointWriter
from unbroken.errors import DamageError, InputError
from unbroken.interop.init_from.lineage import InitOptions, Lineage
from unbroken.interop.source import NATIVE
from unbroken.monitoring.events import EventSink, Info, Warned
from unbroken.recipes.setup import Setup
from unbroken.run.run import Kind, RunReader, checkpoints_in, kind_of
from unbroken.settings.changes import changes_in_fork
from unbroken.settings.config import is_changeable
from unbroken.settings.schedules import EMA_SETTINGS
from unbroken.storage import open_folder
from unbroken.training.corrected import has_outdated_score

# With other values of these, the same weights get other scores.
_MEASURING = (
    *("val_seed", "val_batch_size", "eval_features", "eval_samples", "eval_real_images"),
    "eval_reference",
    *EMA_SETTINGS,
)


def continued_manifest(lineage: Lineage, setup: Setup) -> Manifest | None:
    """The source's, if this run's scores can be compared with those that the source has had.

    They can if it differs from the source only as a run may differ from its own earlier steps.
    """
    init, folder = lineage.init, open_folder(lineage.checkpoint)
    takes_all = init == InitOptions(init.init_from, init.init_step, keep_progress=True)
    if lineage.layout != NATIVE or not takes_all or folder.stamp(""):
        return None
    manifest = checkpoints_in(folder, Kind.CHECKPOINT).manifest(lineage.first_step)
    with contextlib.suppress(InputError):  # the checkpoint does not depend on the run's record
        run = _run_around(lineage)
        if run and run.record.recipe["class_name"] != type(setup.recipe).__name__:
            return None
    return manifest if manifest.details and _scores_alike(manifest.details, setup) else None


def _scores_alike(source: Details, setup: Setup) -> bool:
    config, data = setup.config, setup.data
    values, timeline = config.values(), {*map(config.key, ("max_steps", "changes", "skip_steps"))}
    changed = {change.key for change in changes_in_fork(source.settings, config)} - timeline
    measuring = map(config.key, _MEASURING)
    ranking = {key: source.settings.get(key) for key in ("keep_best_metric", "keep_best_mode")}
    return (
        (source.train_size, source.fingerprints) == (data.order.size, data.fingerprints)
        and all(is_changeable(key, type(config.options)) for key in changed)
        and all(source.settings.get(key, values[key]) == values[key] for key in measuring)
        and not has_outdated_score(source, setup)
        and ranking_of(config.settings.model_copy(update=ranking)) == ranking_of(config.settings)
    )


def inherited_scores(source: Manifest, setup: Setup, is_logged: bool) -> tuple[float | None, Any]:
    """The score of the run's first checkpoint, and the details that go with it."""
    details = source.run_details
    plateau, counts = details.plateau, bool(details.metrics) and not details.only_at_end
    if is_out_of_patience(plateau, setup.settings):
        raise InputError(
            f"Early stopping ends the run at step {source.step}, where it begins. "
            "Raise early_stop_patience, or set it to null."
        )
    if plateau and counts and not is_logged:  # the step is validated again, and must count once
        plateau = plateau.model_copy(update={"validations": plateau.validations - 1})
    if not (counts and is_logged):
        return None, {"plateau": plateau}
    own = {"plateau": plateau, "metrics": details.metrics, "score_metric": details.score_metric}
    return source.score, own


def copy_best_checkpoints(
    lineage: Lineage, setup: Setup, writer: CheckpointWriter, report: EventSink
) -> None:
    """From before the fork. This follows the run's first checkpoint, and can be repeated."""
    try:
        run = _run_around(lineage) if lineage.init.keep_progress else None
        if not (run and continued_manifest(lineage, setup)):
            return
        first, manifests = lineage.first_step, run.checkpoints.manifests().values()
        earlier = [m for m in manifests if m.step <= first and not m.run_details.only_at_end]
        for best in best_first(earlier)[: setup.settings.keep_best or 0]:
            if best.step not in writer.manifests():
                writer.copy_whole(run.checkpoints, run.checkpoints.verify(best.step))
                report(Info(f"  The source's step {best.step} is copied, for keep_best."))
    except (DamageError, FileNotFoundError) as error:
        report(Warned(f"The source's best checkpoint is lost, and cannot be copied: {error}."))


def _run_around(lineage: Lineage) -> RunReader | None:
    """The run that the source belongs to, unless the checkpoint was copied out of it."""
    checkpoints = open_folder(lineage.checkpoint).location.split()[0]
    run = open_folder(checkpoints.split()[0])
    return RunReader(run) if checkpoints.name == CHECKPOINTS and kind_of(run) is Kind.RUN else None
