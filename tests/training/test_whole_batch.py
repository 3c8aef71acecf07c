"""A loss over the whole batch, against one plain batch in plain PyTorch."""

import functools
import math
import os
import signal
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import unbroken
from tests.gpu_stand_ins.stand_ins import Graph, use_graphs
from tests.gpu_stand_ins.test_waits import waits_in_a_step
from tests.support.processes import gloo_workers, run_on_gloo, train_on_gloo
from tests.support.runs import bits, log, part, results, steps, train
from unbroken.cli import app
from unbroken.errors import InputError

DATA = torch.randn(39, 2, 4, generator=torch.Generator().manual_seed(0))
TRAIN, HELD_OUT = DATA[:25], DATA[25:]


class Towers(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.middle, self.last = nn.Sequential(nn.Tanh(), *layers), nn.Linear(4, 3)
        self.log_scale, self.shift = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.ones(4))
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, pairs):
        pairs = pairs.to(self.shift.dtype) - self.centre
        return tuple(self.middle(block(pairs[:, n])) for n, block in enumerate(self.blocks))


def contrast(model, left, right, is_positive):
    """It has weights of its own, and shares a block with the encoder."""
    left = model.last(model.blocks[0](left + model.shift))
    logits = model.log_scale.exp() * left @ model.last(right).T
    logits = logits + is_positive * torch.linspace(0, 1, len(left))  # the order matters
    return functional.cross_entropy(logits, torch.arange(len(left)))


def plain_loss(model, pairs):
    return contrast(model, *model(pairs), pairs[:, 0, 0] > 0)


class Clip(unbroken.Recipe):
    defaults = {"max_steps": 6, "batch_size": 10, "microbatches": 3, "lr": 0.1, "shuffle": False}
    defaults |= {"log_every_updates": 1, "val_every_updates": 3}

    def datasets(self):
        return TRAIN, HELD_OUT

    def build_model(self):
        torch.manual_seed(0)
        return Towers()

    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), self.settings.lr)  # Adam would hide a factor

    def encode_microbatch(self, model, batch):
        return *model(batch), batch[:, 0, 0] > 0

    def whole_batch_loss(self, model, encoded):
        return {"loss": contrast(model, *encoded), "rows": len(encoded[0])}


def assert_trained_plainly(run, batches, tolerance=1e-5):
    model = Clip().build_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch, row in zip(batches * 2, log(run, "train"), strict=True):
        optimizer.zero_grad()
        (loss := plain_loss(model, batch)).backward()
        optimizer.step()
        assert row["train_loss"] == pytest.approx(loss.item(), abs=tolerance)
        assert row["train_rows"] == len(batch)
    torch.testing.assert_close(part(run, "model"), model.state_dict(), rtol=0, atol=tolerance)
    wanted = sum(len(batch) * plain_loss(model, batch).item() for batch in HELD_OUT.split(10)) / 14
    assert log(run, "validation")[-1]["val_loss"] == pytest.approx(wanted, abs=tolerance)


@pytest.mark.parametrize("microbatches", [1, 2, 3, 10])
def test_it_trains_and_validates_as_one_plain_batch_does(microbatches):
    train("run", Clip, microbatches=microbatches)
    assert_trained_plainly("run", TRAIN.split(10))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_in_mixed_precision(precision):
    class Damped(Clip):  # so that fp16 skips no step
        def whole_batch_loss(self, model, encoded):
            losses = super().whole_batch_loss(model, encoded)
            losses["loss"].register_hook(lambda g: g / 64) if model.training else None
            return losses

    train("run", Damped, precision=precision, lr=6.4)
    assert_trained_plainly("run", TRAIN.split(10), tolerance=0.03)


class Damaged(torch.utils.data.Dataset):
    """All of the first microbatch, and all but one microbatch of the last batch."""

    LOST = (0, 1, 2, 3, 15, 23, 24)

    def __len__(self):
        return len(TRAIN)

    def __getitem__(self, index):
        if index in self.LOST:
            raise unbroken.DamagedExampleError("it is torn")
        return TRAIN[index].clone()


