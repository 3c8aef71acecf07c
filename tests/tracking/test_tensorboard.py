"""What the real TensorBoard serves of a run."""

import contextlib
import json
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pytest

from tests.support.buckets import free_port
from tests.support.processes import command, reached, wait_for
from tests.support.runs import AWKWARD, log, train
from unbroken.run.log_reader import read_logged_step
from unbroken.storage import open_folder

pytestmark = pytest.mark.slow


@pytest.fixture
def tensorboard():
    """Starts a server for `runs`, and returns a function that asks one of its plugins."""
    port = free_port()

    def ask(route, body=None):
        url = f"http://127.0.0.1:{port}/data/plugin/{route}"
        data, kind = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        with contextlib.suppress(OSError):  # it is still starting, or has not read that run yet
            return json.load(urllib.request.urlopen(urllib.request.Request(url, data, kind)))

    Path("runs").mkdir()
    flags = ["--logdir=runs", "--host=127.0.0.1", f"--port={port}", "--reload_interval=1"]
    with subprocess.Popen([sys.executable, "-m", "tensorboard.main", *flags]) as server:
        yield ask
        server.kill()


def test_it_shows_each_step_once_after_a_kill_and_the_settings(tensorboard):
    with command("train", AWKWARD, "trouble=wait@10", "--local", "--run-dir=runs/a") as killed:
        reached("wait@10", killed)
        wait_for(lambda: read_logged_step(open_folder("runs/a")) == 9)  # past the checkpoint, at 5
    train("runs/a")

    def curve():
        points = tensorboard("scalars/scalars?run=a/tensorboard&tag=train/train_loss")
        return [(step, value) for _, step, value in points or ()]

    wait_for(lambda: 14 in dict(curve()), seconds=60)
    rows = log("runs/a", "train")
    assert curve() == [(row["step"], np.float32(row["train_loss"])) for row in rows]

    everything = {"sliceSize": 10, "allowedStatuses": ["STATUS_UNKNOWN"]}
    (shown,) = tensorboard("hparams/session_groups", everything)["sessionGroups"]
    expected = {"lr": 0.02, "max_steps": 14, "shuffle": True, "precision": "tf32"}
    assert expected.items() <= shown["hparams"].items()
    assert "validation/val_loss_ema" in [each["name"]["tag"] for each in shown["metricValues"]]
