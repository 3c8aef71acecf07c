"""Noticing a model that changes itself in ways that the promises cannot cover."""

import contextlib
from collections.abc import Iterator

from torch import nn

from unbroken.errors import InputError
from unbroken.events import Report, Warned


class Watchdog:
    def __init__(self, model: nn.Module, report: Report) -> None:
        self._model = model
        self._report = report
        self._weights = dict(model.named_parameters())
        self._keys: set[str] | None = set(model.state_dict())

    @contextlib.contextmanager
    def around_pieces(self) -> Iterator[None]:
        versions = [weight._version for weight in self._weights.values()]
        yield
        if versions != [weight._version for weight in self._weights.values()]:
            self._warn_of_changed_weight(versions)
        if self._keys is not None:  # only the first step, as a state dict is slow to make
            keys, self._keys = self._keys, None
            for name in self._model.state_dict().keys() - keys:
                raise InputError(
                    f"The model made {name} in a forward pass, so a resume could not load it. "
                    "Make it in build_model(), or register it with persistent=False."
                )

    def _warn_of_changed_weight(self, versions: list[int]) -> None:
        pairs = zip(self._weights.items(), versions, strict=True)
        name = next(name for (name, weight), version in pairs if weight._version != version)
        self._weights = {}  # once is enough
        self._report(
            Warned(
                f"The forward pass changed the parameter {name}. Each worker changes it in its "
                "own way, so the bits depend on the worker count. Move that to before_step()."
            )
        )
