"""Which weights train, and which layers are in train mode. `before_step` may switch both."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from unbroken.errors import InputError
from unbroken.wording import listed


class Modes:
    """Its state is what has been switched since the model was built, which a resume restores."""

    def __init__(self, model: nn.Module, held: Collection[Tensor]) -> None:
        """Puts the parts that train in train mode. `held` are the optimizers' weights."""
        self._model = model
        self._weights = dict(model.named_parameters())
        self._layers = dict(model.named_modules())
        self._frozen = {name: w for name, w in self._weights.items() if not w.requires_grad}
        self.came_in_eval = [path for path, layer in self._layers.items() if not layer.training]
        self.woken = _wake(model, {weight for weight in held if weight.requires_grad})
        # transformers checkpoints the activations of a block only in train mode, even a frozen one.
        flagged = {m for m in model.modules() if vars(m).get("gradient_checkpointing") is True}
        for layer in flagged:
            layer.training |= flagged.intersection(layer.modules()) == {layer}
        self._as_built = self._flags()
        self._switched: dict[str, dict[str, bool]] = {kind: {} for kind in self._as_built}
        self.unfrozen: list[str] = []  # of those that were built frozen, in the order of events
        self.switches = 0  # the steps of this process that began with one

    def __bool__(self) -> bool:
        return bool(self.unfrozen) or any(self._switched.values())

    @contextlib.contextmanager
    def watching(self) -> Iterator[list[nn.Parameter]]:
        """Wrap `before_step`. The list then holds the weights that train for the first time."""
        before, joined = self._flags(), list[nn.Parameter]()
        yield joined
        if self._flags() == before and not self._newly_unfrozen():
            return
        self.switches += 1
        joined += self._join(self._newly_unfrozen())
        _wake(self._model, set(joined), self._trainable())
        self._note_switches(before)

    def require_none_unfrozen(self) -> None:
        """After the passes, which each worker makes for other microbatches."""
        if self._frozen and (names := self._newly_unfrozen()):
            raise InputError(
                f"The recipe has unfrozen {listed(names)} outside before_step(), where the "
                "workers would not all do so. Call requires_grad_(True) in before_step()."
            )

    @contextlib.contextmanager
    def all_trainable(self) -> Iterator[None]:
        """Meanwhile, `requires_grad` is true of every weight that has been trainable so far."""
        resting = self._trainable() - {w for w in self._weights.values() if w.requires_grad}
        for weight in resting:
            weight.requires_grad_(True)
        try:
            yield
        finally:
            for weight in resting:
                weight.requires_grad_(False)

    def state_dict(self) -> dict[str, Any]:
        switched = {kind: dict(sorted(each.items())) for kind, each in self._switched.items()}
        return {"unfrozen": self.unfrozen, **switched}

    def restore(self, state: Mapping[str, Any]) -> list[nn.Parameter]:
        """Returns the weights that join the training. A fork's model may lack some names."""
        before = self._flags()
        for kind, members in (("requires_grad", self._weights), ("training", self._layers)):
            for name in state.get(kind, {}).keys() & members.keys():
                setattr(members[name], kind, state[kind][name])
        self._note_switches(before)
        return self._join([name for name in state.get("unfrozen", ()) if name in self._frozen])

    def put_back_in_eval_mode(self) -> None:
        """Undo what the constructor did."""
        self.restore({"training": dict.fromkeys(self.came_in_eval, False)})

    def _newly_unfrozen(self) -> list[str]:
        return [name for name, weight in self._frozen.items() if weight.requires_grad]

    def _trainable(self) -> set[Tensor]:
        return {weight for name, weight in self._weights.items() if name not in self._frozen}

    def _join(self, names: list[str]) -> list[nn.Parameter]:
        self.unfrozen += names
        return [self._frozen.pop(name) for name in names]

    def _flags(self) -> dict[str, list[bool]]:
        return {
            "requires_grad": [weight.requires_grad for weight in self._weights.values()],
            "training": [layer.training for layer in self._layers.values()],
        }

    def _note_switches(self, before: dict[str, list[bool]]) -> None:
        """Only those since `before`. A loss may switch modes too, but not on every worker."""
        for (kind, now), names in zip(
            self._flags().items(), (self._weights, self._layers), strict=True
        ):
            for name, built, old, new in zip(
                names, self._as_built[kind], before[kind], now, strict=True
            ):
                if new != old:
                    self._switched[kind][name] = new
                if new != old and new == built:
                    del self._switched[kind][name]


def has_modes(layer: nn.Module) -> bool:
    """Whether it may compute otherwise in eval mode. Of torch's own layers, few do."""
    is_torchs = type(layer).__module__.startswith("torch.nn.")
    return not is_torchs or any(hasattr(layer, key) for key in ("p", "dropout", "running_mean"))


def _wake(
    model: nn.Module, weights: set[Tensor], trainable: set[Tensor] | None = None
) -> dict[str, nn.Module]:
    """Call `train()` on the outermost parts in eval mode that hold any of the `weights`.

    Inside them, eval mode stays on a part with no `trainable` weight, and where it can only be
    meant: `from_pretrained` never leaves it on a BatchNorm or a Dropout alone. Returns the parts.
    """
    parts: dict[str, nn.Module] = {}
    kept: list[nn.Module] = []

    def visit(path: str, layer: nn.Module, is_alone: bool, is_inside: bool) -> None:
        own = set(layer.parameters())
        is_frozen = own and own.isdisjoint(trainable or weights)
        is_meant = is_alone and not layer.training and (not own or hasattr(layer, "running_mean"))
        if is_frozen or is_meant:
            kept.extend(each for each in layer.modules() if not each.training)
            return
        if not (layer.training or is_inside or own.isdisjoint(weights)):
            parts[path], is_inside = layer, True
        for name, child in layer.named_children():
            visit(f"{path}.{name}", child, layer.training, is_inside)

    if weights and not all(layer.training for layer in model.modules()):
        visit("model", model, False, False)
    for part in parts.values():
        part.train()  # which the part may override, to keep some layers in eval mode
    for layer in kept:
        layer.training = False
    return parts
