"""From a recipe's class and its settings to its instance, its data and its model."""

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from unbroken.datasets.batches import Batches, BatchRequest, Loaded
from unbroken.datasets.order import DataOrder
from unbroken.datasets.order.arrangement import check_wrapper, text_in
from unbroken.datasets.order.resizing import ResizedOrder
from unbroken.datasets.rules import rules_in_force
from unbroken.determinism.randomness import generators_preserved, seed_generators
from unbroken.errors import InputError
from unbroken.recipes.losses import count_targets, labels_in
from unbroken.recipes.meta_init import MetaInit, built_with_counted_writes
from unbroken.recipes.noting import NotingSettings, Reads
from unbroken.recipes.packed_text import keep_documents_apart
from unbroken.recipes.phase import Phase, checked_phases
from unbroken.recipes.recipe import Recipe, overrides
from unbroken.recipes.whole_batch import is_whole_batch
from unbroken.settings.config import Config
from unbroken.settings.schedules import ema_profiles
from unbroken.settings.schema import Settings


class Setup:
    """What training and evaluation both start from. Make it inside `numerics`."""

    def __init__(
        self,
        recipe_type: type[Recipe],
        config: Config,
        device: torch.device,
        data_summary: dict[str, Any] | None = None,
    ) -> None:
        """With a stored `data_summary` that the recipe can take, the data is not read."""
        self.config = config  # the values that the run starts with, and all their changes
        self.settings = config.settings  # those that hold now: for the latest step to begin
        self.device = device
        self.has_whole_batch_loss = is_whole_batch(recipe_type.loss)
        self.has_teacher = bool(recipe_type.uses_ema_teacher)
        if self.has_teacher and not ema_profiles(self.settings):
            raise InputError(
                f"{recipe_type.__name__} uses an EMA teacher, and the run keeps no EMA. "
                "Set ema_rate or ema_halflife_kimg."
            )
        # Gives the teacher's state dict. Without it, the EMA is still the model as it was built.
        self.ema_weights: Callable[[], Mapping[str, Any]] | None = None
        self.reads = Reads()
        self.recipe = instantiate(recipe_type, config, device, self.reads)
        own, given = self.recipe.settings, NotingSettings.of(self.settings, self.reads)
        self.has_replaced_settings = isinstance(own, Settings) and vars(own) != vars(given)
        self.meta_init = MetaInit(self.recipe)
        self._data: Data | None = None
        if data_summary is not None and _summarises_its_data(recipe_type):
            seed_generators(self.settings.seed, "datasets")
            self.recipe.load_data_summary(data_summary)
        else:
            self._data = Data(self.recipe, config)  # first, since it may size the model

    @functools.cached_property
    def counts_targets(self) -> bool:
        """Text needs no method for that, unless the recipe's batches have lost its labels."""
        if overrides(self.recipe, "count_targets"):
            return True
        if self.has_whole_batch_loss or not (self._data and self._data.is_text):
            return False
        request = BatchRequest(("labels",), self._data.first_order.microbatch(0, 0))
        with generators_preserved():
            return labels_in(self._data.train[request].batch) is not None

    @property
    def has_read_data(self) -> bool:
        return self._data is not None

    @property
    def data(self) -> "Data":
        assert self._data, "only a summary of the data was read: pass needs_data to ModelLoader"
        return self._data

    def data_summary(self) -> dict[str, Any] | None:
        """The recipe's summary as JSON will give it back, or None if it has none."""
        if not _summarises_its_data(type(self.recipe)):
            return None
        summary: Any = self.recipe.data_summary()
        if not isinstance(summary, dict):
            raise InputError(f"data_summary() must return a dict, not {type(summary).__name__}.")
        try:
            return dict(json.loads(json.dumps(summary, allow_nan=False)))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"data_summary() must hold only JSON values: {error}. Use .tolist() on an array."
            ) from None

    @functools.cached_property
    def model(self) -> nn.Module:
        """Built on first use, since some callers only check the data."""
        (model,) = self.meta_init.initialized(self.built_model, blocks=())
        return model.to(self.device)

    @functools.cached_property
    def built_model(self) -> nn.Module:
        """As the recipe gave it: on any device, and with no values if that is the meta device."""
        seed_generators(self.settings.seed, "model")
        model = built_with_counted_writes(self.recipe.build_model)
        if not isinstance(model, nn.Module):
            raise InputError(f"build_model() must return an nn.Module, not {type(model).__name__}.")
        if any(nn.parameter.is_lazy(weight) for weight in model.parameters()):
            raise InputError(
                "The model has lazy layers. Call it once in build_model() to size them."
            )
        if not any(weight.requires_grad for weight in model.parameters()):
            raise InputError("The model from build_model() has no trainable parameter.")
        for buffer in model.buffers():
            if buffer.layout == torch.strided and 0 in buffer.stride():
                buffer.data = buffer.contiguous()  # nothing can be loaded into an expanded tensor
        if self._data and self._data.is_text:
            keep_documents_apart(model)
        return model

    @functools.cached_property
    def phases(self) -> dict[str, Phase]:
        """With their optimizers. A recipe with a single `loss` has one phase, whose name is ""."""
        if overrides(self.recipe, "build_phases"):
            return checked_phases(self.recipe.build_phases(self.model))
        return {"": Phase(self.recipe.loss, self.recipe.build_optimizer(self.model))}

    def count(self, loaded: Loaded, requested: int) -> float:
        """The terms that the loss averages over, in a batch of so many `requested` examples."""
        examples = requested - len(loaded.damaged)
        return (
            count_targets(self.recipe, loaded.batch, examples)
            if examples and self.counts_targets
            else examples
        )

    def enter_stage(self, step: int) -> bool:
        """Show the recipe what holds after `step` finished steps. Returns whether that is new."""
        if (stage := self.config.at(step)).settings is self.settings:
            return False
        self.settings = stage.settings
        self.recipe.settings = NotingSettings.of(stage.settings, self.reads)
        self.recipe.options = stage.options
        return True

    def restore_recipe(self, step: int, state: dict[str, Any]) -> None:
        self.recipe.step = step
        self.enter_stage(step - 1)  # a change at `step` must not touch that step's validation
        self.load_recipe_state(state)

    def load_recipe_state(self, state: dict[str, Any]) -> None:
        seed_generators(self.settings.seed, "restore", self.recipe.step)
        self.recipe.load_state_dict(state)


