"""Prefetching, and the node's cache."""

import collections
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader

from tests.support.processes import Process, wait_for
from tests.support.shards import cached_bytes, write_shards
from unbroken import InputError, UnbrokenError, load_shards
from unbroken.datasets.batches import Batches, BatchRequest
from unbroken.datasets.cache.blocks import node_cache
from unbroken.datasets.order import DataOrder
from unbroken.datasets.sources import shard_store
from unbroken.storage import object_store


def number_of(item):
    return int(item["id"])


@pytest.fixture
def downloads(monkeypatch):
    counts, download = collections.Counter(), shard_store.ShardStore.download

    def note(self, number):
        counts[number] += 1
        return download(self, number)

    monkeypatch.setattr(shard_store.ShardStore, "download", note)
    return counts


def epoch(dataset, window=4, processes=0, report=print):
    batches = Batches(dataset)
    order = batches.arrangement.order(DataOrder(len(dataset), 8, seed=0), window)
    requests = [BatchRequest((0,), order.batch(step)) for step in range(order.steps_per_epoch)]
    for request, loaded in zip(
        requests, batches.stream(requests, processes, report=report), strict=True
    ):
        assert loaded.batch.tolist() == request.indices.tolist()
        yield request


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_blocks_are_fetched_about_once_through_a_cache_of_a_fifth(kind, downloads, monkeypatch):
    # With several threads, the count would depend on the order in which their downloads end.
    monkeypatch.setattr(
        "unbroken.datasets.prefetch.ThreadPoolExecutor", lambda *_: ThreadPoolExecutor(1)
    )
    train, _ = load_shards(write_shards("set", [500, 300, 400], kind), number_of)
    before = {file: file.read_bytes() for file in Path("set").glob("part*")}
    monkeypatch.setenv("UNBROKEN_CACHE_GB", str((limit := 1200 * 6000 / 5) / 1e9))
    assert 0.8 * limit < max(cached_bytes() for _ in epoch(train)) <= limit
    assert len(train._store.counts) == len(downloads) <= downloads.total() <= 1.2 * len(downloads)
    assert all(file.read_bytes() == content for file, content in before.items())


def test_the_next_window_is_fetched_before_it_is_needed_and_nothing_else_is(downloads):
    train, _ = load_shards(write_shards("set", [130] * 4), number_of)
    batches = Batches(train)
    requests = [BatchRequest((0,), np.array([index])) for index in (0, 1, 200, 519)]
    wanted = {block.number for block in batches.arrangement.blocks(np.array([0, 200, 519]))}
    stream = batches.stream(requests, 0)
    next(stream)
    wait_for(lambda: downloads.keys() == wanted, seconds=60)
    assert [int(loaded.batch) for loaded in stream] == [1, 200, 519]
    assert downloads.total() == 3


def test_a_cache_smaller_than_the_window_is_slow_and_says_so_but_is_right(monkeypatch):
    train, _ = load_shards(write_shards("set", [300]), number_of)
    monkeypatch.setenv("UNBROKEN_CACHE_GB", "0.0003")
    events = []
    assert max(cached_bytes() for _ in epoch(train, 64, report=events.append)) <= 300_000
    assert ["Raise UNBROKEN_CACHE_GB" in event.text for event in events] == [True]
    for limit, message in (("0.00001", "may hold 0.0 MB"), ("lots", "should be gigabytes")):
        monkeypatch.setenv("UNBROKEN_CACHE_GB", limit)
        with pytest.raises(InputError, match=message):
            list(epoch(train))


@pytest.mark.parametrize("fault", ["table", "record", "cut", "zeros", "cache", "blocks"])
def test_a_damaged_cache_never_reaches_the_reader(fault):
    train, _ = load_shards(write_shards("set", [5]))
    before = [item["bin"] for item in train]
    (file,) = Path("cache/unbroken-blocks/blocks").iterdir()
    content = bytearray(file.read_bytes())
    content[{"table": -32, "record": 100}.get(fault, 0)] ^= 1
    file.write_bytes({"cut": content[:50], "zeros": bytes(len(content))}.get(fault, content))
    if fault in ("cache", "blocks"):
        shutil.rmtree("cache" if fault == "cache" else file.parent)
    assert [item["bin"] for item in train] == before


def hold_pin(key):
    node_cache().pin(key)
    Path("pinned").touch()
    wait_for(lambda: False)


@pytest.mark.slow
def test_a_pin_holds_against_other_processes_and_ends_with_its_own(monkeypatch):
    monkeypatch.setenv("UNBROKEN_CACHE_GB", "1e-6")
    cache = node_cache()
    assert cache.put("kept", bytes(600), is_urgent=False)
    with Process(hold_pin, "kept") as other:
        wait_for(Path("pinned").exists, unless_dead=other)
        assert not cache.put("new", bytes(600), is_urgent=False)
    Path("cache/unbroken-blocks/blocks/.unfinished-1-killed").write_bytes(bytes(300))
    assert cache.put("new", bytes(600), is_urgent=False)
    assert (cache.has("kept"), cached_bytes()) == (False, 600)


def test_passing_storage_errors_are_retried_and_a_lost_shard_is_named(s3, monkeypatch):
    monkeypatch.setattr(object_store, "RETRY_WAITS", ())
    monkeypatch.setattr(shard_store, "RETRY_WAITS", (0.01, 0.02, 0.03))
    write_shards(s3.uri("set"), [30, 30])
    train, _ = load_shards(s3.uri("set", proxied=True), number_of)
    faults = iter(["503", "drop"] * 4)
    s3.judge = lambda method, path: next(faults, None)
    assert len(list(epoch(train))) == 8
    assert next(faults, None) is None
    shutil.rmtree("cache")
    train._store.folder.delete("part-001.tar")
    with pytest.raises(InputError, match=r"shard s3://.*part-001\.tar: .*Restore it"):
        list(epoch(train))


def test_an_outage_is_waited_out_for_a_while(monkeypatch):
    """The shard cannot be read while a folder has its name."""
    monkeypatch.setattr(shard_store, "RETRY_WAITS", (0.001,))
    train, _ = load_shards(write_shards("set", [10]), number_of)
    shard = Path("set/part-000.tar")
    shard.rename("away"), shard.mkdir()
    with monkeypatch.context() as impatient:
        impatient.setattr("unbroken.datasets.prefetch.OUTAGE_SECONDS", 0)
        with pytest.raises(UnbrokenError, match=r"(?s)part-000\.tar.*once the storage is back"):
            list(epoch(train))

    def restore(warning):
        assert "Trying for 15 more minutes" in warning.text
        shard.rmdir(), Path("away").rename(shard)

    assert len(list(epoch(train, report=restore))) == 2


def read_in_forks(location):
    train, _ = load_shards(location, number_of)
    assert train[0] == 0  # so that the forks inherit a client that has been used
    loader = DataLoader(train, 16, num_workers=2, multiprocessing_context="fork")
    assert np.concatenate(list(loader)).tolist() == [*range(60)]
    shutil.rmtree("cache")
    assert len(list(epoch(train, processes=2))) == 8


@pytest.mark.slow
def test_forked_loaders_read_from_a_bucket(bucket):
    with Process(read_in_forks, write_shards(bucket.uri("set"), [30, 30])) as process:
        process.succeeds()
