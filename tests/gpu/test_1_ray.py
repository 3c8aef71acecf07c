"""The main job: training on Ray's actors, which hold the GPU. All of it stays on loopback."""

import importlib.util
import shutil
from pathlib import Path

import pytest
import yaml

from tests.gpu.machine import GPUS
from tests.gpu.running import assert_exact, assignments, finish, start
from tests.gpu.unet import MORTAL, SHORT, save_digits, with_a_kill
from tests.support.cluster import Cluster, clone
from tests.support.processes import command

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")


@pytest.fixture
def settings():
    save_digits()
    return SHORT | {"data": str(Path("digits.npz").absolute())}  # a job runs in another folder


def test_a_killed_actor(settings):
    """TorchTrainer's worker is killed, Ray replaces it, and the U-Net ends with the same bits."""
    whole, mortal = start(MORTAL, "whole", settings), assignments(with_a_kill(settings))
    output = finish(command("train", MORTAL, *mortal, "--workers", 1, "--run-dir", "broken"))
    assert "Resuming at step" in output
    finish(whole)
    assert_exact("broken", "whole")


def test_a_submitted_job(settings, tmp_path):
    """A job from `ray job submit` is killed, and a second one resumes it to the same bits."""
    whole, run = start(MORTAL, "whole", settings), tmp_path / "broken"
    checkout = clone(tmp_path / "clone")
    shutil.copy(MORTAL, checkout / "train_fns")
    train = ["train", "train_fns/mortal.py", *assignments(with_a_kill(settings)), "--run-dir", run]
    resume = ["resume", run, "kill_in_step=null"]
    with Cluster(2, jobs=True, gpus=min(GPUS, 1)) as cluster:
        killed = cluster.job(checkout, "killed", *train, "--workers", 1, "--max-failures", 0)
        assert killed.wait() == 1, killed.output
        assert cluster.status("killed") == "FAILED"
        output = finish(cluster.job(checkout, "resumed", *resume, "--workers", 1))
        assert cluster.status("resumed") == "SUCCEEDED"
    assert "Resuming at step" in output, killed.output
    finish(whole)
    assert_exact(run, "whole")


def test_a_sweep(settings):
    """The trials of a sweep share the GPU, and each equals a run of its own."""
    rates = [1e-3, 2e-3, 3e-3] if GPUS else [1e-3, 2e-3]  # the last gets a reused actor
    settings |= {"ema_halflife_kimg": [1, 4], "ema_rampup_ratio": None}
    alone = [start("edm", f"alone/{rate}", settings | {"lr": rate}) for rate in rates]
    axes = {"lr": rates, "ema_halflife_kimg": settings["ema_halflife_kimg"]}
    fixed = {key: value for key, value in settings.items() if key not in axes}
    space = {"recipe": "edm", "settings": fixed, "space": axes, "concurrency": len(rates) - 1}
    space["gpus_per_worker"] = 0.5 if GPUS else 0
    Path("space.yaml").write_text(yaml.safe_dump(space))
    output = command("sweep", "space.yaml", "--run-dir", "sweep").succeeds()
    assert f"{space['concurrency']} at a time" in output
    for number, (rate, process) in enumerate(zip(rates, alone, strict=True), 1):
        finish(process)
        assert_exact(f"sweep/trials/{number:04d}", f"alone/{rate}")
