"""The real clients: MLflow with a local store or a server on loopback, and W&B offline."""

import json
import shutil
import struct
from pathlib import Path

import pytest

import unbroken
from tests.support.processes import command, reached, wait_for
from tests.support.runs import AWKWARD, bits, log, train
from unbroken.reports.track import track
from unbroken.run.log_format import plotted
from unbroken.storage import open_folder
from unbroken.tracking.mirror import Mirror

pytestmark = pytest.mark.slow


def logged(run):
    return sorted((k, row["step"], v) for row in log(run) for k, v in plotted(row).items())


def runs_in(store):
    experiment = store.get_experiment_by_name("unbroken").experiment_id
    return store.search_runs([experiment], order_by=["start_time", "run_name"])


def in_mlflow(store, run, prefixes=("train/", "validation/", "epoch/", "skip/")):
    keys = [key for key in run.data.metrics if key.startswith(prefixes)]
    history = (each for key in keys for each in store.get_metric_history(run.info.run_id, key))
    return sorted((each.key, each.step, each.value) for each in history)


def offline_records(folder):
    """The file is in LevelDB's log format: blocks of 32 KiB, with records that may span them."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset, whole = next(folder.glob("*.wandb")).read_bytes(), 7, b""
    while offset + 7 <= len(data):
        if (left := -offset % 32768) and left < 7:
            offset += left
        _, size, kind = struct.unpack_from("<IHB", data, offset)
        whole, offset = whole + data[offset + 7 : offset + 7 + size], offset + 7 + size
        if kind in (1, 4):  # all of a record, or its last part
            yield Record.FromString(whole)
            whole = b""


def in_wandb(folder):
    return [
        {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in row.item}
        | {"_step": row.step.num}
        for row in (each.history for each in offline_records(folder) if each.HasField("history"))
    ]


def test_each_step_arrives_once_through_a_kill_and_no_bit_changes(
    store, unbroken_bits, monkeypatch
):
    monkeypatch.setenv("WANDB_API_KEY", secret := "5ec2e7" * 6 + "abcd")
    shutil.copy(AWKWARD, "recipes.py")
    arguments = ["trackers=[wandb,mlflow]", "trouble=wait@10", "--local", "--run-dir=run"]
    with command("train", "recipes.py", *arguments) as first:
        reached("wait@10", first)  # the checkpoint is at 5, and the log at 9
        wait_for(lambda: [r.data.tags.get("unbroken_step") for r in runs_in(store)] == ["8"])
        wait_for(lambda: "wandb: " in first.output, unless_dead=first)
    output = command("resume", "run", "keep_last=3", "--local").succeeds()
    assert "Warning" not in output
    assert bits("run") == unbroken_bits

    (run,) = runs_in(store)
    assert in_mlflow(store, run) == logged("run")
    assert (run.info.status, run.info.run_name, run.data.params["lr"]) == (
        "FINISHED",
        "run",
        "0.02",
    )
    assert (run.data.params["keep_last"], run.data.tags["now.keep_last"]) == ("2", "3")
    assert run.data.metrics["time/examples_per_s"] > 0
    previews = [each.path for each in store.list_artifacts(run.info.run_id, "samples")]
    assert previews == [row["path"] for row in log("run", "preview")]

    (folder,) = Path("wandb").glob("offline-run-*")
    rows = in_wandb(folder)
    assert [row["_step"] for row in rows] == sorted({row["step"] for row in log("run")})
    values = [(k, row["_step"], v) for row in rows for k, v in row.items()]
    assert set(logged("run")) <= {each for each in values if isinstance(each[2], int | float)}
    assert len(list(folder.glob("files/media/images/preview_*.png"))) == len(previews)
    files = (file for file in Path("run").rglob("*") if file.is_file())
    assert not any(secret.encode() in file.read_bytes() for file in files)


@pytest.mark.thorough
def test_an_outage_ends_no_training_and_is_caught_up(server, store, unbroken_bits):
    shutil.copy(AWKWARD, "recipes.py")
    arguments = ["trackers=mlflow", "--local", "--run-dir=run", "--stop-at=6"]
    output = command("train", "recipes.py", *arguments).succeeds()
    assert "mlflow cannot be updated" in output
    assert "unbroken track run mlflow" in output
    with command("resume", "run", "trouble=wait@12", "--local") as second:
        wait_for(lambda: "cannot be updated" in second.output, unless_dead=second)
        with server():
            wait_for(lambda: "can be updated again" in second.output, unless_dead=second)
            Path("go").touch()
            output += second.succeeds()
    (run,) = runs_in(store)
    assert in_mlflow(store, run) == logged("run")
    assert bits("run") == unbroken_bits
    assert "hunter2" not in output


def test_a_stored_run_is_sent_once_wherever_it_moves(store, s3):
    train(s3.uri("run"), stop_at=7)
    track(s3.uri("run"), ["mlflow"], print)
    for name in open_folder(s3.uri("run")).walk(lambda _: False):
        open_folder("runs/moved").write(name, open_folder(s3.uri("run")).read(name))
    unbroken.resume("runs/moved", local=True)
    for _ in range(2):
        track("runs", ["mlflow"], print)
        (run,) = runs_in(store)
        assert in_mlflow(store, run) == logged("runs/moved")
        store.delete_tag(run.info.run_id, "unbroken_step")  # as after a kill just before that tag
    with pytest.raises(unbroken.InputError, match="No run there has trackers"):
        track("runs", [], print)
    with pytest.raises(unbroken.InputError, match="Did you mean 'wandb'"):
        track("runs", ["w&b"], print)


def test_a_roll_back_begins_a_new_tracker_run_and_a_change_does_not(store):
    def sent():
        mirror.update()
        return sorted(in_mlflow(store, run) for run in runs_in(store))

    mirror = Mirror(open_folder("run"), "mlflow", lambda: None)
    train("run", stop_at=5, keep_last=None)
    assert sent() == [logged("run")]
    unbroken.resume("run", {"lr": 0.001}, change=True, local=True)
    assert sent() == [logged("run")]
    unbroken.resume("run", {"lr": 0.1}, change=True, from_step=10, local=True)
    assert sent() == sorted([logged("run"), logged("run/rolled-back/001")])
    track("run/rolled-back/001", ["mlflow"], print)
    assert len(runs_in(store)) == 2


def test_a_step_that_a_stop_left_unvalidated_waits_for_the_resume(store):
    with pytest.raises(SystemExit):
        train("run", trouble="term@10", trouble_in_validation=True, log_every_updates=1)
    track("run", ["mlflow"], print)
    unbroken.resume("run", local=True)
    track("run", ["mlflow"], print)
    assert in_mlflow(store, runs_in(store)[0]) == logged("run")


@pytest.mark.thorough
def test_a_sweeps_trials_are_grouped(store, without_ray):
    space = {"recipe": AWKWARD, "space": {"lr": [0.01, 0.02, 0.9]}, "asha": {"grace_steps": 5}}
    unbroken.sweep(space, {"trackers": ["mlflow", "wandb"]}, run_dir="sweep")
    (parent,) = (run for run in runs_in(store) if "mlflow.parentRunId" not in run.data.tags)
    trials = [r for r in runs_in(store) if r.data.tags.get("mlflow.parentRunId")]
    assert {run.data.tags["mlflow.parentRunId"] for run in trials} == {parent.info.run_id}
    assert {run.info.run_name: in_mlflow(store, run) for run in trials} == {
        f"sweep/000{number}": logged(f"sweep/trials/000{number}") for number in (1, 2, 3)
    }
    folders = Path("wandb").glob("offline-run-*")
    begun = [next(r.run for r in offline_records(each) if r.HasField("run")) for each in folders]
    assert [run.run_group for run in begun] == [parent.info.run_name] * 3
