"""`cuda_graph=true` gives eager code's bits, or is refused. On a CPU it has no effect."""

import signal
from unittest import mock

import pytest
import torch

from tests.gpu import recipes, unet
from tests.gpu.machine import GPUS
from tests.gpu.running import assert_exact, assignments, finish, start
from tests.support.processes import Process, gloo_group, run_command, start_job, work
from tests.train_fns.building import SHORT, SMALL, TEXT, save_documents, save_images
from unbroken.launch.plan import plan_train
from unbroken.recipes.reference import find_recipe
from unbroken.storage import open_folder

DENOISING = f"{recipes.__file__}:Denoising"
REPLAYED = "A CUDA graph is replayed."

CASES = {
    "tf32": {},
    "bf16": {"precision": "bf16"},
    "fp16": {"precision": "fp16"},
    "microbatches": {"microbatches": 3, "precision": "bf16"},
    "a short last batch": {"examples": 53, "microbatches": 2, "max_steps": 24},
    "buckets": {"buckets": True, "examples": 150, "microbatches": 2, "max_steps": 24},
    "changes": {"changes": {5: {"noise": 0.1}, 10: {"batch_size": 8, "lr": 0.02}}},
    "BatchNorm": {"batch_norm": True, "microbatches": 2},
    "dropout": {"dropout": 0.2, "microbatches": 2},
    "activation checkpointing": {"recomputes": True},
    "dropout that is recomputed": {"recomputes": True, "dropout": 0.2},
    "frequent audits": {"audit_every_updates": 3, "dropout": 0.2, "microbatches": 2},
    "compile": {"compile": True, "precision": "bf16", "dropout": 0.2, "microbatches": 2},
}


def telling_of_replays(function, *arguments):
    """A run that quietly stayed eager would have eager code's bits too."""
    replay = torch.cuda.CUDAGraph.replay

    def tell(graph):
        print(REPLAYED, flush=True)
        return replay(graph)

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", tell):
        function(*arguments)


def start_with_graphs(recipe, run, settings):
    words = ["train", recipe, *assignments(settings), "cuda_graph=true", "--local"]
    return Process(telling_of_replays, run_command, [*words, "--run-dir", run])


def assert_replayed(output):
    assert (output.count(REPLAYED) > 1) == bool(GPUS), output


def compare(recipe, settings):
    eager, graphs = start(recipe, "eager", settings), start_with_graphs(recipe, "graphs", settings)
    assert_replayed(finish(graphs))
    finish(eager)
    assert_exact("graphs", "eager")


def test_a_kill():
    """A U-Net under `cuda_graph` is killed and resumed, and ends with eager code's bits."""
    unet.save_digits()
    eager, mortal = start(unet.MORTAL, "eager", unet.SHORT), unet.with_a_kill(unet.SHORT)
    killed = start_with_graphs(unet.MORTAL, "graphs", mortal)
    assert killed.wait() == -signal.SIGKILL, killed.output
    assert_replayed(killed.output)
    assert_replayed(output := finish(start_with_graphs(unet.MORTAL, "graphs", mortal)))
    assert "Resuming at step" in output
    finish(eager)
    assert_exact("graphs", "eager")


@pytest.mark.parametrize("case", CASES)
def test_each_case(case):
    """`cuda_graph` gives eager code's bits."""
    compare(DENOISING, CASES[case])


@pytest.mark.parametrize("name", SMALL)
def test_each_built_in(name):
    """`cuda_graph` gives a built-in recipe eager code's bits."""
    save_images("set.npz")
    if name == "seq":
        finish(start("vae", "vae", SHORT | SMALL["vae"]))
    settings = {"max_steps": 16, "precision": "bf16"} if GPUS else {"max_steps": 1}
    compare(name, SHORT | SMALL[name] | settings)


def test_the_language_model():
    """`cuda_graph` gives `lm` eager code's bits."""
    save_documents("text.jsonl")
    compare("lm", TEXT | ({"max_steps": 16, "precision": "bf16"} if GPUS else {"max_steps": 1}))


def test_a_gradient_penalty():
    """`cuda_graph` gives a double backward eager code's bits."""
    compare(f"{recipes.__file__}:Penalised", {"max_steps": 12, "audit_every_updates": 10})


def test_two_workers():
    """Two workers that share the GPU under `cuda_graph` equal one eager process."""
    settings = {"microbatches": 4, "batch_norm": True, "dropout": 0.2, "precision": "bf16"}
    eager, given = start(DENOISING, "eager", settings), settings | {"cuda_graph": True}
    plan = plan_train(find_recipe(DENOISING), given, open_folder("graphs"), 2)
    with start_job(plan) as job, gloo_group(2, telling_of_replays, work, job) as workers:
        for worker in workers:
            assert_replayed(worker.succeeds())
    finish(eager)
    assert_exact("graphs", "eager")


@pytest.mark.parametrize(
    "name", ["DrawsWithPython", "DrawsOnTheCpu", "ReadsTheStep", "RebindsATensor"]
)
def test_a_loss_that_would_freeze(name):
    """A loss that a graph would freeze is refused."""
    process = start(f"{recipes.__file__}:{name}", "run", {"cuda_graph": True, "max_steps": 10})
    assert process.wait() == (2 if GPUS else 0), process.output
    assert not GPUS or "cuda_graph" in process.output, process.output
