import contextlib
import json
import math
import shutil
import sys
from pathlib import Path

import pytest
import torch

from tests.debugging import recipes
from tests.support.runs import AWKWARD, flip_a_bit, train
from unbroken import resume
from unbroken.checkpointing.reader import CheckpointReader
from unbroken.checkpointing.writer import CheckpointWriter
from unbroken.errors import DivergedError
from unbroken.run.ownership import own
from unbroken.settings.changes import affects_evaluation
from unbroken.settings.config import PREFIX, RESERVED
from unbroken.settings.schema import Settings
from unbroken.storage import open_folder

NON_FINITE = f"{recipes.__file__}:NonFinite"


def commit(place, step=1, **parts):
    CheckpointWriter(CheckpointReader(open_folder(place)), contextlib.nullcontext).commit(
        step, parts
    )


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def prune_after_manifest(monkeypatch, path):
    manifest = CheckpointReader.manifest

    def read_then_prune(reader, step):
        found = manifest(reader, step)
        if reader.folder.show(reader.path(step)) == str(path):
            shutil.rmtree(path)
        return found

    monkeypatch.setattr(CheckpointReader, "manifest", read_then_prune)


def test_free_settings_do_not_make_the_same_weights_different(unbroken, finished):
    train("other", stop_at=9, val_every_updates=7, keep_last=1)
    status, output = unbroken("diff", finished, "other")
    assert (status, "no step has a checkpoint in both" in output) == (1, True), output
    # Both runs now log at steps 4, 8 and 12, but their last rows cover different windows.
    resume("other", {"log_every_updates": 3, "val_seed": 1}, local=True)
    status, output = unbroken("diff", finished, "other")
    assert status == 0, output
    assert "log_every_updates" in output
    assert "left out, because of val_seed" in output


def test_free_settings_that_shape_previews_and_scores(unbroken, finished):
    train("other", keep_last=None, sample_batch_size=1)
    status, output = unbroken("diff", finished, "other")
    assert (status, "left out, because of sample_batch_size" in output) == (0, True), output
    # A new free setting appears in this set unless settings/changes.py lists it as harmless.
    keys = (name if name in RESERVED else PREFIX + name for name in Settings.model_fields)
    assert set(filter(affects_evaluation, keys)) == {
        *("val_seed", "val_batch_size", "preview_count", "sample_batch_size"),
        *("eval_features", "eval_samples", "eval_real_images", "unbroken.preview_prompts"),
        "unbroken.eval_reference",
    }


def test_a_newer_free_setting_is_told_from_an_option_of_its_name(unbroken, finished):
    train("other", hang_timeout=99, audit_every_updates=None)
    status, output = unbroken("diff", finished, "other")
    assert (status, "left out" in output, output.count("never touches")) == (0, False, 3), output

    option = "class Options(Options):\n        hang_timeout: int = 1"
    source = "from tests.support.recipes import Awkward\nOptions = Awkward.Options\n"
    Path("own.py").write_text(f"{source}class Own(Awkward):\n    {option}")
    for value in (1, 2):
        train(f"own{value}", "own.py:Own", stop_at=1, hang_timeout=value)
    assert "left out, because of hang_timeout" in unbroken("diff", "own1", "own2")[1]


def test_runs_that_diverged(unbroken):
    settings = {"fault": "loss", "diverge_after_skips": 1}
    train("stopped", NON_FINITE, stop_at=1, **settings)
    shutil.copytree("stopped", "late")
    with pytest.raises(DivergedError):
        resume("late", local=True)
    status, output = unbroken("diff", "stopped", "late")
    assert status == 1, output
    assert "at step 1, but B went on to step 2 and diverged" in output
    assert unbroken("diff", "stopped", "late", "--step", 1)[0] == 0

    train("finite", NON_FINITE, diverge_after_skips=1)
    with pytest.raises(DivergedError):
        train("early", NON_FINITE, **settings)
    status, output = unbroken("diff", "finite", "early")
    assert status == 1
    assert ["fault", "none", "loss"] in map(str.split, output.splitlines())
    assert "first differ at step 2: only B has a skip row" in output
    assert "B has no checkpoint, so no tensor is compared" in output


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda log: edit(log, '"val_loss": ', '"val_loss": x'), "log.jsonl is damaged in line 1"),
        (lambda log: edit(log, "{", "\0"), "log.jsonl is damaged in line 1"),
        (lambda log: log.unlink(), "log.jsonl is missing"),
        (
            lambda log: log.write_text("".join(log.read_text().splitlines(True)[-3:])),
            "log.jsonl lacks steps 0, 4, 5, 8",
        ),
        (lambda log: shutil.rmtree(log.parent / "samples"), "step-00000007.png is missing"),
    ],
)
def test_what_cannot_be_read_is_named_and_never_counts_as_identical(
    unbroken, finished, run, damage, expected
):
    damage(run / "log.jsonl")
    for other in (finished, run):
        status, output = unbroken("diff", other, run)
        assert (status, expected in output) == (1, True), output


def test_steps_before_a_fork_do_not_count_as_missing_rows(unbroken, finished):
    source = ("--init-from", finished / "checkpoints/step-00000010", "--keep-progress")
    unbroken("train", AWKWARD, "keep_last=null", "--local", "--run-dir", "fork", *source)
    status, output = unbroken("diff", finished, "fork")
    assert status == 0, output


def test_a_difference_is_located_and_ranked(unbroken):
    train("a", NON_FINITE, log_every_updates=1)
    train("b", NON_FINITE, log_every_updates=1, lr=0.1)
    status, output = unbroken("diff", "a", "b")
    assert status == 1
    assert "lr  0.001  0.1" in output
    assert "first differ at step 1: lr is 0.001 against 0.1" in output
    ranked = output.partition("Differing most")[2].splitlines()[1:4]
    assert all(line.startswith("  model.th ") for line in ranked)
    shares = [float(line.split()[-4]) for line in ranked]
    assert shares == sorted(shares, reverse=True)


def test_runs_at_different_steps(unbroken, finished, run):
    shutil.rmtree(run / "checkpoints/step-00000014")
    status, output = unbroken("diff", finished, run)
    assert (status, "they agree at step 10" in output) == (1, True)
    assert unbroken("diff", finished, run, "--step", 10)[0] == 0
    assert unbroken("diff", finished, run, "--step", 14)[0] == 2
    shutil.copytree(run / "checkpoints/step-00000005", "best")
    assert unbroken("diff", "best/", finished)[0] == 0
    assert unbroken("diff", "best", run / "checkpoints/step-00000010")[0] == 1
    assert unbroken("diff", "best", "nowhere")[0] == 2


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        ("log.jsonl", b'"val_loss_ema": ', b'"val_loss_ema": 1', "step 0: val_loss_ema is"),
        ("log.jsonl", b'"train", "step": 8', b'"lost", "step": 8', "only A has a train row"),
        ("samples/step-00000007.png", b"IEND", b"DNEI", "step 7: samples/step-00000007.png"),
        ("checkpoints/step-00000014/opt.th", b"exp_avg", b"exp_avh", "does not match its checksum"),
    ],
)
def test_logs_previews_and_optimizer_state_are_all_compared(
    unbroken, finished, run, file, old, new, expected
):
    content = (run / file).read_bytes()
    (run / file).write_bytes(content.replace(old + b"0", old).replace(old, new))
    status, output = unbroken("diff", finished, run)
    assert (status, expected in output) == (1, True), output


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (torch.tensor([math.nan, 1]), torch.tensor([math.nan, 1]), None),
        (torch.eye(2)[[1, 0]], torch.eye(2)[[1, 0]].T, None),
        (math.nan, math.nan, None),
        (torch.empty(0), torch.empty(0), None),
        (torch.eye(2).to_sparse(), torch.eye(2).to_sparse(), None),
        (torch.tensor(0.0), torch.tensor(-0.0), "equal as numbers but not as bits"),
        (0.0, -0.0, "0.0 against -0.0"),
        (torch.tensor([math.nan, 1]), torch.ones(2), "1 of 2 elements, some not finite"),
        (torch.ones(2), torch.ones(2, 1), "float32[2] against float32[2, 1]"),
        (torch.ones(1).bfloat16(), torch.zeros(1).bfloat16(), "by up to 1"),
        (torch.tensor([True]), torch.tensor([False]), "by up to 1"),
        ({"\x1b[2J": 1}, {}, "x.\\x1b[2J  only in A"),
    ],
)
def test_values_are_compared_by_their_bits(unbroken, first, second, expected):
    commit("a", model={"x": first, "y": 1})
    commit("b", model={"y": 1, "x": second})  # so that the files differ
    status, output = unbroken("diff", "a", "b")
    assert (status, (expected or "Bit-identical") in output) == (bool(expected), True), output


def test_another_recipe_whose_code_is_gone(unbroken):
    shutil.copy(recipes.__file__, "mine.py")
    train("a", "mine.py:NonFinite")
    train("b", "mine.py:Correct", max_steps=3)
    Path("mine.py").write_text("raise SystemExit(9)")
    status, output = unbroken("diff", "a", "b")
    assert status == 1
    assert ["recipe", "NonFinite", "Correct"] in map(str.split, output.splitlines())
    assert ["model-ema.th", "only", "in", "A"] in map(str.split, output.splitlines())


def test_diff_chooses_again_if_a_live_run_prunes_the_checkpoint(
    unbroken, finished, run, monkeypatch
):
    prune_after_manifest(monkeypatch, run / "checkpoints/step-00000014")
    assert "Checkpoints of step 10: identical" in unbroken("diff", finished, run)[1]


