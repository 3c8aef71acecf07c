"""Refusing a sweep whose best trial would not be the best."""

import contextlib
import dataclasses

from unbroken.checkpointing.metrics import Metric, require_direction, require_mode
from unbroken.errors import InputError
from unbroken.run.sealed import DamagedRecordError
from unbroken.storage.folder import Folder
from unbroken.sweeps.plan import SweepPlan
from unbroken.sweeps.ranking import SEED
from unbroken.sweeps.records import SweepRecord, holds_a_sweep


def with_sound_ranking(plan: SweepPlan, folder: Folder | None) -> SweepPlan:
    """Trials that keep their best by the sweep's metric get its direction.

    A sweep that `folder` holds already goes on as it began.
    """
    space, is_stored = plan.space, bool(folder and holds_a_sweep(folder))
    if not (folder and _has_a_record(folder)):  # only that tells which way the sweep has ranked
        given = space.mode if "mode" in space.model_fields_set else None
        require_mode(space.metric, given, "`mode: {}`")
    if not is_stored:
        _require_telling_axes(plan)
    is_swept = any(axis.key in ("keep_best_metric", "keep_best_mode") for axis in plan.axes)
    first = plan.config(plan.trainings[0]).settings
    if plan.ranks_by(first.keep_best_metric) and not (first.keep_best_mode or is_swept):
        return dataclasses.replace(plan, fixed=plan.fixed | {"keep_best_mode": space.mode})
    for config in map(plan.config, plan.trainings if is_swept else plan.trainings[:1]):
        settings = config.settings
        require_direction(settings, config.values() if is_stored else {})
        is_opposed = settings.keep_best_mode not in (None, space.mode)
        if is_opposed and plan.ranks_by(settings.keep_best_metric) and not is_stored:
            raise InputError(
                f"`mode: {space.mode}` and keep_best_mode={settings.keep_best_mode} disagree "
                f"about {space.metric}. Keep the right one."
            )
    return plan


def _has_a_record(folder: Folder) -> bool:
    with contextlib.suppress(DamagedRecordError):
        return SweepRecord.read(folder) is not None
    return False


def _require_telling_axes(plan: SweepPlan) -> None:
    space, ema = plan.space, plan.ema_axis
    is_compared = ema and ema.key in space.space and len(plan.variants) > len(plan.free)
    if ema and is_compared and not plan.ranks_emas:
        name = Metric.parse(space.metric).quantity.replace("train_loss", "train_eval_loss")
        raise InputError(
            f"{space.metric} cannot tell the values of {ema.key} apart. Write `metric: {name}_ema`."
        )
    others = [axis for axis in plan.axes if axis.key != SEED]
    has_seeds = any(
        a.key == SEED and len(a.values or ()) > 1 for a, *paired in plan.groups if not paired
    )
    is_drawn = space.search != "grid" or any(axis.sampler for axis in others)
    if has_seeds and others and is_drawn and not space.replicates and space.search != "pbt":
        raise InputError(
            "Each drawn setting would get only one of the seeds, so a lucky seed could win. "
            "Write `replicates: N` in place of the seed axis."
        )
