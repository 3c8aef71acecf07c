"""One writer."""

import contextlib
import itertools
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest

import unbroken
from tests.support.processes import Process, command, reached, start_job, wait_for, work
from tests.support.recipes import Awkward
from tests.support.runs import AWKWARD, all_files, bits, steps, train
from unbroken.errors import SupersededError
from unbroken.launch.plan import plan_train
from unbroken.recipes.reference import find_recipe
from unbroken.run import claims, heartbeat
from unbroken.run.claims import Claims
from unbroken.run.discard import discard
from unbroken.run.ownership import Fence, as_owner, is_owned, own
from unbroken.storage import object_store, open_folder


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


@pytest.fixture
def fast_heartbeat(monkeypatch):
    """The silence stays long, so that a busy machine is not taken for a dead one."""
    monkeypatch.setattr(heartbeat, "HEARTBEAT_SECONDS", 0.1)


def hold(location, clock_error=0):
    """Own the run as a process on another machine would, until it is killed."""
    heartbeat.HEARTBEAT_SECONDS, heartbeat._machine = 0.1, lambda: "another machine"
    time.time = lambda true_time=time.time: true_time() + clock_error
    with own(open_folder(location)):
        print("owning", flush=True)
        signal.pause()


@contextlib.contextmanager
def held(location, clock_error=0):
    with Process(hold, location, clock_error) as holder:
        wait_for(lambda: "owning" in holder.output, unless_dead=holder)
        yield holder


@pytest.mark.parametrize("clock_error", [-86400, -180, 180])
def test_a_launch_on_another_machine_is_judged_by_its_heartbeat_alone(
    bucket, clock_error, fast_heartbeat, monkeypatch
):
    folder = open_folder(bucket.uri("run"))
    with held(bucket.uri("run"), clock_error) as holder:
        refusal = f"in use by process {holder.pid}"
        with pytest.raises(unbroken.InputError, match=refusal):
            own(folder).__enter__()
    monkeypatch.setattr(heartbeat, "SILENCE_SECONDS", 0.3)
    with own(folder) as launch:
        assert {name.partition(".")[0] for name in folder.list(".owner")} == {launch}


def test_a_clock_that_is_ahead_sees_a_live_run(bucket, fast_heartbeat, monkeypatch):
    folder = open_folder(bucket.uri("run"))
    monkeypatch.setattr(time, "time", lambda true_time=time.time: true_time() + 180)
    with held(bucket.uri("run")):
        assert is_owned(folder)
        with pytest.raises(unbroken.InputError, match="in use"):
            own(folder).__enter__()
    monkeypatch.setattr(heartbeat, "SILENCE_SECONDS", 0.3)
    assert not is_owned(folder)


def test_a_suspended_launch_on_this_machine_keeps_its_run(s3, monkeypatch):
    monkeypatch.setattr(heartbeat, "SILENCE_SECONDS", 0.3)
    with command("train", AWKWARD, "trouble=wait@1", "--local", "--run-dir", s3.uri("run")) as live:
        os.kill(reached("wait@1", live), signal.SIGSTOP)
        with pytest.raises(unbroken.InputError, match="in use"):
            train(s3.uri("run"))


def hold_silently(location):
    heartbeat.HEARTBEAT_SECONDS = 3600  # as while a long call holds the GIL
    with own(open_folder(location)):
        print("owning", flush=True)
        signal.pause()


def test_a_silent_launch_on_this_machine_keeps_its_run_but_not_a_copy(s3, monkeypatch):
    monkeypatch.setattr(heartbeat, "SILENCE_SECONDS", 0.3)
    run, copy = open_folder(s3.uri("run")), open_folder(s3.uri("copy"))
    with Process(hold_silently, s3.uri("run")) as holder:
        wait_for(lambda: "owning" in holder.output, unless_dead=holder)
        with pytest.raises(unbroken.InputError, match="in use"):
            own(run).__enter__()
        for name in run.walk(lambda name: False):
            copy.write(name, run.read(name))
        with own(copy):
            pass


