"""What `save_frozen` means for a run. Both functions take the state as built, before a restore."""

from collections.abc import Iterable

from torch import Tensor

from unbroken.checkpointing.commit import Guard
from unbroken.checkpointing.frozen import FrozenWeights, frozen_parameters
from unbroken.recipes.recipe import overrides
from unbroken.settings.config import setting_keys
from unbroken.storage.folder import Folder
from unbroken.training.state import State

_WORTH_MENTIONING_MB = 10


def frozen_weights(state: State, folder: Folder, guard: Guard) -> FrozenWeights:
    names = frozen_parameters(state.model) if state.setup.settings.save_frozen == "once" else {}
    # before_step may change any weight, and torch keeps no trace of a write through `.data`.
    recheck = overrides(state.setup.recipe, "before_step")
    return FrozenWeights(state.model, names, folder, guard, recheck)


def saving_advice(state: State) -> str | None:
    """For a run whose checkpoints `save_frozen=once` would cut to half or less."""
    if state.setup.settings.save_frozen == "once":
        return None
    copies = 1 + len(state.emas)
    frozen = copies * _megabytes(frozen_parameters(state.model).values())
    trainable = _megabytes(weight for weight in state.model.parameters() if weight.requires_grad)
    if frozen < max(_WORTH_MENTIONING_MB, (copies + 2) * trainable):  # Adam has two moments
        return None
    key = setting_keys(type(state.setup.config.options))["save_frozen"]
    return (
        f"Each checkpoint will hold {frozen:,.0f} MB of frozen weights, and the trainable ones "
        f"take {trainable:,.1f} MB. With {key}=once, the run stores the frozen ones only once."
    )


def _megabytes(weights: Iterable[Tensor]) -> float:
    return sum(weight.numel() * weight.element_size() for weight in set(weights)) / 1e6