def test_verify_names_every_damaged_file(unbroken, run):
    CheckpointWriter(
        CheckpointReader(open_folder(run), "snapshots"), contextlib.nullcontext
    ).commit(7, {"ema": 1})
    status, output = unbroken("verify", run)
    assert (status, "4 checkpoints" in output, "1 snapshot" in output) == (0, True, True)
    flipped = [
        "checkpoints/step-00000000/manifest.json",
        "checkpoints/step-00000005/model.th",
        "checkpoints/step-00000005/opt.th",
        "snapshots/step-00000007/ema.th",
    ]
    for path in flipped:
        flip_a_bit(run, path)
    (run / "checkpoints/step-00000005/recipe.th").unlink()
    (run / "run.json").write_text("{")
    status, output = unbroken("verify", run)
    assert status == 1
    assert all(name in output for name in [*flipped, "recipe.th is missing", "run.json is damaged"])
    assert "Whole: 2 checkpoints (steps 10 and 14)" in output
    for part, status in [("", 1), ("step-00000000", 1), ("step-00000010", 0)]:
        assert unbroken("verify", run / "checkpoints" / part)[0] == status


def test_pruning_is_not_damage_but_losing_the_newest_is(unbroken, run, monkeypatch):
    prune_after_manifest(monkeypatch, run / "checkpoints/step-00000005")
    assert unbroken("verify", run) == (0, "run: whole, 3 checkpoints (steps 0, 10 and 14)\n")
    shutil.rmtree(run / "checkpoints/step-00000014")
    status, output = unbroken("verify", run)
    assert (status, "step-00000014 was saved, and is gone" in output) == (1, True)


def test_verify_says_what_a_killed_run_leaves_unknown(unbroken, run):
    (run / "attempts/0001.json").write_text(json.dumps({"checkpoint": None, "from_step": 0}))
    assert "was killed" not in unbroken("verify", run)[1]
    shutil.rmtree(run / "checkpoints")
    assert "was killed, and its log goes on to step 14" in unbroken("verify", run)[1]


@pytest.mark.parametrize("also", ["attempts", "checkpoints"])
def test_a_lost_record_is_damage(unbroken, run, also):
    (run / "run.json").unlink()
    shutil.rmtree(run / also)
    status, output = unbroken("verify", run)
    assert (status, "run.json is missing" in output) == (1, True), output


@pytest.mark.parametrize("file", ["run.json", "checkpoints/step-00000005/manifest.json"])
def test_a_newer_format_is_not_damage(unbroken, run, file):
    edit(run / file, '"format_version": ', '"format_version": 4')
    commit("z", model=1)
    Path("z/config.yaml").write_text("lr: 1")  # of a user's own loop, which has no run.json
    status, output = unbroken("verify", ".")
    assert (status, "DAMAGED" in output) == (2, False), output
    assert all(part in output for part in ("run: cannot be checked", "Upgrade", "z: whole"))


def test_verify_goes_through_folders_and_sweeps(unbroken):
    for place in ("runs/001-one", "runs/002-sweep/trials/0000", "runs/002-sweep/trials/0001"):
        commit(place, model=1)
    assert unbroken("verify", "runs")[1].endswith("Damage in none of 3 runs.\n")
    flip_a_bit("runs/002-sweep/trials/0001", "checkpoints/step-00000001/model.th")
    status, output = unbroken("verify", "runs")
    assert (status, "trials/0001: DAMAGED" in output, "1 of 3 runs" in output) == (1, True, True)
    assert unbroken("verify", "nowhere")[0] == 2
    assert unbroken("verify", "runs/001-one/checkpoints/step-00000001/model.th")[0] == 2


def test_a_live_run_is_read_without_ray_and_left_as_it_is(unbroken, location, monkeypatch):
    train(location, NON_FINITE, stop_at=2, log_every_updates=1)
    folder = open_folder(location)
    folder.log("log.jsonl").append(folder.log("log.jsonl").size(), b'{"event": "train", "st')
    folder.write("checkpoints/step-00000003/.unfinished", b"")
    monkeypatch.setitem(sys.modules, "ray", None)
    checkpoint = folder.child("checkpoints/step-00000002").location
    commands = [("replay", "--step", 2), ("diff", location), ("diff", checkpoint), ("verify",)]
    with own(folder):
        before = folder.walk(skip=".owner".__eq__)
        for name, *arguments in commands:
            status, output = unbroken(name, location, *arguments)
            assert status == 0, output
        assert folder.walk(skip=".owner".__eq__) == before


def test_a_copied_checkpoint_does_not_hide_the_damaged_run_beside_it(unbroken, finished):
    shutil.copytree(finished, "tree/keep/run")
    shutil.copytree(finished / "checkpoints/step-00000005", "tree/keep/step-00000005")
    flip_a_bit("tree/keep/run", "checkpoints/step-00000010/model.th")
    status, output = unbroken("verify", "tree")
    assert (status, "run: DAMAGED" in output) == (1, True), output
