"""Audits pass sound runs untouched, name unsound recipes once, and mend a machine's faults."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import unbroken
from tests.support.adversarial import Adversarial
from tests.support.processes import command, gloo_workers, train_on_gloo
from tests.support.recipes import Awkward
from tests.support.runs import AWKWARD, bits, steps, train
from unbroken.determinism.digests import checksums
from unbroken.reports.status import read_status

_OUT_OF_REACH = np.random.default_rng(3)


class Small(unbroken.Recipe):
    """Batches of 8, 8 and 2."""

    defaults = {"max_steps": 7, "batch_size": 8, "microbatches": 2, "log_every_updates": 1}
    layer = nn.Linear

    def datasets(self):
        return TensorDataset(torch.randn(18, 4)), TensorDataset(torch.randn(10, 4))

    def build_model(self):
        return nn.Sequential(self.layer(4, 4), nn.Tanh())

    def loss(self, model, batch):
        return (model(batch[0]) - batch[0]).square().mean()


class Jittered(Dataset):
    def __init__(self, prepare):
        self.generator, self.prepare = np.random.default_rng(3), prepare

    def __len__(self):
        return 18

    def __getitem__(self, index):
        return (torch.tensor(self.prepare(self.generator).normal(index / 18, size=4)).float(),)


class OwnGenerator(Small):
    def datasets(self):
        return Jittered(lambda _: _OUT_OF_REACH), None


class Reseeded(Small):
    def datasets(self):
        return Jittered(unbroken.reseed), None


class NoisyLoss(Small):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(1)

    def loss(self, model, batch):
        return super().loss(model, [batch[0] + torch.randn(4, generator=self.generator)])


class ActNorm(Small):
    class layer(nn.Linear):
        def __init__(self, *sizes):
            super().__init__(*sizes)
            self.register_buffer("has_begun", torch.tensor(False))

        def forward(self, x):
            if self.training and not self.has_begun:
                self.bias.data.copy_(-x.mean(0))
                self.has_begun.fill_(True)
            return super().forward(x)


class ForgetfulActNorm(Small):
    class layer(nn.Linear):
        has_begun = False

        def forward(self, x):
            if not self.has_begun:
                self.bias.data.copy_(-x.mean(0))
                self.has_begun = True
            return super().forward(x)


class Masked(Small):
    class layer(nn.Linear):
        def forward(self, x):
            self.weight.data *= torch.ones(4, 4).tril()  # as PixelCNN does
            return super().forward(x)


class Shrinking(Small):
    class layer(nn.Linear):
        def forward(self, x):
            if self.training:
                self.weight.data *= 0.9  # twice is not once, as with EDM2's forced normalisation
            return super().forward(x)


class ShrinkingLater(Small):
    """The audit that first sees it has no copy of the weights."""

    def loss(self, model, batch):
        if model.training and self.step > 2:
            model[0].weight.data *= 0.9
        return super().loss(model, batch)


class Communicating(Small):
    def loss(self, model, batch):
        if dist.is_initialized():
            dist.all_reduce(batch[0].sum(0))
        return super().loss(model, batch)


class RankInBeforeStep(Small):
    def before_step(self, model):
        model[0].bias.data += dist.get_rank() / 100 * (self.step > 4)


class KeepsItsBest(Small):
    defaults = Small.defaults | {"val_every_updates": 2}
    validations = torch.zeros(())

    def metrics(self, model):
        self.validations = self.validations + 1
        return {}

    def state_dict(self):
        return {"validations": self.validations}

    def load_state_dict(self, state):
        self.validations = state["validations"]


class Tempered(Small):
    """Its loss changes its state, which is exact while there is one microbatch."""

    scale = torch.ones(())

    def loss(self, model, batch):
        loss = super().loss(model, batch) / self.scale
        if model.training:
            self.scale = self.scale.lerp(loss.detach(), 0.1)
        return loss

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state):
        self.scale = state["scale"]


class Annealed(Small):
    class layer(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += self.training
            return super().forward(x) * self.calls

        def get_extra_state(self):
            return self.calls

        def set_extra_state(self, calls):
            self.calls = calls


class OnAGraph(Small):
    def build_model(self):
        model = super().build_model()
        edges = torch.sparse_coo_tensor([[0], [1]], [1.0], (10**6, 10**6), check_invariants=True)
        model.register_buffer("edges", edges)
        return model


class FlipsInMetrics(Small):
    def build_model(self):
        self.trained = super().build_model()
        return self.trained

    def metrics(self, model):
        if dist.is_initialized() and not Path("flipped").exists():
            Path("flipped").touch()
            self.trained[0].bias.data.view(torch.int32)[0] ^= 1 << 20
        return {}


class Stamped(Small):
    def collate(self, examples):
        return [torch.stack([x for (x,) in examples]), np.random.default_rng().random()]


def audits(run="run"):
    return read_status(run).audits


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        (Awkward, {}),
        (Awkward, {"precision": "fp16", "buffer_rule": "mean", "microbatches": 1}),
        (Adversarial, {}),
        (Reseeded, {"loader_workers": 2}),
        (Masked, {}),
        (Shrinking, {"microbatches": 1}),
        (ShrinkingLater, {"microbatches": 1}),
        (ActNorm, {"microbatches": 1}),
        (Tempered, {"microbatches": 1}),
        (Tempered, {"microbatches": 1, "changes": {3: {"lr": 0.1}}}),
        (Annealed, {"microbatches": 1}),
        (OnAGraph, {}),
        (Stamped, {}),
    ],
)
def test_auditing_every_step_of_a_sound_run_changes_no_bit(recipe, settings, capsys):
    train("plain", recipe, audit_every_updates=None, **settings)
    train("run", recipe, audit_every_updates=1, **settings)
    assert bits("run") == bits("plain")
    assert (audits("plain").exact, audits().exact) == (None, True)
    assert "udit" not in capsys.readouterr().out.replace(str(Path.cwd()), "")


@pytest.mark.parametrize("recipe", [Awkward, Adversarial, Masked, KeepsItsBest])
def test_nor_on_several_workers(recipe):
    train("plain", recipe, audit_every_updates=None, microbatches=4)
    train_on_gloo(3, "run", recipe, audit_every_updates=1, microbatches=4)
    assert bits("run") == bits("plain")
    assert (audits().exact, read_status("run").restarts) == (True, 0)


@pytest.mark.parametrize(
    ("recipe", "settings", "tensor", "cause"),
    [
        (OwnGenerator, {}, "the loss", "unbroken.reseed() on it"),
        (OwnGenerator, {"loader_workers": 1, "microbatches": 1}, "the loss", "The data set gives"),
        (NoisyLoss, {}, "the loss", "loss() or a layer"),
        (ActNorm, {}, "0.bias", "as ActNorm changes"),
        (ForgetfulActNorm, {"microbatches": 1}, "0.bias", "as ActNorm changes"),
        (Tempered, {}, "the recipe's state", "Move that to before_step()"),
        (Shrinking, {}, "0.weight", "The forward pass changes"),
        (ShrinkingLater, {}, "0.weight", "The forward pass changes"),
    ],
)
def test_an_unsound_recipe_is_named_once_and_trains_on(recipe, settings, tensor, cause, capsys):
    inexact = recipe in (OwnGenerator, NoisyLoss)  # a generator is refused without it
    if inexact:
        with pytest.raises(unbroken.InputError, match=f"(?s){tensor}.*{re.escape(cause)}"):
            train("refused", recipe, **settings)
    unbroken.train(recipe, settings, run_dir="run", local=True, stop_at=5, inexact=inexact)
    assert train("run", recipe, **settings).status == "finished"
    warnings = capsys.readouterr().err
    assert warnings.count("The run is not exact") == 1
    assert f"differ in {tensor}. " in warnings
    assert cause in warnings
    assert audits().exact is False
    assert read_status("run").restarts == 2  # the second try, and the resume


@pytest.mark.slow
def test_the_verdict_is_shown_and_its_command_finds_the_fault(capsys):
    unbroken.train(OwnGenerator, run_dir="run", local=True, inexact=True)
    advice = capsys.readouterr().err.partition("To find out more: unbroken ")[2].splitlines()[0]
    check = command(*shlex.split(advice))
    assert json.loads(command("status", "run", "--json").succeeds())["exact"] is False
    assert "no: in step 1, two tries differ in the loss" in command("status", "run").succeeds()
    command("report", "run", "--out", "page.html").succeeds()
    assert "The run is not exact: in step 1" in Path("page.html").read_text()
    assert check.wait() == 1
    assert "A private generator" in check.output


@pytest.mark.parametrize(
    ("workers", "microbatches", "val_batch_size"), [(2, 2, 4), (2, 3, 4), (3, 4, 10)]
)
def test_a_collective_in_the_recipe_is_named_and_answered_in_uneven_steps(
    workers, microbatches, val_batch_size
):
    uneven = {
        "microbatches": microbatches,
        "val_extra_steps": [0],
        "val_batch_size": val_batch_size,
    }
    first, *_ = train_on_gloo(workers, "run", Communicating, **uneven)
    assert first.count("the recipe calls a collective") == 1
    assert "finished at 7" in first
    assert audits().exact is False


def test_replicas_that_differ_again_are_the_recipes_fault():
    with gloo_workers(2, "run", RankInBeforeStep, None) as (first, _):
        assert first.wait() != 0
    assert "The run cannot be exact" in first.output
    assert steps("run") == []
    assert "0.bias" in audits().finding
    assert audits().faults == ()


@pytest.mark.parametrize(
    ("workers", "rank", "trouble", "step"),
    [
        (2, 0, "flip@7", 7),  # found before a preview
        (2, 1, "flip@8", 9),  # before an epoch's validation
        (3, 0, "flip@13", 14),
        (4, 2, "flip@2", 2),  # found by an early audit
        (2, 0, "flip@4", 4),  # in an audited step, by the worker with the most microbatches
        (2, 1, "flip@4", 4),
        (2, 0, "glitch@1", 1),
        (2, 1, "glitch@2", 2),
    ],
)
def test_a_machines_fault_is_mended_and_blamed_on_its_worker(
    workers, rank, trouble, step, unbroken_bits
):
    first, *_ = train_on_gloo(workers, "run", AWKWARD, trouble=trouble, trouble_rank=rank)
    assert bits("run") == unbroken_bits
    (fault,) = audits().faults
    assert (list(fault.workers), fault.step, audits().exact) == ([rank], step, True)
    assert f"A machine made a fault: worker {rank} on " in first
    assert f"worker {rank} on " in command("status", "run").succeeds()


def test_a_fault_between_a_validation_and_its_commit_is_not_committed():
    train("plain", FlipsInMetrics)
    train_on_gloo(2, "run", FlipsInMetrics)
    assert bits("run") == bits("plain")
    assert [list(fault.workers) for fault in audits().faults] == [[0]]


def test_a_single_worker_mends_a_fault_in_an_audited_step(unbroken_bits):
    Path("glitch@8").touch()  # not yet
    train("run", stop_at=7, trouble="glitch@8")
    Path("glitch@8").unlink()
    train("run", trouble="glitch@8")  # in the first pass after a resume
    assert bits("run") == unbroken_bits
    assert [fault.step for fault in audits().faults] == [8]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("length", [1, 3, 8])
def test_every_flipped_bit_changes_a_checksum(dtype, length):
    tensor = (torch.rand(length + 1) * 9).to(dtype)[1:]  # not aligned
    before, memory = checksums({"": tensor}), tensor.view(torch.uint8)
    for bit in range(8 * len(memory)):
        memory[bit // 8] ^= 1 << bit % 8
        assert checksums({"": tensor}) != before
        memory[bit // 8] ^= 1 << bit % 8
    assert checksums({"": tensor.clone()}) == before


class Albumented(Dataset):
    def __init__(self, prepare=unbroken.reseed):
        import albumentations as a

        self.prepare = prepare
        flips = a.OneOf([a.HorizontalFlip(), a.VerticalFlip()])
        self.augment = a.Compose([flips, a.GaussNoise(p=0.8), a.RandomBrightnessContrast()])

    def __len__(self):
        return 18

    def __getitem__(self, index):
        image = np.arange(index, index + 4, dtype="float32").reshape(2, 2, 1) / 30
        return (self.prepare(self.augment)(image=image)["image"].flatten(),)


@pytest.mark.parametrize("prepare", [unbroken.reseed, lambda augment: augment])
def test_albumentations_is_exact_with_reseed_and_without(prepare):
    class Recipe(Small):
        def datasets(self):
            return Albumented(prepare), None

    train("plain", Recipe)
    train("run", Recipe, stop_at=3, loader_workers=2)
    train("run", Recipe, loader_workers=0)
    assert (bits("run"), audits().exact) == (bits("plain"), True)
    assert len({Albumented()[0][0].tobytes() for _ in range(20)}) > 10
