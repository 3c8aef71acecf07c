"""Damage is detected, named and stepped over."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import unbroken
from tests.support.cases import cases
from tests.support.runs import all_files, bits, flip_a_bit, steps, train
from unbroken.checkpointing.manifest import Manifest
from unbroken.checkpointing.parts import write_part
from unbroken.checkpointing.reader import CheckpointReader
from unbroken.errors import DamageError
from unbroken.storage import open_folder

NEWEST = "checkpoints/step-00000010"
FORMAT_1 = Path(__file__).parents[1] / "data" / "format-1"
DAMAGE = {
    "missing": lambda run, path: open_folder(run).delete(path),
    "empty": lambda run, path: open_folder(run).write(path, b""),
    "truncated": lambda run, path: open_folder(run).write(path, open_folder(run).read(path)[:-9]),
    "flipped": flip_a_bit,
}


@pytest.mark.parametrize("kind", cases(DAMAGE, quick=["flipped"]))
def test_damage_to_any_file_is_named_and_stepped_over(kind, unbroken_bits, capsys):
    train("start", stop_at=10)
    for file in open_folder("start").list(NEWEST):
        run = shutil.copytree("start", file)
        DAMAGE[kind](run, f"{NEWEST}/{file}")
        train(run)
        assert f"{NEWEST}/{file}" in capsys.readouterr().err
        assert bits(run) == unbroken_bits
        assert len(open_folder(run).list("checkpoints/damaged-00000010")) == 9 - (kind == "missing")


@pytest.mark.thorough
@pytest.mark.parametrize("file", ["manifest.json", "opt.th"])
def test_a_lost_file_on_an_object_store_is_damage_and_not_an_unfinished_save(
    bucket, file, unbroken_bits, capsys
):
    run = bucket.uri("run")
    train(run, stop_at=10)
    open_folder(run).delete(f"{NEWEST}/{file}")
    train(run)
    assert file in capsys.readouterr().err
    assert bits(run) == unbroken_bits
    assert "model.th" in open_folder(run).list("checkpoints/damaged-00000010")


@pytest.mark.parametrize("frozen", [None, {"size": 5, "xxh3_128": "cd"}])
def test_no_flipped_bit_of_a_manifest_passes(frozen):
    files = {"a.th": {"size": 3, "xxh3_128": "ab"}}
    manifest = Manifest(step=10, files=files, score=0.5, frozen=frozen)
    data = manifest.encode()
    assert Manifest.decode(data, "it") == manifest
    for position in range(8 * len(data)):
        flipped = (int.from_bytes(data) ^ 1 << position).to_bytes(len(data))
        with pytest.raises(DamageError):
            Manifest.decode(flipped, "it")


def test_with_no_good_checkpoint_nothing_is_touched():
    train("run", stop_at=10)
    for step in steps("run"):
        flip_a_bit("run", f"checkpoints/step-{step:08d}/model.th")
    before = all_files("run"), Path("run/log.jsonl").read_bytes()
    with pytest.raises(unbroken.UnbrokenError, match="Every checkpoint"):
        train("run")
    assert (all_files("run"), Path("run/log.jsonl").read_bytes()) == before


def test_lost_checkpoints_are_no_quiet_fresh_start():
    train("run", stop_at=10)
    shutil.rmtree("run/checkpoints")
    with pytest.raises(unbroken.UnbrokenError, match="had a checkpoint at step 10"):
        train("run")


def test_a_finished_run_with_a_damaged_end_is_finished_again(unbroken_bits):
    train("run")
    flip_a_bit("run", "checkpoints/step-00000014/model-ema.th")
    train("run")
    assert bits("run") == unbroken_bits


@pytest.mark.parametrize("file", [f"{NEWEST}/manifest.json", "run.json"])
def test_a_newer_format_is_refused_by_name(file):
    train("run", stop_at=10)
    path = Path("run", file)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 4}))
    before = all_files("run")
    with pytest.raises(unbroken.InputError, match="format version 4"):
        train("run")
    assert all_files("run") == before


def replace_part(name, state):
    folder = open_folder("run")
    manifest = CheckpointReader(folder).manifest(10)
    manifest.files[name] = write_part(folder, f"{NEWEST}/{name}", state)
    folder.write(f"{NEWEST}/manifest.json", manifest.encode())


@pytest.mark.parametrize("name", ["model.th", "model-ema2.th", "opt.th"])
def test_a_part_that_does_not_fit_is_an_error(name):
    train("run", stop_at=10)
    replace_part(name, {"something": torch.ones(1)})
    with pytest.raises(unbroken.UnbrokenError, match=f"Cannot load {name}"):
        train("run")


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("executed"),)


def test_nothing_in_a_checkpoint_is_executed():
    train("run", stop_at=10)
    replace_part("recipe.th", Payload())
    with pytest.raises(unbroken.UnbrokenError, match="not loaded"):
        train("run")
    assert not Path("executed").exists()


def test_a_checkpoint_of_another_run_is_refused():
    train("run", stop_at=5)
    train("other", stop_at=10, lr=0.5)
    shutil.copytree(f"other/{NEWEST}", f"run/{NEWEST}")
    with pytest.raises(unbroken.InputError, match="another run"):
        train("run")


def test_strays_are_left_alone_and_steps_sort_as_numbers(unbroken_bits):
    train("run", stop_at=9)
    strays = [
        "checkpoints/step-9/x",
        "checkpoints/step-00000011.bak/x",
        "checkpoints/step-00000012",
    ]
    for stray in [*strays, "samples/mine.png", "notes.txt"]:
        open_folder("run").write(stray, b"mine")
    train("run")
    assert set(strays) < set(all_files("run"))
    assert bits("run")["checkpoint"] == unbroken_bits["checkpoint"]
    for step in (99_999_999, 100_000_000):
        Path(f"run/checkpoints/step-{step}").mkdir()
    assert steps("run")[-2:] == [99_999_999, 100_000_000]


def test_a_run_of_format_1_opens_whole_and_goes_on():
    """tests/data/format-1 is for good. Never write it again: add a folder for each new format."""
    shutil.copytree(FORMAT_1, "run")
    stored = CheckpointReader(open_folder("run")).load(4).parts
    assert stored["model"]["2.bias"].tolist() == [0.07958131283521652, -0.09346252679824829]
    assert unbroken.resume("run", local=True, stop_at=4).step == 4
    assert unbroken.resume("run", local=True).status == "finished"
    assert CheckpointReader(open_folder("run")).load(8).parts["opt"]["state"][0]["step"] == 8
    assert (
        Path("run/train_log.csv").read_text().startswith((FORMAT_1 / "train_log.csv").read_text())
    )


def test_an_unreadable_file_is_damage_and_does_not_block_an_earlier_stop(capsys):
    train("run", stop_at=10)
    Path("run", NEWEST, "opt.th").unlink()
    Path("run", NEWEST, "opt.th").mkdir()
    assert train("run", stop_at=7).step == 7
    assert "opt.th is unreadable" in capsys.readouterr().err


def test_a_damaged_record_is_written_again_by_train(unbroken_bits):
    train("run", stop_at=10)
    Path("run/run.json").write_text("")
    with pytest.raises(unbroken.InputError, match="unbroken train RECIPE --config"):
        unbroken.resume("run", local=True)
    train("run", stop_at=12)
    unbroken.resume("run", local=True)
    assert bits("run") == unbroken_bits
