"""A sharded run survives the kill or failure of its writers, at any storage operation."""

import errno
import itertools
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.support import crashes
from tests.support.processes import (
    gloo_group,
    gloo_workers,
    start_job,
    train_on_gloo,
    wait_for,
    work,
)
from tests.support.runs import AWKWARD, all_files, results, steps, train, values
from unbroken.checkpointing import background
from unbroken.launch.plan import plan_train
from unbroken.recipes.reference import find_recipe
from unbroken.run.heartbeat import OwnerProcess
from unbroken.run.run import RunReader
from unbroken.storage import open_folder
from unbroken.storage.folder import UNFINISHED

SETTINGS = {
    "max_steps": 3,
    "microbatches": 3,
    "ema_halflife_kimg": None,
    "ema_sigma_rel": [0.1],
    "ema_snapshots": 2,
    "val_extra_steps": [1],
    "sample_every_updates": None,
    "keep_best": 0,
}
SHARDED = SETTINGS | {"sharding": "optimizer"}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    train(run := tmp_path_factory.mktemp("whole") / "run", **SETTINGS, keep_last=None)
    return run


def run_workers(run, function, *arguments, size=2):
    """Every worker's exit status and output. All must end by themselves."""
    plan = plan_train(find_recipe(AWKWARD), SHARDED, open_folder(run), size)
    with start_job(plan) as job, gloo_group(size, function, job, *arguments) as group:
        return [(process.wait(60), " ".join(process.output.split())) for process in group]


def check_ending(run, whole):
    for reader, theirs in (
        (RunReader(run).checkpoints, RunReader(whole).checkpoints),
        (RunReader(run).snapshots, RunReader(whole).snapshots),
    ):
        assert all(map(reader.is_whole, reader.steps()))
        assert set(reader.steps()) <= set(theirs.steps())
    assert all(values(run, step) == values(whole, step) for step in steps(run))
    train(run, **SETTINGS)
    assert results(run) == results(whole)
    assert (steps(run), RunReader(run).snapshots.steps()) == ([2, 3], [2, 3])
    named = {
        f"{reader.path(step)}/{file}"
        for reader in (RunReader(run).checkpoints, RunReader(run).snapshots)
        for step, manifest in reader.manifests().items()
        for file in manifest.shards.values()
    }
    assert {name for name in all_files(run) if UNFINISHED in name or "shard-" in name} == named


def work_with_snapshots(job):
    crashes.take_snapshots("run")
    work(job)


@pytest.mark.thorough
def test_every_snapshot_on_disk(whole):
    endings = run_workers("run", work_with_snapshots)
    assert [status for status, _ in endings] == [0, 0], endings
    snapshots = crashes.snapshots_on_disk("run")
    assert len(snapshots) > 130
    for _ in crashes.restored_on_disk(snapshots, "run"):
        check_ending("run", whole)


def work_or_die_at(job, victim, fatal):
    if dist.get_rank() == victim:
        crashes.die_at(fatal)
    work(job)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "fatals"),
    [
        (0, [53, 106]),
        (1, [17, 34]),
        pytest.param(0, range(7, 150, 13), marks=pytest.mark.thorough),
        pytest.param(1, range(1, 41, 3), marks=pytest.mark.thorough),
    ],
)
def test_real_kills_of_one_writer_on_disk(victim, fatals, whole):
    """The other writer lives on, which no snapshot shows. It must end, and commit nothing torn."""
    for fatal in fatals:
        shutil.rmtree("run", ignore_errors=True)
        status, output = run_workers("run", work_or_die_at, victim, fatal)[victim]
        assert status == -signal.SIGKILL, output
        check_ending("run", whole)


def is_of_a_save(path):
    return "/checkpoints" in path or "/snapshots" in path or "delete" in path


@pytest.mark.timeout(2400)  # moto alone computes for minutes
@pytest.mark.parametrize(
    "stride",
    [pytest.param(3, marks=pytest.mark.thorough), pytest.param(1, marks=pytest.mark.soak)],
)
def test_snapshots_on_s3(stride, s3, whole, monkeypatch):
    def saved(snapshot):
        return {name: data for name, data in snapshot.items() if is_of_a_save(name)}

    proxied = s3.uri("run", proxied=True)
    snapshots = crashes.snapshots_in_bucket(
        s3, lambda: train_on_gloo(2, proxied, AWKWARD, **SHARDED)
    )
    # What comes between saves is the same without sharding, where test_crashes.py covers it.
    in_saves = [now for now, then in itertools.pairwise(snapshots) if saved(now) != saved(then)]
    assert len(in_saves) > 80
    # This process launched the workers, so each resume would wait out its heartbeat.
    monkeypatch.setattr(OwnerProcess, "has_died_here", lambda _: True)
    for restored in crashes.restored_in_buckets([*in_saves[::stride], snapshots[-1]], s3):
        check_ending(restored.uri("run"), whole)


@pytest.mark.thorough
@pytest.mark.parametrize("fatal", [4, 13])
def test_real_kills_of_the_writers_on_s3(s3, fatal, whole):
    """Whichever worker sends the fatal request, nothing that it or the others send later lands."""
    struck = crashes.cut_off_at(s3, fatal, is_of_a_save)
    with gloo_workers(2, s3.uri("run", proxied=True), AWKWARD, **SHARDED) as group:
        wait_for(struck.is_set, unless_dead=group[0])
        for process in group:
            process.kill()
        s3.heal()
    check_ending(s3.uri("run"), whole)


def work_on_a_failing_disk(job, failures):
    """Worker 1 cannot write the shard of its second checkpoint, this many times."""
    background.RETRY_WAITS, background._HURRIED_WAIT = (failures == 1) * (60,) or (0.01,) * 4, 0.01
    shards = itertools.count()

    def on_event(event, arguments):
        is_shard = event == "os.rename" and "shard-" in str(arguments[1])
        if is_shard and "checkpoints" in Path(arguments[1]).parts and 1 <= next(shards) <= failures:
            raise OSError(errno.ENOSPC, "No space left on device")

    if dist.get_rank() == 1:
        sys.addaudithook(on_event)
    work(job)


def test_a_writer_that_keeps_failing_ends_the_run_and_says_why(whole):
    (first, _), (second, said) = run_workers("run", work_on_a_failing_disk, 999)
    assert (first, second) == (1, 1)
    assert "times in a row, last at worker 1's shard of step" in said
    assert "No space left on device" in said
    assert steps("run") == [1]
    check_ending("run", whole)


def test_a_writer_that_fails_once_costs_one_checkpoint(whole):
    (first, leader), (second, other) = run_workers("run", work_on_a_failing_disk, 1)
    assert (first, second) == (0, 0)
    assert "Could not save worker 1's shard of step 2" in other
    assert "Step 2 was not saved: no shard came from worker 1" in leader
    assert steps("run") == [1, 3]
    assert results("run") == results(whole)
    assert [name for name in all_files("run") if UNFINISHED in name] == []


@pytest.mark.parametrize("lost", [0, 2])
def test_after_a_lost_worker_the_run_goes_back_to_its_last_checkpoint(lost):
    settings = SHARDED | {"max_steps": 6, "ema_snapshots": 1, "val_every_updates": None}
    trouble = {"trouble": "wait@3+kill@5", "trouble_rank": lost}
    with gloo_workers(3, "run", AWKWARD, **settings, **trouble) as group:
        wait_for(lambda: steps("run"))
        Path("go").touch()
        assert sorted(process.wait(60) for process in group) == [-signal.SIGKILL, 1, 1]
        said = " ".join(group[0].output.split())
    assert steps("run") == [1]
    assert not lost or "goes back to its checkpoint of step 1" in said
    train_on_gloo(2, "run", AWKWARD, **settings)
    train("whole", **settings)
    assert results("run") == results("whole")
