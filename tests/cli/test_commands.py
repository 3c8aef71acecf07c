import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.processes import command
from tests.support.runs import AWKWARD, all_files, train

EXAMPLE = Path(__file__).parents[2] / "examples" / "denoiser.py"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train edm max_step=5", "Did you mean 'max_steps'?"),
        ("train edm lr=-1", "lr=-1"),
        ("train edm lr", "KEY=VALUE"),
        ("train edn", "Did you mean 'edm'?"),
        ("train nothing.py", "No such file"),
        ("train nothing:Here", "no module 'nothing'"),
        ("train edm --config nothing.yaml", "No such file"),
        ("train edm --workers 0", "--workers"),
        ("train edm --workers 2 --local", "microbatches=2"),
        ("train edm --stop-after soon", "3h50m"),
        ("train edm --run-dir /proc/nowhere/run", "Cannot use /proc/nowhere/run"),
        ("train edm --run-dir /dev/null", "Cannot use /dev/null"),
        ("train edm --run-dir ftp://somewhere/run", "not supported"),
        ("train edm drop_last=true batch_size=5000", "leaves no batch"),
        ("train edm drop_last=true batch_size=5000 --local --run-dir a/b/c", "leaves no batch"),
        ("resume nowhere", "no run in"),
        ("sample nowhere --out x.png", "no run in"),
        ("sample nowhere --out x.jpg", ".png"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(arguments, message):
    process = command(*arguments.split())
    assert process.wait() == 2, process.output
    (line,) = [line for line in process.output.splitlines() if not line.startswith("Run dir")]
    assert message in line
    assert all_files(".") == []


def test_an_error_in_a_recipe_shows_the_users_own_traceback():
    process = command("train", AWKWARD, "trouble=raise@1", "--local")
    assert process.wait() == 1
    assert "in _make_trouble" in process.output
    assert "unbroken/training" not in process.output


def test_a_diverged_run_exits_1():
    process = command("train", AWKWARD, "nan_steps=[2,3]", "diverge_after_skips=2", "--local")
    assert process.wait() == 1
    assert "diverged" in process.output


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], text=True, check=True, **options)


def test_help_imports_no_torch():
    done = python("-X", "importtime", "-m", "unbroken", "--help", capture_output=True)
    assert "Usage: unbroken" in done.stdout
    assert " torch" not in done.stderr


def test_local_needs_no_ray_and_draws_a_bar_in_a_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    code = "import sys; sys.modules['ray'] = None; from unbroken.cli import main; main()"
    python("-c", code, "train", EXAMPLE, "max_steps=5", "--local", stdout=terminal)
    shown = os.read(screen, 10_000).decode()
    assert "step 1/5" in shown
    assert "\x1b[2K" in shown
    assert shown.rstrip().endswith("Results are in runs/001-denoiser")


def test_sample():
    train("run")

    def images(*arguments):
        command("sample", "run", "--count", 130, "--out", "out.npz", *arguments).succeeds()
        assert list(np.load("out.npz")) == ["images"]
        return np.load("out.npz")["images"]

    first = images()
    assert (first.shape, first.dtype) == ((130, 2, 3, 1), np.uint8)
    assert np.array_equal(first, images("--weights", "ema", "--step", 14))
    for other in (["--weights", "raw"], ["--weights", "ema2"], ["--seed", 1], ["--step", 10]):
        assert not np.array_equal(first, images(*other))
    for bad in (["--weights", "ema3"], ["--step", 3], ["lr=1"], ["--count", 0]):
        assert command("sample", "run", "--out", "x.png", *bad).wait() == 2
