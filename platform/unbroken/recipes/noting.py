"""The settings as a recipe sees them, which note what it reads.

That shows a setting that was given in vain, and a run whose steps so far depend on `max_steps`.
"""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any, Self

from pydantic import PrivateAttr

from unbroken.settings.schema import Settings

_NAMES = frozenset(Settings.model_fields)
_READ_ALL = frozenset({"model_dump", "model_dump_json"})
# These look into any object's `__dict__`, to copy, compare or print it.
_NOT_THE_RECIPE = ("pydantic", "torch", "unbroken", "copy")


class Reads:
    def __init__(self) -> None:
        self.found: dict[str, bool] = {}  # by name, whether it was read outside an evaluation
        self._is_training = True

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # a model that holds the settings is copied for each evaluation

    def note(self, names: Iterable[str]) -> None:
        for name in names:
            self.found[name] = self._is_training or self.found.get(name, False)

    def restore(self, earlier: dict[str, bool]) -> None:
        self.found |= {name: was or self.found.get(name, False) for name, was in earlier.items()}

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        before, self._is_training = self._is_training, False
        try:
            yield
        finally:
            self._is_training = before


class NotingSettings(Settings):
    _reads: Reads = PrivateAttr(default_factory=Reads)

    @classmethod
    def of(cls, settings: Settings, reads: Reads) -> Self:
        """Without the plans for later steps, so that editing those cannot alter earlier ones."""
        values = dict(settings) | dict.fromkeys(("duration", "changes", "skip_steps"))
        noting = cls.model_construct(settings.model_fields_set, **values)
        noting._reads = reads
        return noting

    def __getattribute__(self, name: str) -> Any:
        """A model may hold the settings, so torch.compile must be able to trace this."""
        if name in _NAMES:
            private: Any = self.__pydantic_private__  # far quicker than self._reads
            private["_reads"].note((name,))
        elif name in _READ_ALL or (name == "__dict__" and _is_called_by_the_recipe()):
            self._reads.note(_NAMES)
        return super().__getattribute__(name)

    def __iter__(self) -> Any:
        self._reads.note(_NAMES)
        return super().__iter__()


def _is_called_by_the_recipe() -> bool:
    return str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_RECIPE
