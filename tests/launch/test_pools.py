"""Sampling and scoring are tasks for a launcher's pool, so its form changes no result."""

import contextlib
import shutil
from pathlib import Path

import pytest

from tests.support.processes import command
from tests.support.runs import AWKWARD, train
from unbroken.launch.launcher import launcher_for
from unbroken.launch.options import LaunchOptions

# It draws by a module of its own, and its process dies in the batch that a file names.
RECIPE = """
import os, pathlib, signal, torch, base

class Mine(base.Awkward):
    def sample(self, model, count, labels):
        if count == 1 and pathlib.Path("die").exists():
            pathlib.Path("die").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().sample(model, count, labels)

class Private(base.Awkward):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def sample(self, model, count, labels):
        return torch.rand(count, 1, 2, 3, generator=self.generator)
"""


@pytest.fixture
def mine():
    shutil.copy(AWKWARD, "base.py")
    Path("mine.py").write_text(RECIPE)


def test_a_task_that_runs_out_of_an_iterator_fails_and_does_not_end_the_results_early():
    def start(_device, _report):
        return contextlib.nullcontext(lambda task: next(iter(task)))

    with launcher_for(LaunchOptions(local=True)).pool(start, print, 1) as map_tasks:
        assert list(map_tasks(["a", "b"])) == ["a", "b"]
        with pytest.raises(RuntimeError, match="StopIteration"):
            list(map_tasks(["a", "", "b"]))


@pytest.mark.ray
@pytest.mark.usefixtures("mine", "shared_ray")
def test_workers_draw_the_samples_of_one_process_with_the_kept_code_though_one_dies():
    train("run", "mine.py:Mine", max_steps=2)
    Path("base.py").unlink()
    Path("mine.py").write_text("raise SystemExit")
    arguments = ["sample", "run", "sample_batch_size=2", "--count", 75, "--out"]
    command(*arguments, "here.npz").succeeds()
    Path("die").touch()
    assert "A worker was lost" in command(*arguments, "there.npz", "--workers", 2).succeeds()
    assert Path("here.npz").read_bytes() == Path("there.npz").read_bytes()


@pytest.mark.ray
@pytest.mark.thorough
@pytest.mark.usefixtures("mine", "shared_ray")
def test_workers_that_would_all_draw_the_same_noise_are_refused():
    train(
        "run", "mine.py:Private", max_steps=1, audit_every_updates=None, sample_every_updates=None
    )
    command("sample", "run", "--out", "here.npz").succeeds()
    refused = command("sample", "run", "--out", "there/", "--workers", 2)
    assert (refused.wait(), "other samples for the same seed" in refused.output) == (2, True)
    assert not Path("there").exists()
