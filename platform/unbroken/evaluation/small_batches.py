"""A recipe's losses on small batches that are put together at will, without a trace in the run."""

import contextlib
import copy
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from unbroken import torch_private
from unbroken.datasets.batches import Batches, Loaded, to_device
from unbroken.determinism.numerics import autocast, fp32_precision
from unbroken.determinism.randomness import generators_preserved, seed_generators
from unbroken.errors import WorkerLostError
from unbroken.evaluation.model_copy import model_with
from unbroken.parallel.buffers import Buffers
from unbroken.parallel.group import WorkerGroup
from unbroken.parallel.sharding.layout import Layout
from unbroken.recipes.losses import named_losses
from unbroken.recipes.phase import Loss
from unbroken.recipes.setup import Setup
from unbroken.training.attributes import Namespace, is_copied
from unbroken.training.undo import Snapshot, copy_of_recipe_state, restore_recipe_state

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_SUMS = {"add", "radd", "sub", "rsub"}
_LEAST_ROUNDING = 1e-5  # some hundred times that of one fp32 operation
_AVERAGED_ROUNDING = 1 / 4  # what is left of the activations' rounding in a mean, at most


class Mean(NamedTuple):
    value: float  # NaN if the recipe cannot compute it
    targets: float
    rounding: float  # how far off `value` may be


class SmallBatches:
    """Made by `small_batches`."""

    def __init__(self, setup: Setup, model: nn.Module, batches: Batches) -> None:
        self._setup, self._model, self._batches = setup, model, batches
        alone = WorkerGroup.single(setup.device)
        # A loss may also reach the training model, through the recipe.
        self._buffers = [Buffers(each, alone) for each in (model, setup.model)]
        self._is_training = False
        # Pairs of autocast and gradients, tried in turn. Without autocast more shows, but a loss
        # may need autocast for its dtypes, or take gradients itself.
        self._ways = [(False, False), (True, False), (True, True)]

    @property
    def has_batch_norm(self) -> bool:
        """In training mode."""
        layers = self._setup.model.modules()
        return any(isinstance(layer, _BATCH_NORMS) and layer.training for layer in layers)

    def mean(
        self, loss: Loss, examples: Sequence[Any], seed: int, training: bool, exact: bool
    ) -> Mean:
        """Unless it is `exact`, a GPU uses TF32, without which it is many times slower."""
        self._set_mode(training)
        self._setup.recipe.step -= training  # as in the step that has just been taken
        try:
            for way in self._ways:
                try:
                    with fp32_precision(tf32=not exact):
                        mean = self._compute(loss, examples, seed, *way)
                except (WorkerLostError, torch.AcceleratorError):
                    raise
                except torch.OutOfMemoryError:
                    break
                except Exception:  # noqa: BLE001 (a sound recipe may need its usual batch)
                    continue
                self._ways = self._ways[self._ways.index(way) :]
                return mean
        finally:
            self._setup.recipe.step += training
        return Mean(math.nan, math.nan, math.nan)

    def _set_mode(self, training: bool) -> None:
        if training != self._is_training:
            self._model.train(training)
            self._is_training = training
            for own, original in zip(self._model.modules(), self._setup.model.modules()):  # noqa: B905
                own.training = training and original.training

    def _compute(
        self, loss: Loss, examples: Sequence[Any], seed: int, mixed: bool, gradients: bool
    ) -> Mean:
        setup = self._setup
        # Each is copied apart, since an example may come twice and be changed in place.
        batch = self._batches.collated([*map(copy.deepcopy, examples)], ("swap", "data", seed))
        if not (count := setup.count(Loaded(batch), len(examples))):
            return Mean(0, 0, 0)
        seed_generators("swap", "loss", seed)
        precision = autocast(setup.settings, setup.device) if mixed else contextlib.nullcontext()
        try:
            with torch.set_grad_enabled(gradients), precision, _Rounding() as rounding:
                result = named_losses(loss(self._model, to_device(batch, setup.device)))["loss"]
        finally:
            for buffers in self._buffers:
                buffers.restore()
        value = float(result.item())
        # A loss near 0 may be made of larger terms, as a mean of 1 - cos is.
        return Mean(value, count, rounding.relative * max(abs(value) * rounding.cancelled, 1))


class _Rounding(TorchFunctionMode):
    """Notes the least precision in which anything is computed, and how much a sum cancels."""

    relative, cancelled = _LEAST_ROUNDING, 1.0

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if not (isinstance(result, Tensor) and result.is_floating_point()):
            return result
        is_scalar = result.numel() == 1
        if result.itemsize < 4:
            share = 1 if is_scalar else _AVERAGED_ROUNDING
            self.relative = max(self.relative, share * torch.finfo(result.dtype).eps)
        if is_scalar and getattr(function, "__name__", "").strip("_") in _SUMS:
            terms = [abs(term.item() if isinstance(term, Tensor) else term) for term in args[:2]]
            self.cancelled = max(self.cancelled, max(terms) / (abs(result.item()) or math.inf))
        return result


@contextlib.contextmanager
def small_batches(
    setup: Setup, weights: Mapping[str, Any], layout: Layout, batches: Batches
) -> Iterator[SmallBatches]:
    """Works on a copy of the model. All workers enter alike, as for `model_with`."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(generators_preserved())
        own = vars(setup.recipe)  # a loss may fill a cache, or count its calls
        undo.callback(restore_recipe_state, setup, copy_of_recipe_state(setup))
        undo.callback(Snapshot([Namespace(own), *filter(is_copied, own.values())]).restore)
        if torch_private.DYNAMO in sys.modules:  # new shapes would change how it compiles later
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        model = undo.enter_context(model_with(setup, weights, layout))
        for layer in model.modules():  # without statistics, it would use the batch's in eval mode
            if isinstance(layer, _BATCH_NORMS) and layer.running_var is None:
                layer.running_var = torch.ones(layer.num_features, device=setup.device)
                layer.running_mean = torch.zeros_like(layer.running_var)
        yield SmallBatches(setup, model, batches)
