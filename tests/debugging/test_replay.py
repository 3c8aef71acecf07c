import functools
import json
import math
import os
import pty
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch

from tests.debugging import recipes
from tests.support import adversarial
from tests.support.processes import Process
from tests.support.runs import AWKWARD, flip_a_bit, log, train
from tests.train_fns.building import SHORT, SMALL, save_images
from unbroken import cli, resume
from unbroken.checkpointing.reader import CheckpointReader
from unbroken.datasets.order import DataOrder

NON_FINITE = f"{recipes.__file__}:NonFinite"
MATCHES = "The logged values match bit for bit"


def rows_under(heading, output):
    lines = output.partition(f"\n  {heading} ")[2].partition("\n\n")[0].splitlines()[1:]
    return [line.split() for line in lines]


def test_a_step_is_shown_with_the_runs_examples_loss_and_norms(unbroken):
    train("run", log_every_updates=1)
    status, output = unbroken("replay", "run", "--step", 13)
    assert status == 0, output
    assert "from the checkpoint of step 10" in output
    assert MATCHES in output
    logged = log("run", "train")[12]
    assert f"loss {logged['train_loss']:.6g}" in output

    microbatches = rows_under("microbatch", output)
    assert [int(i) for row in microbatches for i in row[4:]] == DataOrder(53, 24, 0).batch(
        12
    ).tolist()
    mean = sum(float(row[1]) * len(row[4:]) for row in microbatches) / 24
    assert mean == pytest.approx(logged["train_loss"], rel=1e-4)  # as printed
    norms = [float(row[1]) for row in rows_under("layer", output)]
    assert norms == sorted(norms, reverse=True)
    assert logged["grad_norm_max"] > 1, "so these are from before the clipping"
    assert torch.tensor(norms).norm() == pytest.approx(logged["grad_norm_max"], rel=1e-3)


def test_each_phase_is_shown_with_the_microbatches_that_have_targets(unbroken):
    train("run", adversarial.__file__, max_steps=3, nan_steps=[2], log_every_updates=1)
    status, output = unbroken("replay", "run", "--step", 2)
    assert status == 0, output
    assert re.findall(r"Phase (\w+): loss", output) == ["critic", "penalty", "generator"]
    assert "The update of generator is skipped: the loss is not finite" in output
    assert MATCHES in output
    examples = [list(map(int, row[3:])) for row in rows_under("microbatch", output)]
    assert 0 < len(examples) < 7
    assert all(any(index % 4 == 0 for index in own) for own in examples)


def test_a_diverged_runs_last_line_is_a_command_that_works(unbroken):
    settings = ("nan_steps=[7,8]", "diverge_after_skips=2", "--run-dir", "my run")
    last = unbroken("train", AWKWARD, "--local", *settings)[1].splitlines()[-1]
    status, output = unbroken(*shlex.split(last)[1:])
    assert status == 0, output
    assert "Step 7 " in output
    assert "The update is skipped" in output
    assert MATCHES in output


def test_a_run_that_diverged_in_its_last_evaluation(unbroken):
    last = unbroken("train", NON_FINITE, "fault=data", "--local")[1].splitlines()[-1]
    assert "the evaluation after it was not" in unbroken(*shlex.split(last)[1:])[1]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("data", ["In microbatch 1", "batch[0] is not finite as it arrives, in example 7"]),
        ("forward", ["sqrt made a NaN, in 1 (Root)", "x.sqrt()", "non-finite output: 1 (Root)"]),
        ("loss", ["div made an infinity, in loss()", "loss / 0", "Every module's output is fin"]),
        ("backward", ["the loss is finite", "Backward: SqrtBackward0", "1 (Root)", "x.sqrt()"]),
        ("none", ["No anomaly"]),
    ],
)
def test_anomaly_names_where_the_first_nan_or_infinity_appears(unbroken, fault, expected):
    train("run", NON_FINITE, fault=fault, stop_at=2, log_every_updates=2)
    status, output = unbroken("replay", "run", "--step", 2, "--anomaly")
    assert status == 0, output
    assert all(part in output for part in [*expected, MATCHES]), output