class WithGaps(Clip):
    defaults = Clip.defaults | {"skip_damaged": True}

    def datasets(self):
        return Damaged(), HELD_OUT


def test_damaged_examples_are_left_out_of_the_batch():
    train("run", WithGaps)
    batches = torch.arange(25).split(10)
    kept = [TRAIN[[n for n in batch.tolist() if n not in Damaged.LOST]] for batch in batches]
    assert_trained_plainly("run", kept)


class WithoutBuffers(Clip):
    """So that each worker keeps the activations of one microbatch, except in audits."""

    def build_model(self):
        model = Towers(nn.Dropout(0.3))
        model.register_buffer("centre", model.centre, persistent=False)
        return model

    def encode_microbatch(self, model, batch):
        left, *others = super().encode_microbatch(model, batch)
        if left.requires_grad:
            left.register_hook(lambda gradient: gradient * torch.rand_like(gradient))
        return left, *others


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_keeping_a_microbatch_spares_its_second_pass_and_changes_no_bit(precision):
    calls = []

    class Counting(WithoutBuffers):
        def encode_microbatch(self, model, batch):
            calls.extend([len(batch)] if model.training and self.step == 4 else [])
            return super().encode_microbatch(model, batch)

    train("kept", Counting, precision=precision, audit_every_updates=None)
    assert len(calls) == 5
    train("audited", Counting, precision=precision, audit_every_updates=1)
    assert bits("kept") == bits("audited")


def test_both_passes_draw_alike_and_only_one_microbatch_holds_activations():
    calls, alive = [], weakref.WeakSet()

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            alive.add(self)

    class Watched(Clip):
        def encode_microbatch(self, model, batch):
            batch += torch.randn_like(batch)  # in place
            if model.training and self.step == 4:
                assert not alive
                calls.append(batch.sum().item())
            with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
                return super().encode_microbatch(model, batch)

        def datasets(self):
            return list(TRAIN), None

    train("three", Watched)
    assert len(set(calls)) == 3
    assert calls == calls[:3] * 2
    calls.clear()
    train("one", Watched, microbatches=1)
    assert len(calls) == 1


class Restless(WithGaps):
    """All that a second pass, a resume or another worker could get wrong."""

    uses_ema_teacher = True
    defaults = WithGaps.defaults | {"microbatches": 4, "audit_every_updates": 2, "ema_rate": 0.7}

    def build_model(self):
        return Towers(nn.Dropout(0.3), nn.Unflatten(1, (2, 2)), nn.BatchNorm1d(2), nn.Flatten())

    def encode_microbatch(self, model, batch):
        taught, _ = self.ema_teacher().train(model.training)(batch)
        return *super().encode_microbatch(model, batch), taught

    def whole_batch_loss(self, model, encoded):
        left, right, is_positive, taught = encoded
        left += torch.randn_like(left) + self.ema_teacher().blocks[1](taught)
        loss = contrast(model, left, right, is_positive)
        if model.training:
            model.centre.lerp_(right.detach().mean(0), 0.5)
        return loss


@pytest.mark.parametrize("rule", ["first", "mean"])
def test_buffers_move_once_in_a_step(rule):
    class Counting(Clip):
        def build_model(self):
            return Towers(nn.BatchNorm1d(4))

        def whole_batch_loss(self, model, encoded):
            model.centre += model.training
            return super().whole_batch_loss(model, encoded)

    train("run", Counting, microbatches=2, buffer_rule=rule)
    state = part("run", "model")
    assert state["middle.1.num_batches_tracked"] == 2 * 6  # both towers call it
    assert state["centre"].tolist() == [6] * 4


@pytest.mark.parametrize(
    ("sharding", "workers"),
    [("optimizer", (4, 2)), pytest.param("model", (3, 4), marks=pytest.mark.thorough)],
)
def test_the_bits_are_the_same_on_any_number_of_workers(sharding, workers):
    recipe, alone = f"{__file__}:Restless", "none" if sharding == "optimizer" else sharding
    train("whole", recipe, sharding=alone)
    for size, stop in zip(workers, (3, 5), strict=True):
        train_on_gloo(size, "broken", recipe, stop_at=stop, sharding=sharding)
    train("broken", recipe, sharding=alone)
    assert results("broken") == results("whole")


