"""Steps on fake tensors, which have a device of their own and no values.

The device is `meta`, since a fake `cuda` needs a CUDA build of torch.
"""

import contextlib
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import unbroken
from tests.support.adversarial import Adversarial
from tests.support.cases import cases
from tests.support.recipes import Awkward
from tests.support.runs import train
from tests.train_fns.building import SHORT, SMALL, TEXT, save_documents, save_images
from unbroken.evaluation.evaluator import Evaluator
from unbroken.launch.plan import plan_train
from unbroken.parallel.group import WorkerGroup
from unbroken.recipes.meta_init import MetaInit
from unbroken.recipes.reference import find_recipe
from unbroken.recipes.setup import Setup
from unbroken.training.state import State
from unbroken.training.step import Stepper

DEVICE = torch.device("meta")
aten = torch.ops.aten


class LikeCuda(TorchDispatchMode):
    """Refuses to mix devices as CUDA does, and counts host syncs. A read gives ones.

    Reads that follow each other count once, since only the first has kernels to wait for.
    """

    def __init__(self):
        super().__init__()
        self.syncs = 0
        self._is_busy = False

    def _sync(self):
        self.syncs += self._is_busy
        self._is_busy = False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, operator.overloadpacket
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if kind is aten._to_copy and kwargs.get("device", args[0].device) != args[0].device:
            if not kwargs.get("non_blocking"):
                self._sync()
            if args[0].is_meta:
                return torch.ones(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        if not any(tensor.is_meta for tensor in tensors):
            return operator(*args, **kwargs)
        if kind in (aten._local_scalar_dense, aten.equal):
            self._sync()
            return kind is aten.equal or torch.ones((), dtype=args[0].dtype).item()
        if kind is aten.nonzero:
            self._sync()
            return torch.empty(1, args[0].ndim, dtype=torch.long, device=DEVICE)
        if any(tensor.is_cpu and tensor.ndim for tensor in tensors):
            if not (kind is aten.copy_ or (kind is aten.index and args[0].is_meta)):
                raise RuntimeError(f"{operator} got tensors on two devices")
            self._sync()
        self._is_busy |= not operator.is_view
        return operator(*args, **kwargs)


@pytest.fixture(autouse=True)
def _what_meta_lacks(monkeypatch):
    monkeypatch.setattr(
        sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_, **__: None
    )
    # Here a tensor on that device is not one that waits for its values.
    monkeypatch.setattr(MetaInit, "initialized", lambda _, model, blocks: [model])
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda _, **options: autocast("cpu", **options))


def syncs_of_a_step(recipe, **settings):
    """Those of the second step. It also validates and previews, which must not mix devices."""
    plan = plan_train(find_recipe(recipe), settings, None, None)
    with LikeCuda() as mode:
        setup, group = Setup(plan.recipe.load(), plan.config, DEVICE), WorkerGroup.single(DEVICE)
        group.has_gpus = True
        state = State(setup, group)
        with contextlib.closing(Stepper(state, group, last_step=2)) as stepper:
            for _ in range(2):
                mode.syncs = 0
                result = stepper.step()
        syncs = mode.syncs
        evaluator = Evaluator(setup)
        scores = evaluator.evaluate(state.weight_sets(), full=True)
        assert ("val_loss" if recipe == "lm" else "val_loss_ema") in scores
        evaluator.preview(state.weight_sets())
    assert not result.skipped
    return syncs


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")  # seq loads its VAE
@pytest.mark.parametrize("microbatches", cases([1, 3], quick=[1]))
@pytest.mark.parametrize("name", SMALL)
def test_a_built_in_mixes_no_devices_and_syncs_once_a_phase(name, microbatches):
    save_images("set.npz")
    if name == "seq":
        train("vae", "vae", **SHORT, **SMALL["vae"])
    settings = SHORT | SMALL[name] | {"microbatches": microbatches, "drop_last": True}
    phases = 2 if name == "gan" else 1  # R1 is not due in the second step
    assert syncs_of_a_step(name, **settings) == phases


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_the_language_model_mixes_no_devices_and_syncs_once(optimizer):
    save_documents("text.jsonl")
    small = {"optimizer": optimizer, "blocks": 1, "sample_tokens": 2, "val_batch_size": 200}
    assert syncs_of_a_step("lm", **TEXT | small) == 1


def test_buffers_clipping_and_several_emas_add_no_sync():
    class OnDevice(Awkward):
        before_step = unbroken.Recipe.before_step

        def loss(self, model, batch):
            return model(batch["x"], rare=False).square().mean()

    assert syncs_of_a_step(OnDevice, max_grad_norm=0.1, drop_last=True) == 1


def test_targets_master_weights_and_averaged_buffers_add_no_sync():
    class OnDevice(Adversarial):
        before_step = unbroken.Recipe.before_step

        def loss(self, model, batch):
            return {"loss": model(batch["x"], rare=False).square().mean()}

    assert syncs_of_a_step(OnDevice, drop_last=True) == 3  # one for each phase


@pytest.mark.parametrize("mistake", ["mixes", "syncs"])
def test_the_fake_device_notices_mistakes(mistake):
    class Mistaken(Awkward):
        def loss(self, model, batch):
            noise = torch.randn(6) if mistake == "mixes" else batch["x"].std().item()
            return model(batch["x"] + noise, rare=False).mean()

    if mistake == "mixes":
        with pytest.raises(RuntimeError, match="two devices"):
            syncs_of_a_step(Mistaken)
    else:
        assert syncs_of_a_step(Mistaken, microbatches=2, drop_last=True) == 3
