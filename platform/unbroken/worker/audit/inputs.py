"""The state that a forward pass should only read, so that an audit can see and undo a change."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from unbroken.checkpointing.staging import Staging
from unbroken.determinism.digests import checksums, is_plain, joint_digest
from unbroken.recipes.setup import Setup


class Inputs:
    """The weights, the layers' extra state and the recipe's state, by name."""

    def __init__(self, setup: Setup) -> None:
        self._weights = dict(setup.model.named_parameters())
        self._states: dict[str, tuple[Callable[[], Any], Callable[[Any], None]]] = {
            "the recipe's state": (setup.recipe.state_dict, setup.load_recipe_state)
        }
        for path, layer in setup.model.named_modules(prefix="model"):
            if type(layer).get_extra_state is not nn.Module.get_extra_state:
                self._states[f"the extra state of {path}"] = (
                    layer.get_extra_state,
                    layer.set_extra_state,
                )

    def names(self, with_weights: bool) -> set[str]:
        return {*self._states, *(self._weights if with_weights else ())}

    def checksums(self) -> dict[str, object]:
        states = {name: joint_digest(get()) for name, (get, _) in self._states.items()}
        return {**checksums(self._weights), **states}

    def copy(self, names: Iterable[str]) -> dict[str, Any]:
        """To host memory, since a GPU may have no room."""
        return {name: self._copy(name) for name in names}

    def load(self, copies: Mapping[str, Any]) -> None:
        for name, value in copies.items():
            if name in self._states:  # it may keep the tensors that it is given
                self._states[name][1](copy.deepcopy(value))
            else:
                self._weights[name].data.copy_(value)

    def _copy(self, name: str) -> Any:
        if name in self._states:
            return Staging().copy({name: self._states[name][0]()})[name]
        weight = self._weights[name].detach()
        return weight.to("cpu", copy=True) if is_plain(weight) or weight.is_sparse else None
