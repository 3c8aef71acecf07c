"""`sharding=model`: every weight is cut along its first axis, and so is all that belongs to it."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from unbroken.checkpointing.state_dicts import names_of
from unbroken.determinism.digests import is_plain
from unbroken.errors import InputError
from unbroken.parallel.group import WorkerGroup
from unbroken.parallel.sharding.block_weights import BlockWeights, rows_of
from unbroken.parallel.sharding.blocks import blocks_of
from unbroken.parallel.sharding.fsdp import Fsdp, mesh_of
from unbroken.parallel.sharding.layout import Layout
from unbroken.parallel.sharding.norm import spread_norm
from unbroken.parallel.sharding.on_demand import InPasses, OnDemand
from unbroken.parallel.sharding.row_sums import RowSums
from unbroken.parallel.sharding.whole_vectors import in_whole_vectors
from unbroken.recipes.setup import Setup
from unbroken.torch_private import tree_map_only
from unbroken.wording import listed


class ByRows(Layout):
    """It works in the same way on one worker, so that the bits are the same there."""

    splits_weights = True

    def __init__(self, setup: Setup, group: WorkerGroup) -> None:
        super().__init__()
        self._group, self._model, self._fsdp = group, setup.built_model, Fsdp(group)
        self._evaluation: OnDemand | None = None  # within `whole`
        model = self._model
        _require_shardable(setup, model)
        self._paths = {layer: path for path, layer in blocks_of(setup.recipe, model).items()}
        ready = setup.meta_init.initialized(model, self._paths)
        # An outer layer may set the weights of the blocks inside it, which are split by then.
        on_demand = OnDemand(group, self._fsdp.trimmer, keeps_changes=True)
        with mesh_of(group) as mesh:
            with contextlib.ExitStack() as held:
                while True:
                    with on_demand.serving():
                        layer = next(ready)
                    if layer is model:
                        break
                    self._fsdp.add(self._take(layer), layer, mesh)
                    if (block := self._fsdp.units[-1].block).weights:
                        held.enter_context(on_demand.holding(block, layer))
            self._fsdp.add(self._take(model), None, mesh)
        unsplit = (weight for weight in model.parameters() if weight not in self.rows)
        for tensor in (*unsplit, *model.buffers()):
            self._place(tensor)
        for layer in self._paths if setup.settings.compile else ():
            layer.compile(dynamic=False)
        setup.model = model

    def _take(self, layer: nn.Module) -> list[Tensor]:
        """The layer's weights that are to be split and are not yet, whole and on the device."""
        weights: list[Tensor] = [w for w in layer.parameters() if w not in self.rows and _splits(w)]
        for weight in weights:
            self._place(weight)
            self.shapes[weight] = tuple(weight.shape)
            self.rows[weight] = rows_of(len(weight), self._group.rank, self._group.size)
        return weights

    def _place(self, tensor: Tensor) -> None:
        if tensor.device != self._group.device:
            tensor.data = tensor.data.to(self._group.device)
        if tensor.layout == torch.strided:
            self._group.broadcast([tensor])

    def describe(self) -> str:
        *inside, outside = (sum(map(math.prod, unit.block.shapes)) for unit in self._fsdp.units)
        if not inside:
            return "The model has no blocks, so it is gathered whole. See sharding_blocks()."
        return (
            f"Sharding by blocks: {listed([*self._paths.values()])}. The largest has "
            f"{max(inside):,} weights, and {outside:,} are outside all blocks."
        )

    def row_sums(self, weights: Sequence[nn.Parameter]) -> RowSums:
        return RowSums(weights, self._fsdp, self._group, self._model)

    def norm(self, gradients: Sequence[Tensor]) -> Callable[[], float]:
        # Only a weight without axes is trained whole, and it must count once.
        own = [gradient for gradient in gradients if gradient.ndim or not self._group.rank]
        return spread_norm(own, self._group)

    def cut_state(self, optimizer: Optimizer) -> None:
        for weight in optimizer.state.keys() & self.rows.keys():

            def cut(tensor: Tensor, weight: Tensor = weight) -> Tensor:
                return self.own(weight, tensor).clone() if tensor.ndim else tensor

            optimizer.state[weight] = tree_map_only(Tensor, cut, optimizer.state[weight])

    def stepping(self, optimizer: Optimizer, step: Callable[[], Any]) -> Callable[[], Any]:
        def padded_step() -> None:
            with in_whole_vectors(optimizer):
                step()

        return padded_step

    @contextlib.contextmanager
    def whole(self, model: nn.Module, copies: Mapping[Tensor, Tensor]) -> Iterator[None]:
        self._evaluation = OnDemand(self._group, self._fsdp.trimmer, keeps_changes=False)
        try:
            with self._evaluation.opened(self._with_layers(model, self._blocks_of(copies))):
                yield
        finally:
            self._evaluation = None

    @contextlib.contextmanager
    def beside(self, model: nn.Module, copies: Mapping[Tensor, Tensor]) -> Iterator[None]:
        on_demand = self._evaluation or InPasses(self._fsdp)
        with contextlib.ExitStack() as held:
            for block, layer in self._with_layers(model, self._blocks_of(copies)):
                held.enter_context(on_demand.holding(block, layer))
            yield

    def editable(self) -> contextlib.AbstractContextManager[None]:
        blocks = [unit.block for unit in self._fsdp.units]
        on_demand = OnDemand(self._group, self._fsdp.trimmer, keeps_changes=True)
        return on_demand.opened(self._with_layers(self._model, blocks))

    def _blocks_of(self, copies: Mapping[Tensor, Tensor]) -> list[BlockWeights]:
        originals = (unit.block for unit in self._fsdp.units)
        return [BlockWeights([copies[w] for w in b.weights], b.shapes) for b in originals]

    def _with_layers(
        self, model: nn.Module, blocks: list[BlockWeights]
    ) -> list[tuple[BlockWeights, nn.Module | None]]:
        layers = (
            None if unit.layer is None else model.get_submodule(self._paths[unit.layer])
            for unit in self._fsdp.units
        )
        return [pair for pair in zip(blocks, layers, strict=True) if pair[0].weights]


def _splits(weight: Tensor) -> bool:
    is_ordinary = is_plain(weight) or weight.is_meta
    return bool(is_ordinary and weight.is_floating_point() and weight.ndim and weight.numel())


def _require_shardable(setup: Setup, model: nn.Module) -> None:
    if setup.settings.save_frozen == "once":
        raise InputError(
            "sharding=model splits the frozen weights too, so it cannot store them once in a "
            "single file. Set save_frozen=always, or sharding=optimizer."
        )
    trainable = {name: w for name, w in model.named_parameters() if w.requires_grad and w.numel()}
    saved_as = names_of(model, trainable.values())
    for (name, weight), key in zip(trainable.items(), saved_as, strict=True):
        if weight.is_complex() or (weight.ndim and not _splits(weight)):
            fault = "is complex, sparse or of a tensor subclass"
        elif not key:
            fault = "is not in the model's state dict as it is"
        else:
            continue
        raise InputError(
            f"sharding=model cannot split {name}, which {fault}. Try sharding=optimizer."
        )
