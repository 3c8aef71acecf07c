"""Summing the gradients of a step's microbatches, in flat buffers that every step reuses."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from unbroken import torch_private
from unbroken.determinism.tree import TreeSum, subtrees_of
from unbroken.parallel.backward_watch import BackwardWatch
from unbroken.parallel.buckets import GradientBuffer, plan_buckets
from unbroken.parallel.group import WorkerGroup

# x + -0.0 is x to the bit for every x, which is not true of +0.0.
NO_GRADIENT = -0.0

_Gradients = list[Tensor | None]  # one microbatch's gradients, as autograd left them


class GradientSum:
    """In each step: `begin`, `collect` after each backward pass, `send`, and `finish`.

    After `overlap`, the buckets leave during the worker's last backward pass. That pass is then
    added to the earlier ones in a buffer apart, so that a bucket can be put together again if a
    gradient changes after it has left.
    """

    def __init__(self, weights: Sequence[nn.Parameter], group: WorkerGroup) -> None:
        self._weights, self._group = weights, group
        self._buckets = plan_buckets(weights)
        self._new_buffer = functools.partial(GradientBuffer, weights, self._buckets, group.size)
        self._total = self._new_buffer()
        self._spare: list[GradientBuffer] = []
        # The last bucket is complete only when the backward pass ends, so it needs no watch.
        self._watch = BackwardWatch(weights, self._buckets[:-1] if group.size > 1 else [])
        self._sent = 0  # the buckets under way
        self.begin()

    def begin(self) -> None:
        self._watch.cancel()
        self._tree = TreeSum[GradientBuffer | _Gradients](self._add)
        self._spare = [flat for flat in self._spare if flat is not self._total]
        if self._sent:  # a worker was lost, and a collective may still write into the total
            self._group.background.abandon()
            del self._total
            self._total, self._sent = self._new_buffer(), 0
        self._spare.append(self._total)
        self._last: int | None = None  # the microbatch whose backward pass is overlapped
        self._last_gradients: _Gradients | None = None
        self.stale: set[int] = set()  # buckets that left too soon
        self.unused = set(range(len(self._weights)))  # parameters without a gradient so far
        for weight in self._weights:
            weight.grad = None

    def overlap(self, shares: Sequence[range]) -> None:
        """Let the exchange start in the last backward pass. `shares` are as for `send`.

        All workers call it before their first microbatch, or none does.
        """
        if self._group.size == 1 or len(self._buckets) == 1:
            return
        self._owned = [subtrees_of(microbatches) for microbatches in shares]
        if not (mine := shares[self._group.rank]):
            self._send_early_buckets()
            return
        self._last = mine[-1]
        self._spare.remove(self._total)
        self._watch_if_last(mine[0])

    def collect(self, microbatch: int) -> None:
        """Take the gradients that one backward pass left on the parameters."""
        if microbatch == self._last:
            self.stale = self._watch.finish()
        gradients: _Gradients = []
        for weight in self._weights:
            gradients.append(_dense(weight.grad))
            weight.grad = None
        self.unused = {index for index in self.unused if gradients[index] is None}
        if microbatch == self._last:
            self._last_gradients = gradients
            self._send_early_buckets()
            return
        # A right-hand leaf is added straight into its sibling, and needs no buffer of its own.
        has_sibling = microbatch % 2 == 1 and bool(self._tree.subtrees)
        self._tree.push(
            range(microbatch, microbatch + 1), gradients if has_sibling else self._store(gradients)
        )
        self._watch_if_last(microbatch + 1)

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        """Wrap a backward pass that repeats a microbatch, and must not add to the sum."""
        yield
        for weight in self._weights:
            weight.grad = None

    def send(self, shares: Sequence[range]) -> None:
        """Start the sum with the other workers. `shares` are the microbatches that each has."""
        if self._group.size > 1:
            self._owned = [subtrees_of(microbatches) for microbatches in shares]
            self._send_early_buckets()
            self._send_next()

    def finish(self, unused: Collection[int], stale: Collection[int] = ()) -> list[Tensor]:
        """Set each parameter's `grad` to the sum. On a GPU, the host does not wait for it.

        `unused` are the parameters that got no gradient on any worker. They get None, so that
        optimizers skip them. `stale` are the buckets that any worker sent too soon.
        """
        if self._group.size == 1:
            self._tree.total()
        else:
            self._wait()
            for bucket in sorted(stale):
                self._send(bucket)
                self._wait()
            self._sent, self._last_gradients = 0, None
            self._spare += self._sums()
        for index, (weight, view) in enumerate(zip(self._weights, self._total.views, strict=True)):
            weight.grad = None if index in unused else view
        return [view for index, view in enumerate(self._total.views) if index not in unused]

    def _watch_if_last(self, microbatch: int) -> None:
        if microbatch == self._last:
            self._watch.start(self._send_next)

    def _send_early_buckets(self) -> None:
        while self._sent < len(self._buckets) - 1:
            self._send_next()

    def _send_next(self) -> None:
        self._sent += 1
        self._send(self._sent - 1)

    def _send(self, bucket: int) -> None:
        sums = self._sums()
        if self._last is not None:
            whole = len(self._owned[self._group.rank]) - 1  # the others are its left siblings
            self._add_last_microbatch(bucket, sums[whole:])
            sums = [*sums[:whole], self._total]
        mine = [flat.tensors[bucket] for flat in sums]
        self._group.start_finishing_tree(self._owned, mine, self._total.tensors[bucket])

    @torch.no_grad()  # a hook may be called under create_graph=True
    def _add_last_microbatch(self, bucket: int, siblings: list[GradientBuffer]) -> None:
        indices, held = self._buckets[bucket].offsets, self._last_gradients
        gradients = (held[i] if held else _dense(self._weights[i].grad) for i in indices)
        _copy([self._total.views[index] for index in indices], gradients)
        for sibling in reversed(siblings):
            self._total.tensors[bucket].add_(sibling.tensors[bucket])

    def _wait(self) -> None:
        with self._group.exchanging():
            self._group.background.wait()

    def _sums(self) -> list[GradientBuffer]:
        return [flat for _, flat in self._tree.subtrees if isinstance(flat, GradientBuffer)]

    def _store(self, gradients: _Gradients) -> GradientBuffer:
        # `_total` is popped first, and sums go into the left operand, so it ends up with the root.
        flat = self._spare.pop() if self._spare else self._new_buffer()
        _copy(flat.views, gradients)
        return flat

    def _add(
        self, left: GradientBuffer | _Gradients, right: GradientBuffer | _Gradients
    ) -> GradientBuffer:
        assert isinstance(left, GradientBuffer)
        if isinstance(right, GradientBuffer):
            torch_private.foreach_add_(left.tensors, right.tensors)
            self._spare.append(right)
        elif present := [gradient for gradient in right if gradient is not None]:
            pairs = zip(left.views, right, strict=True)
            torch_private.foreach_add_(
                [view for view, gradient in pairs if gradient is not None], present
            )
        return left


def _dense(gradient: Tensor | None) -> Tensor | None:
    return gradient.to_dense() if gradient is not None and gradient.is_sparse else gradient


def _copy(views: Sequence[Tensor], gradients: Iterable[Tensor | None]) -> None:
    targets, sources = [], []
    for view, gradient in zip(views, gradients, strict=True):
        if gradient is None:
            view.fill_(NO_GRADIENT)
        else:
            targets.append(view)
            sources.append(gradient)
    if sources:
        torch_private.foreach_copy_(targets, sources)


class InPlaceGradients:
    """Replaces GradientSum for one microbatch on one worker, where no gradient need be copied.

    That halves the gradients' memory, and takes 2 to 4% off a short step.
    """

    def __init__(self, weights: Sequence[nn.Parameter]) -> None:
        self._weights = weights
        self.unused: set[int] = set()
        self.stale: set[int] = set()

    def begin(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def overlap(self, shares: Sequence[range]) -> None:
        """There is nobody to exchange with."""

    def collect(self, microbatch: int) -> None:
        """The gradients stay where autograd put them."""

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        """The repeat's gradients replace their equals, as there may be no room for both."""
        self.begin()
        yield

    def send(self, shares: Sequence[range]) -> None:
        """There is nobody to exchange with."""

    def finish(self, unused: Collection[int], stale: Collection[int] = ()) -> list[Tensor]:
        gradients, memories = [], set()
        for weight in self._weights:
            if (gradient := weight.grad) is None:
                continue
            # For GradientSum's bits, a gradient must be aligned and laid out as its weight is.
            # Two gradients may also share memory, which clipping would then scale twice.
            if (
                gradient.is_sparse
                or gradient.storage_offset()
                or gradient.data_ptr() in memories
                or gradient.stride() != weight.stride()
            ):
                weight.grad = gradient = torch.empty_like(weight).copy_(gradient.to_dense())
            memories.add(gradient.data_ptr())
            gradients.append(gradient)
        return gradients


def joint_norm(gradients: Sequence[Tensor]) -> Callable[[], float]:
    """Start on the L2 norm. The result reads it, which is when the host waits for a GPU.

    It is taken tensor by tensor, so that a flat buffer does not change its bits.
    """
    by_dtype: dict[torch.dtype, list[Tensor]] = collections.defaultdict(list)
    for gradient in gradients:
        by_dtype[gradient.dtype].append(gradient)
    norms: list[Tensor] = []
    for dtype, alike in by_dtype.items():
        wider = torch.float32 if dtype.itemsize < 4 else None
        norms += torch_private.foreach_norm(alike, 2, dtype=wider)
    if not norms or norms[0].is_cpu:
        return lambda: math.hypot(*map(Tensor.item, norms))
    stacked = torch.stack(norms)  # so that one copy brings them all
    return lambda: math.hypot(*stacked.tolist())