class Wide(WithoutBuffers):
    """Its gradients leave in several buckets, some of them before the loss's own are added."""

    defaults = Clip.defaults | {"microbatches": 2, "audit_every_updates": None, "lr": 1e-3}

    def build_model(self):
        model = super().build_model()
        model.last = nn.Linear(4, 2**20)
        return model


@pytest.mark.thorough
def test_the_weights_of_the_loss_count_once_where_the_exchange_overlaps():
    settings = {"max_steps": 5, "batch_size": 4}
    train("one", f"{__file__}:Wide", **settings)
    train_on_gloo(2, "two", f"{__file__}:Wide", **settings)
    assert results("two") == results("one")


class Dying(WithoutBuffers):
    """Its steps are half done once before_step has run, and it has a single tensor of rows."""

    def before_step(self, model):
        model.log_scale.data.clamp_(max=0.4)

    def encode_microbatch(self, model, batch):
        if dist.is_initialized() and dist.get_rank() == 1 and self.step == 4:
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.stack(model(batch), 1).transpose(1, 2)

    def whole_batch_loss(self, model, encoded):
        return contrast(model, *encoded.unbind(2), 0)


@pytest.mark.thorough
def test_a_survivor_finishes_the_step_in_whose_first_pass_a_worker_is_lost():
    recipe = f"{__file__}:Dying"
    train("whole", recipe)
    with gloo_workers(2, "broken", recipe, None) as workers:
        assert all(worker.wait() for worker in workers)
    assert steps("broken")[-1] == 5
    train("broken", recipe)
    assert results("broken") == results("whole")


class InBfloat16(Clip):
    def build_model(self):
        return super().build_model().bfloat16()

    def encode_microbatch(self, model, batch):
        return [*checkpoint(model, batch, use_reentrant=False), batch[:, 0, 0] > 0]


@pytest.mark.thorough
def test_split_weights_in_16_bits_with_activation_checkpointing():
    train("one", f"{__file__}:InBfloat16", sharding="model")
    train_on_gloo(2, "two", f"{__file__}:InBfloat16", sharding="model")
    assert results("two") == results("one")


def test_split_weights_get_the_gradients_of_both_halves():
    train("run", Clip, sharding="model")
    model = unbroken.load_model("run", weights="raw").model
    train("plain", Clip)
    torch.testing.assert_close(model.state_dict(), part("plain", "model"))


def test_a_phase_may_take_it_and_only_the_second_half_need_train():
    class InPhases(Clip):
        def build_phases(self, model):
            return {
                "whole": unbroken.Phase(self.loss, torch.optim.SGD(model.last.parameters(), 0.1)),
                "own": unbroken.Phase(
                    lambda model, batch: model(batch)[0].square().mean(),
                    torch.optim.SGD(model.blocks.parameters(), 0.1),
                ),
            }

        def build_model(self):
            model = super().build_model()
            model.shift.requires_grad = model.log_scale.requires_grad = False
            return model

    for count in (1, 3):
        train(f"run{count}", InPhases, microbatches=count)
    torch.testing.assert_close(part("run3", "model"), part("run1", "model"))
    three, one = (log(run, "validation")[-1]["val_loss"] for run in ("run3", "run1"))
    assert three == pytest.approx(one)


def test_eval_and_replay_give_what_the_run_has_logged(capsys):
    train("run", Restless)
    final = log("run", "validation")[-1]["val_loss"]
    assert repr(final) in repr(unbroken.evaluate("run", weights="raw"))
    app(["replay", "run", "--step", "5", "--anomaly"], standalone_mode=False)
    assert "The logged values match bit for bit" in capsys.readouterr().out


class Failing(Clip):
    class Options(unbroken.Options):
        half: str

    def encode_microbatch(self, model, batch):
        is_bad = self.options.half == "first" and self.step == 1 and batch[0].equal(TRAIN[14])
        return super().encode_microbatch(model, (-batch.abs()).log() if is_bad else batch)

    def whole_batch_loss(self, model, encoded):
        loss = contrast(model, *encoded)
        return (-loss).log() if self.options.half == "second" and self.step == 1 else loss


