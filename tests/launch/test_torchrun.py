"""`--local` under torchrun, and the sbatch example with plain processes in SLURM's place."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import unbroken
from tests.support.buckets import free_port
from tests.support.processes import Process, reached, run_command, wait_for
from tests.support.runs import AWKWARD, bits

SBATCH = Path(__file__).parents[2] / "examples/slurm.sbatch"
SRUN = """#!/bin/bash
shift
for node in 0 1; do
    SLURM_NODEID=$node "$@" &
    echo $! >> tasks
done
status=0
for task in $(tail -n 2 tasks); do wait $task || status=$?; done
exit $status
"""
SCONTROL = """#!/bin/bash
if [[ $1 == show ]]; then echo 127.0.0.1; else echo "$@" >> requests; fi
"""


@pytest.fixture(autouse=True)
def _recipe_and_no_name_server(monkeypatch):
    shutil.copy(AWKWARD, "recipes.py")
    monkeypatch.setenv("RES_OPTIONS", "attempts:0")  # torch's store looks up its clients' names


def as_rank(variables, function, *arguments):
    os.environ.update(variables)
    function(*arguments)


@contextlib.contextmanager
def ranks(size, function, *arguments):
    """With torchrun's variables, but without its seconds of start-up."""
    shared = {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1"}
    shared["MASTER_PORT"] = str(free_port())
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(Process(host_store, shared["MASTER_PORT"]))
        wait_for(lambda: store.output, unless_dead=store)
        shared["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        own = ({"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size))
        yield [stack.enter_context(Process(as_rank, shared | v, function, *arguments)) for v in own]


def host_store(port):
    import torch

    _store = torch.distributed.TCPStore("127.0.0.1", int(port), is_master=True)
    print("ready", flush=True)
    signal.pause()


def in_two_stages():
    first = unbroken.train("recipes.py", local=True, stop_at=6)
    print("result", last := unbroken.resume(first.run_dir, local=True))
    assert unbroken.resume(first.run_dir, local=True) == last


def test_a_script_trains_one_run_in_stages_and_every_rank_gets_its_result(unbroken_bits):
    with ranks(3, in_two_stages) as group:
        first, *others = [each.succeeds() for each in group]
    assert [path.name for path in Path("runs").iterdir()] == ["001-awkward"]
    assert bits("runs/001-awkward") == unbroken_bits
    assert "Resuming at step 6 of 14 on 3 workers" in first
    assert [each.splitlines()[-1] for each in others] == [re.findall("result .*", first)[0]] * 2
    assert not any("step 14" in each for each in others)


def test_a_signal_to_one_rank_stops_all_and_a_lost_rank_costs_no_step(unbroken_bits):
    arguments = ["train", "recipes.py", "trouble_rank=1", "--local", "--run-dir=run"]
    with ranks(2, run_command, [*arguments, "trouble=usr1@3"]) as group:
        assert [each.wait() for each in group] == [128 + signal.SIGUSR1] * 2
    assert unbroken.open_run("run").checkpoints[-1] == 3
    with ranks(2, run_command, [*arguments, "trouble=kill@9"]) as group:
        assert [each.wait() for each in group] == [1, -signal.SIGKILL]
    assert unbroken.open_run("run").checkpoints[-1] >= 8
    unbroken.resume("run", local=True)
    assert bits("run") == unbroken_bits


@pytest.mark.parametrize(
    ("setting", "message"), [("lr=fast", "lr"), ("microbatches=1", "Start at most 1")]
)
def test_bad_input_ends_every_rank(setting, message):
    with ranks(2, run_command, ["train", "recipes.py", setting, "--local"]) as group:
        assert [(each.wait(), message in each.output) for each in group] == [(2, True)] * 2
    assert not Path("runs").exists()


def on_its_own():
    unbroken.train("recipes.py", run_dir=f"run-{os.environ['RANK']}", local=True)


def test_ranks_that_name_runs_of_their_own_train_alone(unbroken_bits):
    with ranks(2, on_its_own) as group:
        assert all("on 1 worker" in each.succeeds() for each in group)
    assert bits("run-0") == bits("run-1") == unbroken_bits


@pytest.mark.thorough
def test_torchrun_restarts_a_killed_rank(unbroken_bits):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    arguments = ["train", "recipes.py", "trouble=kill@9", "--local", "--run-dir=run"]
    subprocess.run([*torchrun, "-m", "--", "unbroken", *arguments], check=True)
    assert Path("kill@9").exists()
    assert bits("run") == unbroken_bits


@pytest.mark.thorough
def test_the_sbatch_example_saves_at_the_signal_and_queues_itself_again(unbroken_bits):
    for name, script in (("srun", SRUN), ("scontrol", SCONTROL)):
        Path(name).write_text(script)
        Path(name).chmod(0o755)
    job = str(next(port for port in iter(free_port, 0) if port < 30000))  # it gives the port
    path = os.pathsep.join([str(Path.cwd()), str(Path(sys.executable).parent), os.environ["PATH"]])
    slurm = {"SLURM_JOB_ID": job, "SLURM_NNODES": "2", "SLURM_GPUS_ON_NODE": "1", "PATH": path}
    script = ["bash", SBATCH, "run", "recipes.py", "trouble=wait@7"]

    with Process(os.execvpe, "bash", script, os.environ | slurm) as first:
        reached("wait@7", first)
        for task in Path("tasks").read_text().split():
            os.kill(int(task), signal.SIGUSR1)
        wait_for(lambda: "Stopping after" in first.output, unless_dead=first)
        Path("go").touch()
        first.succeeds()
    assert (unbroken.open_run("run").status, unbroken.open_run("run").step) == ("stopped", 7)
    with Process(os.execvpe, "bash", [*script, "lr=1"], os.environ | slurm) as refused:
        assert refused.wait() == 1
    with Process(os.execvpe, "bash", script, os.environ | slurm) as second:
        assert "Resuming at step 7 of 14 on 2 workers" in second.succeeds()
    assert Path("requests").read_text() == f"requeue {job}\n"
    assert bits("run") == unbroken_bits
