"""Sampling and scoring are tasks for a launcher's pool, so its form changes no result."""

import contextlib
import shutil

import numpy as np
import pytest

import unbroken
from tests.support.processes import Process
from tests.support.runs import AWKWARD, train
from unbroken.api import sampling, scoring
from unbroken.launch.launcher import launcher_for
from unbroken.launch.on_ray.connection import connect
from unbroken.launch.options import LaunchOptions, WorkerRange


def test_a_task_that_runs_out_of_an_iterator_fails_and_does_not_end_the_results_early():
    def start(_device, _report):
        return contextlib.nullcontext(lambda task: next(iter(task)))

    with launcher_for(LaunchOptions(local=True)).pool(start, print, 1) as map_tasks:
        assert list(map_tasks(["a", "b"])) == ["a", "b"]
        with pytest.raises(RuntimeError, match="StopIteration"):
            list(map_tasks(["a", "", "b"]))


def results():
    samples = unbroken.sample("run", {"sample_batch_size": 2}, count=75)
    return np.stack(samples.items).tolist(), unbroken.evaluate("run", weights="all")


def here_and_on_ray():
    here = results()
    print("Now on Ray.", flush=True)
    sampling._LAUNCH_OPTIONS = scoring._LAUNCH_OPTIONS = LaunchOptions(WorkerRange(2, 2))
    with connect(None, 2, print):
        assert results() == here


@pytest.mark.ray
@pytest.mark.thorough
def test_two_workers_on_ray_give_the_samples_scores_and_warnings_of_one_process():
    train("run", shutil.copy(AWKWARD, "recipe.py"))
    with Process(here_and_on_ray) as process:
        outputs = process.succeeds().split("Now on Ray.")
    assert [output.count("Only the losses are reported") for output in outputs] == [1, 1]
