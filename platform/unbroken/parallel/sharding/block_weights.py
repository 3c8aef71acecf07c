"""The parameters of one block under `sharding=model`, and the three states that they can be in.

- At rest, each holds this worker's rows. That is how optimizers, EMAs and checkpoints see them.
- Hidden, each has its whole shape and no values. Any use of one has the block gathered first.
- Shown, each holds its whole values.

They stay the same objects throughout, so whatever a recipe keeps or hooks on them goes on working.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from unbroken import torch_private
from unbroken.runtime.heap import unaligned_empty
from unbroken.torch_private import tree_leaves

# What a hidden parameter knows without its values.
_METADATA = frozenset(
    {"shape", "size", "dim", "ndim", "numel", "nelement", "__len__", "element_size", "itemsize"}
    | {"dtype", "device", "layout", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested"}
    | {"is_floating_point", "is_complex", "is_leaf", "grad", "grad_fn"}
    | {"requires_grad", "requires_grad_", "register_hook"}
)


def rows_of(length: int, rank: int, size: int) -> range:
    """As FSDP2 cuts a weight: into equal runs, so that the last workers may get less or nothing."""
    most = -(-length // size)
    return range(min(rank * most, length), min((rank + 1) * most, length))


def padded_numel(shape: Sequence[int], size: int) -> int:
    """The room that each of `size` workers' rows take in a collective."""
    return len(rows_of(shape[0], 0, size)) * math.prod(shape[1:])


class BlockWeights:
    def __init__(self, weights: Sequence[Tensor], shapes: Sequence[tuple[int, ...]]) -> None:
        """The `weights` are at rest, and `shapes` are their whole ones."""
        self.weights, self.shapes = weights, shapes
        self.rows = [weight.data for weight in weights]
        self.is_shown = False
        self._is_at_rest = True
        self._classes = [type(weight) for weight in weights]
        self._blanks = [
            rows.new_full((), math.nan).expand(shape)
            for rows, shape in zip(self.rows, shapes, strict=True)
        ]
        self._unhide = contextlib.ExitStack()

    def hide(self, fetch: Callable[[], None]) -> None:
        """`fetch` must `show` them."""
        self._assign(self._blanks)
        self.is_shown = False
        # With a wrong version, a backward pass that needs a hidden weight raises an error.
        self._unhide.enter_context(torch_private.versions_preserved((*self.weights,)))
        torch.autograd.graph.increment_version(self.weights)
        self._unhide.callback(self._restore_classes)
        for weight in self.weights:
            weight.__class__, vars(weight)["_fetch"] = _Hidden, fetch
        torch.clear_autocast_cache()  # which would keep a 16-bit copy of each

    def show(self, values: Sequence[Tensor]) -> None:
        self._assign(values)
        self.is_shown = True

    def rest(self) -> None:
        self._assign(self.rows)
        self.is_shown, self._is_at_rest = False, True

    def _assign(self, values: Sequence[Tensor]) -> None:
        self._unhide.close()
        for weight, rows, value in zip(self.weights, self.rows, values, strict=True):
            if self._is_at_rest and weight.data_ptr() != rows.data_ptr():
                rows.copy_(weight.data)  # an optimizer has assigned to `data`
            weight.data = value
        self._is_at_rest = False

    def _restore_classes(self) -> None:
        for weight, original in zip(self.weights, self._classes, strict=True):
            weight.__class__ = original
            del vars(weight)["_fetch"]

    def packed(self, rank: int, size: int) -> Tensor:
        """What FSDP2 would all-gather: a row of bytes for each worker, with ours filled in."""
        widths = self._widths(size)
        packed = unaligned_empty((size, sum(widths)), torch.uint8, self.rows[0].device)
        for rows, room in zip(self.rows, packed[rank].split(widths), strict=True):
            room[: rows.nbytes] = rows.reshape(-1).view(torch.uint8)
        return packed

    def unpacked(self, packed: Tensor) -> list[Tensor]:
        """The whole values, each in memory of its own."""
        pieces = packed.split(self._widths(len(packed)), dim=1)
        flat = (piece.clone(memory_format=torch.contiguous_format).view(-1) for piece in pieces)
        return [
            data.view(rows.dtype)[: math.prod(shape)].view(shape)
            for data, rows, shape in zip(flat, self.rows, self.shapes, strict=True)
        ]

    def _widths(self, size: int) -> list[int]:
        pairs = zip(self.rows, self.shapes, strict=True)
        return [padded_numel(shape, size) * rows.itemsize for rows, shape in pairs]


class _Hidden(nn.Parameter):
    _fetch: Callable[[], None]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        is_attribute = function.__name__ in ("__get__", "__set__")
        if (function.__self__ if is_attribute else function).__name__ not in _METADATA:
            for argument in tree_leaves((args, kwargs)):
                if type(argument) is cls:
                    argument._fetch()
        with torch_private.without_subclass_torch_function():
            return function(*args, **kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        self._fetch()  # this changes its class
        return self.__deepcopy__(memo)


@contextlib.contextmanager
def calls_through(layer: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Have `layer(...)` run `wrapper(call, ...)`, where `call` does what the layer would have.

    `Module.compile` uses the same slot. It lies outside the layer's hooks, and no copy gets it.
    """
    before = torch_private.compiled_call(layer)
    call = before or torch_private.plain_call(layer)
    torch_private.set_compiled_call(layer, functools.partial(_not_traced, wrapper, call))
    try:
        yield
    finally:
        torch_private.set_compiled_call(layer, before)


@torch_private.without_dynamo  # a recipe may compile a function that calls the model
def _not_traced(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For gathering, which no inference mode, function mode or torch.func transform should see."""
    with (
        torch_private.without_functorch(),
        torch_private.without_torch_function(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield
