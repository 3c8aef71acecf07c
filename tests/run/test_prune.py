"""`unbroken prune` frees space, and leaves runs that verify and resume."""

import shutil
from pathlib import Path

import pytest

import unbroken
from tests.checkpointing.fine_tune import FineTune
from tests.steering.test_best import HIGHEST, Graded, best, resume, standing, sweep  # noqa: F401
from tests.support import crashes
from tests.support.looking import call
from tests.support.processes import Process
from tests.support.runs import all_files, bits, flip_a_bit, path_of, steps, train
from unbroken.debugging.verify import verify
from unbroken.monitoring.events import ignore
from unbroken.run.ownership import own
from unbroken.storage import open_folder

KEEP_ALL = HIGHEST | {"keep_last": None}


def bytes_on_disk():
    files = (path.stat() for path in Path().rglob("*") if path.suffix == ".th")
    return sum({file.st_ino: file.st_size for file in files}.values())


def test_the_last_and_the_best_stay_and_the_run_goes_on(location):
    train(location, Graded, stop_at=10, **KEEP_ALL)
    folder = open_folder(location)
    folder.write(f"{path_of(2)}/notes.txt", b"mine")
    before, planned = all_files(location), unbroken.prune(location, dry_run=True)
    assert all_files(location) == before
    assert unbroken.prune(location, location) == planned
    assert [name[-1] for name in planned.deleted] == ["2", "6", "8"]
    assert (steps(location), verify(location, ignore)) == ([4, 10], True)
    (notes,) = (name for name in all_files(location) if name.endswith("notes.txt"))
    assert folder.read(notes) == b"mine"
    assert unbroken.prune(location) == unbroken.PruneResult([], 0)
    resume(location)
    train("straight", Graded, **KEEP_ALL)
    assert bits(location) == bits("straight")


@pytest.mark.parametrize("schedule", ["constant", "wsd"])
def test_a_pruned_run_can_be_made_longer_and_keeps_its_ends(schedule):
    settings = KEEP_ALL | {"lr_schedule": schedule, "lr_decay_fraction": 0.25}
    train("run", Graded, max_steps=7, **settings)
    unbroken.prune("run")
    resume("run", {"max_steps": 12})
    printed = call("prune", "run").stdout
    train("straight", Graded, max_steps=12, **settings)
    assert standing("run") == standing("straight")
    assert 7 in steps("run/rolled-back/001" if schedule == "wsd" else "run")
    assert "4 (best)" in printed
    assert len(steps("run")) == 3


def test_nothing_is_deleted_unless_every_argument_is_an_idle_run():
    train("run", Graded, **KEEP_ALL)
    shutil.copytree("run", "live")
    before = all_files(".")
    for wrong in ("missing", ".", "run/config.yaml", "run/checkpoints"):
        with pytest.raises(unbroken.InputError):
            unbroken.prune("run", wrong)
    with own(open_folder("live")), pytest.raises(unbroken.InputError, match="is live"):
        unbroken.prune("run", "live")
    assert steps("run") == steps("live")
    assert {name for name in before if ".owner" not in name} <= {*all_files(".")}


def test_a_damaged_checkpoint_is_kept_and_does_not_stand_in_for_a_whole_one():
    train("run", Graded, stop_at=12, **KEEP_ALL)
    flip_a_bit("run", f"{path_of(12)}/opt.th")
    flip_a_bit("run", f"{path_of(6)}/manifest.json")
    assert "6 (damaged), 10 (last) and 12 (damaged)" in call("prune", "run").stdout
    assert steps("run") == [4, 6, 10, 12]
    assert resume("run").step == 16


def test_frozen_weights_stay():
    train("run", FineTune, save_frozen="once", keep_last=None, checkpoint_every_updates=1)
    assert unbroken.prune("run").deleted
    assert verify("run", ignore)


def test_a_sweep_keeps_what_it_cites_and_counts_shared_files_once(sweep):  # noqa: F811
    axes, keys = {"max_steps": [16, 12], "lr": [0.1, 0.001]}, {"asha": {"grace_steps": 6}}
    rows = sweep(axes, KEEP_ALL, **keys).rows
    assert rows[-1]["status"] == "pruned"
    resume(rows[-1]["run_dir"])
    bests = [best(row["run_dir"]) for row in rows]
    with own(open_folder("sweep")), pytest.raises(unbroken.InputError, match="is live"):
        unbroken.prune(rows[0]["run_dir"])
    for place in (rows[0]["run_dir"], "sweep"):
        before = bytes_on_disk()
        assert unbroken.prune(place).freed_bytes == before - bytes_on_disk() > 0
    for row, its_best in zip(rows, bests, strict=True):
        last = row["max_steps"] if row is rows[-1] else row["step"]
        assert {*steps(row["run_dir"])} == {row["step"], its_best, last}
    assert verify("sweep", ignore)
    assert sweep(axes, KEEP_ALL, **keys).rows == rows


def prune_and_watch():
    crashes.take_snapshots("run")
    unbroken.prune("run")


def test_a_pruning_that_is_killed_leaves_a_whole_run_and_can_be_repeated():
    train("run", Graded, stop_at=8, **KEEP_ALL)
    Process(prune_and_watch).succeeds()
    done = all_files("run")
    for _ in crashes.restored_on_disk(crashes.snapshots_on_disk("run"), "run"):
        assert verify("run", ignore)
        unbroken.prune("run")
        assert all_files("run") == done
