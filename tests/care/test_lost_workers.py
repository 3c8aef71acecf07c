"""When a worker dies, a survivor commits the last finished step, with all that belongs to it."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import unbroken
from tests.support.adversarial import Adversarial
from tests.support.processes import gloo_workers
from tests.support.recipes import Awkward
from tests.support.runs import bits, file_digests, path_of, steps, train
from unbroken.checkpointing.writer import CheckpointWriter
from unbroken.reports.status import read_status

NO_SAVES = {"val_every_updates": None, "val_extra_steps": None}


def die_if(condition, rank):
    if condition and dist.is_initialized() and dist.get_rank() == rank:
        os.kill(os.getpid(), signal.SIGKILL)


class Plain(Awkward):
    """With no `before_step`, its state is that of a whole step until the update."""

    before_step = unbroken.Recipe.before_step


class Sharing(Awkward):
    def before_step(self, model):
        def task(index):
            die_if(self.step == 8, rank=0)
            return torch.randn(6) / 100

        self.drift += 0.01
        self.drift += sum(self.share_work(task, 5))


class DiesInItsSecondPhase(Adversarial):
    def build_phases(self, model):
        first, second, *rest = super().build_phases(model).items()

        def loss(model, batch):
            die_if(self.step == 4, rank=1)
            return second[1].loss(model, batch)

        return dict([first, (second[0], unbroken.Phase(loss, second[1].optimizer)), *rest])


class DiesInAPreview(Plain):
    def sample(self, model, count, labels):
        die_if(self.step == 7, rank=0)
        return super().sample(model, count, labels)


class CountsItsValidations(Plain):
    def metrics(self, model):
        self.drift += 0.01 * (self.step > 1)
        return {}

    def loss(self, model, batch):
        self.passes = getattr(self, "passes", 0) + (self.step == 5 and not model.training)
        die_if(self.passes == 8, rank=1)  # in the validation of the second set of weights
        return super().loss(model, batch)


class NeverCommits(Plain):
    """Rank 0's save of the step in a variable is still under way when it dies."""

    def __init__(self):
        super().__init__()
        commit, stuck = CheckpointWriter.commit, int(os.environ["STUCK_STEP"])

        def slow_commit(writer, step, *arguments, **keywords):
            if step == stuck:
                time.sleep(0.5)
                die_if(True, rank=0)
            commit(writer, step, *arguments, **keywords)

        if dist.is_initialized() and dist.get_rank() == 0:
            CheckpointWriter.commit = slow_commit

    def metrics(self, model):
        return {"only_on_rank_0": model.enter.weight.sum()}


def lose_a_worker(size, recipe, run="run", **settings):
    with gloo_workers(size, run, recipe, **settings) as group:
        assert sorted(process.wait() for process in group)[0] == -signal.SIGKILL
        return "".join(process.output for process in group)


def assert_ends_as_unbroken(recipe, run="run", **settings):
    train(run, recipe, **settings)
    train("unbroken", recipe, **settings)
    assert bits(run) == bits("unbroken")


@pytest.mark.parametrize(("size", "rank"), [(2, 0), (2, 1), (4, 0), (4, 2), (3, 2)])
@pytest.mark.parametrize(("recipe", "saved"), [(Plain, 7), (Awkward, 8)])
def test_the_last_finished_step_is_committed(size, rank, recipe, saved):
    output = lose_a_worker(size, recipe, trouble="kill@8", trouble_rank=rank, **NO_SAVES)
    assert steps("run") == [saved], output
    status = read_status("run")
    assert (status.state, status.reason, status.restarts) == ("failed", "a worker was lost", 0)
    assert_ends_as_unbroken(recipe, trouble=None, **NO_SAVES)


@pytest.mark.thorough
def test_in_a_bucket_whose_log_was_never_flushed(s3):
    lose_a_worker(2, Plain, s3.uri("run"), trouble="kill@8", **NO_SAVES)
    assert steps(s3.uri("run")) == [7]
    assert_ends_as_unbroken(Plain, s3.uri("run"), trouble=None, **NO_SAVES)


@pytest.mark.parametrize(
    ("recipe", "saved"), [(Sharing, 9), (DiesInItsSecondPhase, 5), (DiesInAPreview, 7)]
)
def test_a_loss_in_shared_work_a_later_phase_or_a_preview(recipe, saved):
    output = lose_a_worker(3, recipe, microbatches=4, **NO_SAVES)
    assert steps("run") == [saved], output
    assert_ends_as_unbroken(recipe, microbatches=4, **NO_SAVES)


def test_a_loss_in_a_validation(unbroken_bits):
    lose_a_worker(2, Awkward, trouble="kill@10", trouble_in_validation=True)
    assert steps("run")[-1] == 10
    train("run", trouble=None)
    assert bits("run") == unbroken_bits


def test_what_half_a_validation_did_to_the_recipe_is_not_saved():
    settings = {"val_extra_steps": None, "log_loss_every_epochs": None}
    lose_a_worker(2, CountsItsValidations, **settings)
    assert steps("run") == [5]
    assert_ends_as_unbroken(CountsItsValidations, **settings)


@pytest.mark.parametrize("stuck", [5, 14])
def test_the_standby_commits_the_save_that_rank_0_had_begun(stuck, monkeypatch):
    monkeypatch.setenv("STUCK_STEP", str(stuck))
    settings = {"keep_last": None, "ema_sigma_rel": 0.1, "ema_snapshots": 3, "save_frozen": "once"}
    lose_a_worker(3, NeverCommits, **settings)
    assert stuck in steps("run")
    assert_ends_as_unbroken(NeverCommits, **settings)
    for path in (path_of(stuck), f"snapshots/step-{stuck:08d}"):
        assert file_digests("run", path) == file_digests("unbroken", path)
    assert len(list(Path("run/frozen").iterdir())) == 1
    assert read_status("run").best == read_status("unbroken").best
