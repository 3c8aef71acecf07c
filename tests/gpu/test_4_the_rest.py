"""The other recipes and commands, and the parts that differ on CUDA."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset, default_collate

import unbroken
from tests.gpu import recipes
from tests.gpu.machine import GPUS
from tests.gpu.running import break_each, finish, start
from tests.gpu.waits import assert_one_wait_a_phase
from tests.support.processes import Process, command, run_on_gloo
from tests.support.runs import file_digests, log
from tests.train_fns.building import SHORT, SMALL, TEXT, save_documents, save_images

WAITING = {
    "edm": ("edm", {"microbatches": 3, "max_grad_norm": 1.0}),
    "fp16": ("edm", {"precision": "fp16"}),
    "reflected": ("reflected", {}),
    "gan": ("gan", {}),
    "sharded": ("edm", {"sharding": "model"}),
    "cuda_graph": ("edm", {"cuda_graph": True, "microbatches": 3}),
}


@pytest.mark.parametrize("case", WAITING)
def test_the_waits(case):
    """The host waits for the GPU once in a phase."""
    name, settings = WAITING[case]
    Process(assert_one_wait_a_phase, name, settings | {"width": 8, "batch_size": 6}).succeeds()


def test_awkward_recipes():
    """BatchNorm, tied weights, skipped steps and augmentation on the GPU resume exactly."""
    recipe = f"{recipes.__file__}:AugmentsOnTheDevice"
    break_each({n: (recipe, {"microbatches": n, "nan_steps": [3, 8]}) for n in (1, 7)})
    assert [row["step"] for row in log("7/whole", "skip")] == [3, 8]


def test_the_built_in_recipes():
    """`reflected`, `imle`, `vae`, `seq`, `flow`, `gan` and `lm` resume exactly, in bf16."""
    save_images("set.npz")
    save_documents("text.jsonl")
    short = SHORT | {"precision": "bf16", "val_batch_size": 8}
    short |= {} if GPUS else {"batch_size": 3, "max_steps": 3}
    settings = {name: short | small for name, small in SMALL.items()}
    settings["lm"] = TEXT | short | {"data": "text.jsonl"}
    break_each({name: (name, settings[name]) for name in ("reflected", "imle", "vae", "lm")})
    settings["seq"]["vae"] = "vae/whole"
    break_each({name: (name, settings[name]) for name in ("seq", "flow", "gan")})


def own_loop(directory, total):
    """As many scripts do, it never makes its GPU the current one."""
    device = torch.device("cuda", dist.get_rank() % GPUS) if GPUS else torch.device("cpu")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1)).to(device)
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters())

    def augment(examples):
        points = default_collate(examples)[0].to(device)
        return points + torch.randn_like(points)

    loader = unbroken.SeekableLoader(TensorDataset(torch.randn(64, 4)), 4, collate_fn=augment)
    with unbroken.Checkpointer(directory, {"model": model, "opt": optimizer}) as checkpoints:
        for _, points in loader.steps(checkpoints.step, total):
            optimizer.zero_grad()
            model(points).square().mean().backward()
            optimizer.step()
        checkpoints.save(total)


def three_own_loops():
    for directory, total in [("whole", 6), ("broken", 3), ("broken", 6)]:
        own_loop(directory, total)


@pytest.mark.parametrize("backend", ["gloo", None], ids=["gloo", "default"])
def test_an_own_loop(backend):
    """An own loop under DDP resumes exactly."""
    if backend is None and GPUS < 2:
        pytest.skip("needs two GPUs")
    run_on_gloo(3 if backend else min(GPUS, 3), three_own_loops, backend=backend)
    whole, broken = (file_digests(run, "checkpoints/step-00000006") for run in ("whole", "broken"))
    assert (broken["model.th"], broken["opt.th"]) == (whole["model.th"], whole["opt.th"])


def test_the_commands():
    """`replay`, `sample`, `eval`, `ema`, `export` and `--init-from` work on a run."""
    settings = {"max_steps": 60, "ema_sigma_rel": [0.05, 0.1], "eval_features": "pixels"}
    settings |= {"eval_samples": 100, "sampler_steps": 4, "width": 16, "blocks": 1}
    finish(start("edm", "run", settings))
    for process in [
        command("replay", "run", "--step", 8),
        command("sample", "run", "--count", 20, "--out", "first.npz"),
        command("sample", "run", "--count", 20, "--out", "second.npz"),
        command("eval", "run", "--count", 100),
        command("ema", "run", "--out", "best.th"),
        command("export", "run", "ema.safetensors"),
        start("edm", "next", settings, "--init-from", "run"),
    ]:
        process.succeeds()
    assert np.array_equal(np.load("first.npz")["images"], np.load("second.npz")["images"])


def test_check():
    """`check` passes the default recipe."""
    assert "keeps the promises" in command("check", "edm", "--steps", 2).succeeds()
