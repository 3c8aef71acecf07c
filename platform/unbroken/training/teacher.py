"""The EMA teacher: a frozen module whose parameters are the first EMA's own tensors."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from unbroken import torch_private
from unbroken.checkpointing.state_dicts import plain_state_dict
from unbroken.errors import InputError
from unbroken.parallel.buffers import copy_all, persistent_buffers
from unbroken.parallel.sharding.layout import Layout
from unbroken.recipes.recipe import overrides
from unbroken.recipes.setup import Setup
from unbroken.training.copying import alias_of, can_share, copy_of_model
from unbroken.training.frozen_inputs import FrozenInputs


class Teacher:
    """It follows the EMA, and has the model's attributes as they were when it was made."""

    def __init__(self, setup: Setup, layout: Layout, compiles: bool = False) -> None:
        self._recipe, self._layout, model = setup.recipe, layout, setup.model
        named = plain_state_dict(model, keep_vars=True)
        given = setup.ema_weights() if setup.ema_weights else named
        averages = {id(weight): given[name] for name, weight in named.items()}
        self._weights: dict[Tensor, Tensor] = {}  # the teacher's, for each of the model's
        self._rounded: list[tuple[Tensor, Tensor]] = []  # a 16-bit model cannot compute in fp32
        for weight in model.parameters():
            average = averages.get(id(weight), weight).detach()
            if average.device != weight.device:  # it was read from a checkpoint
                average = weight if can_share(weight, average) else average.to(weight.device)
            self._weights[weight] = own = alias_of(weight, average.to(weight.dtype), False)
            if own.dtype != average.dtype:
                self._rounded.append((own, average))

        # It has buffers of its own, so that a teacher in train mode leaves the model's alone.
        places = {
            name: place
            for name, place in persistent_buffers(model).items()
            if getattr(*place).layout == torch.strided
        }
        buffers = (getattr(*place) for place in places.values())
        shared: dict[int, Any] = {id(buffer): buffer.detach().clone() for buffer in buffers}
        shared |= {id(weight): own for weight, own in self._weights.items()}
        shared[id(setup.recipe)] = setup.recipe
        self.module = copy_of_model(model, shared, shares_tensors=True).eval()
        own_places = persistent_buffers(self.module)
        names = sorted(places, key=lambda name: str(getattr(*places[name]).dtype))
        self._buffers = [(own_places[name], places[name]) for name in names]

        called: Any = torch.compile(self.module, dynamic=False) if compiles else self.module
        self._modes = [(vars(layer), layer.training) for layer in called.modules()]
        # A CUDA graph is captured anew when this is another function, so it is made only once.
        self._give: Callable[[], nn.Module] = lambda: called

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Meanwhile, the recipe's `ema_teacher` gives it. All workers enter alike."""
        with torch.no_grad():
            for own, average in self._rounded:
                own.copy_(average)
        before, self._recipe._give_teacher = self._recipe._give_teacher, self._give
        marks = self._marks()
        try:
            with self._layout.beside(self.module, self._weights):
                yield
        finally:
            self._recipe._give_teacher = before
        if self._marks() != marks:
            raise InputError(
                "The recipe has changed or converted the weights of ema_teacher(), which are the "
                "EMA itself. Only call it. It is updated after each step, as ema_rate says."
            )

    @torch.no_grad()
    def reset(self) -> None:
        """Undo what a loss did to it, since each worker's next microbatch is another."""
        for attributes, mode in self._modes:
            attributes["training"] = mode
        copy_all(
            [getattr(*own) for own, _ in self._buffers],
            [getattr(*place) for _, place in self._buffers],
        )

    def _marks(self) -> list[tuple[int, int]]:
        plain = filter(torch_private.has_storage, self._weights.values())
        return [(torch_private.version_of(weight), weight.data_ptr()) for weight in plain]


class TrainingTeacher:
    """Keeps a teacher from step to step, as long as a resume would make the same one."""

    def __init__(self, setup: Setup, layout: Layout) -> None:
        self._setup, self._layout = setup, layout
        self._teacher: Teacher | None = None
        self._made_from: FrozenInputs | None = None  # if before_step can change the model

    def lent(self) -> contextlib.AbstractContextManager[None]:
        setup = self._setup
        if not self._teacher or (self._made_from and self._made_from.change()):
            compiles = setup.settings.compile and not self._layout.splits_weights
            self._teacher = Teacher(setup, self._layout, compiles)
            if overrides(setup.recipe, "before_step"):
                self._made_from = FrozenInputs(setup.recipe, set(), setup.model, loss=None)
        return self._teacher.lent()

    def reset(self) -> None:
        """Call it before each forward pass."""
        assert self._teacher
        self._teacher.reset()

    def forget(self) -> None:
        """After a checkpoint is loaded, or the EMA has taken in more weights."""
        self._teacher = None


def give_stored_teacher(setup: Setup, ema: Mapping[str, Any]) -> None:
    """For a run that is only read. The teacher takes device memory once it is asked for."""
    setup.ema_weights = lambda: ema
    setup.recipe._give_teacher = functools.cache(lambda: Teacher(setup, Layout()).module)
