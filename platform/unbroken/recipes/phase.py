"""`Phase`: one loss of a step, and the optimizers that it drives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from unbroken.errors import InputError

Loss = Callable[[Any, Any], Tensor | Mapping[str, Tensor | float]]


@dataclass(frozen=True)
class Phase:
    """`loss(model, batch)` is as a recipe's. Only the optimizer's parameters get its gradients.

    `optimizer` may be a list of optimizers that step together, and phases may share one.
    The phase first runs once `start` steps are done, and then in one step out of `every`.
    """

    loss: Loss
    optimizer: Optimizer | Sequence[Optimizer]
    every: int = 1
    start: int = 0

    def __post_init__(self) -> None:
        if not callable(self.loss):
            raise InputError("A Phase takes the loss function first, and then its optimizer.")
        for name, least in (("every", 1), ("start", 0)):
            if not isinstance(value := getattr(self, name), int) or value < least:
                raise InputError(f"A Phase needs a whole number from {least} as {name}: {value!r}.")


def checked_phases(phases: Any) -> dict[str, Phase]:
    """What `build_phases` returned, if it is sound."""
    values = phases.values() if isinstance(phases, Mapping) else ()
    if not values or not all(isinstance(phase, Phase) for phase in values):
        raise InputError("build_phases(model) must return a dict of unbroken.Phase by name.")
    for name in phases:
        # A phase's name goes into those of its metrics, where train_eval_ has a meaning already.
        if not (isinstance(name, str) and name.isidentifier()) or f"{name}_".startswith("eval_"):
            raise InputError(
                f"{name!r} cannot name a phase. Use letters, digits and _, and not `eval`."
            )
    return dict(phases)


def seed_key(name: str) -> tuple[str, ...]:
    """What a phase adds to the keys of its random streams. A recipe's single loss adds nothing."""
    return (name,) if name else ()


def optimizers_of(phase: Phase) -> list[Optimizer]:
    given: Any = phase.optimizer
    return list(given) if isinstance(given, list | tuple) else [given]
