"""The work of the GPU benchmarks: a built-in recipe's own network and loss, in bf16.

The data is the bundled digits, repeated, and enlarged to the work's shape.
"""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import unbroken
from benchmarks.clock import TURNS, Clock
from benchmarks.recipe import final_ema
from benchmarks.work import DEVICE, EXAMPLES, LOG_EVERY, Loss, Work
from train_fns import digits
from train_fns.edm import EDM
from train_fns.flow import Flow
from train_fns.image_recipe import Shape
from unbroken.recipes.setup import instantiate
from unbroken.settings.config import resolve

UNTIMED_STEPS = 12  # which compile, pick kernels and capture graphs


class TimedOptions(unbroken.Options):
    shape: Shape = digits.SHAPE
    held_out: int = 64
    channels_last: bool = False
    clock: unbroken.Free[Path | None] = None
    timed_steps: unbroken.Free[int] = 0


class Timed:
    """What a built-in recipe needs besides, to do the same work as the loops."""

    def datasets(self) -> tuple[TensorDataset, TensorDataset]:
        self.shape, self.num_classes = self.options.shape, digits.CLASSES
        train, validation = digits.load_digits()
        return self._enlarged(train, EXAMPLES), self._enlarged(validation, self.options.held_out)

    def build_model(self) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            model = super().build_model()
        return model.to(memory_format=torch.channels_last) if self.options.channels_last else model

    def lr_factor(self) -> float:
        """Ticks, as it is called once a step. A replayed graph would skip a tick in `loss`."""
        _clock_of_this_process(self.options.timed_steps, self.options.clock).tick()
        return 1.0

    def _enlarged(self, split: TensorDataset, count: int) -> TensorDataset:
        (images, labels), rows = split.tensors, torch.arange(count) % len(split)
        images = nn.functional.interpolate(images.float(), self.shape[1:], mode="bilinear")
        return TensorDataset(images.byte().repeat(1, self.shape[0], 1, 1)[rows], labels[rows])


class TimedEDM(Timed, EDM):
    class Options(EDM.Options, TimedOptions):
        pass


class TimedFlow(Timed, Flow):
    class Options(Flow.Options, TimedOptions):
        pass


@functools.cache
def _clock_of_this_process(steps: int, folder: Path | None) -> Clock:
    return Clock(steps, folder, UNTIMED_STEPS)


@dataclasses.dataclass(frozen=True)
class BuiltIn:
    """The loops and the peers take this in place of a `Work`."""

    recipe: type[unbroken.Recipe]
    options: Mapping[str, Any]
    batch_size: int
    lr: float
    max_steps: int = 1
    warmup_steps: int = 0
    lr_schedule: str = "constant"
    ema_halflife_kimg: float = 0.5

    autocasts: ClassVar[bool] = True
    untimed_steps: ClassVar[int] = UNTIMED_STEPS
    ema_rate = Work.ema_rate

    def in_turns_of(self, steps: int) -> "BuiltIn":
        """Its last step ends the turn that may be profiled."""
        return dataclasses.replace(self, max_steps=UNTIMED_STEPS + TURNS * steps + 1)

    def with_options(self, **options: Any) -> "BuiltIn":
        return dataclasses.replace(self, options={**self.options, **options})

    @property
    def timed_steps(self) -> int:
        return self.max_steps - UNTIMED_STEPS - 1

    def settings(self) -> dict[str, Any]:
        own = ("batch_size", "lr", "max_steps", "warmup_steps", "lr_schedule", "ema_halflife_kimg")
        unused = ("max_grad_norm", "ema_rampup_ratio", "val_every_updates", "sample_every_updates")
        settings = {key: getattr(self, key) for key in own} | dict.fromkeys(unused)
        return {**self.options, **settings, "precision": "bf16", "log_every_updates": LOG_EVERY}

    def model(self) -> nn.Module:
        return self._recipe_and_data()[0].build_model()

    def training_set(self) -> TensorDataset:
        return self._recipe_and_data()[1]

    def validation_set(self) -> TensorDataset:
        return self._recipe_and_data()[2]

    def loss_function(self) -> Loss:
        return self._recipe_and_data()[0].loss

    def _recipe_and_data(self) -> tuple[unbroken.Recipe, TensorDataset, TensorDataset]:
        config = resolve(self.recipe.Options, self.recipe.defaults, self.settings())
        recipe = instantiate(self.recipe, config, DEVICE)
        return recipe, *recipe.datasets()


def train(work: BuiltIn, folder: Path, **changes: Any) -> Tensor:
    """Returns the final EMA, as the other loops do."""
    settings = work.settings() | {"clock": folder, "timed_steps": work.timed_steps} | changes
    unbroken.train(work.recipe, settings, run_dir=folder / "run", local=True)
    if (ticks := _clock_of_this_process(work.timed_steps, folder).ticks) != work.max_steps:
        raise SystemExit(f"The times are wrong: {work.max_steps} steps made {ticks} ticks.")
    return final_ema(folder / "run", work.max_steps)
