"""Whether a folder holds this sweep, or a smaller one that it has grown from, and adopting that.

A sweep may gain values on a list, samples, replicates, steps and variants. Its stored trials keep
their numbers, their scores and the decisions that were made about them.
"""

import contextlib
import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from unbroken.checkpointing.metrics import is_sample_score
from unbroken.errors import InputError
from unbroken.interop.init_from.lineage import Lineage
from unbroken.launch.leaks import refuse_leaks_in_code
from unbroken.monitoring.events import ignore
from unbroken.recipes.whole_batch import is_whole_batch
from unbroken.run.layout import require_durable, require_vacant
from unbroken.run.run import RunReader
from unbroken.run.sealed import DamagedRecordError
from unbroken.settings.changes import Change, is_free
from unbroken.settings.course import extension_step, shared_steps
from unbroken.settings.duration import Duration
from unbroken.settings.schedules import EMA_SETTINGS
from unbroken.settings.schema import Settings
from unbroken.settings.secret_options import differ, left_out, refuse_credentials, secret_keys
from unbroken.settings.text import parse_mapping
from unbroken.storage.folder import Folder
from unbroken.sweeps.plan import SweepPlan
from unbroken.sweeps.planning import SCORING_SETTINGS, plan_sweep
from unbroken.sweeps.ranking import SEED
from unbroken.sweeps.records import SWEEP_RECORD, SweepRecord, Trial, read_trials, trial_path
from unbroken.sweeps.recovery import first_settings, match_trials, values_of_runs
from unbroken.sweeps.tree import settings_read_by, trial_course
from unbroken.sweeps.variants import Values, identify

# A run may change these on resume, but a sweep may not, because they change the score.
_SCORING_KEYS = ("val_seed", "val_batch_size", "early_stop_patience")
_YARDSTICKS = ("eval_features", "eval_reference")  # unlike SCORING_SETTINGS, no free axes
_LENGTHS = ("settings.max_steps", "settings.duration", "settings.unbroken.duration")


def identity(plan: SweepPlan) -> dict[str, Any]:
    """Everything that decides the trials and their ranking, so not `samples` or the hardware."""
    space, config = plan.space, plan.config(plan.trainings[0])
    swept = {axis.key for axis in (*plan.axes, *plan.free_axes)}
    swept |= {"max_steps"} if plan.has_duration else set()  # which is then each trial's own
    settings = {
        k: v
        for k, v in config.values().items()
        if (k in _SCORING_KEYS or not is_free(k, config.options, [v])) and k not in swept
    }
    # A sampler's options are free for a run, but the scores of a sweep's samples must be alike.
    drawn_with = {k for k, v in config.options if not isinstance(v, Path)} | {*SCORING_SETTINGS}
    drawn_with |= set(map(config.key, _YARDSTICKS))
    drawn_with -= {*swept, *settings, *secret_keys(type(config.options))}
    sampling = {
        k: v
        for k, v in config.values().items()
        if k in drawn_with and is_sample_score(space.metric)
    }
    for key in sampling.keys() & set(map(config.key, _YARDSTICKS)):  # their files may move
        sampling[key] = sampling[key] and Path(sampling[key]).name
    return {
        "recipe": plan.recipe.class_name,
        **space.model_dump(include={"metric", "mode", "search", "search_seed", "asha"}),
        **space.model_dump(include={"paired", "search_lag", "pbt"}),
        "population": len(plan.trainings) if space.search == "pbt" else None,
        "init_from": plan.init and str(plan.init),
        "axes": [axis.key for axis in plan.all_axes],
        **{f"space.{axis.key}": axis.describe() for axis in plan.all_axes},
        **{f"settings.{key}": value for key, value in settings.items()},
        **{f"sampling.{key}": value for key, value in sampling.items()},
    }


