"""Kill the process at each storage operation of a resume, a save and a pruning, in turn."""

import itertools
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import pytest

from tests.support.processes import Process, wait_for
from tests.support.runs import all_files, bits, file_digests, flip_a_bit, train
from unbroken.storage import open_folder
from unbroken.storage.folder import UNFINISHED

SETTINGS = {
    "max_steps": 3,
    "microbatches": 2,
    "ema_halflife_kimg": 0.05,
    "val_extra_steps": [1, 2],
    "keep_best": 0,
}


def die_at(fatal, counted_from=None):
    """Die before the `fatal`-th call that changes the disk; a write is cut in the middle."""
    operations = itertools.repeat(0) if counted_from else itertools.count(1)
    changes = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate"}

    def on_event(event, arguments):
        nonlocal operations
        if event == "os.mkdir" and Path(arguments[0]).name == counted_from:
            operations = itertools.count(1)
        opens_to_write = event == "open" and arguments[2] & os.O_WRONLY
        if (event in changes or opens_to_write) and next(operations) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    def sync(descriptor):
        if next(operations) == fatal:
            path = Path(f"/proc/self/fd/{descriptor}").resolve()
            if path.name.startswith(UNFINISHED) and path.is_file():
                os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(on_event)
    os.fsync = sync


def resume_and_die_at(run, fatal, settings=SETTINGS, counted_from=None):
    die_at(fatal, counted_from)
    train(run, **settings)


def prepare(run, scenario):
    """A fresh start creates the run. Otherwise there are logs to rewind and damage to set aside."""
    if scenario == "damaged":
        train(run, stop_at=2, **SETTINGS)
        flip_a_bit(run, "checkpoints/step-00000002/opt.th")


def check_ending(run, expected, settings=SETTINGS):
    train(run, **settings)
    assert bits(run) == expected
    files = all_files(run)
    assert [name for name in files if UNFINISHED in name] == []
    kept = [name for name in files if name.startswith("checkpoints/step") and name.endswith("/")]
    assert kept == ["checkpoints/step-00000002/", "checkpoints/step-00000003/"]


@pytest.fixture
def expected():
    train("whole", **SETTINGS)
    return bits("whole")


@pytest.fixture(params=[1, *(pytest.param(n, marks=pytest.mark.thorough) for n in (2, 3, 4, 5))])
def kill_points(request):
    """Every fifth operation. The thorough tests take the other four fifths."""
    return itertools.count(request.param, 5)


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["fresh", "damaged"])
def test_on_disk(scenario, expected, kill_points):
    prepare("start", scenario)
    for fatal in kill_points:
        shutil.rmtree("run", ignore_errors=True)
        if scenario != "fresh":
            shutil.copytree("start", "run")
        victim = Process(resume_and_die_at, "run", fatal)
        assert victim.wait() in (0, -signal.SIGKILL), victim.output
        check_ending("run", expected)
        if victim.wait() == 0:
            break
    assert fatal > 100


@pytest.mark.slow
def test_while_frozen_weights_are_stored(kill_points):
    settings = SETTINGS | {"save_frozen": "once"}
    train("whole", **settings)
    for fatal in itertools.takewhile(lambda point: point <= 10, kill_points):  # of which 6 are its
        victim = Process(resume_and_die_at, run := f"run{fatal}", fatal, settings, "frozen")
        assert victim.wait() == -signal.SIGKILL, victim.output
        check_ending(run, bits("whole"), settings)
        assert file_digests(run, "frozen") == file_digests("whole", "frozen")


def finish(run):
    train(run, **SETTINGS)


@pytest.mark.thorough
def test_on_an_object_store(bucket, expected, kill_points):
    train("start", stop_at=2, **SETTINGS)
    names = [name for name in all_files("start") if name[-1] != "/"]
    start = {name: open_folder("start").read(name) for name in names}
    for fatal in kill_points:
        direct = bucket.uri(f"run{fatal}")
        folder = open_folder(direct)
        for name, data in start.items():
            folder.write(name, data)
        changes, struck = itertools.count(1), threading.Event()

        def judge(method, path, changes=changes, struck=struck, fatal=fatal):
            # On GCS, a POST only opens an upload.
            is_change = method in ("PUT", "DELETE") or (method, bucket.scheme) == ("POST", "s3")
            if is_change and next(changes) == fatal:
                struck.set()
                return "cut" if path.endswith(".th") else "drop"
            return "drop" if struck.is_set() else None

        bucket.judge = judge
        with Process(finish, bucket.uri(f"run{fatal}", proxied=True)) as victim:
            wait_for(lambda: struck.is_set() or not victim.alive)  # noqa: B023
        check_ending(direct, expected)
        if not struck.is_set():
            break
    assert fatal > 30
