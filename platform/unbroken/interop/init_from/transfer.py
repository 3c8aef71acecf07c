"""Building a new run's first checkpoint from its source, and reporting what was carried over."""

import math
import sys
from collections.abc import Mapping
from typing import Any

import torch

from unbroken.checkpointing.rows import Rows, map_leaves
from unbroken.checkpointing.state_dicts import names_of, plain_state_dict, trainable_names
from unbroken.checkpointing.unread import read_tensors
from unbroken.checkpointing.weight_sets import named_emas, weights_part
from unbroken.errors import InputError
from unbroken.interop.init_from.libraries import Fitted, trainers_groups
from unbroken.interop.init_from.lineage import InitOptions
from unbroken.interop.init_from.matching import (
    Mismatch,
    changed_settings,
    conflicting_ties,
    match_optimizer,
    match_weights,
)
from unbroken.interop.init_from.renaming import fit_names
from unbroken.interop.names import (
    Weights,
    merge_weights,
    tied_names,
)
from unbroken.interop.source import Source
from unbroken.interop.unnamed import (
    in_order_of,
    named_moments,
    named_weights,
    optimizer_orders,
)
from unbroken.migrations.checkpoints import infer_running_values
from unbroken.monitoring.events import EventSink, Warned
from unbroken.recipes.recipe import overrides
from unbroken.settings.schedules import EMA_SETTINGS, EmaProfile
from unbroken.settings.schema import Settings
from unbroken.training.optimizers import NOT_SETTINGS
from unbroken.training.progress import Progress
from unbroken.training.provenance import differences_from
from unbroken.training.state import State
from unbroken.wording import listed

_MAX_NAMES_IN_ERROR = 12
_OPTIMIZER_SETTINGS = ("betas", "eps", "weight_decay", "momentum")
_OR_AFRESH = "Leave out --keep-progress"
_FIRST_LOSS_SCALE = 2**16
_WITHOUT_RAMP = {"ema_halflife_kimg": "ema_rampup_ratio=null", "ema_rate": "ema_rate_warmup=false"}


