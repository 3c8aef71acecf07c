"""`Source`: the contents of a checkpoint, whichever trainer wrote it."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from torch import Tensor

from unbroken.checkpointing.reader import Checkpoint
from unbroken.errors import InputError
from unbroken.interop.names import (
    Weights,
)
from unbroken.interop.prefixes import InnerAverages, Rename
from unbroken.monitoring.events import EventSink, Warned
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
    native: Checkpoint | None = None  # set if it is the checkpoint of a run

    keys: Mapping[str, str] = field(default_factory=dict)  # where `raw`, `ema`, ... were found
    inner_ema: InnerAverages | None = None  # if `raw` holds `ema` too
    undecided_optimizers: Mapping[str, Any] = field(default_factory=dict)  # by key
    ignored: tuple[str, ...] = ()  # the files, keys and names that are there and are left out
    # What Hugging Face's libraries saved with a model or adapter, by the prefix of its names.
    configs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    is_in_order: bool = True  # whether the weights are in their model's order

    location: str = ""  # opens exactly this checkpoint again
    files: dict[str, str] = field(default_factory=dict)  # the fingerprint of each file, by its path
    named_by_path: str | None = None  # "ema" if the user gave the path of the EMA's file, and so on

    def __str__(self) -> str:
        at = "" if self.step is None else f", step {self.step}"
        return f"{printable(self.location)} ({self.layout}{at})"

    @property
    def weight_names(self) -> list[str]:
        return [*self.weights, *(["ema"] if self.unnamed_ema else [])]

    @property
    def first_weights(self) -> Weights:
        return next(iter(self.weights.values()))

    @property
    def updates(self) -> int | None:
        """The steps that its optimizer has counted."""
        moments = self.optimizer["state"].values() if self.optimizer else ()
        return max((int(state["step"]) for state in moments if "step" in state), default=None)

    @property
    def not_read(self) -> list[str]:
        return [*self.ignored, *self.undecided_optimizers]

    def account(self) -> list[str]:
        """For the user: which keys of another trainer's checkpoint were taken for what."""
        places = [f"{role} is {key}" for role, key in self.keys.items()]
        places += [f"ema is {self._inner_places}"] if self.inner_ema else []
        found = [f"In the source, {listed(places)}."] if places else []
        return found + ([f"Not read: {listed(self.not_read, 20)}."] if self.not_read else [])

    def with_fitting_optimizer(self) -> Self:
        """Decide on an optimizer if there is only one, or only one with these weights' shapes."""
        shapes = Counter(getattr(value, "shape", None) for value in self.first_weights.values())
        fitting = [
            key
            for key, optimizer in self.undecided_optimizers.items()
            if len(self.undecided_optimizers) == 1
            or Counter(filter(None, map(parameter_shape, optimizer["state"].values()))) <= shapes
        ]
        if len(fitting) != 1:
            return self
        others = dict(self.undecided_optimizers)
        optimizer = others.pop(fitting[0])
        return replace(
            self,
            optimizer=optimizer,
            keys={**self.keys, "the optimizer": fitting[0]},
            undecided_optimizers={},
            ignored=(*self.ignored, *others),
        )

    def without_optimizer(self) -> Self:
        keys = dict(self.keys)
        ignored = (*self.not_read, *filter(None, [keys.pop("the optimizer", None)]))
        return replace(self, optimizer=None, undecided_optimizers={}, keys=keys, ignored=ignored)

    def without_inner_ema(self, is_a_layer: bool) -> Self:
        """Settle whether `inner_ema` is the source's EMA, or a layer of its model."""
        assert self.inner_ema
        if is_a_layer:
            return replace(self, weights={"raw": self.weights["raw"]}, inner_ema=None)
        weights = {**self.weights, "raw": self.inner_ema.rest}
        keys = {**self.keys, "ema": self._inner_places}
        return replace(self, weights=weights, inner_ema=None, keys=keys)

    @property
    def _inner_places(self) -> str:
        return " with ".join(f"{p}*" for p in (self.inner_ema.prefixes if self.inner_ema else ()))

    def in_order(self, names: Iterable[str]) -> Self:
        """With `names` first, in their order. Unnamed EMAs and moments are paired by that."""
        if self.is_in_order:
            return self
        order = list(names)
        weights = {
            kind: {**{name: own[name] for name in order if name in own}, **own}
            for kind, own in self.weights.items()
        }
        return replace(self, weights=weights, is_in_order=True)

    def renamed(self, rename: Rename) -> Self:
        """Only the weights under a prefix, with that replaced."""
        source = self
        if inner := self.inner_ema:
            is_averaged = any(map(rename.of, inner.values))
            source = self.without_inner_ema(is_a_layer=not is_averaged)
        names = source.first_weights
        tops = {name: "".join(name.partition(".")[:2]) for name in names}
        if not any(map(rename.of, names)):
            has = listed(dict.fromkeys(tops.values()), 20)
            raise InputError(f"No name in {self} begins with {rename.old!r}. It has {has}")
        depth = rename.old.count(".")
        left = (name.split(".") for name in names if not rename.of(name))
        parts = (".".join(parts[:depth]) + ".*" * (len(parts) > depth) for parts in left)
        source = replace(
            source.with_names(lambda name: rename.of(name) or "", weights_too=False),
            weights={k: own for k, each in source.weights.items() if (own := rename.apply(each))},
            ignored=(*source.ignored, *dict.fromkeys(parts)),
            configs={
                rename.of(prefix) or rename.new: config
                for prefix, config in sorted(source.configs.items())
                if prefix.startswith(rename.old) or rename.old.startswith(prefix)
            },
        )
        return source.with_fitting_optimizer()

    def with_names(self, new_name: Callable[[str], str | None], weights_too: bool = True) -> Self:
        """Rename the weights, also where an optimizer names them. None keeps a name."""

        def named(name: str) -> str:
            return name if (new := new_name(name)) is None else new

        def of_optimizer(optimizer: Any) -> Any:
            groups = [
                group | {k: list(map(named, group[k])) for k in group.keys() & {"param_names"}}
                for group in (optimizer["param_groups"] if optimizer else ())
            ]
            return optimizer and {**optimizer, "param_groups": groups}

        weights = {
            kind: {named(name): value for name, value in own.items()}
            for kind, own in self.weights.items()
            if weights_too and any(map(new_name, own))
        }
        return replace(
            self,
            weights={**self.weights, **weights},
            optimizer=of_optimizer(self.optimizer),
            more_optimizers={k: of_optimizer(v) for k, v in self.more_optimizers.items()},
            undecided_optimizers={k: of_optimizer(v) for k, v in self.undecided_optimizers.items()},
        )

    def choose_weights(self, wanted: str | None, default: str, report: EventSink) -> str:
        """The name of the weights to use. Only a `default` may give way to other weights."""
        name = wanted or default
        if name in self.weight_names:
            return name
        if wanted is None:
            lacks, has = ("EMA", "raw weights are") if name == "ema" else ("raw weights", "EMA is")
            report(Warned(f"The source has no {lacks}, so its {has} used."))
            return "raw" if name == "ema" else "ema"
        unread = f" Not read: {listed(self.not_read, 20)}." if self.not_read else ""
        has = ", ".join(self.weight_names)
        raise InputError(f"{self} has no {name!r} weights. It has {has}.{unread}")


def parameter_shape(moments: Mapping[str, Any]) -> Any:
    """A parameter's shape, taken from its largest moment. None if it is frozen and has none."""
    tensors = [v for key, v in moments.items() if key != "step" and isinstance(v, Tensor)]
    return max(tensors, key=lambda tensor: (tensor.numel(), tensor.ndim)).shape if tensors else None