def test_a_compiled_run_is_replayed_compiled_but_inspected_in_eager_mode(unbroken, monkeypatch):
    def other_kernels(graph, _):
        return lambda *inputs: [output * 1.001 for output in graph(*inputs)]

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=other_kernels))
    train("run", NON_FINITE, 3, fault="forward", compile=True, log_every_updates=1, max_steps=9)
    assert f"{MATCHES}: 3 rows, up to step 3" in unbroken("replay", "run", "--step", 3)[1]
    status, output = unbroken("replay", "run", "--step", 2, "--anomaly")
    assert status == 0, output
    expected = ("non-finite output: 1 (Root)", "without torch.compile", "None covers step 2")
    assert all(part in output for part in expected), output


def test_norms_do_not_include_the_loss_scale(unbroken):
    norms = {}
    for precision in ("fp16", "fp32"):
        train(precision, NON_FINITE, precision=precision, lr=0, max_steps=6)
        output = unbroken("replay", precision, "--step", 6)[1]
        rows = [row[2] for row in rows_under("microbatch", output)]
        norms[precision] = [float(n) for n in rows + [r[1] for r in rows_under("layer", output)]]
    assert norms["fp16"] == pytest.approx(norms["fp32"], rel=0.01)


def test_damage_and_pruning_make_the_replay_start_further_back(unbroken, run, monkeypatch):
    flip_a_bit(run, "checkpoints/step-00000010/opt.th")
    shutil.rmtree(run / "checkpoints/step-00000000")
    load = CheckpointReader.load

    def prune_then_load(reader, step):
        shutil.rmtree(run / "checkpoints/step-00000005", ignore_errors=True)
        return load(reader, step)

    monkeypatch.setattr(CheckpointReader, "load", prune_then_load)
    status, output = unbroken("replay", run, "--step", 11)
    assert status == 0, output
    assert re.findall(r"step-\d+/[\w.]+", output) == ["step-00000010/opt.th"]
    assert "from the initial weights" in output
    assert f"{MATCHES}: 9 rows, up to step 12" in output


def test_a_run_that_started_from_existing_weights_needs_a_checkpoint(unbroken, run):
    record = json.loads((run / "run.json").read_text())
    forked = {"lineage": {"source": "elsewhere"}, "checksum": None}
    (run / "run.json").write_text(json.dumps(record | forked))
    shutil.rmtree(run / "checkpoints/step-00000000")
    status, output = unbroken("replay", run, "--step", 5)
    assert status == 2
    assert "first step that can be replayed is 6" in output


def test_the_log_matches_across_changes_of_the_logging_period(unbroken):
    train("run", stop_at=6, keep_last=1, keep_best=0)
    resume("run", {"log_every_updates": 3}, local=True, stop_at=9)
    resume("run", {"log_every_updates": 7}, local=True)
    assert [row["step"] for row in log("run", "train")] == [4, 9, 14]
    status, output = unbroken("replay", "run", "--step", 14)
    assert (status, "from the initial weights" in output) == (0, True), output
    assert f"{MATCHES}: 10 rows, up to step 14" in output


def test_past_the_end_of_a_torn_log(unbroken, run):
    text = (run / "log.jsonl").read_text()
    (run / "log.jsonl").write_text(text[: text.index('"step": 12') + 60])
    status, output = unbroken("replay", run, "--step", 12)
    assert status == 0, output
    assert all(part in output for part in ("ends before step 12", "Step 12 ", "Not confirmed"))


