"""Real hangs and dead loader workers, with --local and on Ray."""

import ctypes
import json
import os
import re
import signal
import time
from pathlib import Path

import pytest
import torch

import unbroken
from tests.support.processes import Process, command, reached, run_command, wait_for
from tests.support.recipes import Augmented, Awkward
from tests.support.runs import AWKWARD, bits, steps, train
from unbroken.launch.on_ray import roster
from unbroken.launch.watchdog import in_process, last_resort, stalls, stragglers
from unbroken.reports.status import read_status


def once(name):
    """Whether this is the first call with that name, in any process."""
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class Plain(Awkward):
    before_step = unbroken.Recipe.before_step


class HangsAfterAForwardPass(Plain):
    def loss(self, model, batch):
        losses = super().loss(model, batch)  # which has changed BatchNorm's buffers
        if model.training and self.step == 8 and once("hung"):
            try:  # noqa: SIM105
                time.sleep(1000)
            except BaseException:  # noqa: BLE001
                pass
        return losses


class SlowPreview(Plain):
    def sample(self, model, count, labels):
        time.sleep(4 * (self.step >= 7 and Path("slow").exists()))
        return super().sample(model, count, labels)


class StuckInC(Plain):
    def loss(self, model, batch):
        if self.step == 8:
            Path("stuck").touch()
            library = ctypes.PyDLL(None) if "HOLD_GIL" in os.environ else ctypes.CDLL(None)
            mutex = ctypes.create_string_buffer(64)
            library.pthread_mutex_lock(mutex)
            library.pthread_mutex_lock(mutex)
        return super().loss(model, batch)


class SignalsItsChild(Plain):
    def datasets(self):
        if not (child := os.fork()):
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        os.waitpid(child, 0)
        time.sleep(0.8)
        return super().datasets()


class Lagging(Awkward):
    def loss(self, model, batch):
        is_second = torch.distributed.is_initialized() and torch.distributed.get_rank() == 1
        time.sleep(0.25 * (is_second and model.training and self.step < 12))
        return super().loss(model, batch)


class Crashing(Augmented):
    def __getitem__(self, index):
        if index == 40 and torch.utils.data.get_worker_info():
            os.kill(os.getpid(), signal.SIGSEGV)
        return super().__getitem__(index)


class BadExample(Awkward):
    def datasets(self):
        return Crashing(53, seed=1), None


def run_impatiently(arguments):
    stalls.WARNING_SECONDS = stalls.STOP_SECONDS = stalls.STOP_GRACE_SECONDS = 1.5
    in_process.UNWIND_SECONDS, last_resort.SILENT_SECONDS = 2, 5  # it is silent while it unwinds
    roster.FROZEN_SECONDS, stragglers.WINDOW_SECONDS = 6, 1
    torch.utils.data.dataloader._MultiProcessingDataLoaderIter._try_get_data.__defaults__ = (0.1,)
    run_command(arguments)


def start(recipe, *arguments):
    """With the watchdog's waits, and DataLoader's, cut to a few seconds."""
    name = recipe if isinstance(recipe, str) else f"{__file__}:{recipe.__name__}"
    return Process(run_impatiently, ["train", name, *map(str, arguments), "--run-dir", "run"])


@pytest.fixture(scope="module")
def plain_bits(tmp_path_factory):
    train(run := tmp_path_factory.mktemp("plain") / "run", Plain)
    return bits(run)


def test_a_local_run_restarts_from_the_step_before_the_hang(plain_bits):
    output = start(HangsAfterAForwardPass, "hang_timeout=4", "--local").succeeds()
    assert "in forward and backward at step 9." in output
    assert "time.sleep(1000)" in output
    assert "Resuming at step 8" in output
    assert bits("run") == plain_bits


@pytest.mark.thorough
def test_slow_previews_are_not_killed_in_a_loop(plain_bits):
    Path("slow").touch()
    output = start(SlowPreview, "hang_timeout=3", "--local").succeeds()
    assert output.count("in preview after step 7. Training starts again") == 1
    assert "after step 14. Training starts again" not in output
    assert bits("run") == plain_bits


