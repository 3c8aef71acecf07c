"""Which parts of a new run come from its source, and the account of that."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

from unbroken.batches.order import DataOrder
from unbroken.checkpointing.plain_names import names_of
from unbroken.errors import InputError
from unbroken.events import Report, Warned
from unbroken.exchange.fitting import Misfit, fit_optimizer, fit_weights
from unbroken.exchange.lineage import Init
from unbroken.exchange.names import (
    Weights,
    in_order_of,
    optimizer_orders,
    overlaid,
    ties,
    wrapper_prefix,
)
from unbroken.exchange.source import Source
from unbroken.recipes.recipe import overrides
from unbroken.schedules import EMA_SETTINGS, EmaProfile, ema_name, ema_profiles
from unbroken.settings.config import Config
from unbroken.settings.schema import Settings
from unbroken.training.compatibility import differences_from
from unbroken.training.progress import Progress
from unbroken.training.state import State, trainable_names, weights_part
from unbroken.wording import listed

_MOST_IN_AN_ERROR = 12
_OPTIMIZER_SETTINGS = ("betas", "eps", "weight_decay", "momentum")
_WITHOUT_RAMP = {"ema_halflife_kimg": "ema_rampup_ratio=null", "ema_rate": "ema_rate_warmup=false"}


class Inheritance:
    """What a new `state` takes from a source. Nothing here changes it, or reads a weight."""

    def __init__(
        self, source: Source, init: Init, state: State, order: DataOrder, report: Report
    ) -> None:
        self._own = state.weights()["raw"]
        if not source.own and (prefix := wrapper_prefix(self._own)):  # a layer is called `module`
            weights = {
                kind: {prefix + name: value for name, value in named.items()}
                for kind, named in source.weights.items()
            }
            source = dataclasses.replace(source, weights=weights)
        self._source, self._init, self._state, self._order = source, init, state, order
        self._report = report
        self._trainable = trainable_names(state.model)
        self._carried: list[str] = []
        self._lacked: list[str] = []
        self._notes: list[str] = []
        self._is_faithful = True  # whether each part is the source's part of the same name

    def parts(self) -> dict[str, Any]:
        parts = self._state.parts()
        loaded = self._model()
        parts["model"] = overlaid(self._own, loaded)
        for index, name in enumerate(self._ema_sources()):
            parts[weights_part(ema_name(index))] = overlaid(parts["model"], self._ema(name))
            self._carry(f"{ema_name(index).upper()} (from {name})", name == ema_name(index))
        if self._init.keep_progress:
            parts["progress"] = self._progress().state_dict()
            parts["opt"] = self._optimizer(loaded) or parts["opt"]
            parts["scaler"] = self._scaler(parts["scaler"])
            parts["recipe"] = self._recipe() or parts["recipe"]
        if parts["progress"]["step"] == 0:
            self._warn_of_forgetting()
        return parts

    def account(self, config: Config, facts: Mapping[str, Any]) -> list[str]:
        """What was carried over and what was not. Call `parts` first."""
        source, lines = self._source, [f"Carried over: {', '.join(self._carried)}."]
        if self._lacked:
            lines.append(f"Not in the source: {', '.join(self._lacked)}.")
        lines += self._notes
        if not self._init.keep_progress:
            hint = " --keep-progress would go on from the source's step." if source.step else ""
            lines.append(f"The step, the optimizer and the data start afresh.{hint}")
        elif source.best_score is not None:
            lines.append(
                f"The source's best score, {source.best_score:.6g}, is kept in the lineage. "
                "keep_best ranks this run's own validations."
            )
        if not (source.own and source.own.manifest.details):
            lines.append(
                "This continues the other trainer's work, but not bit for bit: "
                "the data order, the noise and the schedules are this run's."
            )
        elif self._init.keep_progress:
            if differences := differences_from(source.own.manifest, config, facts):
                lines.append(f"Unlike the source: {'; '.join(differences)}.")
            elif self._is_faithful:
                lines.append("With the same recipe code, this continues the source bit for bit.")
        return lines

    def _carry(self, what: str, is_faithful: bool = True) -> None:
        self._carried.append(what)
        self._is_faithful &= is_faithful

    def _model(self) -> Weights:
        source = self._source
        name = source.resolve(self._init.init_weights, source.pointed_at or "raw", self._report)
        given = source.named_weights(name, self._trainable)
        fitted, self._misfit = fit_weights(self._own, given)
        if not fitted:
            lines = self._misfit.lines(_MOST_IN_AN_ERROR)
            raise InputError("\n  ".join([f"No weight of {source} fits the model:", *lines]))
        self._accept(name, self._misfit)
        self._carry(f"model (from {name})", name == "raw")
        return fitted

    def _ema_sources(self) -> list[str]:
        """Each EMA goes on from the source's with the same profile, else from its first."""
        if not self._state.emas:
            return []
        first = self._source.resolve(self._init.init_ema, "ema", self._report)
        twins = {} if self._init.init_ema else _ema_names(self._source)
        return [twins.get(profile, first) for profile in self._state.emas]

    def _ema(self, name: str) -> Weights:
        given = self._source.named_weights(name, self._trainable)
        fitted, misfit = fit_weights(self._own, given, set(self._trainable))
        told = {*self._misfit.missing, *self._misfit.reshaped}
        if not {*misfit.missing, *misfit.reshaped} <= told:
            self._accept(name, misfit)
        return fitted

    def _accept(self, name: str, misfit: Misfit) -> None:
        if not (lines := misfit.lines(_MOST_IN_AN_ERROR)):
            return
        if not self._init.init_partial:
            heading = f"The {name} weights of {self._source} do not fit the model:"
            mend = "Check the recipe's options, or add --init-partial to load what fits."
            raise InputError("\n  ".join([heading, *lines]) + f"\n{mend}")
        heading = f"Of the {name} weights, these are not loaded:"
        self._report(Warned("\n  ".join([heading, *misfit.lines(sys.maxsize)])))
        self._is_faithful = False

    def _progress(self) -> Progress:
        source = self._source
        if source.step is None:
            self._lacked.append("the step (this run counts from 0)")
            return Progress()
        self._carry(f"step {source.step}")
        by_our_batches = self._order.examples_before(source.step)
        if source.examples is None:
            self._lacked.append(f"examples seen (taken as {by_our_batches}, by this batch size)")
            return Progress(source.step, by_our_batches)
        self._carry(f"{source.examples} examples seen")
        if source.examples != by_our_batches:
            epoch, batch = divmod(source.step, self._order.steps_per_epoch)
            self._notes.append(
                "The source had other batches. The data goes on from where this run's would be "
                f"at that step: epoch {epoch + 1}, batch {batch + 1}."
            )
        if source.own and "progress" in source.own.parts:
            return Progress.from_state_dict(source.own.parts["progress"])
        return Progress(source.step, source.examples)

    def _optimizer(self, loaded: Weights) -> dict[str, Any] | None:
        source, state = self._source, self._state
        if not source.optimizer or not source.optimizer["state"]:
            self._lacked += ["optimizer moments"] if not source.own else []
            return None
        names, theirs = state.optimized(), source.optimizer["param_groups"][0]
        everything = names_of(state.model, state.model.parameters())
        weights = next(iter(source.weights.values()))
        guesses = optimizer_orders(names, self._own, weights)
        guesses += [in_order_of(weights, [group]) for group in (self._trainable, everything)]
        try:
            moments = source.named_moments(guesses, self._report)
            if moments is None:
                raise ValueError("order and shapes do not settle whose moments are whose")
            tied = ties(self._own)
            usable = {tied[name][0]: own for name, own in moments.items() if name in loaded}
            fitted = fit_optimizer(state.optimizer, names, usable, theirs)
        except (TypeError, ValueError) as error:
            problem = f"The source's optimizer does not fit the recipe's: {error}."
            if not self._init.init_partial:
                raise InputError(f"{problem} Add --init-partial to start it afresh.") from None
            self._report(Warned(f"{problem} It starts afresh."))
            self._is_faithful = False
            return None
        ours = [name for group in names for name in group]
        count = sum(name in usable for name in ours)
        self._carry(
            f"optimizer moments of {count} of {len(ours)} parameters", count == len(moments)
        )
        self._note_settings(source.optimizer["param_groups"], fitted["param_groups"])
        return fitted

    def _note_settings(self, old: list[dict[str, Any]], new: list[dict[str, Any]]) -> None:
        def values(groups: list[dict[str, Any]], key: str) -> str:
            found = (group[key] for group in groups if key in group)
            return listed(dict.fromkeys(map(_plain, found)))

        # Between two of our runs every key counts, since some optimizers keep state in them.
        keys = sorted(new[0].keys() - {"lr", "params", "param_names"})
        changes = [
            f"{key} {values(old, key)} -> {values(new, key)}"
            for key in (keys if self._source.own else _OPTIMIZER_SETTINGS)
            if values(old, key) and values(new, key) not in ("", values(old, key))
        ]
        if changes:
            self._notes.append(f"The optimizer has this run's settings: {'; '.join(changes)}.")
            self._is_faithful = False

    def _scaler(self, fresh: dict[str, Any]) -> dict[str, Any]:
        if not fresh:  # only fp16 scales the loss
            return fresh
        given = self._source.scaler or {}
        if not all(isinstance(given.get(key), int | float) for key in fresh):
            self._lacked.append("the loss scale")
            return fresh
        self._carry("the loss scale")
        return {key: given[key] for key in fresh}

    def _recipe(self) -> dict[str, Any] | None:
        given = self._source.own.parts.get("recipe") if self._source.own else None
        if not overrides(self._state.recipe, "load_state_dict"):
            self._is_faithful &= not given
            return None
        if given:
            self._carry("the recipe's state")
        elif not self._source.own:
            self._lacked.append("the recipe's state")
        return given

    def _warn_of_forgetting(self) -> None:
        first, settings = next(iter(self._state.emas), None), self._state.recipe.settings
        takes_an_ema = self._init.init_ema != "raw" and "ema" in self._source.weight_names
        late = (sys.maxsize, sys.maxsize)
        if first and takes_an_ema and first.beta(settings, 0, 0) < first.beta(settings, *late):
            mend = f" {off} keeps it." if (off := _WITHOUT_RAMP.get(first.setting)) else ""
            self._notes.append(f"From step 0 the EMA ramps up, so it forgets its start.{mend}")


def _ema_names(source: Source) -> dict[EmaProfile, str]:
    if not (source.own and (settings := source.own.manifest.details.get("settings"))):
        return {}
    profiles = ema_profiles(Settings(**{key: settings.get(key) for key in EMA_SETTINGS}))
    return {profile: ema_name(index) for index, profile in enumerate(profiles)}


def _plain(value: Any) -> str:
    """One spelling for 0 and 0.0, and for a tuple and a list."""
    if isinstance(value, tuple | list):
        return f"[{','.join(map(_plain, value))}]"
    return f"{value:.12g}" if isinstance(value, int | float) else str(value)
