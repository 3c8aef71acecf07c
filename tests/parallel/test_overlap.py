"""Buckets leave during the last backward pass, whatever it does, and no bit changes."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import unbroken
from tests.parallel.test_gradients import CPU, exchange
from tests.support.adversarial import Adversarial
from tests.support.processes import gloo_workers, run_on_gloo, train_on_gloo
from tests.support.recipes import Awkward
from tests.support.runs import bits, steps, train
from unbroken.determinism.microbatches import share
from unbroken.parallel import buckets
from unbroken.parallel.gradients import GradientSum
from unbroken.parallel.group import WorkerGroup

LAYERS = 4


def give_each_weight_a_bucket():
    if dist.is_initialized():  # so this is a worker's process, and not pytest's
        buckets.BUCKET_BYTES = 1


def chain(layers, x):
    for layer in layers:
        x = layer(x).tanh()
    return x


def plain(model, x):
    return chain(model, x).sum()


def shared_under_reentrant_checkpoints(model, x):
    for _ in range(2):
        x = checkpoint(chain, model, x.requires_grad_(), use_reentrant=True)
    return x.sum()


def with_an_inner_backward(model, x):
    plain(model, 2 * x).backward()
    return plain(model, x)


def without_the_last_layer(model, x):
    return plain(model[:-1], x)


def edited_late(edit):
    def loss(model, x):
        hidden = model[0](x)
        hidden.register_hook(lambda _: edit(model[-1].weight) and None)
        return plain(model[1:], hidden)

    return loss


ODD_LOSSES = {
    "reentrant": shared_under_reentrant_checkpoints,
    "inner": with_an_inner_backward,
    "in place": edited_late(lambda weight: weight.grad.mul_(3).ndim),
    "through data": edited_late(lambda weight: weight.grad.data.mul_(3).ndim),
    "through numpy": edited_late(lambda weight: weight.grad.numpy().fill(3)),
    "replaced": edited_late(lambda weight: setattr(weight, "grad", weight.grad * 3)),
    "dropped": edited_late(lambda weight: setattr(weight, "grad", None)),
}


class Steps:
    """Sums the gradients of a small model, and notes when each bucket leaves."""

    def __init__(self, group):
        torch.manual_seed(0)
        self.model = nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(LAYERS)))
        self.group, self.total = group, GradientSum(list(self.model.parameters()), group)
        start = type(group).start_finishing_tree

        def note(*arguments):
            self.sent.append("early" if self.model[0].weight.grad is None and self.runs else "late")
            start(group, *arguments)

        group.start_finishing_tree = note

    def take(self, losses):
        """A loss for each microbatch, or None for one without targets. Returns the sum's bytes."""
        shares = [share(len(losses), rank, self.group.size) for rank in range(self.group.size)]
        self.sent, self.runs = [], False
        self.total.begin()
        self.total.overlap(shares)
        for number in shares[self.group.rank]:
            torch.manual_seed(number)
            self.runs = True
            if losses[number]:
                (losses[number](self.model, torch.randn(2, 3)) * 7.0**number).backward()
            self.runs = False
            self.total.collect(number)
        exchange(self.total, self.group, shares)
        gradients = (weight.grad for weight in self.model.parameters())
        return [None if each is None else each.numpy().tobytes() for each in gradients]


def together_and_alone(has_gpus):
    give_each_weight_a_bucket()
    group = WorkerGroup(dist.get_rank(), dist.get_world_size(), CPU)
    group.has_gpus = has_gpus
    group.connect("node")
    return Steps(group), Steps(WorkerGroup(0, 1, CPU))


