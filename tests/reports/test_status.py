import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import unbroken
from tests.support.looking import call, edit, report, status
from tests.support.processes import Process, command, reached, wait_for
from tests.support.runs import AWKWARD, flip_a_bit, log, steps, train
from unbroken.checkpointing.reader import CheckpointReader
from unbroken.run import ownership
from unbroken.run.run import RunReader
from unbroken.storage import open_folder

ROOT = Path(__file__).parents[2]


def test_a_finished_run_and_the_keys_that_scripts_rely_on(run):
    best = min(log(run, "validation"), key=lambda row: row["val_loss_ema"])
    found = status(run)
    assert (found.pop("lost_s") > 0, found.pop("timing")["examples_per_s"] > 0) == (True, True)
    assert found == {
        "kind": "run",
        "path": str(run.absolute()),
        "state": "finished",
        "reason": None,
        "host": None,
        "pid": None,
        "ray_job": None,
        "recipe": "Awkward",
        "step": 14,
        "max_steps": 14,
        "duration": None,
        "score_metric": "val_loss_ema",
        "best_score": best["val_loss_ema"],
        "best_step": best["step"],
        "winner": None,
        "checkpoints": steps(run),
        "restarts": 1,
        "exact": True,
        "inexact_because": None,
        "machine_faults": [],
        "stall": None,
        "lineage": None,
        "damage": [],
    }
    assert re.search(r"State +finished\nStep +14 of 14\n", call("status", run).stdout)


def test_every_key_is_in_the_manual(run, sweep):
    Path("runs/bad").mkdir()
    Path("runs/bad/run.json").touch()
    folder = status("runs")
    objects = [folder, *folder["entries"], *status(sweep)["trials"]]
    manual = (ROOT / "docs" / "monitoring.md").read_text()
    assert [key for each in objects for key in each if f"`{key}`" not in manual] == []


def test_running_and_then_killed(location):
    arguments = ["trouble=wait@7", "--local", "--run-dir", location]
    with command("train", AWKWARD, *arguments) as live:
        reached("wait@7", live)
        wait_for(lambda: 5 in steps(location))
        assert status(location)["state"] == "running"
        page = report(location)
        assert page.find("running")
        assert list(page.lines()["Training loss"]["train_loss"]) == [4]
    killed = status(location)
    assert (killed["state"], killed["checkpoints"], killed["restarts"]) == ("killed", [0, 5], 0)
    assert killed["step"] in (5, 6)  # the row of step 6 may not have been flushed


def test_stopped_diverged_and_failed_runs():
    train("runs/9-stopped", stop_at=2)
    with pytest.raises(unbroken.DivergedError):
        train("runs/10-diverged", nan_steps=[2, 3], diverge_after_skips=2, log_every_updates=1)
    with pytest.raises(ZeroDivisionError):
        train("runs/11-failed", trouble="raise@2")
    found = [
        (entry["state"], entry["step"], entry["reason"].partition(". ")[0])
        for entry in status("runs")["entries"]
    ]
    assert found == [
        ("stopped", 2, "--stop-at"),
        ("diverged", 3, "the loss or the gradients were not finite from step 2 to 3"),
        ("failed", 1, "ZeroDivisionError"),
    ]
    assert len(report("runs").find("skips")) == 2  # on the loss and on the gradient norm


def test_a_finished_run_whose_length_was_raised_or_whose_attempts_are_gone(run):
    copy = shutil.copytree(run, "copy", ignore=shutil.ignore_patterns("attempts"))
    assert status(copy)["state"] == "finished"
    settings = json.loads((run / "run.json").read_text())["settings"]
    edit(run / "run.json", settings=settings | {"max_steps": 20})
    assert status(run)["state"] == "stopped"


def test_a_run_that_ends_while_status_reads_it_is_not_taken_for_killed(run, monkeypatch):
    attempt = run / "attempts" / "0002.json"
    ended = attempt.read_text()
    attempt.write_text('{"from_step": 6}')
    monkeypatch.setattr(RunReader, "is_live", lambda _: not attempt.write_text(ended))
    assert status(run)["state"] == "finished"


def test_a_launch_on_another_machine_is_judged_by_its_heartbeat(run):
    (bid,) = (path for path in run.glob(".owner/*.bid") if "writer" not in path.name)
    edit(bid, machine="another")
    bid.with_suffix(".heartbeat").write_text("1")
    assert status(run)["state"] == "running"
    os.utime(bid.with_suffix(".heartbeat"), (time.time() - 3600,) * 2)
    assert status(run)["state"] == "finished"


