"""The index is built once, and notices changed shards."""

import collections
import os
import shutil
from pathlib import Path

import pytest

from tests.support.processes import Process, wait_for
from tests.support.shards import example, write_shards
from unbroken import InputError, load_shards
from unbroken.datasets.sources import shard_index, shard_store


@pytest.fixture
def scanned(monkeypatch):
    names, scan = [], shard_index.Index._scan

    def note(self, shard, stamp):
        names.append(shard)
        return scan(self, shard, stamp)

    monkeypatch.setattr(shard_index.Index, "_scan", note)
    return names


def relabelled(number):
    return example(number) | ({"cls": b"0"} if number == 4 else {})


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_only_new_and_changed_shards_are_read_and_content_decides_the_fingerprint(kind, scanned):
    first = load_shards(write_shards("set", [3, 3], kind))[0].fingerprint
    assert load_shards(shutil.copytree("set", "copy"))[0].fingerprint == first
    scanned.clear()
    assert (load_shards("set")[0].fingerprint, scanned) == (first, [])
    write_shards("other", [3, 3], kind, relabelled)
    shutil.copy(f"other/part-001.{kind}", "set")
    assert load_shards("set")[0].fingerprint != first
    assert scanned == [f"part-001.{kind}"]


def test_another_node_takes_the_index_from_beside_the_shards(scanned, monkeypatch):
    first = load_shards(write_shards("set", [3, 3]))[0].fingerprint
    assert [file.suffix for file in Path("set/.unbroken-index").iterdir()] == [".zip"]
    monkeypatch.setenv("UNBROKEN_CACHE_DIR", "elsewhere")
    assert (load_shards("set")[0].fingerprint, len(scanned)) == (first, 2)


def test_a_folder_that_cannot_be_written_is_indexed_on_the_node(scanned):
    write_shards("set", [3, 3])
    Path("set/.unbroken-index").touch()
    assert load_shards("set")[0].fingerprint == load_shards("set")[0].fingerprint
    assert len(scanned) == 2


def test_a_damaged_index_is_built_again():
    first = load_shards(write_shards("set", [3, 3]))[0].fingerprint
    for file in Path().rglob("*.zip"):
        content = bytearray(file.read_bytes())
        content[content.index(b"blocks") + 10] ^= 1
        file.write_bytes(content)
    assert load_shards("set")[0].fingerprint == first


def test_a_change_behind_the_same_size_and_time_is_caught_when_it_is_read(s3, monkeypatch):
    monkeypatch.setattr(shard_store, "RETRY_WAITS", (0, 0.01))
    monkeypatch.setattr("unbroken.storage.object_store._stamp", lambda info: (info.size, 0))
    train, _ = load_shards(write_shards(s3.uri("set"), [3, 3]))
    write_shards(s3.uri("set"), [3, 3], make=relabelled)
    assert train[0]["cls"] == 0
    with pytest.raises(InputError, match=r"part-001\.tar has changed since it was indexed"):
        train[4]
    again, _ = load_shards(s3.uri("set"))
    assert (again[4]["cls"], again.fingerprint == train.fingerprint) == (0, False)


def index_on_node(node, location):
    os.environ["UNBROKEN_CACHE_DIR"] = node
    shard_index.THREADS = 1
    print(load_shards(location)[0].fingerprint)


@pytest.mark.slow
def test_a_killed_build_goes_on_and_nodes_share_the_work(s3):
    write_shards(s3.uri("set"), [1] * 24)
    reads = collections.Counter()

    def count(method, path):
        if method == "GET" and path.endswith(".tar"):
            reads[path] += 1

    s3.judge, location = count, s3.uri("set", proxied=True)
    with Process(index_on_node, "a", location) as killed:
        wait_for(lambda: len(reads) >= 8, unless_dead=killed)
    with Process(index_on_node, "a", location) as a, Process(index_on_node, "b", location) as b:
        assert a.succeeds().split()[-1] == b.succeeds().split()[-1]
    assert len(reads) == 24 <= reads.total() < 36


@pytest.mark.parametrize(("kind", "scans"), [("tar", 2), ("parquet", 4)])
def test_the_former_format_of_the_index_still_serves_for_tars(kind, scans, scanned, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shard_index, "_FORMAT", 1)
        first = load_shards(write_shards("set", [3, 3], kind))[0].fingerprint
    assert (load_shards("set")[0].fingerprint, len(scanned)) == (first, scans)
