"""Noticing what a forward pass does to the model that would break exactness."""

from torch import nn

from unbroken import torch_private
from unbroken.errors import InputError
from unbroken.monitoring.events import EventSink, Warned


class ModelCheck:
    def __init__(self, model: nn.Module, report: EventSink) -> None:
        torch_private.keep_versions_in_parametrizations()
        self._model, self._report = model, report
        self._weights = dict(model.named_parameters())
        self._keys: set[str] | None = set(model.state_dict())
        self._versions: list[int] = []

    def before_microbatches(self) -> None:
        self._versions = [*map(torch_private.version_of, self._weights.values())]

    def after_microbatches(self) -> bool:
        """Returns whether they are the first to change a weight."""
        if has_changed := self._versions != [
            *map(torch_private.version_of, self._weights.values())
        ]:
            self._warn_of_changed_weight()
        if self._keys is not None:  # only in the first step, as a state dict is slow to build
            keys, self._keys = self._keys, None
            for name in self._model.state_dict().keys() - keys:
                raise InputError(
                    f"The model made {name} in a forward pass, so a resume could not load it. "
                    "Make it in build_model(), or register it with persistent=False."
                )
        return has_changed

    def _warn_of_changed_weight(self) -> None:
        pairs = zip(self._weights.items(), self._versions, strict=True)
        name = next(
            name for (name, weight), version in pairs if torch_private.version_of(weight) != version
        )
        self._weights = {}  # warn only once
        self._report(
            Warned(
                f"The forward pass changed the parameter {name}. Each worker changes it in its "
                "own way, so the bits depend on the worker count. Move that to before_step()."
            )
        )