def test_a_slow_status_does_not_make_a_launch_fail(run):
    with (run / ".owner/launch.lock").open() as reader:
        fcntl.flock(reader, fcntl.LOCK_SH)
        assert status(run)["state"] == "finished"
        threading.Timer(1.2, fcntl.flock, [reader, fcntl.LOCK_UN]).start()
        with ownership.own(open_folder(run)):
            assert status(run)["state"] == "running"


def test_a_score_where_higher_is_better_and_a_lineage(run):
    manifest = CheckpointReader(open_folder(run)).manifest(10)
    details = manifest.details.model_copy(
        update={"score_metric": "val_recall_ema", "metrics": {"val_recall_ema": 0.75}}
    )
    ranked_by_recall = manifest.model_copy(update={"score": -0.75, "details": details})
    (run / "checkpoints/step-00000010/manifest.json").write_bytes(ranked_by_recall.encode())
    lineage = {"source": "old/model.th", "layout": "state dict", "step": 400}
    edit(run / "run.json", lineage=lineage)
    assert status(run)["lineage"] == lineage
    for text in (call("status", run).stdout, report(run).text):
        assert "val_recall_ema 0.75 at step 10" in text
        assert "old/model.th (state dict, step 400)" in text


def test_damaged_and_unrelated_files_in_a_folder_hide_no_run(run, sweep):
    for name, text in [
        ("empty", ""),
        ("odd", '{"format_version":1,"recipe":1,"settings":[],"code":0}'),
    ]:
        Path(shutil.copytree(run, f"runs/{name}"), "run.json").write_text(text)
    Path("runs/notes").mkdir()
    Path("runs/notes.txt").touch()
    flip_a_bit(run, "checkpoints/step-00000014/manifest.json")
    (run / "attempts/0001.json").write_text("[")

    entries = status("runs")["entries"]
    assert [entry["kind"] for entry in entries] == ["unreadable", "unreadable", "run", "sweep"]
    assert 14 not in entries[2]["checkpoints"]
    assert "step-00000014/manifest.json" in entries[2]["damage"][0]
    shown = call("status")
    assert re.search(r"^run +Awkward +finished +14/14", shown.stdout, re.MULTILINE)
    assert shown.stderr.count("Warning: ") == 3
    assert "Some files could not be read (3)" in report("runs").text


def test_escape_codes_in_names_do_not_reach_the_terminal(run):
    run.rename("runs/[red]\x1b[2J\udcff")
    assert r"[red]\x1b[2J\udcff" in call("status", "runs").stdout
    assert status("runs")["entries"][0]["path"].endswith("\x1b[2J\udcff")
    assert "[red]" in report("runs").text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("status nowhere", "nowhere"),
        ("status runs/run/log.jsonl", "log.jsonl is not"),
        ("report runs/run nowhere --out page.html", "no run, sweep or folder of runs at"),
        ("report runs/run --out runs/run/run.json", "ends in .html"),
        ("report runs/run --out runs/run/run.json/page.html", "Cannot write"),
        ("status runs/sweep", "Upgrade unbroken"),
    ],
)
def test_bad_input(run, sweep, arguments, message):
    edit(sweep / "sweep.json", format_version=2)
    with pytest.raises(unbroken.InputError, match=message):
        call(*arguments.split())


def test_status_does_not_import_torch(run, sweep):
    words = [sys.executable, "-X", "importtime", "-m", "unbroken", "status"]
    assert " torch" not in subprocess.run(words, text=True, check=True, capture_output=True).stderr


def _run_every_reading_command():
    assert not [name for name in sys.modules if name.partition(".")[0] == "ray"]
    sys.modules["ray"] = None
    for arguments in ("status", "report runs --out page.html", "list", "settings edm"):
        call(*arguments.split())


def test_reading_commands_need_no_ray_or_recipe_and_change_nothing(run, sweep):
    def files():
        stamps = ((path, path.stat()) for path in Path("runs").rglob("*"))
        return {path: (stamp.st_mtime_ns, stamp.st_ctime_ns) for path, stamp in stamps}

    shutil.rmtree(run / "code")
    edit(run / "run.json", recipe={"kind": "file", "target": "gone.py", "class_name": "Gone"})
    before = files()
    Process(_run_every_reading_command).succeeds()
    assert files() == before
