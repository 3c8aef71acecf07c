"""The torch schedulers that a recipe's `build_scheduler` gives."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from torch.optim import Optimizer

from unbroken.checkpointing.staging import Staging
from unbroken.determinism.randomness import seed_generators
from unbroken.errors import InputError
from unbroken.recipes.recipe import overrides
from unbroken.recipes.setup import Setup

HOW_TO_SCHEDULE = (
    "Return a scheduler from build_scheduler(self, optimizer), and do not step it yourself. "
    "Or return a multiple of the rate from lr_factor(self)."
)


class Schedulers:
    """One for each optimizer, or none. Their state is the first's own, if it is the only one."""

    def __init__(self, setup: Setup, optimizers: Mapping[str, Optimizer]) -> None:
        self._seed = setup.settings.seed
        self.by_part: dict[str, Any] = {}
        for part, optimizer in optimizers.items():
            if overrides(setup.recipe, "build_scheduler"):
                seed_generators(self._seed, "scheduler", part)
                if (scheduler := setup.recipe.build_scheduler(optimizer)) is not None:
                    self.by_part[part] = _checked(scheduler, optimizer)
            # These are the two marks that torch's schedulers leave on their optimizer.
            has_one = "step" in vars(optimizer) and "initial_lr" in optimizer.param_groups[0]
            if has_one and part not in self.by_part:
                raise InputError(
                    "The optimizer comes with a scheduler, which the run would neither follow "
                    f"nor save. {HOW_TO_SCHEDULE}"
                )

    def __bool__(self) -> bool:
        return bool(self.by_part)

    def step(self, done: int) -> None:
        """Work out the rates that follow `done` steps."""
        seed_generators(self._seed, "scheduler", done)
        with without_an_update() if done == 1 else contextlib.nullcontext():
            for scheduler in self.by_part.values():
                scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        states = {part: scheduler.state_dict() for part, scheduler in self.by_part.items()}
        return states["opt"] if [*states] == ["opt"] else states

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for part, scheduler in self.by_part.items():
            scheduler.load_state_dict(dict(state if [*self.by_part] == ["opt"] else state[part]))


@contextlib.contextmanager
def without_an_update() -> Iterator[None]:
    """torch warns of a scheduler that steps first. But an update may be skipped, or begin later."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        yield


def _checked(scheduler: Any, optimizer: Optimizer) -> Any:
    name, methods = type(scheduler).__name__, ("step", "state_dict", "load_state_dict")
    if isinstance(scheduler, Optimizer) or not all(hasattr(scheduler, m) for m in methods):
        raise InputError(f"build_scheduler() must return a torch scheduler or None, not {name}.")
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise InputError("build_scheduler() must return a scheduler of the optimizer that it gets.")
    try:
        inspect.signature(scheduler.step).bind()
    except TypeError:
        raise InputError(
            f"{name}.step() needs an argument, such as a score, and validating must not change a "
            "run. Choose a scheduler that goes by steps, or lower the rate when you see a "
            "plateau: unbroken resume RUN lr=VALUE --change."
        ) from None
    Staging().copy({"the scheduler's state": scheduler.state_dict()})  # fail now, not in a save
    return scheduler