class Data:
    """The recipe's data sets, and the order in which the run goes through the first."""

    def __init__(self, recipe: Recipe, config: Config) -> None:
        settings = config.settings
        seed_generators(settings.seed, "datasets")
        with rules_in_force(settings.data_rules):
            found: Any = recipe.datasets()
        if not isinstance(found, tuple | list) or len(found) != 2:
            raise InputError("datasets() must return (train, validation), or (train, None).")
        train, validation = found
        collate = recipe.collate if overrides(recipe, "collate") else None
        self.train = Batches(train, collate, "training", settings.skip_damaged)
        vocabularies = sorted({own.vocabulary for own in text_in(train)})
        self.is_text = bool(vocabularies)
        self.validation = None
        arrangements = {"training": self.train.arrangement}
        if validation is not None:
            self.validation = Batches(validation, collate, "validation", settings.skip_damaged)
            arrangements["validation"] = self.validation.arrangement
        self.validation_size = self.validation.arrangement.size if self.validation else 0
        self.fingerprints = {
            role: own.fingerprint
            for role, own in arrangements.items()
            if own.fingerprint is not None
        }
        if any(vocabularies):
            self.fingerprints["vocabulary"] = "+".join(filter(None, vocabularies))
        with rules_in_force(settings.data_rules):
            check_wrapper(train)
        size = self.train.arrangement.size
        largest = max(each.batch_size for each in config.every_settings())
        if settings.drop_last and size < largest:
            raise InputError(
                f"drop_last=true leaves no batch: batch_size={largest}, "
                f"and there are {size} training examples."
            )

        @functools.cache
        def order_for(batch_size: int, microbatches: int) -> DataOrder:
            fields = settings.seed, settings.shuffle, settings.drop_last, microbatches
            plain = DataOrder(size, batch_size, *fields)
            return self.train.arrangement.order(plain, settings.shuffle_window)

        # Evaluations take their training examples from the first, which no change affects.
        first, *later = ((each.batch_size, each.microbatches) for each in config.every_settings())
        self.order = self.first_order = order_for(*first)
        if {*later} - {first}:
            sizes = [(step, *cut) for (step, _), cut in zip(config.stages, later, strict=True)]
            self.order = ResizedOrder.after(self.first_order, order_for, sizes)


def _summarises_its_data(recipe_type: type[Recipe]) -> bool:
    """A subclass with methods of its own may need more than an inherited summary holds."""
    lowest = next(cls for cls in recipe_type.__mro__ if any(map(_is_method, vars(cls).values())))
    hooks = ("data_summary", "load_data_summary")
    return "load_data_summary" in vars(lowest) and all(overrides(recipe_type, h) for h in hooks)


def _is_method(value: Any) -> bool:
    return hasattr(value, "__get__") and not inspect.isgetsetdescriptor(value)


def instantiate(
    recipe_type: type[Recipe], config: Config, device: torch.device, reads: Reads | None = None
) -> Recipe:
    """Sets the attributes first, so that `__init__` can read them and needs no arguments."""
    config.require_secrets()
    recipe = recipe_type.__new__(recipe_type)
    recipe.settings = NotingSettings.of(config.settings, reads or Reads())
    recipe.options = config.options
    recipe.device, recipe.step = device, 0
    seed_generators(config.settings.seed, "init")
    with rules_in_force(config.settings.data_rules):  # it may load the data
        recipe_type.__init__(recipe)
    return recipe
