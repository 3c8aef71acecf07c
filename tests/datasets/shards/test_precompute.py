import os
import signal
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import torch
from torch.utils.data import Subset

import unbroken
from tests.support.processes import Process
from tests.support.shards import example, write_shards
from unbroken import InputError, load_shards

NUMBERS = list(range(150))


def encode(batch):
    noise = torch.randn(len(batch), 2, 3)
    return {
        "number": batch,
        "latent": noise + batch.view(-1, 1, 1),
        "name": list(map(str, batch.tolist())),
    }


def precompute(out, function=encode, dataset=NUMBERS, **options):
    unbroken.precompute(dataset, function, out, **{"batch_size": 16, "local": True} | options)
    return files(out)


def files(out):
    return {file.name: file.read_bytes() for file in Path(out).iterdir()}


def test_the_results_come_back_in_order_with_their_types():
    def function(batch):
        return {
            "half": (batch / 7).bfloat16().view(-1, 1),
            "tokens": [torch.arange(n % 3, dtype=torch.int16) for n in batch],
            "mask": np.ones((len(batch), 2, 1), bool),
            "note": [{"n": int(n)} for n in batch],
        } | encode(batch)

    precompute("out", function, (NUMBERS, NUMBERS[:5]))
    train, validation = load_shards("out")
    assert [[item["number"] for item in own] for own in (train, validation)] == [
        NUMBERS,
        NUMBERS[:5],
    ]
    item = train[149]
    expected = {
        "half": torch.tensor([149 / 7]).bfloat16(),
        "tokens": torch.tensor([0, 1], dtype=torch.int16),
        "mask": torch.ones(2, 1, dtype=torch.bool),
    }
    torch.testing.assert_close({name: item[name] for name in expected}, expected, rtol=0, atol=0)
    assert (item["name"], item["note"]) == ("149", {"n": 149})
    plainly = pyarrow.parquet.read_table("out/train-00009-of-00010.parquet")
    assert plainly["latent"][-1].as_py() == item["latent"].tolist()
    assert not torch.allclose(train[0]["latent"], train[16]["latent"] - 16, atol=0.01)


def test_buckets_are_batched_apart_and_damaged_examples_can_be_left_out(capsys):
    write_shards("set", [40], make=lambda n: example(n) | ({"png": b""} if n < 17 else {}))
    shards, _ = load_shards("set", lambda item: torch.full((1 + item["cls"],), int(item["id"])))
    data = unbroken.Buckets(shards, shards.column("cls"))
    with pytest.raises(InputError, match=r"00000 in part-000\.tar: its png"):
        precompute("out", lambda batch: {"row": batch}, data)
    precompute("out", lambda batch: {"row": batch}, data, skip_damaged=True)
    assert "left out 17 damaged examples" in capsys.readouterr().err
    rows = [item["row"].tolist() for item in load_shards("out")[0]]
    assert rows == [[n] * (1 + n % 3) for n in range(17, 40)]


class Dying(torch.nn.Module):
    """Kills its process at the example 100, once."""

    def forward(self, batch):
        if 100 in batch and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return encode(batch)


@pytest.mark.slow
def test_a_killed_call_goes_on_and_half_a_set_is_not_loaded():
    with Process(precompute, "out", Dying) as killed:
        assert killed.wait() == -signal.SIGKILL
    with pytest.raises(InputError, match="has written 6 of the 10 shards"):
        load_shards("out")
    first = Path("out/part-00000-of-00010.parquet").stat()
    assert precompute("out", Dying) == precompute("whole")
    assert Path("out/part-00000-of-00010.parquet").stat().st_ino == first.st_ino


def on_ray():
    precompute("out", Dying, local=False, workers=2)


@pytest.mark.ray
@pytest.mark.thorough
@pytest.mark.usefixtures("shared_ray")
def test_workers_on_ray_write_the_same_files_though_one_dies():
    with Process(on_ray) as process:
        assert "A worker was lost" in process.succeeds()
    assert files("out") == precompute("whole")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 1}, "another batch_size or seed"),
        ({"dataset": NUMBERS[1:]}, "other data"),
        ({"dataset": Subset([*NUMBERS, -1], [*NUMBERS[:-1], 150])}, "other data"),
        ({"function": lambda batch: encode(batch + 1)}, "another function"),
        ({"function": lambda batch: batch}, "must return a dict"),
        (
            {"function": lambda batch: {"sum": batch.sum()}},
            "one Tensor as 'sum', for a batch of 16",
        ),
        ({"function": lambda batch: {"it": [object()] * 16}}, "'it' cannot be stored"),
        ({"function": None}, "takes a function"),
        ({"dataset": iter(NUMBERS)}, "map-style"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"out": "."}, "holds out. Give a new folder"),
    ],
)
def test_bad_input_is_refused_and_loses_nothing(options, message):
    before = precompute("out")
    with pytest.raises(InputError, match=message):
        precompute(**{"out": "out"} | options)
    assert files("out") == before
