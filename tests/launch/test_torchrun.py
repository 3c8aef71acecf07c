"""`--local` under torchrun, and the sbatch example with plain processes in SLURM's place."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import unbroken
from tests.support.buckets import free_port
from tests.support.processes import Process, reached, run_command, wait_for
from tests.support.runs import AWKWARD, bits

SBATCH = Path(__file__).parents[2] / "examples/slurm.sbatch"
# Like srun, it gives a task one CPU unless told otherwise. A second of --wait takes a hundredth.
SRUN = """#!/bin/bash
export TASK_CPUS=1
while [[ $1 == --* ]]; do
    case $1 in
        --cpus-per-task=*) TASK_CPUS=${1#*=} ;;
        --wait=*) patience=$((${1#*=} / 100)) ;;
    esac
    shift
done
for node in 0 1; do
    SLURM_NODEID=$node "$@" &
    echo $! >> tasks
done
wait -n
status=$?
if [[ $patience && $HURRY ]]; then sleep $patience; kill $(jobs -p); fi
for task in $(tail -n 2 tasks); do wait $task || status=$?; done
exit $status
"""
# With the flags of torch 2.11. Node 0 fails, and node 1 has a worker that would wait for ever.
TORCHRUN = """#!/bin/bash
if [[ $* == *--shutdown-timeout* ]]; then exit 2; fi
echo "$SLURM_NODEID has $TASK_CPUS CPUs"
if [[ $SLURM_NODEID == 0 ]]; then exit 1; fi
env --default-signal sleep 1000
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
def agents_store():
    """Yields a function that starts a rank as torchrun would, without its seconds of start-up."""
    port = str(free_port())
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(Process(host_store, port))
        wait_for(lambda: store.output, unless_dead=store)

        def start(rank, size, function, *arguments, restarts=0):
            variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size}
            variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            variables |= {"TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_USE_AGENT_STORE": True}
            variables |= {"TORCHELASTIC_RESTART_COUNT": restarts}
            variables = {name: str(value) for name, value in variables.items()}
            return stack.enter_context(Process(as_rank, variables, function, *arguments))

        yield start


@contextlib.contextmanager
def ranks(size, function, *arguments):
    with agents_store() as start:
        yield [start(rank, size, function, *arguments) for rank in range(size)]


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


def test_restarted_ranks_find_each_other_whatever_their_counts_and_the_stores_old_keys():
    with agents_store() as start:
        for name, counts in (("first", (0, 0)), ("second", (0, 1)), ("third", (0, 0))):
            arguments = ["train", "recipes.py", f"{name}=1"]  # only rank 0 finds that it is unknown
            group = [start(r, 2, run_command, arguments, restarts=n) for r, n in enumerate(counts)]
            assert [(each.wait(100), name in each.output) for each in group] == [(2, True)] * 2


def test_a_rank_that_waits_for_a_rank_0_which_was_restarted_fails_and_can_join_again():
    Path("fatal.py").write_text("import os; os._exit(9)")
    with agents_store() as start:
        old, waiting = (start(rank, 2, run_command, ["train", "fatal.py"]) for rank in (0, 1))
        assert old.wait() == 9
        arguments = ["train", "recipes.py", "lr=fast"]
        new = start(0, 2, run_command, arguments)
        assert (waiting.wait(100), "Rank 0 has been restarted" in waiting.output) == (1, True)
        assert [start(1, 2, run_command, arguments).wait(100), new.wait(100)] == [2, 2]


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


def slurm_job(**programs):
    """The environment of a job on two nodes, with shell scripts in the place of some programs."""
    for name, script in {"srun": SRUN, "scontrol": SCONTROL, **programs}.items():
        Path(name).write_text(script)
        Path(name).chmod(0o755)
    job = str(next(port for port in iter(free_port, 0) if port < 30000))  # it gives the port
    path = os.pathsep.join([str(Path.cwd()), str(Path(sys.executable).parent), os.environ["PATH"]])
    nodes = {"SLURM_NNODES": "2", "SLURM_GPUS_ON_NODE": "1", "SLURM_CPUS_PER_TASK": "64"}
    return {"SLURM_JOB_ID": job, "PATH": path, **nodes}


def test_the_sbatch_example_passes_on_its_cpus_and_ends_when_a_node_has_failed():
    slurm = slurm_job(torchrun=TORCHRUN, unbroken="#!/bin/bash") | {"HURRY": "yes"}
    with Process(os.execvpe, "bash", ["bash", SBATCH, "run", "edm"], os.environ | slurm) as job:
        assert job.wait(100) != 0
        assert sorted(re.findall(r"(\d) has 64 CPUs", job.output)) == ["0", "1"]
    assert not Path("requests").exists()


@pytest.mark.thorough
def test_the_sbatch_example_saves_at_the_signal_and_queues_itself_again(unbroken_bits):
    # A torchrun that took the signal would now kill its workers at once, before they have saved.
    slurm = slurm_job() | {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "0"}
    script = ["bash", SBATCH, "run", "recipes.py", "trouble=wait@7"]

    with Process(os.execvpe, "bash", script, os.environ | slurm) as first:
        reached("wait@7", first)
        tasks = [psutil.Process(int(task)) for task in Path("tasks").read_text().split()]
        for process in (*tasks[1].children(), *tasks):  # some clusters signal torchrun too
            process.send_signal(signal.SIGUSR1)
        wait_for(lambda: "Stopping after" in first.output, unless_dead=first)
        Path("go").touch()
        first.succeeds()
    assert (unbroken.open_run("run").status, unbroken.open_run("run").step) == ("stopped", 7)
    with Process(os.execvpe, "bash", [*script, "lr=1"], os.environ | slurm) as refused:
        assert refused.wait() == 1
    with Process(os.execvpe, "bash", script, os.environ | slurm) as second:
        assert "Resuming at step 7 of 14 on 2 workers" in second.succeeds()
    assert Path("requests").read_text() == f"requeue {slurm['SLURM_JOB_ID']}\n"
    assert bits("run") == unbroken_bits