def test_a_mismatch_is_reported_with_its_likely_cause(unbroken, monkeypatch):
    recipe = Path(shutil.copy(recipes.__file__, "mine.py"))
    train("run", "mine.py:NonFinite", log_every_updates=1)
    recipe.write_text(recipe.read_text().replace(".square().mean() + ", ".square().sum() + "))
    monkeypatch.setattr(torch, "__version__", "1.0")
    status, output = unbroken("replay", "run", "--step", 3, "--new-code")
    assert status == 1
    assert "Step 3 " in output
    assert MATCHES not in output
    pattern = r"differs from the run: .* up to step 1 .* torch was .*; .* trained with code/"
    assert re.search(pattern, output.splitlines()[-1]), output


@pytest.mark.parametrize("key", ["grad_norm_max", "lr", "train_"])
def test_more_than_the_loss_must_match(unbroken, run, key):
    rows = log(run)
    row = next(row for row in rows if (row["event"], row["step"]) == ("train", 12))
    key = next(name for name in row if name.startswith(key) and "train_loss" not in name)
    row[key] = math.nextafter(row[key], math.inf)
    (run / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    status, output = unbroken("replay", run, "--step", 12)
    assert (status, f"differs from the run: {key} " in output) == (1, True), output


def test_data_and_versions_are_checked_without_a_checkpoint(unbroken, run, monkeypatch):
    shutil.rmtree(run / "checkpoints")
    monkeypatch.setattr(torch, "__version__", "1.0")
    assert "may differ from the run's: torch was" in unbroken("replay", run, "--step", 1)[1]
    attempt = run / "attempts/0001.json"
    attempt.write_text(json.dumps(json.loads(attempt.read_text()) | {"train_size": 54}))
    status, output = unbroken("replay", run, "--step", 1)
    assert (status, "trained on 54 examples" in output) == (2, True), output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--step 0", "1 to 14"),
        ("--step 15", "1 to 14"),
        ("--step 3 --pdb --microbatch 2", "microbatches 0 to 1"),
        ("--step 3 --microbatch 1", "Add --pdb"),
        ("--step 3 lr=1", "lr shaped the training"),
    ],
)
def test_bad_input(unbroken, finished, arguments, message):
    status, output = unbroken("replay", finished, *arguments.split())
    assert (status, output.count("\n")) == (2, 1)
    assert message in output


def _at_a_terminal(path, arguments):
    terminal = os.open(path, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(terminal, stream)
    sys.stdin, sys.argv = os.fdopen(0), ["unbroken", *arguments]
    cli.main()


@pytest.mark.parametrize("last", ["c", "q"])
def test_pdb_stops_in_the_users_loss(finished, last):
    screen, terminal = pty.openpty()
    arguments = ["replay", str(finished), "--step", "12", "--pdb", "--microbatch", "1"]
    shown = b""
    with Process(_at_a_terminal, os.ttyname(terminal), arguments) as process:
        for prompts, keys in enumerate(["n", "p batch['index'].tolist(), self.step", last], 1):
            while shown.count(b"(Pdb) ") < prompts:
                shown += os.read(screen, 10_000)
            os.write(screen, f"{keys}\n".encode())
        assert process.wait() == 0
    os.write(terminal, b"END")
    while not shown.endswith(b"END"):
        shown += os.read(screen, 10_000)
    assert re.search(r"recipes.py\(\d+\)loss\(\)", shown.decode())
    assert f"({DataOrder(53, 24, 0).batch(11)[3:].tolist()}, 11)" in shown.decode()
    assert (b"Step 12 " in shown) == (last == "c")
    assert b"Traceback" not in shown


def test_the_data_may_be_a_copy_but_not_other_data(unbroken):
    for name, seed in [("set.npz", 0), ("copy.npz", 0), ("other.npz", 1)]:
        save_images(name, seed)
    train("run", "vae", **SHORT, **SMALL["vae"], checkpoint_every_updates=2)
    status, output = unbroken("replay", "run", "--step", 3, "data=copy.npz")
    assert (status, MATCHES in output) == (0, True), output
    status, output = unbroken("replay", "run", "--step", 3, "data=other.npz")
    assert (status, "data has changed" in output) == (2, True), output