def test_status_shows_a_stall_and_a_signal_ends_it_with_no_step_lost(plain_bits):
    with start(Plain, "trouble=wait@9", "--local") as process:
        reached("wait@9", process)
        wait_for(lambda: "at step 9" in str(read_status("run").stall), unless_dead=process)
        shown = command("status", "run").succeeds()
        assert json.loads(command("status", "run", "--json").succeeds())["stall"]["worker"] == 0
        os.kill(process.pid, signal.SIGTERM)
        assert process.wait() == 143, process.output
    assert "in forward and backward at step 9, since" in shown
    assert "in _make_trouble" in shown
    status = read_status("run")
    assert (status.state, status.reason, status.stall) == ("stopped", "SIGTERM", None)
    assert steps("run")[-1] == 8
    train("run", Plain, trouble=None)
    assert bits("run") == plain_bits


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("holds_gil", "ending", "status"),
    [(False, "signal", 143), (True, "signal", -9), (True, "--stop-after=8s", -9)],
)
def test_a_call_that_never_returns_to_python_cannot_outlast_a_stop(
    holds_gil, ending, status, monkeypatch
):
    if holds_gil:
        monkeypatch.setenv("HOLD_GIL", "1")
    with start(StuckInC, "--local", *[ending] * (ending != "signal")) as process:
        wait_for(Path("stuck").exists, unless_dead=process)
        if ending == "signal":
            time.sleep(0.2)
            os.kill(process.pid, signal.SIGTERM)
        assert process.wait(60) == status, process.output
    assert "can be resumed" in process.output


def test_a_signal_to_a_forked_child_does_not_stop_the_run():
    assert "Finished at step 14" in start(SignalsItsChild, "--local").succeeds()


def test_dead_loader_workers_are_replaced(unbroken_bits):
    output = start(AWKWARD, "trouble=loader@2+loader@7", "loader_workers=2", "--local").succeeds()
    assert output.count("A loader worker ended with SIGKILL. New ones take over") == 2
    assert bits("run") == unbroken_bits


def test_an_example_that_always_kills_its_loader_worker_is_named():
    process = start(BadExample, "loader_workers=1", "shuffle=false", "--local")
    assert process.wait() == 1
    assert "SIGSEGV, 3 times, last while it loaded the examples 38, 39, 40 and 41" in process.output


@pytest.mark.ray
@pytest.mark.thorough
@pytest.mark.usefixtures("shared_ray")
def test_on_ray_a_frozen_rank_0_is_replaced_and_a_signal_ends_a_hang(unbroken_bits):
    with start(AWKWARD, "trouble=stop@7+wait@13", "--workers", 2) as driver:
        reached("wait@13", driver)
        wait_for(lambda: "at step 13" in str(read_status("run").stall), unless_dead=driver)
        os.kill(driver.pid, signal.SIGTERM)
        assert driver.wait() == 143, driver.output
    assert "is frozen, and has not answered" in driver.output
    assert "Resuming at step 7 of 14 on 2 workers" in driver.output
    assert "in _make_trouble" in driver.output
    # A group that Ray restarts before the driver has left takes one more step.
    assert re.search(r"Stopped at step 1[34] \(SIGTERM\)", driver.output)
    train("run")
    assert bits("run") == unbroken_bits


@pytest.mark.ray
@pytest.mark.thorough
@pytest.mark.usefixtures("shared_ray")
def test_on_ray_a_slow_worker_is_named_and_a_hung_one_restarted():
    settings = {"drop_last": True, "microbatches": 6}
    arguments = [f"{key}={value}" for key, value in settings.items()]
    arguments += ["trouble=wait@13", "trouble_rank=1", "hang_timeout=10", "--workers=2"]
    output = start(Lagging, *arguments).succeeds()
    assert re.search(r"Worker 1 on .* is steadily slow", output)
    assert re.search(
        r"Worker 1 on .* at step 13. It was killed.\n.*Resuming at step 13", output, re.S
    )
    train("unbroken", **settings)
    assert bits("run") == bits("unbroken")


@pytest.mark.ray
@pytest.mark.thorough
@pytest.mark.usefixtures("shared_ray")
def test_a_sweep_replaces_a_frozen_trial(unbroken_bits):
    Path("space.yaml").write_text(f"recipe: {AWKWARD}\nspace: {{lr: [0.02]}}\n")
    sweep = ["sweep", "space.yaml", "trouble=stop@7", "--run-dir", "sweep"]
    assert re.search(r"Trial 1 on .* is frozen", Process(run_impatiently, sweep).succeeds())
    assert bits("sweep/trials/0001")["checkpoint"] == unbroken_bits["checkpoint"]
