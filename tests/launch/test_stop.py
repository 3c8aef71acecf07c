"""`unbroken stop`, and what `status` says of a live command."""

import json
import os
import re
import signal
import socket
from pathlib import Path

import pytest

import unbroken
from tests.launch.test_torchrun import ranks
from tests.support.looking import call, status
from tests.support.processes import Process, command, reached, run_command, wait_for
from tests.support.runs import AWKWARD, bits, steps, train
from unbroken.reports import stopping
from unbroken.run import stop_request
from unbroken.run.ownership import own
from unbroken.storage import open_folder


def listening_often(arguments):
    stop_request._DISK_SECONDS = stop_request._BUCKET_SECONDS = 0.05
    run_command(arguments)


def start(run, *settings):
    return Process(listening_often, ["train", AWKWARD, *settings, "--local", "--run-dir", run])


def ask(run, live):
    """Returns the `stop` command, once the run has heard it."""
    asker, folder = command("stop", run), open_folder(run)
    wait_for(lambda: any(".stopping" in name for name in folder.list(".owner")), unless_dead=live)
    return asker


def stored(run):
    return open_folder(run).walk(lambda name: False)


@pytest.mark.parametrize("location", ["disk", "s3"], indirect=True)
def test_it_waits_for_the_save_and_stops_no_later_launch(location, unbroken_bits, monkeypatch):
    job = {"runtime_env": {"env_vars": {"KEY": "hidden"}}, "metadata": {"job_submission_id": "j1"}}
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps(job))
    with start(location, "trouble=wait@8") as live:
        reached("wait@8", live)
        found, host = status(location), socket.gethostname()
        assert (found["host"], found["pid"], found["ray_job"]) == (host, live.pid, "j1")
        text = call("status", location).stdout
        assert re.search(rf"Host +{host}\nProcess +{live.pid}\nRay job +j1\n", text)
        with ask(location, live) as asker:
            assert asker.alive
            Path("go").touch()
            assert "has stopped. Its last checkpoint is of step 8." in asker.succeeds()
        assert "Stopped at step 8 (unbroken stop)" in live.succeeds()
    found, before = status(location), stored(location)
    assert (found["state"], found["pid"], steps(location)[-1]) == ("stopped", None, 8)
    assert "is not live, so there is nothing to stop" in call("stop", location).stdout
    assert stored(location) == before

    (request,) = (name for name in before if name.endswith(".stop"))
    Path("go").unlink()
    with start(location, "trouble=wait@10") as later:
        reached("wait@10", later)
        open_folder(location).write(request, b"")  # it lands again
        Path("go").touch()
        assert "Finished" in later.succeeds()
    assert bits(location) == unbroken_bits


def test_a_request_to_an_earlier_launch_is_not_heard():
    folder, heard = open_folder("run"), []
    with own(folder) as earlier:
        pass
    with own(folder, heard.append):
        stop_request.request_stop(folder, earlier)
    assert heard == []
    with own(folder, heard.append) as launch:
        stop_request.request_stop(folder, launch)
    assert heard == [stop_request.ASKED]


def in_two_stages():
    stop_request._DISK_SECONDS = 0.05
    train("run", trouble="wait@2")
    print("the second stage")


def test_a_script_does_not_go_on_with_a_stopped_run():
    with Process(in_two_stages) as live:
        reached("wait@2", live)
        with ask("run", live):
            Path("go").touch()
            assert "second stage" not in live.succeeds()


def test_a_run_that_dies_instead():
    with start("run", "trouble=wait@8") as live:
        reached("wait@8", live)
        wait_for(lambda: 5 in steps("run"))
        with ask("run", live) as asker:
            live.kill()
            assert asker.wait() == 1
    assert "died. State: killed. Its last checkpoint is of step 5." in asker.output


def test_a_run_that_does_not_answer_stops_when_it_wakes(monkeypatch):
    monkeypatch.setattr(stopping, "ANSWER_SECONDS", 0.2)
    with start("run", "trouble=wait@2", "max_steps=1e9") as live:
        os.kill(reached("wait@2", live), signal.SIGSTOP)
        with pytest.raises(unbroken.UnbrokenError, match=rf"no answer .* kill {live.pid}$"):
            unbroken.stop("run")
        Path("go").touch()
        os.kill(live.pid, signal.SIGCONT)
        assert "(unbroken stop)" in live.succeeds()


def test_what_cannot_be_asked_is_refused_and_nothing_is_stored():
    with pytest.raises(unbroken.InputError, match="no run or sweep"):
        unbroken.stop("absent")
    assert not Path("absent").exists()
    with own(open_folder("loop")):  # as a Checkpointer does
        before = stored("loop")
        with pytest.raises(unbroken.InputError, match="takes no requests"):
            unbroken.stop("loop")
        assert stored("loop") == before


@pytest.mark.thorough
def test_under_torchrun(unbroken_bits, monkeypatch):
    monkeypatch.setenv("RES_OPTIONS", "attempts:0")  # torch's store looks up its clients' names
    arguments = ["train", AWKWARD, "trouble=wait@8", "trouble_rank=1", "--run-dir", "run"]
    with ranks(2, run_command, arguments) as group:
        reached("wait@8", group[1])
        with ask("run", group[0]) as asker:
            Path("go").touch()
            assert "has stopped" in asker.succeeds()
        assert [each.wait() for each in group] == [0, 0]
    train("run")
    assert bits("run") == unbroken_bits


@pytest.mark.ray
@pytest.mark.thorough
@pytest.mark.usefixtures("shared_ray")
def test_a_run_and_a_sweep_on_ray():
    endless = ["max_steps=1e9", "lr_schedule=constant"]
    with command("train", AWKWARD, *endless, "--workers", 2, "--run-dir", "run") as live:
        wait_for(lambda: steps("run"), unless_dead=live)
        assert unbroken.stop("run") == "stopped"
        assert f"Stopped at step {steps('run')[-1]} (unbroken stop)" in live.succeeds()

    Path("space.yaml").write_text(json.dumps({"recipe": AWKWARD, "space": {"lr": [0.01, 0.02]}}))
    with command("sweep", "space.yaml", *endless, "--concurrency", 1, "--run-dir", "sweep") as live:
        wait_for(lambda: steps("sweep/trials/0001"), unless_dead=live)
        assert status("sweep")["pid"] == live.pid
        with pytest.raises(unbroken.InputError, match=r"Stop the sweep: unbroken stop .*sweep$"):
            unbroken.stop("sweep/trials/0001")
        assert unbroken.stop("sweep") == "stopped"
        assert "Stopped (unbroken stop)" in live.succeeds()
    assert status("sweep/trials/0001")["state"] == "stopped"