class StateTransfer:
    """Works out what a new `state` takes from a source, without changing or reading a weight."""

    def __init__(self, source: Source, init: InitOptions, state: State, report: EventSink) -> None:
        self._initial = plain_state_dict(state.model)
        self._own_rows: dict[int, Rows] = {}  # by the id of their placeholder in `_initial`
        if state.layout.splits_weights:
            self._use_whole_shapes(state)
        self._fitted = Fitted(source)
        if not source.native:
            self._fitted = fit_names(source, state.model, self._initial, not init.init_prefix)
        source = self._fitted.source
        self._account = [*source.account(), *self._fitted.notes]
        self._source = source
        self._init = init
        self._state = state
        self._report = report
        if init.keep_progress and source.native and source.native.manifest.details:
            state.take_over_modes(source.native.manifest.details, source.native.parts)
        with state.modes.all_trainable():
            self._trainable = trainable_names(state.model)
        self._carried: list[str] = []
        self._missing: list[str] = []
        self._notes: list[str] = []
        self._is_exact = True  # whether every part so far is an unchanged copy of the source's
        self._takes_raw = False
        self._takes_moments = True  # of every optimizer that has any

    def _use_whole_shapes(self, state: State) -> None:
        """Give each split weight a placeholder of its whole shape, which takes no memory."""
        placeholders = {
            weight: torch.zeros((), dtype=weight.dtype).expand(shape)
            for weight, shape in state.layout.shapes.items()
        }
        for name, weight in plain_state_dict(state.model, keep_vars=True).items():
            if isinstance(weight, torch.Tensor) and weight in placeholders:
                self._initial[name] = whole = placeholders[weight]
                self._own_rows[id(whole)] = state.layout.as_rows(weight, weight.detach())

    def own_share(self) -> dict[str, Any]:
        """What `state.load_state_dict` takes. Of a sharded source, only that is read."""
        parts = self.parts()
        if names := conflicting_ties(self._initial, parts["model"]):
            raise InputError(f"The model ties {listed(names)}, but the source has them apart.")
        for name, part in parts.items():
            part = map_leaves(part, lambda _, leaf: self._own_rows.get(id(leaf), leaf))
            part = read_tensors(part, name, self._state.rows_needed)
            parts[name] = map_leaves(part, lambda _, x: x.values if isinstance(x, Rows) else x)
        return parts

    def parts(self) -> dict[str, Any]:
        parts = self._state.state_dict()
        loaded = self._model()
        self._state.setup.meta_init.require_values(loaded)
        parts["model"] = merge_weights(self._initial, loaded)
        for ours, theirs in self._ema_sources().items():
            parts[weights_part(ours)] = merge_weights(parts["model"], self._ema(theirs))
            self._carry(f"{ours.upper()} (from {theirs})", theirs == ours)
        if self._init.keep_progress:
            parts["progress"] = self._progress().state_dict()
            for part in self._state.optimizers:
                parts[part] = self._optimizer(part, loaded) or parts[part]
            parts["scaler"] = self._scaler(parts["scaler"])
            parts["recipe"] = self._recipe() or parts["recipe"]
        goes_on = self._init.keep_progress and self._source.native
        parts["sched"] = self._state.schedule.for_fork(self._source.scheduler if goes_on else None)
        for part in parts.keys() & {"master", "iterate"}:
            parts[part] = self._optimizers_weights(part, parts[part], parts["model"])
        if parts["progress"]["step"] == 0:
            self._note_ema_rampup()
        return parts

    def summary(self) -> list[str]:
        """What was carried over and what was not. Call `parts` first."""
        source = self._source
        lines = [*self._account, f"Carried over: {', '.join(self._carried)}."]
        if self._missing:
            lines.append(f"Not in the source: {', '.join(self._missing)}.")
        lines += self._notes
        if not self._init.keep_progress:
            hint = " --keep-progress would go on from the source's step." if source.step else ""
            lines.append(f"The step, the optimizer and the data start afresh.{hint}")
        if not (details := source.native and source.native.manifest.details):
            lines.append(
                "This continues the other trainer's work, but not bit for bit: "
                "the data order, the noise and the schedules are this run's."
            )
        elif self._init.keep_progress:
            if differences := differences_from(details, self._state.setup):
                lines.append(f"Unlike the source: {'; '.join(differences)}.")
            elif self._is_exact:
                lines.append("With the same recipe code, this continues the source bit for bit.")
        return lines

    def _carry(self, what: str, is_exact: bool = True) -> None:
        self._carried.append(what)
        self._is_exact &= is_exact

    def _unless_partial(self, problem: str, way_on: str) -> None:
        """Something of the source would be lost, which only the user may decide."""
        if not self._init.init_partial:
            raise InputError(f"{problem}, or add --init-partial to {way_on}.")
        self._report(Warned(f"{problem}. With --init-partial, the run will {way_on}."))
        self._is_exact = False

    def _model(self) -> Weights:
        source = self._source
        self._check_vocabulary()
        default = source.named_by_path or "raw"
        name = source.choose_weights(self._init.init_weights, default, self._report)
        given = named_weights(source, name, self._trainable)
        matched, self._mismatch = match_weights(self._initial, given)
        if self._fitted.is_adapter:
            self._mismatch.missing = sorted({*self._mismatch.missing} & {*self._trainable})
        if not matched:
            lines = [*self._mismatch.lines(_MAX_NAMES_IN_ERROR), *self._fitted.notes]
            raise InputError("\n  ".join([f"No weight of {source} fits the model:", *lines]))
        self._check_mismatch(name, self._mismatch)
        for doubt in self._fitted.doubts:
            self._unless_partial(doubt, "go on as it is")
        self._carry(f"model (from {name})", name == "raw")
        self._takes_raw = name == "raw"
        return matched

    def _check_vocabulary(self) -> None:
        """The embeddings of another one may have the same shape."""
        if not (details := self._source.native and self._source.native.manifest.details):
            return
        theirs, ours = (
            each.fingerprints.get("vocabulary") for each in (details, self._state.setup.data)
        )
        if theirs and ours and theirs != ours:
            self._unless_partial(
                f"{self._source} has learned another vocabulary, as tokenizer=characters makes "
                "for another text. Give the source's tokenizer",
                "load its weights although the tokens mean other things",
            )

    def _ema_sources(self) -> dict[str, str]:
        """For each EMA, the source's EMA to start from: one with the same profile, or the first."""
        if not self._state.emas:
            return {}
        first = self._source.choose_weights(self._init.init_ema, "ema", self._report)
        by_profile = {} if self._init.init_ema else _ema_names(self._source)
        return {name: by_profile.get(ema.profile, first) for name, ema in self._state.emas.items()}

    def _ema(self, name: str) -> Weights:
        given = named_weights(self._source, name, self._trainable)
        matched, mismatch = match_weights(self._initial, given, set(self._trainable))
        reported = {*self._mismatch.missing, *self._mismatch.reshaped}
        if not {*mismatch.missing, *mismatch.reshaped} <= reported:
            self._check_mismatch(name, mismatch)
        return matched

    def _check_mismatch(self, name: str, mismatch: Mismatch) -> None:
        if not (lines := mismatch.lines(_MAX_NAMES_IN_ERROR)):
            return
        if not self._init.init_partial:
            heading = f"The {name} weights of {self._source} do not fit the model:"
            advice = "Check the recipe's options, or add --init-partial to load what fits."
            advice = " ".join([*self._account, advice])
            raise InputError("\n  ".join([heading, *lines]) + f"\n{advice}")
        heading = f"Of the {name} weights, these are not loaded:"
        self._report(Warned("\n  ".join([heading, *mismatch.lines(sys.maxsize)])))
        self._is_exact = False

    def _progress(self) -> Progress:
        source = self._source
        if source.step is None:
            problem = f"{source} does not say its step. {_OR_AFRESH}"
            if not source.optimizer:
                raise InputError(f"{problem}.")
            self._unless_partial(problem, "count from 0")
            return self._state.progress
        if source.layout == "five-file" and not _counts_agree(source):
            self._unless_partial(
                f"The schedule of {source} is at step {source.step} and its optimizer at step "
                f"{source.updates}, so the files may be from different saves. {_OR_AFRESH}",
                "take them as they are",
            )
        self._carry(f"step {source.step}")
        order = self._state.setup.data.order
        expected = order.examples_before(source.step)
        if source.examples is None:
            self._missing.append(f"examples seen (taken as {expected}, by this batch size)")
            return Progress(source.step, expected)
        self._carry(f"{source.examples} examples seen")
        if source.examples != expected and (duration := self._state.setup.settings.duration):
            raise InputError(
                f"duration={duration} is unclear here: the source has seen {source.examples} "
                f"examples, and this run's batches hold {expected} up to its step. Give max_steps."
            )
        if source.examples != expected:
            epoch, batch = order.position(source.step)
            self._notes.append(
                f"This run's batches hold {expected} examples up to that step. The data goes on "
                f"from their end: epoch {epoch + 1}, batch {batch + 1}."
            )
        progress = Progress(source.step, source.examples)
        if source.native and "progress" in source.native.parts:
            progress.load_state_dict(source.native.parts["progress"])
        if not self._state.setup.counts_targets:
            progress.tokens = None
        return progress

    def _optimizer(self, part: str, loaded: Weights) -> dict[str, Any] | None:
        """Our optimizer `part` with the state of the source's that has the same name."""
        source, state = self._source, self._state
        given = {"opt": source.optimizer, **source.more_optimizers}.get(part)
        running = self._running_values(part, given["param_groups"][0]) if given else []
        moments_of = "optimizer moments" if len(state.optimizers) == 1 else f"{part}'s moments"
        if not given and part == "opt" and source.step:
            unread = f" Not read: {listed(source.not_read)}." if source.not_read else ""
            problem = f"No optimizer was found for the weights of {source}.{unread} {_OR_AFRESH}"
            self._unless_partial(problem, "keep the step, and start the optimizer afresh")
        if not given or not (given["state"] or running):
            if not (given and source.native):
                self._missing.append(moments_of)
                self._is_exact = self._takes_moments = False
            return None
        names = state.optimized_names(part)
        everything = names_of(state.model, state.model.parameters())
        weights = source.first_weights
        guesses = optimizer_orders(names, weights)
        guesses += [in_order_of(weights, [group]) for group in (self._trainable, everything)]
        if source.layout == "folder" and len(given["param_groups"]) == 2:
            guesses += trainers_groups(state.model, self._trainable)
        try:
            moments = named_moments(source, given, guesses)
            if moments is None:
                raise ValueError("its moments cannot be matched to parameters by order and shape")
            if not self._init.init_partial and (lost := [n for n in moments if n not in loaded]):
                raise ValueError(f"it has moments of {listed(lost)}, which the model lacks")
            tied = tied_names(self._initial)
            usable = {tied[name][0]: each for name, each in moments.items() if name in loaded}
            optimizer, source_groups = state.optimizers[part], given["param_groups"]
            shapes = state.layout.shapes
            matched = match_optimizer(optimizer, names, usable, source_groups, running, shapes)
        except (TypeError, ValueError) as error:
            problem = f"The source's optimizer does not fit the recipe's: {error}."
            if not self._init.init_partial:
                raise InputError(f"{problem} Add --init-partial to start it afresh.") from None
            self._report(Warned(f"{problem} It starts afresh."))
            self._is_exact = self._takes_moments = False
            return None
        ours = [name for group in names for name in group]
        count = sum(name in usable for name in ours)
        self._carry(f"{moments_of} of {count} of {len(ours)} parameters", count == len(moments))
        self._note_settings(source_groups, matched["param_groups"])
        return matched

    def _running_values(self, part: str, source_group: Mapping[str, Any]) -> list[str]:
        if not (details := self._source.native and self._source.native.manifest.details):
            return []
        if part in details.running_values:
            return details.running_values[part]
        optimizer_type = type(self._state.optimizers[part])
        return infer_running_values(optimizer_type, source_group.keys() - NOT_SETTINGS)

    def _optimizers_weights(self, part: str, ours: Weights, model: Weights) -> Weights:
        """The master weights or the iterate: the source's if training goes on, else the model's."""
        native = self._source.native
        goes_on = self._init.keep_progress and self._takes_raw and self._takes_moments
        given = native.parts.get(part, {}) if native and goes_on else {}
        whole = {name: self._initial[name] for name in ours}
        matched, mismatch = match_weights(whole, given, set(ours))
        self._is_exact &= not (mismatch.missing or mismatch.reshaped)
        return {name: matched.get(name, model[name]) for name in ours}

    def _note_settings(self, old: list[dict[str, Any]], new: list[dict[str, Any]]) -> None:
        # Between two of our runs every key counts, since some optimizers keep state in them.
        all_keys = sorted(new[0].keys() - NOT_SETTINGS)
        keys = all_keys if self._source.native else _OPTIMIZER_SETTINGS
        if changes := changed_settings(old, new, keys):
            self._notes.append(f"The optimizer has this run's settings: {'; '.join(changes)}.")
            self._is_exact = False

    def _scaler(self, fresh: dict[str, Any]) -> dict[str, Any]:
        if not fresh:  # only fp16 scales the loss
            return fresh
        given = self._source.scaler or {}
        if not all(isinstance(given.get(key), int | float) for key in fresh):
            self._missing.append("the loss scale")
            return fresh
        self._carry("the loss scale")
        return {key: given[key] for key in fresh}

    def _recipe(self) -> dict[str, Any] | None:
        given = self._source.native.parts.get("recipe") if self._source.native else None
        if not overrides(self._state.setup.recipe, "load_state_dict"):
            self._is_exact &= not given
            return None
        if given:
            self._carry("the recipe's state")
        elif not self._source.native:
            self._missing.append("the recipe's state")
        return given

    def _note_ema_rampup(self) -> None:
        """An EMA whose decay ramps up from step 0 soon forgets the average that was loaded."""
        settings = self._state.setup.settings
        first = named_emas(settings).get("ema")
        takes_an_ema = self._init.init_ema != "raw" and "ema" in self._source.weight_names
        late = (sys.maxsize, sys.maxsize)
        if first and takes_an_ema and first.beta(settings, 0, 0) < first.beta(settings, *late):
            advice = f" {off} keeps it." if (off := _WITHOUT_RAMP.get(first.setting)) else ""
            self._notes.append(f"From step 0 the EMA ramps up, so it forgets its start.{advice}")


def _counts_agree(source: Source) -> bool:
    """The optimizer may lag by the updates that overflowed, each of which halved the loss scale."""
    if source.step is None or source.updates is None:
        return True
    scaler, skipped = source.scaler or {}, 0.0
    if scaler.get("scale", 0) > 0 and scaler.get("growth_interval"):
        doublings = source.step // scaler["growth_interval"]
        skipped = max(0, doublings + math.log2(_FIRST_LOSS_SCALE / scaler["scale"]))
    return 0 <= source.step - source.updates <= skipped


def _ema_names(source: Source) -> dict[EmaProfile, str]:
    if not (source.native and (details := source.native.manifest.details)):
        return {}
    settings = Settings.model_validate({key: details.settings.get(key) for key in EMA_SETTINGS})
    return {profile: name for name, profile in named_emas(settings).items()}
