"""`Source`: the contents of a checkpoint, whichever trainer wrote it."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from unbroken.checkpointing.reader import Checkpoint
from unbroken.errors import InputError
from unbroken.events import EventSink, Warned
from unbroken.interop.names import (
    NameGroups,
    Weights,
    in_order_of,
    merge_weights,
    pairings,
    tied_names,
)
from unbroken.wording import listed, printable

NATIVE = "unbroken"  # the layout of our own checkpoints


@dataclass(frozen=True)
class Source:
    """A field is None if the checkpoint does not store it."""

    layout: str
    weights: Mapping[str, Weights]  # `raw`, `ema`, `ema2`, ...
    unnamed_ema: list[Tensor] | None = None  # of the trainable parameters, in their order
    step: int | None = None
    epoch: int | None = None  # from 1
    examples: int | None = None
    best_score: float | None = None
    optimizer: Mapping[str, Any] | None = None
    more_optimizers: Mapping[str, Any] = field(default_factory=dict)  # `opt2`, `opt3`, ...
    scheduler: Mapping[str, Any] | None = None
    scaler: Mapping[str, Any] | None = None  # empty if loss scaling was off
    native: Checkpoint | None = None  # set if Unbroken wrote the checkpoint

    location: str = ""  # opens exactly this checkpoint again
    files: dict[str, str] = field(default_factory=dict)  # the fingerprint of each file, by its path
    named_by_path: str | None = None  # "ema" if the user gave the path of the EMA's file, and so on

    def __str__(self) -> str:
        at = "" if self.step is None else f", step {self.step}"
        return f"{printable(self.location)} ({self.layout}{at})"

    @property
    def weight_names(self) -> list[str]:
        return [*self.weights, *(["ema"] if self.unnamed_ema else [])]

    def choose_weights(self, wanted: str | None, default: str, report: EventSink) -> str:
        """The name of the weights to use. The raw ones stand in for a missing EMA."""
        name = wanted or default
        if name in self.weight_names:
            return name
        if name == "ema":
            report(Warned("The source has no EMA, so its raw weights stand in."))
            return "raw"
        if wanted is None:
            report(Warned("The source has no raw weights, so its EMA stands in."))
            return "ema"
        raise InputError(f"{self} has no {name!r} weights. It has {', '.join(self.weight_names)}.")

    def named_weights(self, name: str, trainable: list[str] | None) -> Weights:
        """`trainable` names a recipe's parameters, for an EMA that was saved without names."""
        if name in self.weights:
            return self.weights[name]
        assert self.unnamed_ema
        raw, shapes = self.weights["raw"], [average.shape for average in self.unnamed_ema]
        found = pairings([shapes], raw, [in_order_of(raw, [trainable])] if trainable else [])
        if not found:
            advice = (
                "The recipe must train the same parameters. Otherwise take the raw weights."
                if trainable
                else "Give --recipe, whose model says which are trained, or --weights raw."
            )
            raise InputError(
                f"The EMA of {self} is a list of {len(shapes)} unnamed tensors, and their order "
                f"and shapes do not settle which weights they average. {advice}"
            )
        tied, pairs = tied_names(raw), zip(found[0][0], self.unnamed_ema, strict=True)
        return merge_weights(raw, {alias: mean for key, mean in pairs for alias in tied[str(key)]})

    def named_moments(
        self, optimizer: Mapping[str, Any], guesses: Iterable[NameGroups], report: EventSink
    ) -> dict[str, dict[str, Any]] | None:
        """One of its optimizers' state by parameter name. None if the names cannot be inferred."""
        groups, state = optimizer["param_groups"], optimizer["state"]
        names = [group.get("param_names") for group in groups]
        if not all(name is not None for name in names):
            shapes = [
                [_parameter_shape(state.get(i, {})) for i in group["params"]] for group in groups
            ]
            if not (found := pairings(shapes, next(iter(self.weights.values())), guesses)):
                return None
            _warn_if_ambiguous(found, report)
            names = found[0]
        owners = {
            index: name
            for group, its_names in zip(groups, names, strict=True)
            for index, name in zip(group["params"], its_names, strict=True)
        }
        return {
            owners[i]: dict(moments) for i, moments in state.items() if moments and owners.get(i)
        }


def _warn_if_ambiguous(found: list[list[list[str | None]]], report: EventSink) -> None:
    places = zip(*(itertools.chain(*groups) for groups in found), strict=True)
    if ambiguous := [names[0] for names in places if len(set(names)) > 1]:
        report(
            Warned(
                "The source's optimizer names no parameters, and its moments fit in more than one "
                f"order. The ambiguous ones are assigned, in turn, to {listed(ambiguous)}. If the "
                "source had another order, follow that in build_model and build_optimizer."
            )
        )


def _parameter_shape(moments: Mapping[str, Any]) -> Any:
    """A parameter's shape, taken from its largest moment. None if it is frozen and has none."""
    tensors = [v for key, v in moments.items() if key != "step" and isinstance(v, Tensor)]
    return max(tensors, key=lambda tensor: (tensor.numel(), tensor.ndim)).shape if tensors else None
