"""Runs on shards keep every promise."""

import contextlib
import os
import signal

import pytest
import torch

import unbroken
from tests.support import shards
from tests.support.processes import command, gloo_workers, train_on_gloo, wait_for
from tests.support.runs import log, results, steps, train
from tests.support.shards import cached_bytes, example, write_shards

RECIPE = shards.__file__
DAMAGED = (3, 50, 51, 140)


def with_damage(number):
    return example(number) | ({"png": b"not a picture"} if number in (*DAMAGED, 1001) else {})


def write_set(location="set", kind="tar", make=example):
    write_shards(location, [90, 7, 103], kind, make, stem="train")
    return write_shards(location, [11], kind, make, stem="val", first=1000)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"arranged": "plain"},
        {"arranged": "mixed"},
        pytest.param({"arranged": "mixed", "sharding": "model"}, marks=pytest.mark.thorough),
    ],
    ids=lambda settings: "-".join(settings.values()),
)
def test_kills_and_other_workers_change_no_bit(settings, monkeypatch):
    """With damaged examples, loader processes, and a cache that holds half of the data."""
    kind = "tar" if settings["arranged"] == "plain" else "parquet"
    settings = settings | {"data": write_set("set", kind, with_damage), "skip_damaged": True}
    train("whole", RECIPE, **settings)
    assert log("whole", "train")[-1]["damaged_total"] >= len(DAMAGED)
    monkeypatch.setenv("UNBROKEN_CACHE_DIR", "small")
    monkeypatch.setenv("UNBROKEN_CACHE_GB", "0.0007")
    with gloo_workers(3, "broken", RECIPE, stop_at=14, loader_workers=1, **settings) as group:
        wait_for(lambda: max(steps("broken"), default=0) >= 4, unless_dead=group[0])
        for worker in group:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
    train_on_gloo(2, "broken", RECIPE, stop_at=22, **settings)
    train("broken", RECIPE, **settings)
    assert results("broken") == results("whole")
    assert 0 < cached_bytes("small") <= 700_000


def test_an_epoch_trains_on_each_sound_example_once_and_counts_the_rest(capsys):
    settings = {"data": write_set(make=with_damage), "batch_size": 200, "max_steps": 2}
    with pytest.raises(unbroken.InputError, match=r"000\d\d in train-00\d\.tar: its png"):
        train("run", RECIPE, **settings)
    train("run", RECIPE, skip_damaged=True, **settings)
    said = capsys.readouterr().err
    assert "Step 1 left out 00140 in train-002.tar: its png cannot be" in said
    assert "Validation leaves out 1 damaged example: 01001 in val-000.tar" in said
    mean = (sum(range(200)) - sum(DAMAGED)) / 196
    rows = log("run", "train")
    assert [row["train_number"] for row in rows] == pytest.approx([mean, mean], rel=1e-12)
    assert [(row["damaged_total"], row["kimg"]) for row in rows] == [(4, 0.2), (8, 0.4)]
    sound = (sum(range(1000, 1011)) - 1001) / 10
    validated = log("run", "validation")[-1]
    assert (validated["val_number"], validated["val_damaged"]) == (pytest.approx(sound), 1)


def test_a_run_does_not_skip_most_of_its_data():
    data = write_set(make=lambda n: example(n, 0) | ({"txt": b"\xe9"} if n % 4 else {}))
    with pytest.raises(unbroken.InputError, match="150 of 200 examples were damaged"):
        train("run", RECIPE, data=data, skip_damaged=True, batch_size=200, max_steps=1)


def test_a_run_that_met_damage_goes_on_as_if_it_had_always_skipped():
    data = write_set(make=lambda n: example(n) | ({"cls": b"?"} if n == 60 else {}))
    train("whole", RECIPE, data=data, skip_damaged=True, max_steps=15)
    with pytest.raises(unbroken.InputError, match=r"^Cannot use 00060 in train-000\.tar: its cls"):
        train("run", RECIPE, data=data, max_steps=15, loader_workers=1)
    assert steps("run")
    unbroken.resume("run", {"skip_damaged": True}, local=True)
    assert results("run") == results("whole")


def test_a_resume_on_changed_shards_is_refused():
    write_set()
    train("run", RECIPE, stop_at=2, data="set/{train,val}-*.tar")
    write_shards("set", [90], make=with_damage, stem="train")
    with pytest.raises(unbroken.InputError, match="The training data has changed"):
        unbroken.resume("run", local=True)


def test_buckets_split_a_lone_microbatch_and_weigh_its_parts():
    settings = {"data": write_set(), "arranged": "mixed", "batch_size": 40, "microbatches": 1}
    train("run", RECIPE, max_steps=6, **settings)
    assert [row["kimg"] for row in log("run", "train")] == [
        step * 40 / 1000 for step in range(1, 7)
    ]
    assert log("run", "validation")[-1]["val_number"] == pytest.approx(1005, rel=1e-12)


class Sizes(shards.Streamed):
    """Ten shapes, which is more than torch compiles by default."""

    def datasets(self):
        examples = [torch.ones(1 + n % 10) for n in range(50)]
        return unbroken.Buckets(examples, list(map(len, examples))), None

    def build_model(self):
        return Scaled()

    def loss(self, model, batch):
        output, is_compiled = model(batch)
        return {"loss": output.square().mean(), "compiled": float(is_compiled)}


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.scale * x, torch.compiler.is_compiling()


@pytest.mark.slow
def test_every_bucket_is_compiled_and_no_leftover_is(monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda *a, **k: compile_(*a, **k, backend="eager"))
    train("run", Sizes, compile=True, batch_size=4, microbatches=1, max_steps=13)
    assert [row["train_compiled"] for row in log("run", "train")] == [1] * 10 + [0] * 3


@pytest.mark.slow
def test_replay_and_verify_read_a_run_on_shards():
    settings = {"arranged": "mixed", "skip_damaged": True, "checkpoint_every_updates": None}
    train("run", RECIPE, data=write_set(make=with_damage), keep_last=None, **settings)
    with command("replay", "run", "--step", 15) as replay, command("verify", "run") as verify:
        assert "match" in replay.succeeds()
        verify.succeeds()
