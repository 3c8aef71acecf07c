"""Runs on a real embedded Ray under TorchTrainer, with signals sent to real processes."""

import ipaddress
import os
import re
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from tests.support.processes import command, reached, wait_for
from tests.support.runs import AWKWARD, bits, results, steps, train

pytestmark = pytest.mark.ray


def start(*arguments):
    return command("train", AWKWARD, *arguments, "--run-dir", "run")


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def assert_all_end(processes):
    _, alive = psutil.wait_procs(processes, timeout=30)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_a_worker_is_killed_and_then_the_driver(unbroken_bits):
    with start("trouble=wait@7+wait@13", "trouble_rank=1", "--workers", 3) as driver:
        worker = reached("wait@7", driver)
        os.kill(worker, signal.SIGKILL)
        reached("wait@13", driver)
        wait_for(lambda: "step 10 " in driver.output)
        processes = descendants(driver)
        driver.kill()
    assert "Worker 1 died" in driver.output or "Lost contact" in driver.output
    assert "Resuming at step 7 of 14 on 3 workers" in driver.output
    train("run")  # at once, while Ray is still dying
    assert_all_end(processes)
    assert bits("run") == unbroken_bits


@pytest.mark.thorough
@pytest.mark.usefixtures("shared_ray")
def test_a_sharded_run_goes_back_to_its_checkpoint():
    trouble = "trouble=wait@7", "trouble_rank=1"
    with start("sharding=optimizer", *trouble, "--workers", 3) as driver:
        worker = reached("wait@7", driver)
        wait_for(lambda: 5 in steps("run"))
        os.kill(worker, signal.SIGKILL)
        assert driver.wait() == 0, driver.output
    assert "goes back to its checkpoint of step 5" in driver.output
    assert "Resuming at step 5 of 14 on 3 workers" in driver.output
    train("unbroken")
    assert results("run") == results("unbroken")


@pytest.mark.thorough
def test_ray_stays_on_loopback_and_outlives_a_signal_to_every_process(monkeypatch, unbroken_bits):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")  # Unbroken must set this itself
    with start("trouble=wait@7", "--workers", 2) as driver:
        reached("wait@7", driver)
        processes = [psutil.Process(driver.pid), *descendants(driver)]
        sockets = [found for p in processes if p.is_running() for found in p.net_connections()]
        hosts = {ipaddress.ip_address(end.ip) for s in sockets for end in (s.laddr, s.raddr) if end}
        assert {
            host for host in hosts if not (getattr(host, "ipv4_mapped", 0) or host).is_loopback
        } == set()
        for process in processes:  # as SLURM does
            if process.is_running():
                process.send_signal(signal.SIGTERM)
        wait_for(lambda: "Stopping" in driver.output)
        Path("go").touch()
        assert driver.wait() == 143, driver.output
    assert_all_end(processes)
    assert "unbroken resume run --workers 2" in driver.output
    assert "ray" not in driver.output
    assert "Reporting training result" not in driver.output
    train("run")
    assert bits("run") == unbroken_bits


@pytest.mark.thorough
@pytest.mark.usefixtures("shared_ray")
def test_an_error_in_the_recipe_is_shown_and_not_retried():
    driver = start("trouble=raise@7", "trouble_rank=1", "microbatches=2", "--workers", 5)
    assert driver.wait() == 1
    assert "Starting 2, not 5" in driver.output
    assert 'raise ZeroDivisionError("the recipe\'s own fault")' in driver.output
    assert Path("raised").read_text() == "once\n"
    assert steps("run")[-1] >= 6  # rank 0 saved what it had


@pytest.mark.thorough
@pytest.mark.usefixtures("shared_ray")
def test_a_failed_gpu_restarts_the_group_unless_it_fails_at_that_step_again(unbroken_bits):
    driver = start("trouble=gpu@3+illegal@7", "--workers", 1, "--max-failures", -1)
    assert driver.wait() == 1
    assert "The GPU of worker 0 failed: CUDA error: uncorrectable ECC error\n" in driver.output
    assert "was encountered\nThis has happened 2 times after step 6" in driver.output
    assert Path("raised").read_text() == "once\n" * 2
    train("run")
    assert bits("run") == unbroken_bits


@pytest.mark.thorough
@pytest.mark.usefixtures("shared_ray")
def test_a_device_side_assert_is_the_recipes_fault_and_is_not_retried():
    driver = start("trouble=assert@7", "--workers", 1, "--max-failures", -1)
    assert driver.wait() == 1
    assert "in _make_trouble" in driver.output
    assert "a label or an index that is out of range" in driver.output
    assert Path("raised").read_text() == "once\n"


NO_ROUTE = """
import torch
from unbroken.parallel import group
from recipes import Awkward

def fail(*_):
    raise torch.distributed.DistBackendError("NCCL error: no route to the peer")

group.all_gather_single = fail

class Unreachable(Awkward): ...
"""


@pytest.mark.thorough
@pytest.mark.usefixtures("shared_ray")
def test_a_group_whose_first_collective_fails_is_not_started_again():
    shutil.copy(AWKWARD, "recipes.py")
    Path("no_route.py").write_text(NO_ROUTE)
    driver = command("train", "no_route.py", "--workers", 2, "--max-failures", -1)
    assert driver.wait() == 1
    reason = r"first collective over gloo failed.*\nNCCL error: no route"
    assert len(re.findall(reason, driver.output)) == 1


def test_ctrl_c_while_ray_starts():
    with start("--workers", 2) as driver:
        wait_for(lambda: "Starting Ray" in driver.output, unless_dead=driver)
        os.killpg(driver.pid, signal.SIGINT)
        assert driver.wait() == 130, driver.output
    assert "Traceback" not in driver.output
