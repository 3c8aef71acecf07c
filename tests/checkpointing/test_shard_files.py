"""The files of a sharded checkpoint, and the rules by which several writers commit one."""

import contextlib
import itertools
import secrets
from collections import OrderedDict
from pathlib import Path

import pytest
import safetensors.torch
import torch

from tests.support.runs import all_files, flip_a_bit, path_of
from unbroken.checkpointing import index, joint_save, shards
from unbroken.checkpointing.joint_save import JointSave
from unbroken.checkpointing.reader import CheckpointReader
from unbroken.checkpointing.rows import Rows
from unbroken.checkpointing.staging import Staging
from unbroken.checkpointing.unread import read_tensors
from unbroken.checkpointing.writer import CheckpointWriter
from unbroken.determinism.digests import digest, leaves
from unbroken.errors import DamageError, IncompleteSaveError, UnbrokenError
from unbroken.monitoring.events import ignore
from unbroken.storage import open_folder
from unbroken.storage.disk import DiskFolder


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    for module in (shards, index):
        monkeypatch.setattr(module, "CHUNK_BYTES", 32)


def whole_state(seed=0):
    torch.manual_seed(seed)
    tied = torch.randn(7, 5)
    model = OrderedDict(
        odd=torch.randn(5, 3).bfloat16(),
        tied=tied,
        conv=torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last),
        single=torch.tensor([-0.0]),
        wide=torch.randn(3, dtype=torch.complex128),
        mask=torch.rand(3) > 0.5,
        hollow=torch.zeros(4, 0),
        again=tied,
        count=torch.tensor(3),
        sparse=torch.eye(2).to_sparse(),
    )
    model._metadata = OrderedDict({"": {"version": 2}})
    state = {i: {"step": torch.tensor(2.0), "moments": [torch.randn(i + 1, 2)]} for i in range(3)}
    state[1]["moments"] = [torch.eye(2).to_sparse()]
    opt = {"state": state, "param_groups": [{"betas": (0.9, 0.99), "params": [0, 1, 2]}]}
    return {"model": model, "opt": opt, "recipe": {"drift": torch.randn(6)}}


