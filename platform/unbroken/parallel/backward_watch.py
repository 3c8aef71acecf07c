"""Telling, during a backward pass, which buckets of gradients look finished.

Autograd does not say when a gradient is final. Reentrant checkpointing of shared weights adds to
it twice, and so does a second backward() in the loss, and a hook may edit it at any time. So the
watch guesses from earlier passes, and afterwards names the buckets for which it guessed wrong.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unbroken import torch_private
from unbroken.parallel.buckets import Bucket


class _Seal(NamedTuple):
    """A gradient as it was sent."""

    gradient: Tensor | None
    version: int
    arrivals: int


class BackwardWatch:
    def __init__(self, weights: Sequence[Tensor], buckets: Sequence[Bucket]) -> None:
        """`buckets` are those that may be sent early, in their order."""
        self._weights, self._buckets = weights, buckets
        self._bucket_of = {i: n for n, bucket in enumerate(buckets) for i in bucket.offsets}
        # How often autograd adds to each gradient before it is final. Infinity means never known.
        self._expected: dict[int, float] = dict.fromkeys(self._bucket_of, 1)
        self._has_seen_a_pass = False
        self._send: Callable[[], None] | None = None
        self._streams = torch.cuda if weights[0].is_cuda else None
        for index in self._bucket_of:
            # Weakly, as the garbage collector cannot see all of a cycle through a tensor's hooks.
            hook = functools.partial(BackwardWatch._on_arrival, weakref.proxy(self), index)
            handle = weights[index].register_post_accumulate_grad_hook(hook)
            weakref.finalize(self, handle.remove)

    def start(self, send: Callable[[], None]) -> None:
        """Call `send` for each bucket in turn, as soon as it and those before it look finished."""
        self._send, self._sent = send, 0
        self._arrivals = dict.fromkeys(self._expected, 0)
        self._awaited = [sum(self._expected[i] > 0 for i in b.offsets) for b in self._buckets]
        self._seals: dict[int, _Seal] = {}
        self._stream: Any = self._streams and self._streams.current_stream()

    def cancel(self) -> None:
        self._send, self._seals = None, {}

    def finish(self) -> set[int]:
        """After the pass: the buckets in which a gradient changed after it was sent."""
        changed = [i for i, seal in self._seals.items() if _is_broken(seal, self._weights[i].grad)]
        for index, arrivals in self._arrivals.items():
            before = self._expected[index] if self._has_seen_a_pass else 0
            self._expected[index] = max(before, arrivals)
        for index in changed:
            if self._seals[index].arrivals == self._arrivals[index]:  # so it was not by autograd
                self._expected[index] = math.inf
        self._has_seen_a_pass = True
        self.cancel()
        return {self._bucket_of[index] for index in changed}

    def _on_arrival(self, index: int, _weight: Tensor) -> None:
        if not self._send:
            return
        if self._streams and (current := self._streams.current_stream()) != self._stream:
            self._stream.wait_stream(current)  # the recipe ran this layer on a stream of its own
        self._arrivals[index] += 1
        if self._arrivals[index] == self._expected[index]:
            self._awaited[self._bucket_of[index]] -= 1
        while self._sent < len(self._buckets) and not self._awaited[self._sent]:
            with self._streams.stream(self._stream) if self._streams else contextlib.nullcontext():
                self._send()
            for sent in self._buckets[self._sent].offsets:
                self._seals[sent] = _seal(self._weights[sent].grad, self._arrivals[sent])
            self._sent += 1


def _seal(gradient: Tensor | None, arrivals: int) -> _Seal:
    if gradient is None:
        return _Seal(None, 0, arrivals)
    # A write through `.data` or NumPy leaves the version as it is. But a lazy clone marks the
    # memory as copy-on-write, and any write clears that mark. With the clone gone, none copies.
    with contextlib.suppress(RuntimeError):  # it is sparse, or not torch's own memory
        torch_private.lazy_clone(gradient)
    return _Seal(gradient, torch_private.version_of(gradient), arrivals)


def _is_broken(seal: _Seal, gradient: Tensor | None) -> bool:
    if gradient is None or gradient is not seal.gradient:
        return gradient is not seal.gradient
    is_marked = not gradient.is_sparse and torch_private.is_copy_on_write(gradient)
    return not is_marked or torch_private.version_of(gradient) != seal.version
