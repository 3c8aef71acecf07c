"""A run's optimizers: naming them, refusing those that cannot work, and making them step."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from unbroken.checkpointing.state_dicts import names_of
from unbroken.determinism.digests import joint_digest, leaves
from unbroken.errors import InputError
from unbroken.recipes.phase import optimizers_of
from unbroken.recipes.setup import Setup
from unbroken.recipes.unused import OF_THE_OPTIMIZER
from unbroken.settings.schema import Settings
from unbroken.wording import listed

# The keys of a parameter group that are no business of the optimizer's own.
NOT_SETTINGS = frozenset({"lr", "params", "param_names"})
_OF_THE_MACHINE = frozenset({"foreach", "fused", "capturable", "verbose"})


def build_optimizers(setup: Setup) -> dict[str, Optimizer]:
    """By the name of their checkpoint part: `opt`, `opt2`, ..., in the order of the phases."""
    found: dict[int, Optimizer] = {}
    for name, phase in setup.phases.items():
        together = optimizers_of(phase)
        if not together or not all(hasattr(each, "param_groups") for each in together):
            what = f"The phase {name} needs" if name else "build_optimizer() must return"
            raise InputError(
                f"{what} an optimizer, or a list of them. A scheduler has no place there: "
                "return it from build_scheduler(self, optimizer)."
            )
        held = [set(map(id, weights_of([each]))) for each in together]
        if sum(map(len, held)) > len(set().union(*held)):
            raise InputError("Two optimizers that step together hold the same parameter.")
        found |= {id(each): each for each in together}
    if not set(map(id, weights_of(found.values()))) <= set(map(id, setup.model.parameters())):
        raise InputError(
            "The optimizer holds a tensor that is not a parameter of the model. Make it one, "
            "so that its gradient is summed over workers and it is saved."
        )
    for optimizer in found.values():
        _require_no_closure(optimizer)
    return {f"opt{n}" if n > 1 else "opt": each for n, each in enumerate(found.values(), 1)}


def _require_no_closure(optimizer: Optimizer) -> None:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise InputError(
            f"{type(optimizer).__name__}.step() needs a closure that computes the loss again, "
            "and a step computes it only once. Choose an optimizer that needs only gradients, "
            "or keep your own loop and save it with unbroken.Checkpointer."
        )


def hold_too(setup: Setup, optimizers: Collection[Optimizer], unfrozen: list[nn.Parameter]) -> None:
    """Weights that no optimizer holds join the group that has all others, if there is one."""
    held = set(weights_of(optimizers))
    if not (new := [weight for weight in unfrozen if weight not in held]):
        return
    names = names_of(setup.model, new)
    group, *others = (group for optimizer in optimizers for group in optimizer.param_groups)
    # Another library's optimizer may keep a list of its own.
    if others or "" not in setup.phases or not all(map(is_from_torch, optimizers)):
        raise InputError(
            f"The recipe unfreezes {listed(names)}, which no optimizer holds. Give them to one "
            "when you build it. It leaves them alone while they are frozen."
        )
    group["params"] += new
    if "param_names" in group:
        group["param_names"] += names


def weights_of(optimizers: Iterable[Optimizer]) -> list[nn.Parameter]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return [weight for group in groups for weight in group["params"]]


def step_function(optimizer: Optimizer) -> Callable[[], Any]:
    def step_on_sparse_rows() -> None:
        """Gradients are summed as dense tensors. Rows that are all zero count as untouched."""
        for weight in weights_of([optimizer]):
            if weight.grad is not None:
                weight.grad = weight.grad.to_sparse(1)
        optimizer.step()

    return step_on_sparse_rows if isinstance(optimizer, torch.optim.SparseAdam) else optimizer.step


def settings_held(optimizers: Iterable[Optimizer], settings: Settings) -> list[str]:
    """The settings whose values all groups were built with, whether the recipe read them or not."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return [
        name
        for name in OF_THE_OPTIMIZER
        if all(_plain(group.get(name, 0)) == _plain(getattr(settings, name)) for group in groups)
    ]


def digests_of_settings(
    optimizers: Collection[Optimizer], schedulers: Collection[Any]
) -> dict[str, str]:
    """By name, the numbers that they were built with. A resume loads the saved ones over them."""
    found: dict[str, list[str]] = {"class": [type(x).__name__ for x in (*optimizers, *schedulers)]}
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    for settings in (*groups, *(scheduler.state_dict() for scheduler in schedulers)):
        for path, value in leaves(settings):
            if isinstance(value, int | float) and path and path[0] not in _OF_THE_MACHINE:
                found.setdefault(str(path[0]), []).append(f"{path} {value:.12g}")
    return {name: joint_digest(values)[:8] for name, values in found.items()}


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, torch.Tensor) else value


class RunningValues:
    """Tells the running values in an optimizer's groups, such as Prodigy's `d`, from its settings.

    A fork carries the first over, and takes the second from its own recipe.
    """

    def __init__(self, optimizers: Mapping[str, Optimizer], scheduled: Iterable[str]) -> None:
        """The `scheduled` keys change, but are settings all the same."""
        self._optimizers, self._scheduled = optimizers, set(scheduled)
        self._as_built = {part: _group_values(each) for part, each in optimizers.items()}

    def changed(self) -> dict[str, list[str]]:
        """For each optimizer that may have any, the keys that have changed since it was built."""
        found = {}
        for part, optimizer in self._optimizers.items():
            differing = _group_values(optimizer) - self._as_built[part]
            changed = {key for _, key, _ in differing} - self._scheduled
            if changed or not is_from_torch(optimizer):
                found[part] = sorted(changed)
        return found


def is_from_torch(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def _group_values(optimizer: Optimizer) -> set[tuple[int, str, str]]:
    return {
        (index, key, repr(_plain(value)))
        for index, group in enumerate(optimizer.param_groups)
        for key, value in group.items()
        if key not in NOT_SETTINGS
    }