def share(state, rank, workers):
    """The model is cut by rows. The optimizer's entries have owners, the last rank's first."""

    def rows(tensor):
        start, stop = (len(tensor) * edge // workers for edge in (rank, rank + 1))
        return Rows(tensor[start:stop], start, len(tensor))

    model = OrderedDict() if rank else OrderedDict(state["model"])
    vars(model).update(vars(state["model"]))
    model |= {k: rows(v) for k, v in state["model"].items() if k not in ("count", "sparse")}
    owned = {
        i: entry | {"moments": [Rows(entry["moments"][0], 0, i + 1)]}
        for i, entry in state["opt"]["state"].items()
        if (2 - i) % workers == rank
    }
    parts = {"model": model, "opt": {"state": owned}}
    if rank == 0:
        parts |= {"opt": state["opt"] | {"state": owned}, "recipe": state["recipe"]}
    return Staging().copy(parts)


def reader_of(run):
    return CheckpointReader(open_folder(run))


def writer_of(run):
    return CheckpointWriter(reader_of(run), contextlib.nullcontext)


def contribute(run, state, rank, workers, token, step=1):
    joint = JointSave(token, rank, workers)
    joint.contribute(open_folder(run), path_of(step), share(state, rank, workers))


def save(run, state, workers, step=1):
    token, writer = secrets.token_hex(8), writer_of(run)
    for rank in range(1, workers):
        contribute(run, state, rank, workers, token, step)
    writer.commit(step, share(state, 0, workers), joint=(joint := JointSave(token, 0, workers)))
    writer.tidy(step, joint)
    return reader_of(run)


def in_order(state):
    return [(path, digest(leaf)) for path, leaf in leaves(state)]


@pytest.mark.parametrize("workers", [2, 3, 8])
def test_the_shares_come_back_as_the_whole_state(workers):
    state = whole_state()
    checkpoint = save("run", state, workers).load(1)
    assert in_order(checkpoint.parts) == in_order(state)
    model = checkpoint.parts["model"]
    assert model["tied"] is model["again"]
    assert model["conv"].stride() == state["model"]["conv"].stride()
    assert model._metadata == state["model"]._metadata


def test_the_library_opens_a_shard_and_a_tied_weight_is_in_it_once():
    state = whole_state()
    manifest = save("run", state, 2).manifest(1)
    assert [*manifest.parts.values()] == ["model.index", "opt.index", "recipe.th"]
    tensors = safetensors.torch.load_file(f"run/{path_of(1)}/{manifest.shards[1]}")
    assert tensors["model/tied[3:7]"].equal(state["model"]["tied"][3:])
    assert tensors["model/conv[2:4]"].equal(state["model"]["conv"][2:])
    assert tensors["model/odd[2:5]"].equal(state["model"]["odd"][2:])
    assert not any("again" in name for name in tensors)


@pytest.mark.parametrize("is_sharded", [True, False])
def test_any_rows_can_be_selected_from_either_layout(is_sharded):
    state = whole_state()
    if is_sharded:
        save("run", state, 3)
    else:
        writer_of("run").commit(1, Staging().copy(state))
    for start, stop in itertools.combinations_with_replacement(range(8), 2):

        def select(part, path, shape, rows=range(start, stop)):
            return rows if shape == (7, 5) else None

        model = reader_of("run").load(1, {"model"}, select).parts["model"]
        rows = state["model"]["tied"][start:stop]
        assert in_order(model) == in_order(state["model"] | {"tied": rows, "again": rows})
        assert model["tied"] is model["again"]
        assert model["tied"].untyped_storage().nbytes() == rows.nbytes


def test_only_the_blocks_of_the_selected_rows_are_read():
    reads = []

    class Watched(DiskFolder):
        def read(self, name, start=0, stop=None):
            data = super().read(name, start, stop)
            reads.extend([len(data)] if "shard-" in name and start else [])
            return data

    save("run", whole_state(), 2)
    reader = CheckpointReader(Watched(Path("run")))
    lazy = reader.load_lazily(1).parts["model"]
    assert (lazy["tied"].shape, reads) == ((7, 5), [])
    # Row 4 is bytes 20 to 40 of the second worker's piece, which two blocks hold.
    reader.load(1, {"model"}, lambda _, path, shape: range(4, 5) if shape == (7, 5) else range(0))
    assert reads == [64]
    assert in_order(read_tensors(lazy)) == in_order(whole_state()["model"])


def test_damage_anywhere_in_a_shard_or_an_index_is_named():
    reader = save("run", whole_state(), 2)
    for name in (reader.manifest(1).shards[1], "opt.index"):
        file = Path("run", path_of(1), name)
        sound = file.read_bytes()
        flips = [*range(0, len(sound), 29 if "shard" in name else 999), len(sound) - 1]
        damaged = [sound[:i] + bytes([sound[i] ^ 1]) + sound[i + 1 :] for i in flips]
        for content in (*damaged, sound[:-1], sound + b"\0", b"", None):
            file.unlink() if content is None else file.write_bytes(content)
            for read in (reader.load, reader.verify):
                with pytest.raises(DamageError, match=name) as caught:
                    read(1)
                assert len(caught.value.args) == 1
        file.write_bytes(sound)


def test_damage_to_one_part_leaves_the_others_readable():
    reader, state = save("run", whole_state(), 2), whole_state()
    path = f"{path_of(1)}/{reader.manifest(1).shards[0]}"
    moments = state["opt"]["state"][2]["moments"][0].numpy().tobytes()
    flip_a_bit("run", path, Path("run", path).read_bytes().index(moments))
    assert in_order(reader.load(1, {"model"}).parts["model"]) == in_order(state["model"])
    reader.verify(1, {"model"})
    with pytest.raises(DamageError, match="shard-00000"):
        reader.verify(1, {"opt"})


def test_rows_that_nobody_wrote_are_refused():
    contribute("run", whole_state(), 1, 3, "ab")
    with pytest.raises(UnbrokenError, match=r"rows of model\.th odd do not make up one tensor"):
        writer_of("run").commit(1, share(whole_state(), 0, 3), joint=JointSave("ab", 0, 2))
    assert reader_of("run").steps() == []


def test_an_earlier_attempts_shards_are_never_used_and_are_cleared(location):
    stale, state = whole_state(seed=1), whole_state()
    for rank in (1, 2):
        contribute(location, stale, rank, 3, "0123456789abcdef")
    assert reader_of(location).steps() == []
    (alone := JointSave("fedcba9876543210", 0, 2)).give_up_after(0)
    with pytest.raises(IncompleteSaveError, match="no shard came from worker 1"):
        writer_of(location).commit(1, share(state, 0, 2), joint=alone)
    reader = save(location, state, 2)
    for step in (1, 2):  # a replaced worker may write at any later time
        contribute(location, stale, 1, 2, "0123456789abcdef", step)
    assert reader.steps() == [1]
    assert in_order(writer_of(location).recover(ignore).parts) == in_order(state)
    names = sorted(["", "manifest.json", *reader.manifest(1).files])
    assert all_files(location) == ["checkpoints/", *(f"{path_of(1)}/{name}" for name in names)]


def test_a_commit_that_failed_is_tried_again_with_the_same_shards(location):
    state, changes = whole_state(), itertools.count()

    def guard():
        if next(changes) == 0:
            raise OSError("not now")
        return contextlib.nullcontext()

    contribute(location, state, 1, 2, "0123456789abcdef")
    writer = CheckpointWriter(reader_of(location), guard)
    joint = JointSave("0123456789abcdef", 0, 2)
    with pytest.raises(OSError, match="not now"):
        writer.commit(1, share(state, 0, 2), joint=joint)
    writer.commit(1, share(state, 0, 2), joint=joint)
    assert in_order(reader_of(location).load(1).parts) == in_order(state)


def test_a_receipt_that_rank_0_cannot_see_is_an_error(monkeypatch):
    monkeypatch.setattr(joint_save, "_VISIBLE_SECONDS", 0.0)
    contribute("elsewhere", whole_state(), 1, 2, "ab")
    (joint := JointSave("ab", 0, 2)).note_all_written()
    with pytest.raises(UnbrokenError, match="cannot see what worker 1 saved"):
        writer_of("run").commit(1, share(whole_state(), 0, 2), joint=joint)