def match_stored(folder: Folder, plan: SweepPlan, may_grow: bool = True) -> SweepPlan:
    """Adapt the plan to the sweep stored in `folder`, if any. Refuse a different sweep."""
    require_durable(folder)
    try:
        record = SweepRecord.read(folder)
    except DamagedRecordError:
        return _with_stored_numbers(folder, match_trials(folder, _as_begun(folder, plan, None)), {})
    if record is None:
        require_vacant(folder, "sweep")
        return plan
    stored, plan = record.identity, _as_begun(folder, plan, record).keeping(record.kept_defaults)
    if "settings.microbatches" in stored:  # its default is the worker count, which may change
        fixed = {"microbatches": stored["settings.microbatches"]} | plan.fixed
        plan = dataclasses.replace(plan, fixed=fixed)
    if plan.has_chosen_val_batch_size and (size := _val_batch_size(stored, plan)):
        plan = dataclasses.replace(plan, fixed=plan.fixed | {"val_batch_size": size})
        stored = stored | {"settings.val_batch_size": size}
    lacking = left_out(stored, identity(plan)).items()
    secrets = {key.removeprefix("settings."): value for key, value in lacking}
    plan = dataclasses.replace(plan, fixed=secrets | plan.fixed)
    changes = _differences(stored, identity(plan))
    if refused := [c for c in changes if not (may_grow and _is_growth(c, record, plan, folder))]:
        advice = f"Choose another --run-dir. If {SWEEP_RECORD} is what has changed, delete it."
        lines = "\n  ".join([f"{folder} holds another sweep:", *map(str, refused)])
        raise InputError("\n".join([lines, *_why_no_growth(refused), advice]))
    lineage = Lineage.from_stored(record.lineage) if record.lineage else None
    plan = dataclasses.replace(plan, first_rung=record.first_rung, lineage=lineage)
    return _with_stored_numbers(folder, plan, _newly_swept(stored, plan))


def _as_begun(folder: Folder, plan: SweepPlan, record: SweepRecord | None) -> SweepPlan:
    """Trials keep the free values and the EMAs that they train with, whatever is scored."""
    if not (plan.free_axes or plan.widths):
        return plan
    trained = {key for trial in read_trials(folder, ignore).values() for key in trial.values}
    if record:
        trained |= {*record.identity["axes"]} - record.free[0].keys()
    if apart := trained & plan.free[0].keys():
        plan = plan_sweep(plan.space, plan.overrides, plan.recipe, apart, plan.lengths)
    begun = first_settings(folder, plan)
    if record:
        begun["ema_sigma_rel"] = record.identity["settings.ema_sigma_rel"]
    keys = [*plan.free[0]]
    if plan.widths and begun.get("ema_sigma_rel") and "ema_sigma_rel" not in plan.space.settings:
        keys.append("ema_sigma_rel")
    return dataclasses.replace(plan, fixed=plan.fixed | {k: begun[k] for k in keys if k in begun})


def refuse_new_credentials(folder: Folder | None, plan: SweepPlan) -> None:
    """Those that a sweep of an earlier release has stored may stay."""
    stored: dict[str, Any] = {}
    trial, first = folder and folder.child(trial_path(1)), None
    with contextlib.suppress(InputError):
        if folder and trial and (record := SweepRecord.read(folder)):
            stored = record.identity
            first = RunReader(trial).read_record()
    config = plan.config(plan.trainings[0])
    values = config.values()
    for axis in (*plan.axes, *plan.free_axes):
        is_stored = stored.get(f"space.{axis.key}") == axis.describe()
        values[axis.key] = None if is_stored else axis.values
    refuse_credentials(values, stored | (first.settings if first else {}))
    refuse_leaks_in_code(config, plan.recipe.code, trial, first)


