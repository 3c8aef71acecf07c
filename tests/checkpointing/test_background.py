"""Background saves, and storage that fails."""

import contextlib
import itertools
import os
import resource
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import unbroken
from tests.support.processes import Process, command, reached, wait_for
from tests.support.runs import AWKWARD, all_files, bits, part, steps, train
from unbroken.checkpointing import background
from unbroken.checkpointing.background import AsyncCheckpointWriter
from unbroken.checkpointing.reader import CheckpointReader
from unbroken.checkpointing.staging import Staging
from unbroken.checkpointing.writer import CheckpointWriter, Retention
from unbroken.monitoring.events import Saved, Warned
from unbroken.storage import open_folder


def make_saver(before_commit, events):
    writer = CheckpointWriter(CheckpointReader(open_folder("run")), contextlib.nullcontext)
    commit = writer.commit
    writer.commit = lambda *args, **kwargs: (before_commit(), commit(*args, **kwargs))
    return AsyncCheckpointWriter(writer, Retention(keep_last=None), events.append)


def test_a_slow_save_holds_one_steps_state_and_the_next_waits_for_it():
    gate, weights = threading.Semaphore(0), torch.zeros(3)
    saver = make_saver(gate.acquire, [])
    saver.save(1, {"model": {"w": weights}})
    weights += 1
    second = threading.Thread(target=saver.save, args=(2, {"model": {"w": weights}}))
    second.start()
    second.join(0.2)
    assert second.is_alive()
    assert steps("run") == []
    gate.release(2)
    second.join()
    saver.wait()
    assert [part("run", "model", step)["w"][0] for step in (1, 2)] == [0, 1]


def test_staging_reuses_its_memory_and_refuses_what_would_not_load():
    staging, weights = Staging(), torch.zeros(3)
    first, second = (staging.copy({"w": weights})["w"] for _ in range(2))
    assert first.data_ptr() == second.data_ptr() != weights.data_ptr()
    with pytest.raises(unbroken.InputError, match=r"recipe\['table'\], of type ndarray"):
        staging.copy({"recipe": {"table": np.zeros(2)}})


def test_a_failed_save_is_reported_and_tried_again_with_the_same_state(monkeypatch):
    monkeypatch.setattr(background, "RETRY_WAITS", (0.01,) * 4)
    tries, events = itertools.count(1), []

    def fail_twice():
        if next(tries) <= 2:
            raise OSError("not now")

    make_saver(fail_twice, events).save(1, {"model": {}})
    wait_for(lambda: Saved(1) in events)
    assert events == [Warned("Could not save step 1: not now. Will try again.")] * 2 + [Saved(1)]


def train_with_small_files_only():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4500, 4500))  # the weights fit, the optimizer not
    train("run", log_every_updates=None, sample_every_updates=None, checkpoint_every_updates=1)


def test_when_writes_keep_failing_the_run_stops_with_its_last_checkpoint(unbroken_bits):
    quiet = {"log_every_updates": None, "sample_every_updates": None}
    train("run", stop_at=2, **quiet)
    train("run", stop_at=2, checkpoint_every_updates=1, **quiet)
    process = Process(train_with_small_files_only)
    assert process.wait() == 1
    assert "Could not save step 3" in process.output
    assert steps("run") == [0, 2]
    train("run", **quiet)
    assert bits("run")["checkpoint"]["opt.th"] == unbroken_bits["checkpoint"]["opt.th"]
    assert bits("run")["table"] == unbroken_bits["table"]


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk]).returncode:
        pytest.skip("mounting a small file system needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("free_bytes", [0, 12_288])
def test_a_disk_that_fills_up(small_disk, free_bytes, unbroken_bits):
    run = small_disk / "run"
    arguments = ["train", AWKWARD, "trouble=wait@7", "--local", "--run-dir", run]
    with command(*arguments) as process:
        reached("wait@7", process)
        wait_for(lambda: 5 in steps(run))
        (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - free_bytes))
        Path("go").touch()
        assert process.wait() == 1
    assert "No space left on device" in process.output
    assert "Earlier checkpoints are intact" in process.output
    assert steps(run) == [0, 5]
    assert [name for name in all_files(run) if "unfinished" in name] == []
    os.unlink(small_disk / "filler")  # noqa: PTH108
    train(run)
    assert bits(run) == unbroken_bits