def test_a_discarded_start_cannot_outrank_the_next(s3):
    folder = open_folder(s3.uri("run"))
    with own(folder) as first:
        discard(folder)
    with own(folder) as second:
        assert int(second.split("-")[1]) > int(first.split("-")[1])


@pytest.mark.parametrize("fate", ["late", "twice"])
def test_requests_that_land_late_or_again_displace_nobody(s3, fate, fast_heartbeat, monkeypatch):
    monkeypatch.setattr(heartbeat, "SILENCE_SECONDS", 0.5)
    folder, seen = open_folder(s3.uri("run", proxied=True)), set()

    def judge(method, path):
        is_first = method in ("PUT", "DELETE") and (method, path) not in seen
        seen.add((method, path))
        return fate if is_first else None

    s3.judge = judge
    with own(folder) as earlier:
        stale = [Fence(folder, earlier)]
    with own(folder) as launch:
        stale.append(Fence(folder, launch))
        writer = Fence(folder, launch)
        s3.heal()
        assert s3.deliver() > 10
        with writer.guard(), as_owner(folder, launch):
            pass
        for fence in stale:
            with pytest.raises(SupersededError), fence.guard():
                pass
    with own(folder):
        pass


@pytest.mark.parametrize("request_kind", [".bid", ".won"])
def test_the_last_request_of_a_killed_launch_displaces_nobody(
    s3, request_kind, fast_heartbeat, monkeypatch
):
    monkeypatch.setattr(heartbeat, "SILENCE_SECONDS", 0.3)
    monkeypatch.setattr(claims.secrets, "token_hex", lambda count: "00" * count)  # loses any tie
    s3.judge = lambda method, path: "late" if path.endswith(request_kind) else None
    with Process(hold, s3.uri("run", proxied=True)) as victim:
        wait_for(lambda: s3.delayed, unless_dead=victim)
    folder = open_folder(s3.uri("run"))
    with own(folder) as launch:
        writer = Fence(folder, launch)
        s3.deliver()
        with writer.guard():
            pass


@pytest.mark.parametrize("starts", [2, 4])
def test_of_starts_at_the_same_moment_exactly_one_goes_on(bucket, starts):
    together, bids = threading.Barrier(starts, timeout=120), itertools.count()

    def judge(method, path):
        if method in ("PUT", "POST") and ".bid" in path and next(bids) < starts:
            together.wait()  # so each has looked, and has found the run free

    bucket.judge = judge
    with contextlib.ExitStack() as stack:
        run = bucket.uri("run", proxied=True)
        rivals = [stack.enter_context(Process(hold, run)) for _ in range(starts)]
        wait_for(lambda: all("owning" in rival.output or not rival.alive for rival in rivals))
        (winner,) = (rival for rival in rivals if "owning" in rival.output)
        assert winner.alive
        assert all("is in use by" in rival.output for rival in rivals if rival is not winner)


def test_a_heartbeat_that_cannot_be_read_is_not_taken_for_silence(s3, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(object_store, "RETRY_WAITS", ())
    s3.judge = lambda method, path: "503" if method != "PUT" and "heartbeat" in path else None
    with held(s3.uri("run")), pytest.raises(unbroken.InputError, match="Cannot use"):
        train(s3.uri("run", proxied=True))
    assert len(Claims.read(open_folder(s3.uri("run"))).tickets("launch")) == 1


def test_a_heartbeat_that_hangs_does_not_silence_a_launch(fast_heartbeat, monkeypatch):
    folder, released = open_folder("run"), threading.Event()
    write = folder.write

    def write_or_hang(name, count):
        return released.wait() if int(count) == 1 else write(name, count)

    monkeypatch.setattr(folder, "write", write_or_hang)
    with heartbeat.beating(folder, "launch"):
        assert heartbeat.is_alive(folder, "launch")
        released.set()


def test_a_replaced_launch_that_fails_does_not_clear_the_new_owners_run():
    class Replaced(Awkward):
        def datasets(self):
            found = Claims.read(open_folder("run"))
            assert found.try_to_win("launch", found.new_ticket("launch"))
            return super().datasets()

    with pytest.raises(SupersededError):
        train("run", Replaced)
    assert Path("run/run.json").exists()
