"""Finding state that `before_step` keeps and a checkpoint omits, long before the first resume.

A changed attribute proves nothing, since it may be a cache or a counter for a message. So the start
of a step is tried twice: as the run is, and with the attributes that a resume would give it.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from torch import nn

from unbroken.checkpointing.state_dicts import plain_state_dict
from unbroken.determinism.digests import checksums, joint_digest, tensors_in
from unbroken.errors import WorkerLostError
from unbroken.parallel.group import WorkerGroup
from unbroken.training.attributes import Attributes
from unbroken.training.state import State
from unbroken.training.trial import Trial
from unbroken.training.undo import (
    IteratorUsed,
    Snapshot,
    copy_of_recipe_state,
    iterators_held,
    undone,
)

_EARLY_AGE, _GROWTH = 3, 8  # in steps of this launch


class UnsavedState:
    """Make it before the launch's first step. All workers call it alike."""

    def __init__(self, state: State, group: WorkerGroup, trial: Trial) -> None:
        self._state, self._group, self._trial = state, group, trial
        attributes = Attributes(state)
        self._first_step, self._first_values = state.step, attributes.values
        self._first_digests = attributes.digests()
        self._at_start = Snapshot.of(attributes)
        self._rebuilt: set[str] = set()  # what a step has been seen to make anew
        self._harmless: set[str] = set()  # so far, so they are tried again, ever more seldom
        self._renewed: set[str] | None = None  # the iterators that load_state_dict makes
        self._tried_at = 0

    def find(self) -> list[str]:
        """The attributes that a resume would lose, if the coming step's results depend on them."""
        self._renewed = None
        try:
            return self._find()
        except IteratorUsed as used:  # sound if load_state_dict winds it on, or makes another
            return [] if self._renewed is None or used.args[0] in self._renewed else [*used.args]

    def _find(self) -> list[str]:
        state, now = self._state, Attributes(self._state)
        live, iterators = now.digests(), self._differing(now.iterators(), {})
        if not (iterators or any(self._group.gather(live != self._first_digests))):
            return []
        with undone(state, is_thorough=False), self._as_resumed():
            resumed, first = Attributes(state), self._first_values
            lost = self._differing(live, resumed.digests()) | iterators
            self._renewed = {n for n, it in resumed.iterators().items() if it is not first.get(n)}
        age = state.step - self._first_step
        is_due_again = age <= _EARLY_AGE or age >= _GROWTH * self._tried_at
        if lost <= self._rebuilt | (set() if is_due_again else self._harmless):
            return []
        self._harmless, self._tried_at = self._harmless | lost, age

        expected, attributes = self._try()
        found, resumed_attributes = self._try(self._as_resumed(), may_fail=True)
        carried = lost & self._differing(attributes, resumed_attributes)
        self._rebuilt |= lost - carried - iterators
        if carried and not self._differing(expected, found):
            found, _ = self._try(self._counted_on(carried), may_fail=True)
        # What differs each time, such as a time in the state dict, is no sign of anything.
        changed = self._differing(expected, found)
        if "passes" in changed or (changed and changed - self._differing(expected, self._try()[0])):
            return sorted(carried or lost, key=lambda name: (len(name), name))
        return []

    def _differing(self, first: dict[str, Any], second: dict[str, Any]) -> set[str]:
        """On any worker."""
        own = {name for name in first | second if first.get(name) != second.get(name)}
        return set().union(*self._group.gather(own))

    def _try(
        self, setting: contextlib.AbstractContextManager[None] | None = None, may_fail: bool = False
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """The results of `before_step` and one microbatch, and the attributes after them."""
        state, recipe = self._state, self._state.setup.recipe
        with undone(state, is_thorough=True), setting or contextlib.nullcontext():
            try:
                self._trial.before_step()
                weights = tensors_in(plain_state_dict(state.model))
                results = {
                    "weights": checksums({str(n): each for n, each in enumerate(weights)}),
                    "modes": [layer.training for layer in state.model.modules()],
                    "state": joint_digest(recipe.state_dict()),
                    "rate": repr(self._trial.lr_factor()),
                    "passes": repr(self._trial.measure_latest()[1]),
                }
            except Exception as error:
                if isinstance(error, WorkerLostError) or not may_fail:
                    raise
                results = {}  # as where an attribute is missing
            return results, Attributes(state).digests()

    @contextlib.contextmanager
    def _as_resumed(self) -> Iterator[None]:
        state, usual = self._state, nn.Module.get_extra_state
        layers = [each for each in state.model.modules() if type(each).get_extra_state is not usual]
        extra_states = [copy.deepcopy(layer.get_extra_state()) for layer in layers]
        saved = copy_of_recipe_state(state.setup)
        with self._at_start.visited(), self._trial.built.visited():
            for layer, extra_state in zip(layers, extra_states, strict=True):
                layer.set_extra_state(extra_state)
            with iterators_held(state):
                state.setup.load_recipe_state(saved)
            yield

    @contextlib.contextmanager
    def _counted_on(self, names: set[str]) -> Iterator[None]:
        """Give counters the values of the run's end, since a threshold may lie anywhere."""
        state = self._state
        ratio = (state.setup.settings.max_steps - self._first_step) // (
            state.step - self._first_step
        )
        attributes = Attributes(state)
        for name in names & attributes.places.keys():
            first, value = self._first_values.get(name, 0), attributes.values.get(name)
            if isinstance(value, int | float) and {type(value), type(first)} <= {int, float}:
                namespace, key = attributes.places[name]
                namespace.write(namespace.read() | {key: first + (value - first) * ratio})
        yield