def change_gradients_after_they_left(has_gpus):
    for name, odd in ODD_LOSSES.items():
        ours, alone = together_and_alone(has_gpus)
        # Only the last worker is surprised. Its microbatches are 7 to 9, or 5 to 9.
        for losses, is_resent in [
            ([plain] * 10, False),
            ([plain] * 9 + [odd], True),
            ([plain] * 9 + [odd], False),
        ]:
            assert ours.take(losses) == alone.take(losses), name
            assert (len(ours.sent) > LAYERS) == is_resent, name
            if odd not in losses:
                assert ours.sent == ["early"] * (LAYERS - 1) + ["late"]
    ours, alone = together_and_alone(has_gpus)
    for count in (1, 2, 3, 4, 5, 6, 7, 8, 12):
        kinds = [without_the_last_layer, plain, None, with_an_inner_backward]
        losses = [kinds[0 if count < 4 else (count + n) % len(kinds)] for n in range(count)]
        assert ours.take(losses) == alone.take(losses), count


@pytest.mark.parametrize(("workers", "has_gpus"), [(2, False), (3, False), (3, True)])
def test_a_gradient_that_changes_after_it_left_is_sent_again_only_once(workers, has_gpus):
    run_on_gloo(workers, change_gradients_after_they_left, has_gpus)


def leave_a_weight_unused():
    ours, alone = together_and_alone(has_gpus=False)
    for _ in range(2):
        assert ours.take([without_the_last_layer] * 2) == alone.take([without_the_last_layer] * 2)
    assert ours.sent == ["early"] * (LAYERS - 1) + ["late"]
    assert ours.take([plain] * 2) == alone.take([plain] * 2)


def test_a_weight_that_is_never_used_holds_up_no_bucket():
    run_on_gloo(2, leave_a_weight_unused)


def call_a_collective_between_buckets():
    def communicating(model, x):
        def reduce(_):
            dist.all_reduce(ones := torch.ones(5))
            assert ones.tolist() == [2] * 5

        hidden = model[0](x)
        hidden.register_hook(reduce)
        # Worker 1 waits for the last layer's gradient, so none of its buckets has left by then.
        return plain(model[1 : LAYERS - dist.get_rank()], hidden)

    ours, alone = together_and_alone(has_gpus=False)
    before = ours.group.recipes_collectives()
    assert ours.take([communicating] * 2) == alone.take([plain_after_a_linear(n) for n in (0, 1)])
    assert ours.group.recipes_collectives() == before + 1


def plain_after_a_linear(left_out):
    return lambda model, x: plain(model[1 : LAYERS - left_out], model[0](x))


def test_a_collective_in_the_backward_pass_is_not_mistaken_for_a_bucket():
    run_on_gloo(2, call_a_collective_between_buckets)


class AdversarialInBuckets(Adversarial):
    def build_model(self):
        give_each_weight_a_bucket()
        return super().build_model()


def test_phases_dtypes_buffers_and_microbatches_without_targets():
    train("alone", AdversarialInBuckets, audit_every_updates=3)
    for workers, stop_at in [(3, 4), (4, None)]:
        train_on_gloo(workers, "run", AdversarialInBuckets, stop_at, audit_every_updates=3)
    assert bits("run") == bits("alone")


class DiesBetweenBuckets(Awkward):
    def build_model(self):
        give_each_weight_a_bucket()
        self._passes = 0
        model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(LAYERS)))
        model[1].weight.register_hook(self._die_in_the_last_pass)
        return model

    def loss(self, model, batch):
        return (model(batch["x"]) - batch["x"]).square().mean()

    def _die_in_the_last_pass(self, _):
        self._passes += self.step == 4
        if dist.is_initialized() and dist.get_rank() == 1 and self._passes == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    sample = unbroken.Recipe.sample
    defaults = Awkward.defaults | {"sample_every_updates": None, "val_every_updates": None}


def test_a_survivor_finishes_the_step_in_which_a_worker_died_between_buckets():
    with gloo_workers(3, "run", DiesBetweenBuckets) as group:
        assert sorted(process.wait() for process in group)[0] == -signal.SIGKILL
    assert steps("run")[-1] == 5
    for run in ("run", "unbroken"):
        train(run, DiesBetweenBuckets)
    assert bits("run")["checkpoint"] == bits("unbroken")["checkpoint"]
