"""A kill at any storage operation of a start, a resume, a save or a pruning changes nothing."""

import shutil
import signal

import pytest

from tests.support import crashes
from tests.support.processes import Process, wait_for
from tests.support.runs import all_files, bits, file_digests, flip_a_bit, train
from unbroken.run.run import RunReader
from unbroken.storage import open_folder
from unbroken.storage.folder import UNFINISHED

SETTINGS = {
    "max_steps": 3,
    "microbatches": 2,
    "ema_halflife_kimg": 0.05,
    "val_extra_steps": [1, 2],
    "keep_best": 0,
}


def finish(run):
    train(run, **SETTINGS)


def finish_with_snapshots(settings):
    crashes.take_snapshots("run")
    train("run", **settings)


def finish_or_die_at(fatal):
    crashes.die_at(fatal)
    finish("run")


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


@pytest.mark.thorough
@pytest.mark.parametrize("scenario", ["fresh", "damaged"])
def test_every_snapshot_on_disk(scenario, expected):
    prepare("run", scenario)
    Process(finish_with_snapshots, SETTINGS).succeeds()
    snapshots = crashes.snapshots_on_disk("run")
    assert len(snapshots) > 70
    for _ in crashes.restored_on_disk(snapshots, "run"):
        check_ending("run", expected)


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["fresh", "damaged"])
def test_real_kills_on_disk(scenario, expected):
    for fatal in range(3, 100, 19):
        shutil.rmtree("run", ignore_errors=True)
        prepare("run", scenario)
        victim = Process(finish_or_die_at, fatal)
        assert victim.wait() == -signal.SIGKILL, victim.output
        check_ending("run", expected)


@pytest.mark.thorough
def test_while_frozen_weights_are_stored():
    settings = SETTINGS | {"save_frozen": "once"}
    train("whole", **settings)
    Process(finish_with_snapshots, settings).succeeds()
    snapshots = [each for each in crashes.snapshots_on_disk("run") if "frozen/" in each][:10]
    assert any(name.startswith("frozen/") and name.endswith(".th") for name in snapshots[-1])
    for _ in crashes.restored_on_disk(snapshots, "run"):
        check_ending("run", bits("whole"), settings)
        assert file_digests("run", "frozen") == file_digests("whole", "frozen")


def upload_a_stopped_run(uri):
    train("stopped", stop_at=2, **SETTINGS)
    source, target = open_folder("stopped"), open_folder(uri)
    for name in all_files("stopped"):
        if not name.endswith("/"):
            target.write(name, source.read(name))


@pytest.mark.thorough
def test_every_snapshot_in_a_bucket(bucket, expected):
    upload_a_stopped_run(bucket.uri("run"))
    proxied = bucket.uri("run", proxied=True)
    snapshots = crashes.snapshots_in_bucket(bucket, lambda: Process(finish, proxied).succeeds())
    assert len(snapshots) > 30
    for restored in crashes.restored_in_buckets(snapshots, bucket):
        checkpoints = RunReader(restored.uri("run")).checkpoints
        assert all(map(checkpoints.is_whole, checkpoints.steps()))  # a resume would step over it
        check_ending(restored.uri("run"), expected)


@pytest.mark.thorough
@pytest.mark.parametrize("fatal", [6, 17, 28])
def test_real_kills_in_a_bucket(bucket, fatal, expected):
    upload_a_stopped_run(bucket.uri("run"))
    struck = crashes.cut_off_at(bucket, fatal)
    with Process(finish, bucket.uri("run", proxied=True)) as victim:
        wait_for(struck.is_set, unless_dead=victim)
    check_ending(bucket.uri("run"), expected)
