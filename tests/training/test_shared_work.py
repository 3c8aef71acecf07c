import os
from pathlib import Path

import pytest
import torch

import unbroken
from tests.support.processes import train_on_gloo
from tests.support.recipes import Awkward
from tests.support.runs import bits, log, train


class Sharing(Awkward):
    def before_step(self, model):
        def task(index):
            with Path(f"tasks-{os.getpid()}").open("a") as done:
                done.write(str(index))
            return torch.randn(6) * (index + 1)

        first, second = self.share_work(task, 5), self.share_work(task, 2)
        assert not torch.equal(first[0], second[0])
        self.drift += (sum(first) + sum(second) + torch.randn(6)) / 100

    def lr_factor(self):
        return 0.25 if self.step == 3 else 1.0


def test_each_task_runs_once_and_the_bits_are_those_of_one_worker():
    train_on_gloo(3, "broken", Sharing, stop_at=1, max_steps=4)
    done = sorted(path.read_text() for path in Path().glob("tasks-*"))
    assert done == [2 * "010", 2 * "231", 2 * "4"]  # in the step, and for the witness after it
    train("broken", Sharing, max_steps=4)
    train("whole", Sharing, max_steps=4)
    assert bits("broken") == bits("whole")


def test_lr_factor_scales_one_step_and_leaves_the_schedule():
    train("scaled", Sharing, max_steps=6, log_every_updates=1)
    train("plain", max_steps=6, log_every_updates=1)
    scaled, plain = ([row["lr"] for row in log(run, "train")] for run in ("scaled", "plain"))
    assert scaled == [*plain[:3], plain[3] / 4, *plain[4:]]


def test_sharing_is_refused_where_workers_differ():
    class InLoss(Awkward):
        def loss(self, model, batch):
            return self.share_work(float, 2)

    with pytest.raises(unbroken.InputError, match="is for before_step"):
        train("run", InLoss)
