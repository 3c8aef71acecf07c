"""`RunReader`, and telling what a folder holds."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import unbroken
from tests.support.runs import train
from unbroken.checkpointing.manifest import Manifest
from unbroken.run.run import Kind, RunReader, kind_of
from unbroken.storage import open_folder


def kind(path):
    return kind_of(open_folder(path))


def test_our_own_folders_are_recognised_whole_and_damaged():
    train("run", stop_at=2)
    with unbroken.Checkpointer("own", {"model": torch.nn.Linear(1, 1)}) as checkpoints:
        checkpoints.save(1)
    step = "run/checkpoints/step-00000002"
    shutil.copytree(step, "copied")
    assert [kind(path) for path in ("run", "own", "run/checkpoints", step, "copied")] == [
        Kind.RUN,
        Kind.RUN,
        Kind.CHECKPOINTS,
        Kind.CHECKPOINT,
        Kind.CHECKPOINT,
    ]
    for name in ("manifest.json", "final.th"):  # a user's own files
        Path("run", name).touch()
    Path(step, "manifest.json").unlink()
    Path("run/run.json").write_text("{")
    assert (kind(step), kind("run")) == (Kind.DAMAGED_CHECKPOINT, Kind.RUN)
    for name in (".owner", "attempts", "checkpoints"):
        shutil.rmtree(Path("run", name))
    assert kind("run") is Kind.RUN


@pytest.mark.parametrize(
    "file", ["run.json", "manifest.json", "model.th", "checkpoints/step-00000005/model.pt"]
)
def test_another_trainers_folder_with_one_of_our_names_is_not_ours(file):
    open_folder("theirs").write(file, b'{"format_version": 2}')
    assert kind("theirs") is Kind.OTHER


def test_the_typed_records_keep_all_that_format_1_stores():
    home = Path(__file__).parents[1] / "data/format-1"
    manifests = list(home.rglob("manifest.json"))
    attempts = list(home.rglob("attempts/*.json"))
    assert len(manifests) * len(attempts) > 0
    for path in manifests:
        stored = json.loads(path.read_bytes())
        again = json.loads(Manifest.decode(path.read_bytes(), str(path)).encode())
        assert stored.pop("details").items() <= again["details"].items()
        assert {key for key in stored if stored[key] != again[key]} == {
            "format_version",
            "checksum",
        }
    for path in attempts:
        attempt = RunReader(path.parents[1]).attempts()[int(path.stem) - 1]
        assert attempt.model_dump(mode="json", exclude_unset=True) == json.loads(path.read_bytes())
