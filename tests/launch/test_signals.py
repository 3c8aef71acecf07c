import os
import signal
from pathlib import Path

import pytest

from tests.support.processes import command, reached, wait_for
from tests.support.runs import AWKWARD, bits, log, steps, train
from unbroken import InputError
from unbroken.launch.options import parse_duration


def start(*settings):
    return command("train", AWKWARD, *settings, "--local", "--run-dir", "my run")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_the_whole_process_group(number, unbroken_bits):
    with start("trouble=wait@8", "loader_workers=2") as process:
        reached("wait@8", process)
        os.killpg(process.pid, number)
        wait_for(lambda: "Stopping" in process.output)
        Path("go").touch()
        assert process.wait() == 128 + number, process.output
    assert "unbroken resume 'my run' --local" in process.output
    assert steps("my run")[-1] == 8
    command("resume", "my run", "--local").succeeds()
    assert bits("my run") == unbroken_bits


@pytest.mark.parametrize("step", [10, 14])
def test_a_signal_cuts_a_validation_short_and_the_resume_makes_up_for_it(step, unbroken_bits):
    assert start(f"trouble=term@{step}", "trouble_in_validation=true").wait() == 143
    assert steps("my run")[-1] == step > log("my run", "validation")[-1]["step"]
    train("my run")
    assert bits("my run") == unbroken_bits


def test_a_second_ctrl_c_exits_at_once(unbroken_bits):
    with start("trouble=wait@8") as process:
        reached("wait@8", process)
        os.kill(process.pid, signal.SIGINT)
        wait_for(lambda: "Stopping" in process.output)
        os.kill(process.pid, signal.SIGINT)
        assert process.wait() == 130
    train("my run")
    assert bits("my run") == unbroken_bits


POOLED = """
import multiprocessing, time
from tests.support import recipes

class Pooled(recipes.Awkward):
    def datasets(self):
        for _ in range(5):
            with multiprocessing.get_context("fork").Pool(2) as pool:
                pool.map_async(time.sleep, [60, 60])
        return super().datasets()
"""


def test_a_recipes_own_pool_of_processes_can_be_ended(unbroken_bits):
    Path("pooled.py").write_text(POOLED)
    output = command("train", "pooled.py", "--local", "--run-dir", "run").succeeds()
    assert "Stopping" not in output
    assert bits("run") == unbroken_bits


def test_stop_after():
    output = start("max_steps=1e9", "--stop-after", "0.5s").succeeds()
    assert f"Stopped at step {steps('my run')[-1]} (--stop-after)" in output


def test_durations():
    seconds = {"3h50m": 13800, "1d 2s": 86402, "1.5m": 90, "90": 90, 2: 2}
    assert {given: parse_duration(given) for given in seconds} == seconds
    for bad in ("", "soon", "50m3h", "0s", "-1", -1):
        with pytest.raises(InputError):
            parse_duration(bad)
