"""examples/large_model.py: a model that is sharded from its first moment."""

import resource
from pathlib import Path

import psutil
import pytest

from tests.support.processes import gloo_group, start_job, train_on_gloo, wait_for, work
from tests.support.runs import log, results, steps, train
from unbroken.launch.plan import plan_train
from unbroken.recipes.reference import find_recipe
from unbroken.storage import open_folder

EXAMPLE = str(Path(__file__).parents[2] / "examples/large_model.py")

LARGE = {"width": 1280, "depth": 24, "ema_halflife_kimg": [1, 2, 4, 8], "batch_size": 4}
LARGE |= {"max_steps": 6, "checkpoint_every_updates": 2, "val_every_updates": None}
LARGE |= {"val_batch_size": 4, "keep_last": 1}
MODEL_BYTES = 4 * 24 * 1280**2
# The weights, AdamW's state and four EMAs are seven times the model, and a save copies them all.
CAP = 10 * MODEL_BYTES


@pytest.mark.slow
def test_it_learns_and_resumes_in_one_process():
    settings = {"width": 16, "depth": 2, "max_steps": 12, "log_every_updates": 4, "lr": 0.01}
    train("alone", EXAMPLE, **settings)
    train_on_gloo(2, "run", EXAMPLE, 3, **settings)
    train("run", EXAMPLE, **settings)
    assert results("run") == results("alone")
    first, *_, last = (row["train_loss"] for row in log("run", "train"))
    assert last < first / 2


def work_under_the_cap(job):
    """The kernel refuses the process any more private memory than CAP beyond what it has now."""
    limit = psutil.Process().memory_info().data + CAP
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    work(job)


def job_of(run, sharding):
    plan = plan_train(find_recipe(EXAMPLE), LARGE | {"sharding": sharding}, open_folder(run), 4)
    return start_job(plan)


@pytest.mark.thorough
def test_it_trains_dies_and_resumes_under_a_memory_cap_that_an_unsharded_run_breaks():
    with job_of("whole", "none") as job, gloo_group(4, work_under_the_cap, job) as workers:
        assert all(worker.wait() for worker in workers)
        assert any("allocate memory" in worker.output for worker in workers)
    assert not steps("whole")

    with job_of("run", "model") as job, gloo_group(4, work_under_the_cap, job) as workers:
        wait_for(lambda: steps("run"), unless_dead=workers[0])
        workers[2].kill()
        assert all(worker.wait() for worker in workers)
    with job_of("run", "model") as job, gloo_group(4, work_under_the_cap, job) as workers:
        said = [worker.succeeds() for worker in workers]
    assert "Resuming at step" in said[0]

    train_on_gloo(1, "alone", EXAMPLE, **LARGE)
    assert results("run") == results("alone")
