"""The class that users subclass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Dataset, default_collate

from unbroken.errors import InputError
from unbroken.recipes.layer_defaults import reset_layer
from unbroken.recipes.phase import Phase
from unbroken.recipes.whole_batch import HOOKS, loss_in_one_pass
from unbroken.samples.returned import Returned
from unbroken.settings import schema
from unbroken.settings.schema import Settings

T = TypeVar("T")


class NoImagesError(InputError):
    """The recipe has no samples, or nothing to compare them with."""


class Recipe(ABC):
    """A model, data and a loss. The platform owns everything else.

    Every worker makes its own instance, then calls `datasets` and `build_model`, in that order.
    The global generators are seeded for you, so plain `torch.randn` is reproducible. The exceptions
    are `lr_factor` and `state_dict`, which must draw no random numbers.
    """

    Options: ClassVar[type[schema.Options]] = schema.Options
    """The recipe's own typed options: a nested subclass of `unbroken.Options`."""

    defaults: ClassVar[Mapping[str, Any]] = {}
    """The recipe's own defaults for the platform's settings."""

    num_classes: int = 0
    """Set this on a conditional model, and `sample` is given labels."""

    uses_microbatch_statistics: bool = False
    """Set this if the loss is meant to depend on which examples share a microbatch."""

    uses_ema_teacher: ClassVar[bool] = False
    """Set this in the class if the loss calls `ema_teacher`. The first EMA then shapes training."""

    # The platform sets these, before `__init__` runs.
    settings: Settings
    options: Any
    device: torch.device
    step: int  # the number of finished steps
    _share: Callable[[Callable[[int], Any], int], list[Any]] | None = None  # set in `before_step`
    _give_teacher: Callable[[], nn.Module] | None = None

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        # Of `loss` and the pair that replaces it, the one that is defined last holds.
        last = next(vars(each) for each in cls.__mro__ if vars(each).keys() & {"loss", *HOOKS})
        if "loss" not in last:
            cls.loss = loss_in_one_pass  # type: ignore[method-assign]
        if overrides(cls, "build_phases") and not overrides(cls, "loss"):
            cls.loss = _no_loss  # type: ignore[method-assign]

    @abstractmethod
    def build_model(self) -> nn.Module:
        """The model. The platform moves it to the device and leaves its dtype alone."""

    @abstractmethod
    def datasets(self) -> tuple[Dataset[Any], Dataset[Any] | None]:
        """Map-style training and validation data. The second may be None."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> Tensor | Mapping[str, Tensor | float]:
        """The mean over `batch`, or a dict of such means that includes "loss".

        Each worker sees different microbatches, so this must not change the recipe's state.
        """

    def encode_microbatch(self, model: nn.Module, batch: Any) -> Tensor | tuple[Tensor, ...]:
        """With `whole_batch_loss`, in place of `loss`: tensors with a row for each example.

        It is called twice for each microbatch, with the same random numbers.
        """
        raise NotImplementedError

    def whole_batch_loss(
        self, model: nn.Module, encoded: Any
    ) -> Tensor | Mapping[str, Tensor | float]:
        """The loss of the whole batch, given the rows of `encode_microbatch` for it, in order."""
        raise NotImplementedError

    def count_targets(self, batch: Any) -> Tensor | float:
        """How many terms `loss` averages over in `batch`, such as the tokens that are not padding.

        Without it, examples are counted, or with `load_text` the labels that are not -100. `batch`
        is collated, and not yet on the device.
        """
        raise NotImplementedError

    def initialize_layer(self, path: str, layer: nn.Module) -> None:
        """Give values to a layer that was built on the meta device. Inner layers come first.

        Without it, each layer's own `reset_parameters` is called. The layers of transformers and
        of peft's LoRA come with the values that their library gives them.
        """
        reset_layer(layer)

    def sharding_blocks(self, model: nn.Module) -> Iterable[nn.Module]:
        """The layers that `sharding=model` gathers one at a time. By default those in lists."""
        raise NotImplementedError

    def build_optimizer(self, model: nn.Module) -> Optimizer | Sequence[Optimizer]:
        """The optimizer, or a list that step together. The schedule scales each group's rate."""
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        return torch.optim.AdamW(
            weights,
            lr=self.settings.lr,
            betas=self.settings.betas,
            eps=self.settings.eps,
            weight_decay=self.settings.weight_decay,
            fused=all(weight.is_floating_point() for weight in weights),
        )

    def build_scheduler(self, optimizer: Optimizer) -> Any:
        """A torch scheduler for one of the optimizers, in place of `lr_schedule` and the warmup.

        It is stepped after each step, and saved in `sched.th`. With None, the settings apply.
        """
        return None

    def build_phases(self, model: nn.Module) -> Mapping[str, Phase]:
        """In place of `loss` and `build_optimizer`: phases that run in order on the same batch."""
        raise NotImplementedError

    def collate(self, examples: list[Any]) -> Any:
        """Join examples into a batch."""
        return default_collate(examples)

    def before_step(self, model: nn.Module) -> None:  # noqa: B027
        """Runs before each step, on every worker alike: the place to change the recipe's state."""

    def share_work(self, task: Callable[[int], T], count: int) -> list[T]:
        """`[task(0), ..., task(count - 1)]` on every worker, each computed by one of them.

        Call it from `before_step`. Each task gets random streams of its own, and returns its
        tensors on the CPU. Keep `count` the same for any number of workers.
        """
        if self._share is None:
            raise InputError("share_work() is for before_step(), where all workers call it alike.")
        return self._share(task, count)

    def ema_teacher(self) -> nn.Module:
        """The first EMA as a frozen module in eval mode, for a loss to call.

        Its weights are the EMA's own memory, as of the latest finished step.
        """
        if not type(self).uses_ema_teacher:
            raise InputError(
                f"To call ema_teacher(), add to the class {type(self).__name__}: "
                "uses_ema_teacher = True"
            )
        if self._give_teacher is None:
            raise InputError("ema_teacher() is for a loss, metrics() and sample(). Call it there.")
        return self._give_teacher()

    def lr_factor(self) -> float:
        """An extra factor on the scheduled learning rate of the coming step."""
        return 1.0

    def state_dict(self) -> dict[str, Any]:
        """The recipe's state, saved with each checkpoint: tensors, numbers, text, lists, dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. Its tensors arrive on the CPU."""
        if state:
            raise NotImplementedError("a recipe with state_dict() needs load_state_dict() too")

    def data_summary(self) -> dict[str, Any]:
        """What `datasets` learned that the model needs, such as a shape, as JSON values."""
        raise NotImplementedError

    def load_data_summary(self, summary: dict[str, Any]) -> None:
        """Called in place of `datasets` where only the model is needed, as in `unbroken sample`."""
        raise NotImplementedError

    def sample(self, model: nn.Module, count: int, labels: Tensor | None) -> Returned:
        """`count` samples: images, a list of str, `unbroken.Audio`, or `unbroken.Captioned` ones.

        Images are N×C×H×W, as floats in [0, 1] or as uint8. To take prompts, add the argument
        `prompts=None`. If the user gives any, it gets a list with one for each sample.
        """
        raise NotImplementedError

    def preview(self, model: nn.Module, count: int, labels: Tensor | None) -> Returned:
        """What training saves every `sample_every_updates`, if that should differ from `sample`.

        It returns the same kinds, and takes `prompts` in the same way.
        """
        return self.sample(model, count, labels)

    def images(self, batch: Any) -> Tensor:
        """The real images in `batch`, in the form of `sample`'s, to compare samples with.

        By default the batch's first tensor, if that is uint8 and N×C×H×W.
        """
        entries = batch.values() if isinstance(batch, Mapping) else batch
        entries = entries if isinstance(batch, Mapping | list | tuple) else [batch]
        first = next((entry for entry in entries if isinstance(entry, Tensor)), None)
        if first is None or first.dtype != torch.uint8 or first.ndim != 4:
            raise NoImagesError(
                f"To compare samples with real images, {type(self).__name__} needs a method "
                "images(batch) that returns them, N×C×H×W, as floats in [0, 1] or as uint8. "
                "Text and audio get no such scores."
            )
        return first

    def labels_and_prompts(self, batch: Any) -> tuple[Tensor | None, Sequence[str] | None]:
        """Those of the examples in `batch`, as `sample` takes them. Scored samples follow them.

        Without it, they are the batch's class numbers below `num_classes`, and its list of str.
        """
        raise NotImplementedError

    def metrics(self, model: nn.Module) -> Mapping[str, float]:
        """Further scores of `model`, computed at each validation for raw and EMA weights."""
        return {}


def _no_loss(self: Recipe, model: nn.Module, batch: Any) -> Tensor:
    raise NotImplementedError("a recipe with build_phases() has a loss in each phase")


def overrides(recipe: Recipe | type[Recipe], hook: str) -> bool:
    """Whether the recipe defines the hook. A subclass may set an inherited one to None."""
    recipe_type = recipe if isinstance(recipe, type) else type(recipe)
    found = getattr(recipe_type, hook)
    return found is not None and found is not getattr(Recipe, hook)


def require_sample(recipe: Recipe) -> None:
    if not overrides(recipe, "sample"):
        raise NoImagesError(f"The recipe {type(recipe).__name__} has no sample() method.")