@pytest.mark.parametrize(
    ("half", "blamed"), [("first", "In microbatch 1:"), ("second", "all rows are finite")]
)
def test_replay_finds_the_half_that_makes_a_nan(capsys, half, blamed):
    train("run", Failing, max_steps=3, half=half)
    assert all(weight.isfinite().all() for weight in part("run", "model").values())
    app(["replay", "run", "--step", "2", "--anomaly"], standalone_mode=False)
    shown = capsys.readouterr().out
    assert blamed in shown
    assert "log made a NaN" in shown


def test_a_cuda_graph_replays_both_passes(monkeypatch):
    use_graphs(monkeypatch.setattr)
    replay, replays = Graph.replay, []
    monkeypatch.setattr(Graph, "replay", lambda graph: replays.append(replay(graph)))
    for graphs in (False, True):
        train(f"run-{graphs}", Clip, microbatches=2, drop_last=True, cuda_graph=graphs)
    assert len(replays) >= 2 * 2 * 4
    assert bits("run-True") == bits("run-False")


@pytest.mark.thorough
def test_it_compiles(monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    train("run", Clip, compile=True, microbatches=2)
    assert_trained_plainly("run", TRAIN.split(10))


class Long(Clip):
    def datasets(self):
        return torch.randn(60, 2, 4), None


def count_waits():
    for sharding in ("none", "model"):
        assert waits_in_a_step(Long, sharding=sharding, precision="fp16") == 1


@pytest.mark.thorough
def test_the_host_waits_for_its_gpu_once():
    run_on_gloo(2, count_waits)


class Talking(Clip):
    def encode_microbatch(self, model, batch):
        if model.training:
            dist.all_reduce(batch.sum())
        return super().encode_microbatch(model, batch)


@pytest.mark.thorough
def test_a_collective_in_the_encoder_is_answered_in_both_passes():
    train_on_gloo(2, "run", f"{__file__}:Talking")
    assert_trained_plainly("run", TRAIN.split(10))


def encoding(function):
    return {"encode_microbatch": lambda self, model, batch: function(*model(batch))}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"whole_batch_loss": None}, "needs both"),
        ({"loss": plain_loss, **encoding(max)}, "Remove one"),
        ({"count_targets": lambda self, batch: 1}, "count_targets = None"),
        (encoding(lambda a, b: {"a": a}), "not a dict"),
        (encoding(lambda a, b: torch.cat([a, b])), "a row for each example, here 4"),
        (encoding(lambda a, b: (a, b, a.sum())), "a row for each example"),
        (encoding(lambda a, b: a[:, : len(a)]), "cannot be joined"),
        (encoding(lambda a, b: (a - a.mean(0), b, a[:, 0] > 9)), "Move what uses other examples"),
        (encoding(lambda a, b: (a + math.sin(os.urandom(1)[0]), b, a[:, 0] > 9)), "second pass"),
    ],
)
def test_misuse_is_refused(members, message):
    with pytest.raises(InputError, match=message):
        train("run", type("Misused", (Clip,), members))


def test_in_batch_negatives_in_a_plain_loss_are_sent_to_the_hooks():
    class Cut(Clip):
        def loss(self, model, batch):
            return plain_loss(model, batch)

    with pytest.raises(InputError, match=r"encode_microbatch\(model, batch\) and whole_batch_loss"):
        train("run", Cut)


@pytest.mark.thorough
@pytest.mark.usefixtures("without_ray")
def test_a_sweep_over_the_cut_validates_whole_batches():
    unbroken.sweep({"recipe": Clip, "space": {"microbatches": [1, 5]}}, run_dir="sweep")
    assert_trained_plainly("sweep/trials/0002", TRAIN.split(10))


@pytest.mark.thorough
def test_the_example_passes_the_check():
    unbroken.check(Path(__file__).parents[2] / "examples/clip.py", {"batch_size": 12}, steps=2)
