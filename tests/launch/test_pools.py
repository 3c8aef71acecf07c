"""Sampling and scoring are tasks for a launcher's pool, so its form changes no result."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest

from tests.settings.test_secrets import GATED, KEY, TOKEN, WORDS, noted
from tests.support.processes import command
from tests.support.runs import AWKWARD, log, train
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

    def images(self, batch):
        return batch["x"].sigmoid().view(-1, 1, 2, 3)

class Counting(base.Awkward):
    seen = 0

    def loss(self, model, batch):
        self.seen += 0 if model.training else len(batch["x"])
        return super().loss(model, batch)

    def metrics(self, model):
        seen, self.seen = self.seen, 0
        return {"seen": seen}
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
    refused = command("eval", "run", "--count", 8, "--workers", 2)
    assert (refused.wait(), "other samples for the same seed" in refused.output) == (2, True)


def scored(run, *arguments):
    """In a copy of the run, which so has no kept scores."""
    shutil.rmtree("copy", ignore_errors=True)
    output = command("eval", shutil.copytree(run, "copy"), *arguments, "--json").succeeds()
    return json.loads(output[output.rindex('{\n "run"') :]), output


@pytest.mark.ray
@pytest.mark.usefixtures("shared_ray")
def test_workers_give_the_scores_of_one_process_and_of_a_validation():
    small = {"width": 16, "sampler_steps": 2, "sample_batch_size": 7, "val_batch_size": 20}
    scoring = {"eval_features": "pixels", "eval_samples": 50, "sample_every_updates": None}
    train("run", "edm", max_steps=3, warmup_steps=0, **small, **scoring)
    arguments = ["guidance=[0.5,9]", "--weights", "all"]
    here, _ = scored("run", *arguments)
    assert scored("run", *arguments, "--workers", 2)[0] == here
    assert len({str(scores) for scores in here["scores"].values()}) == 4
    assert here["scores"]["raw guidance=0.5"].items() <= log("run", "validation")[-1].items()


@pytest.mark.ray
@pytest.mark.thorough
@pytest.mark.usefixtures("mine", "shared_ray")
def test_metrics_see_every_batch_of_the_losses_and_a_warning_comes_once():
    train("run", "mine.py:Counting", max_steps=1, audit_every_updates=None)
    (here, _), (there, output) = scored("run"), scored("run", "--workers", 2)
    assert there == here
    assert here["scores"]["ema"]["val_seen"] > 11
    assert output.count("Only the losses are reported") == 1


@pytest.mark.ray
@pytest.mark.thorough
@pytest.mark.usefixtures("shared_ray")
@pytest.mark.parametrize("words", [["sample", "run", "--out", "x.png"], ["eval", "run"]])
def test_a_clusters_workers_get_the_secrets_of_this_environment(words, monkeypatch):
    command("train", GATED, *WORDS, "--local", "--run-dir", "run").succeeds()
    noted()
    monkeypatch.setenv("STORE__KEYS__0", KEY)
    refused = command(*words, "--workers", 1)
    assert (refused.wait(), "GATE_TOKEN" in refused.output) == (2, True)
    monkeypatch.setenv("GATE_TOKEN", TOKEN)
    command(*words, "--workers", 1).succeeds()
    assert {*map(tuple, noted())} == {(TOKEN, KEY)}
