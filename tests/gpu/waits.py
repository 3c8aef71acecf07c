"""Counting how often the host really waits for the GPU, as torch reports it."""

import contextlib
import itertools
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import unbroken
from tests.gpu.machine import DEVICE, GPUS
from unbroken.recipes.reference import find_recipe

FIRST, LAST = 6, 12  # the steps before them audit, pick kernels and capture graphs
KERNEL = object()


class NotingKernels(TorchDispatchMode):
    def __init__(self, events):
        super().__init__()
        self._events = events

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        written = tree_leaves((result, args[:1] if operator._schema.is_mutable else ()))
        is_on_device = any(isinstance(t, torch.Tensor) and t.device.type == DEVICE for t in written)
        if is_on_device and not operator.is_view:
            self._events.append(KERNEL)
        return result


@contextlib.contextmanager
def noting_waits():
    """Yields a list, which at the end holds torch's warning for each wait.

    Reads that follow each other count once, since only the first has kernels to wait for.
    """
    waits = []
    with warnings.catch_warnings(record=True, action="always") as events, NotingKernels(events):
        if GPUS:
            torch.cuda.set_sync_debug_mode("warn")
        yield waits
        if GPUS:
            torch.cuda.set_sync_debug_mode("default")
    events = [each for each in events if each is KERNEL or "a synchronizing" in str(each.message)]
    pairs = itertools.pairwise(events)
    waits += [str(then) for first, then in pairs if first is KERNEL and then is not KERNEL]


def assert_one_wait_a_phase(name, settings):
    """Run this in a process of its own."""
    with noting_waits() as deliberate:
        torch.ones((), device=DEVICE).item()
    assert len(deliberate) == min(GPUS, 1)
    watching, noted, phases = contextlib.ExitStack(), [], []

    class Watched(find_recipe(name).load()):
        def lr_factor(self):  # called once in each phase
            if self.step == FIRST and not noted:
                noted.append(watching.enter_context(noting_waits()))
            if FIRST <= self.step < LAST:
                phases.append(self.step)
            elif self.step == LAST:
                watching.close()
            return 1.0

    quiet = {"max_steps": LAST + 1, "drop_last": True, "sample_every_updates": None}
    unbroken.train(Watched, settings | quiet, run_dir="run", local=True)
    (waits,) = noted
    assert len(waits) <= len(phases), waits
