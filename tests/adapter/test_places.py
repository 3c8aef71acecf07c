"""An own loop goes on where it was in its data, and keeps its plain values."""

import json
import math
from pathlib import Path

import pytest
import torch

import unbroken
from tests.support.processes import run_on_gloo

DATA = torch.arange(48)


def loop(folder, size, updates, accumulate=1, start=lambda step: step, **options):
    """Returns each batch's number and examples. It saves at its end, by the count of updates."""
    loader, seen = unbroken.SeekableLoader(DATA, size), {}
    with unbroken.Checkpointer(folder, {"values": {}}) as checkpoints:
        list(unbroken.SeekableLoader(DATA, 8).steps(0, 2))  # a validation on the same data
        for number, batch in loader.steps(start(checkpoints.step), updates * accumulate, **options):
            seen[number] = batch.tolist()
        checkpoints.save(updates)
    return seen


def examples(*launches):
    return [example for seen in launches for batch in seen.values() for example in batch]


def test_each_epoch_gives_each_example_once_through_changes_of_the_batch_size():
    seen = examples(loop("run", 6, 3), loop("run", 2, 6), loop("run", 2, 9), loop("run", 6, 20))
    assert sorted(seen[:48]) == sorted(seen[48:]) == DATA.tolist()
    assert seen[:48] == examples(loop("straight", 6, 8))


@pytest.mark.parametrize("start", [lambda step: step, lambda step: 3 * step, lambda step: None])
def test_accumulation_goes_on_as_an_unbroken_loop_does(start):
    first, second = loop("run", 4, 5, 3, start), loop("run", 4, 9, 3, start)
    assert [*first.items(), *second.items()] == [*loop("straight", 4, 9, 3).items()]


def test_half_the_batch_with_twice_the_accumulation_gives_the_same_examples():
    first, second = loop("run", 4, 7, 2), loop("run", 2, 13, 4, lambda step: 4 * step)
    assert examples(first, second) == examples(loop("straight", 4, 13, 2))


def test_a_loop_that_has_fetched_more_than_it_saved_must_say_why():
    loader = unbroken.SeekableLoader(DATA, 4)
    with unbroken.Checkpointer("run", {"values": {}}) as checkpoints:
        list(loader.steps(0, 6))
        checkpoints.save(5)
    with pytest.raises(unbroken.InputError, match=r"steps\(None, total\).*read_ahead=1"):
        loop("run", 4, 9)
    straight = loop("straight", 4, 9)
    assert loop("run", 4, 9, read_ahead=1) == {n: straight[n] for n in range(6, 10)}


def note_examples(updates):
    rank = torch.distributed.get_rank()
    Path(f"seen-{updates}-{rank}").write_text(json.dumps(examples(loop("run", 4, updates))))


def test_another_worker_count_goes_on_in_the_epoch():
    run_on_gloo(2, note_examples, 3)
    run_on_gloo(3, note_examples, 5)
    seen = [example for file in Path().glob("seen-*") for example in json.loads(file.read_text())]
    assert sorted(seen) == DATA.tolist()


def test_plain_values_and_tensors_are_restored_in_place():
    def objects():
        values = {"best": math.inf, "gone": 0, "scale": torch.zeros(2, requires_grad=True)}
        return {"values": values, "history": [], "alpha": torch.nn.Parameter(torch.zeros(()))}

    saved, loaded = objects(), objects()
    with unbroken.Checkpointer("run", saved) as checkpoints, torch.no_grad():
        saved["values"]["best"] = saved["values"].pop("gone") + 0.25
        saved["values"]["scale"] += 2
        saved["history"].append({"loss": 1.5})
        saved["alpha"] += 3
        checkpoints.save(1)
    scale = loaded["values"]["scale"]
    with unbroken.Checkpointer("run", loaded):
        assert loaded["values"].pop("scale") is scale
        assert (loaded["values"], loaded["history"]) == ({"best": 0.25}, [{"loss": 1.5}])
        assert (scale.tolist(), loaded["alpha"].item()) == ([2, 2], 3)
    with pytest.raises(unbroken.InputError, match="another type or shape"):
        unbroken.Checkpointer("run", objects() | {"alpha": torch.zeros(2)}).__enter__()
