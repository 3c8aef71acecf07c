"""What a checkpoint holds, whoever wrote it."""

import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from unbroken.checkpointing.shelf import Checkpoint
from unbroken.errors import InputError
from unbroken.events import Report, Warned
from unbroken.exchange.names import Grouped, Weights, in_order_of, overlaid, pairings, ties
from unbroken.wording import listed, printable


@dataclass(frozen=True)
class Source:
    """None stands for what the checkpoint does not store."""

    layout: str
    weights: Mapping[str, Weights]  # `raw`, `ema`, `ema2`, ...
    unnamed_ema: list[Tensor] | None = None  # of the trainable parameters, in their order
    step: int | None = None
    epoch: int | None = None  # from 1
    examples: int | None = None
    best_score: float | None = None
    optimizer: Mapping[str, Any] | None = None
    scheduler: Mapping[str, Any] | None = None
    scaler: Mapping[str, Any] | None = None  # empty if it was off
    own: Checkpoint | None = None  # if this package wrote it

    location: str = ""  # opens this very checkpoint again
    files: dict[str, str] = field(default_factory=dict)  # each one's path and fingerprint
    pointed_at: str | None = None  # the weights whose own file was given as the source

    def __str__(self) -> str:
        at = "" if self.step is None else f", step {self.step}"
        return f"{printable(self.location)} ({self.layout}{at})"

    @property
    def weight_names(self) -> list[str]:
        return [*self.weights, *(["ema"] if self.unnamed_ema else [])]

    def resolve(self, wanted: str | None, default: str, report: Report) -> str:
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
            mend = (
                "The recipe must train the same parameters. Else take the raw weights."
                if trainable
                else "Give --recipe, whose model says which are trained, or --weights raw."
            )
            raise InputError(
                f"The EMA of {self} is a list of {len(shapes)} unnamed tensors, and their order "
                f"and shapes do not settle which weights they average. {mend}"
            )
        tied, pairs = ties(raw), zip(found[0][0], self.unnamed_ema, strict=True)
        return overlaid(raw, {alias: mean for own, mean in pairs for alias in tied[str(own)]})

    def named_moments(
        self, guesses: Iterable[Grouped], report: Report
    ) -> dict[str, dict[str, Any]] | None:
        """The optimizer's state by parameter name, or None if nothing tells whose each is."""
        assert self.optimizer
        groups, state = self.optimizer["param_groups"], self.optimizer["state"]
        names = [group.get("param_names") for group in groups]
        if not all(name is not None for name in names):
            shapes = [[_shape(state.get(i, {})) for i in group["params"]] for group in groups]
            if not (found := pairings(shapes, next(iter(self.weights.values())), guesses)):
                return None
            _warn_of_doubt(found, report)
            names = found[0]
        owners = {
            index: name
            for group, its_names in zip(groups, names, strict=True)
            for index, name in zip(group["params"], its_names, strict=True)
        }
        return {owners[i]: dict(own) for i, own in state.items() if own and owners.get(i)}


def check_weights(name: str | None) -> None:
    if name is not None and not re.fullmatch(r"raw|ema\d*", name):
        raise InputError(f"Weights are called raw, ema, ema2, ..., not {name!r}.")


def _warn_of_doubt(found: list[list[list[str | None]]], report: Report) -> None:
    places = zip(*(itertools.chain(*groups) for groups in found), strict=True)
    if doubted := [names[0] for names in places if len(set(names)) > 1]:
        report(
            Warned(
                "The source's optimizer names no parameters, and its moments fit in more than one "
                f"order. Those in doubt are taken to be, in turn, of {listed(doubted)}. If the "
                "source had them otherwise, follow its order in build_model and build_optimizer."
            )
        )


def _shape(moments: Mapping[str, Any]) -> Any:
    """That of the parameter, going by its largest moment. A frozen one has none."""
    tensors = [value for key, value in moments.items() if key != "step"]
    tensors = [value for value in tensors if isinstance(value, Tensor)]
    return max(tensors, key=lambda tensor: (tensor.numel(), tensor.ndim)).shape if tensors else None
