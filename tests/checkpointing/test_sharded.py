"""Sharded runs on real workers: their checkpoints, and what reads them."""

from tests.support.processes import train_on_gloo
from tests.support.runs import AWKWARD, results, train


def test_a_resume_may_change_the_workers_and_the_layout():
    train("whole")
    train_on_gloo(3, "run", AWKWARD, stop_at=3, sharding="optimizer")
    train_on_gloo(2, "run", AWKWARD, stop_at=6, sharding="optimizer")
    train("run", stop_at=8)
    train_on_gloo(4, "run", AWKWARD, sharding="optimizer")
    assert results("run") == results("whole")
