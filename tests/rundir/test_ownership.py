"""One writer."""

import json
import shutil
import time
from pathlib import Path

import pytest

import unbroken
from tests.support.processes import Process, command, reached, start_job, wait_for, work
from tests.support.recipes import Awkward
from tests.support.runs import AWKWARD, all_files, bits, steps, train
from unbroken.errors import SupersededError
from unbroken.launching.plan import plan_train
from unbroken.recipes.reference import find_recipe
from unbroken.rundir import ownership
from unbroken.rundir.ownership import Fence, own
from unbroken.storage import open_folder


def test_a_live_run_is_refused_and_a_killed_one_resumes_at_once(location, unbroken_bits):
    arguments = ["trouble=wait@7", "loader_workers=2", "--local", "--run-dir", location]
    with command("train", AWKWARD, *arguments) as live:
        reached("wait@7", live)
        with pytest.raises(unbroken.InputError, match=f"in use by process {live.pid}"):
            train(location)
        live.kill()  # its loader workers live on for some seconds
        train(location)
    assert bits(location) == unbroken_bits


def test_a_copy_of_a_live_run_is_free(unbroken_bits):
    with command("train", AWKWARD, "trouble=wait@3", "--local", "--run-dir", "run") as live:
        reached("wait@3", live)
        wait_for(lambda: steps("run"))
        shutil.copytree("run", "copy", ignore=shutil.ignore_patterns(".unfinished*"))
        train("copy")
    assert bits("copy") == unbroken_bits


def test_workers_that_outlive_their_driver_change_nothing(location, unbroken_bits):
    plan = plan_train(find_recipe(AWKWARD), {"trouble": "wait@7"}, open_folder(location), 1)
    with start_job(plan) as job:
        orphan = Process(work, job)
        reached("wait@7", orphan)
    with orphan:
        train(location)
        before = all_files(location)
        Path("go").touch()
        assert orphan.wait() == 1
    assert "has taken over" in orphan.output
    assert all_files(location) == before
    assert bits(location) == unbroken_bits


def test_a_restarted_group_fences_off_the_one_before(location):
    folder = open_folder(location)
    with own(folder) as launch:
        old, new = Fence(folder, launch), Fence(folder, launch)
        with new.guard():
            pass
        with pytest.raises(SupersededError), old.guard():
            pass
    with own(folder), pytest.raises(SupersededError):
        Fence(folder, launch)


def test_a_launch_on_another_machine_is_judged_by_its_heartbeat(s3, monkeypatch):
    monkeypatch.setattr(ownership, "HEARTBEAT_SECONDS", 0.1)
    folder = open_folder(s3.uri("run"))
    with own(folder):
        beat = json.loads(folder.read(".owner/heartbeat"))
        machines = (f"machine {number}" for number in range(10**6))
        monkeypatch.setattr(ownership, "_machine", lambda: next(machines))
        with pytest.raises(unbroken.InputError, match="in use"), own(folder):
            pass
    monkeypatch.setattr(ownership, "SILENCE_SECONDS", 0.3)
    folder.write(".owner/heartbeat", json.dumps(beat | {"time": time.time()}).encode())
    with own(folder) as launch:
        assert json.loads(folder.read(".owner/token"))["launch"] == launch


def test_a_replaced_launch_that_fails_does_not_clear_the_new_owners_run():
    class Replaced(Awkward):
        def datasets(self):
            Path("run/.owner/token").write_text('{"launch": "of another machine"}')
            return super().datasets()

    with pytest.raises(SupersededError):
        train("run", Replaced)
    assert Path("run/run.json").exists()
