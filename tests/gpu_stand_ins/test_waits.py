"""A phase makes the host wait for its GPU once, also on several workers and when sharded."""

import contextlib
import os
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import unbroken
from tests.gpu_stand_ins.stand_ins import GpuGroup, Waits
from tests.support.processes import gloo_group, run_on_gloo
from unbroken.determinism.numerics import numerics
from unbroken.recipes.setup import Setup
from unbroken.settings.config import resolve
from unbroken.training.state import State
from unbroken.training.step import Stepper

CPU = torch.device("cpu")


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.norm, self.gain = nn.BatchNorm1d(4), nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return self.gain * self.blocks[1](self.norm(self.blocks[0](x)))


class Counted(unbroken.Recipe):
    def datasets(self):
        return torch.randn(60, 4), None

    def build_model(self):
        return Scaled()

    def count_targets(self, batch):
        return len(batch)

    def loss(self, model, batch):
        error = model(batch) - batch
        return {"loss": error.square().mean(), "l1": error.abs().mean()}


class Reading(Counted):
    def loss(self, model, batch):
        return (model(batch) * model(batch).sum().item()).mean()


def waits_in_a_step(recipe, **settings):
    settings |= {"batch_size": 20, "microbatches": 5, "max_grad_norm": 0.1, "buffer_rule": "mean"}
    config = resolve(recipe.Options, {}, settings)
    group = GpuGroup(dist.get_rank(), dist.get_world_size(), CPU)
    with numerics(config.settings, CPU):
        group.connect("node")
        state = State(Setup(recipe, config, CPU), group)
        with contextlib.closing(Stepper(state, group, last_step=3)) as stepper:
            stepper.step()
            with Waits([*state.model.parameters(), *state.model.buffers()]) as waits, waits.reads():
                stepper.step()
    return waits.count


def count_waits():
    for sharding in ("none", "optimizer", "model"):
        for precision in ("fp32", "fp16"):
            found = waits_in_a_step(Counted, sharding=sharding, precision=precision)
            assert found == 1, (sharding, precision, found)
    assert waits_in_a_step(Reading) > 1


@pytest.mark.parametrize("workers", [1, 3])
def test_a_phase_waits_once(workers):
    run_on_gloo(workers, count_waits)


def connect():
    GpuGroup(dist.get_rank(), 2, CPU).connect("node")
    groups = {group.group_desc: group for group in dist.distributed_c10d._world.pg_map}
    assert groups["unbroken_gradients"]._get_sequence_number_for_group() > 0


def test_the_gradients_group_has_communicated_before_any_data_is_loaded():
    run_on_gloo(2, connect)


def wait_for_a_vanished_node():
    group = GpuGroup(dist.get_rank(), 2, CPU)
    group.connect("node")
    if group.rank:
        time.sleep(600)  # with its sockets open
    threading.Timer(0.6, setattr, (group.clock, "is_cut_off", True)).start()
    with pytest.raises(unbroken.UnbrokenError, match="Lost contact"):
        group.gather(None)
    os._exit(0)


def test_the_abort_of_nccl_also_ends_a_wait_for_the_other_hosts():
    with gloo_group(2, wait_for_a_vanished_node) as (survivor, _):
        assert survivor.wait(60) == 0, survivor.output