def grown_trials(folder: Folder, plan: SweepPlan) -> Iterator[Trial]:
    """The stored trials that the plan changes, as they will be."""
    try:
        stored = record.identity if (record := SweepRecord.read(folder)) else {}
    except DamagedRecordError:
        return
    length = f"settings.{plan.length_key}"
    is_longer = _is_longer(stored.get(length), identity(plan).get(length))
    for trial in read_trials(folder, ignore).values():
        values = trial.values | {
            k: v for k, v in _newly_swept(stored, plan).items() if k not in trial.values
        }
        status = "unfinished" if is_longer and trial.status == "finished" else trial.status
        if (values, status) != (trial.values, trial.status):
            yield trial.model_copy(update={"values": values, "status": status})


def _val_batch_size(stored: Mapping[str, Any], plan: SweepPlan) -> int | None:
    """What the stored trials have validated with. New trials need the same noise."""
    batch, count = stored.get("settings.batch_size"), stored.get("settings.microbatches")
    count = 1 if is_whole_batch(plan.recipe.load().loss) else count
    return stored.get("settings.val_batch_size") or (batch and count and batch // count)


def _differences(stored: Mapping[str, Any], now: Mapping[str, Any]) -> list[Change]:
    """A setting that the record neither holds nor sweeps has had its default."""
    defaults = {
        f"settings.{key}": value
        for key, value in Settings().model_dump(mode="json").items()
        if f"settings.{key}" in now and f"space.{key}" not in stored
    }
    old = defaults | dict(stored)
    return [
        Change(key, value, now.get(key))
        for key, value in old.items()
        if differ(value, now.get(key))
    ]


def _is_growth(change: Change, record: SweepRecord, plan: SweepPlan, folder: Folder) -> bool:
    (kind, _, key), stored = change.key.partition("."), record.identity
    if change.key == f"settings.{plan.length_key}" and change.new:
        return _is_longer(change.old, change.new) and _can_be_longer(plan, change.old, folder)
    # The axes whose values can be scored afterwards.
    later = {*plan.free[0], *(plan.variants[0].ema if plan.widths else ())}
    if kind == "space" and key in later:
        return _keeps_scored_values(key, record, plan, folder)
    if change.key == "axes":
        newly_swept = {} if plan.space.search == "pbt" else _newly_swept(stored, plan)
        return {*change.new} == {*change.old, *newly_swept, *later}
    if key in plan.free[0] or (kind == "sampling" and change.key not in identity(plan)):
        return True
    if plan.space.search == "pbt":
        return False
    if kind == "settings":
        return key in _newly_swept(stored, plan)
    if kind != "space" or f"settings.{key}" in stored or not change.new:
        return False
    old, new = _listed(change.old), _listed(change.new)
    is_same_form = change.old.startswith("choice") == change.new.startswith("choice")
    return is_same_form and bool(old) and all(value in new for value in old)


def _keeps_scored_values(key: str, record: SweepRecord, plan: SweepPlan, folder: Folder) -> bool:
    """A value that no trial could be scored with may go again."""
    names = {name for trial in read_trials(folder, ignore).values() for name in trial.scored}
    scored = (each for each in record.variants() if each.is_logged or each.name in names)
    values = [variant.values[key] for variant in plan.variants]
    return all(variant.values[key] in values for variant in scored)


def _why_no_growth(refused: list[Change]) -> list[str]:
    keys = {change.key.partition(".")[2] for change in refused if change.key not in _LENGTHS}
    reasons = []
    if any(change.key in _LENGTHS and _is_longer(change.old, change.new) for change in refused):
        reasons.append(
            "Trials can only be made longer under `constant` or `inverse_sqrt`, or under `wsd` "
            "with a decay that begins after their start and before their end. "
            "The recipe must not read max_steps."
        )
    if keys & {*EMA_SETTINGS} and len(keys) == 1:
        reasons.append(
            "An EMA cannot be added afterwards, since it needs every step's weights. Only if the "
            "trials have tracked ema_sigma_rel can more widths be rebuilt."
        )
    for kind, _, key in (change.key.partition(".") for change in refused):
        if kind == "sampling" and not key.endswith(_YARDSTICKS):
            reasons.append(f"To score the trials with another {key}, give it a list of values.")
    return reasons


def _listed(description: str | None) -> list[Any]:
    """The values of an axis that `Axis.describe` wrote, or none if it is a range."""
    text = (description or "").removeprefix("choice ")
    return (
        parse_mapping(f"values: {text}".encode(), SWEEP_RECORD)["values"] if text[:1] == "[" else []
    )


def _newly_swept(stored: Mapping[str, Any], plan: SweepPlan) -> Values:
    """The settings that were fixed, and are now a list that has the same value."""
    found: Values = {}
    for axis in plan.axes:
        if (name := f"settings.{axis.key}") in stored and axis.values:
            values = (
                plan.canonical(plan.trainings[0] | {axis.key: v})[axis.key] for v in axis.values
            )
            found |= {axis.key: stored[name]} if stored[name] in values else {}
    return found


def _is_longer(old: Any, new: Any) -> bool:
    """Of two numbers of steps, or two durations in one unit."""
    if isinstance(old, int) and isinstance(new, int):
        return new > old
    with contextlib.suppress(ValueError):
        before, now = map(Duration.parse, (old, new))
        return before.unit == now.unit and now.amount > before.amount
    return False


def _can_be_longer(plan: SweepPlan, old_length: int | str, folder: Folder) -> bool:
    """Whether each trial can go on from its end, or from where its decay began."""
    runs = (RunReader(folder.child(trial_path(number))) for number in read_trials(folder, ignore))
    newest = filter(None, (run.checkpoints.newest_manifest() for run in runs))
    noted = [manifest.run_details.settings_read for manifest in newest] or [None]
    read = {name for each in noted for name in settings_read_by(plan.recipe.load(), each)}
    for values in plan.trainings:
        old, new = plan.resolve(values, {plan.length_key: old_length}), plan.resolve(values)
        shared = shared_steps(trial_course(old, read), trial_course(new, read))
        if shared not in (old.settings.max_steps - 1, extension_step(old), math.inf):
            return False
    return True


def _with_stored_numbers(folder: Folder, plan: SweepPlan, newly_swept: Values) -> SweepPlan:
    """Stored trials keep their numbers. The others get the free ones, in the plan's order."""
    if plan.space.search in ("optuna", "pbt"):
        return plan
    known = {number: trial.values for number, trial in read_trials(folder, ignore).items()}
    known |= values_of_runs(folder, plan, but=known)
    known = {number: newly_swept | values for number, values in known.items()}
    taken = set(map(identify, known.values()))
    new = [values for values in _wanted(plan, known.values()) if identify(values) not in taken]
    free = (number for number in itertools.count(1) if number not in known)
    return dataclasses.replace(plan, numbered=known | dict(zip(free, new, strict=False)))


def _wanted(plan: SweepPlan, stored: Iterable[Values]) -> list[Values]:
    """The trainings of the grown sweep. Stored ones count among a grid point's `samples`."""
    searched = itertools.chain(*plan.groups) if plan.space.search == "grid" else ()
    grid = [axis.key for axis in searched if not axis.sampler]
    seeds = [{SEED: seed} for seed in plan.seeds] if plan.space.replicates else [{}]
    by_point: dict[str, dict[str, list[Values]]] = defaultdict(dict)
    for values, is_stored in (*((v, True) for v in stored), *((v, False) for v in plan.trainings)):
        draws = by_point[identify({key: values.get(key) for key in grid})]
        if is_stored or len(draws) < plan.sample_count:
            draws.setdefault(identify(values | seeds[0]), [values | seed for seed in seeds])
    places = {identify(values): place for place, values in enumerate(plan.trainings)}
    wanted = (values for draws in by_point.values() for draw in draws.values() for values in draw)
    return sorted(wanted, key=lambda values: places.get(identify(values), -1))
