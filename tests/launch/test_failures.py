"""Which failures of a worker group are tried again. test_on_ray.py has the same on Ray."""

import re
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.support.processes import Process, gloo_group, start_job, work
from unbroken.errors import NoContactError, WorkerLostError
from unbroken.launch.on_ray.controller import FailureHistory, GpuFailure
from unbroken.launch.on_ray.relay import Failure
from unbroken.launch.plan import plan_train
from unbroken.recipes.reference import find_recipe
from unbroken.storage import open_folder

LOST, DIED, GPU = WorkerLostError("NCCL error: remote process exited"), OSError(), GpuFailure("ECC")


@pytest.mark.parametrize(
    ("failures", "ends"),
    [
        ([(GPU, 6, ""), (GPU, 6, "")], True),
        ([(GPU, 6, ""), (GPU, 9, ""), (GPU, 6, "")], True),
        ([(GPU, 6, ""), (GPU, 7, ""), (LOST, 7, "")], False),
        ([(LOST, None, ""), (LOST, None, "")], True),
        ([(DIED, 6, "")] * 2, False),
        ([(DIED, 6, "")] * 3, True),
        ([(DIED, 6, "a"), (DIED, 6, "ab"), (DIED, 6, "abc"), (DIED, 6, "abcd")], False),
        ([(LOST, 6, ""), (LOST, 6, "a"), (LOST, 6, "ab")], False),  # Ray notices each loss late
        ([(NoContactError("no route"), None, "")], True),
        ([(NoContactError("no route"), None, "a")], False),
        ([(DIED, 6, ""), (NoContactError("no route"), None, "")], False),
        ([(GPU, None, ""), (DIED, 5000, ""), (GPU, None, "")], False),
    ],
)
def test_a_failure_that_repeats_at_one_step_is_permanent_unless_nodes_are_lost(failures, ends):
    history = FailureHistory()
    verdicts = [history.judge({0: error}, step, set(dead)) for error, step, dead in failures]
    permanent = [isinstance(verdict, Failure) for verdict in verdicts]
    assert permanent == [False] * (len(failures) - 1) + [ends]


def test_the_cause_is_the_error_of_the_worker_at_fault():
    def cause(*errors):
        return FailureHistory().judge(dict(enumerate(errors)), 3, set()).cause

    assert "NCCL error: remote process exited" in cause(LOST, LOST)
    assert cause(LOST, GPU) == "The GPU of worker 1 failed: ECC"
    assert cause(NoContactError(), DIED).startswith("Worker 1 died")


def work_on_rank_0_only(job):
    if dist.get_rank() == 0:
        work(job)


def test_a_first_collective_that_fails_does_so_before_the_data_is_loaded():
    Path("recipe.py").write_text(
        "from tests.support.recipes import Awkward\n"
        "class Unreached(Awkward):\n    def datasets(self): raise SystemExit('loading')"
    )
    plan = plan_train(find_recipe("recipe.py"), {}, open_folder("run"), 2)
    with start_job(plan) as job, gloo_group(2, work_on_rank_0_only, job) as (first, _):
        assert first.wait() == 1
    assert re.search(
        r"NoContactError: The first collective over gloo failed.*\n.*gloo", first.output
    )


def join_alone():
    from unbroken.launch.on_ray import worker

    worker.join_process_group("gloo", "store", 1, 0)
    assert dist.distributed_c10d._get_default_store().timeout.total_seconds() == 4 * 3600


def test_the_rendezvous_waits_as_long_as_a_collective():
    Process(join_alone).succeeds()
