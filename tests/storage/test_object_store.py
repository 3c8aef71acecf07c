import collections
import io
import itertools
import time
from pathlib import Path

import psutil
import pyarrow
import pytest

from tests.support.processes import Process, command, reached, train_on_gloo, wait_for
from tests.support.runs import AWKWARD, bits, steps, train
from unbroken.credentials import without_credentials
from unbroken.storage import object_store, open_folder


def test_a_run_in_a_bucket_equals_one_on_disk(bucket, unbroken_bits):
    run = bucket.uri("mes expériences/run 1")
    train_on_gloo(3, run, AWKWARD, stop_at=6)
    train(run)
    assert bits(run) == unbroken_bits
    command("sample", run, "--count", 2, "--out", bucket.uri("out/grid.png")).succeeds()
    assert open_folder(bucket.uri("out")).read("grid.png").startswith(b"\x89PNG")


@pytest.mark.thorough
@pytest.mark.parametrize(("fault", "times"), [("503", 5), ("cut", 1)])
def test_passing_faults_are_retried(s3, fault, times, unbroken_bits, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # so that the retries are ours
    seen = collections.Counter()

    def judge(method, path):
        if path.endswith(("0/opt.th", "0/manifest.json", "log.jsonl")) and method != "HEAD":
            seen[method, path] += 1
            return fault if seen[method, path] <= times else None
        return None

    s3.judge = judge
    train(s3.uri("run", proxied=True), stop_at=10)
    train(s3.uri("run", proxied=True))
    assert max(seen.values()) > times
    assert bits(s3.uri("run")) == unbroken_bits


def test_a_killed_run_goes_on_from_its_checkpoint(bucket, unbroken_bits):
    arguments = ["train", AWKWARD, "trouble=wait@8", "--local", "--run-dir", bucket.uri("run")]
    with command(*arguments) as victim:
        reached("wait@8", victim)
        wait_for(lambda: 5 in steps(bucket.uri("run")))
    assert "Resuming at step 5 " in command(*arguments).succeeds()
    assert bits(bucket.uri("run")) == unbroken_bits


def test_each_further_part_of_a_file_on_s3_takes_one_request(s3):
    s3.put("data/shard", b"0123456789")
    folder, methods = open_folder(s3.uri("data", proxied=True)), []
    s3.judge = lambda method, path: methods.append(method)
    assert [folder.read_part("shard", n, n + 2) for n in (0, 4, 8)] == [b"01", b"45", b"89"]
    assert methods == ["HEAD", "GET", "GET", "GET"]


def test_parts_come_from_a_file_that_was_replaced_or_restored(location):
    folder = open_folder(location)
    for content in (b"", b"01234", b"abcdefghij", b"ABCDEFGH"):
        folder.write("shard", content)
        assert folder.read_part("shard", 2, 8) == content[2:8]
    folder.delete("shard")
    with pytest.raises(FileNotFoundError):
        folder.read_part("shard", 2, 8)


def test_reading_parts_of_many_files_leaves_no_connection_open_for_each(bucket):
    folder, process = open_folder(bucket.uri("data")), psutil.Process()
    for number in range(40):
        bucket.put(f"data/{number}", bytes(2**20))
    before = process.num_fds()
    assert {folder.read_part(str(number), 5, 10) for number in range(40)} == {bytes(5)}
    assert process.num_fds() - before < 20


def test_a_folder_behaves_alike_on_every_storage(location):
    folder = open_folder(location)
    for name, data in {"a/b/deep": b"0123456789", "a/empty": b"", "a.txt": b"x"}.items():
        folder.write(name, data)
    assert {name: entry.is_folder for name, entry in folder.list().items()} == {
        "a": True,
        "a.txt": False,
    }
    assert folder.list("a").keys() == {"b", "empty"}
    assert folder.list("a/b") == {"deep": (10, False)}
    assert folder.list("absent") == {}
    assert folder.walk("b".__eq__).keys() == {"a/empty", "a.txt"}
    assert [folder.read("a/b/deep", start) for start in (8, 10, 11)] == [b"89", b"", b""]
    assert (folder.read("a/empty"), folder.read_if_present("absent")) == (b"", None)
    with folder.open("a/b/deep") as file:
        assert (file.seek(0, io.SEEK_END), file.read(), file.read(1)) == (10, b"", b"")
        assert (file.seek(-3, io.SEEK_END), file.read(2), file.tell()) == (7, b"78", 9)
    folder.delete("absent")
    folder.delete_folder("absent")
    folder.delete_folder("a")
    assert folder.list().keys() == {"a.txt"}


def read_a_changing_file(location):
    assert (found := open_folder(location).read_if_present("file")) == b"new", found


@pytest.mark.parametrize(
    ("bucket", "trouble"),
    [("s3", "outage"), ("gs", "outage"), ("gs", "rewrite")],
    indirect=["bucket"],
)
def test_a_file_that_cannot_be_read_for_a_moment_is_not_absent(bucket, trouble):
    folder, downloads = open_folder(bucket.uri("run")), itertools.count(1)
    folder.write("file", b"new" if trouble == "outage" else b"the old content")
    recovery = []

    def judge(method, path):
        if method != "GET" or (bucket.scheme == "gs" and "alt=media" not in path):
            return None
        if trouble == "outage":
            recovery.append(time.monotonic() + 2)
            return "503" if time.monotonic() < recovery[0] else None
        if next(downloads) == 2:  # the first comes with opening the file
            folder.write("file", b"new")
        return None

    bucket.judge = judge
    impatient = "&retry_limit_seconds=0.1" if bucket.scheme == "gs" else ""
    Process(read_a_changing_file, bucket.uri("run", proxied=True) + impatient).succeeds()


def upload_and_measure(location):
    object_store.UPLOAD_BUFFER_BYTES = 20 * 2**20
    open_folder(location).write("large", bytes(100 * 2**20))
    assert pyarrow.default_memory_pool().max_memory() <= 40 * 2**20


def test_an_upload_to_a_slow_store_holds_little_of_the_file(s3):
    s3.judge = lambda method, path: time.sleep(0.2 * (method == "PUT"))
    Process(upload_and_measure, s3.uri("run", proxied=True)).succeeds()
    assert open_folder(s3.uri("run")).list()["large"].size == 100 * 2**20


def test_credentials_are_neither_stored_nor_shown(s3):
    run = s3.uri("run", credentials="someone:very-secret@")
    output = command("train", AWKWARD, "--local", "--stop-at", 5, "--run-dir", run).succeeds()
    assert f"unbroken resume '{s3.uri('run')}'" in output
    stored = list(map(open_folder(run).read, open_folder(run).walk(lambda name: False)))
    assert not any(b"very-secret" in data for data in [*stored, output.encode()])


@pytest.mark.parametrize("credentials", ["", "someone:very/secret@"])
def test_a_missing_bucket_or_a_bad_uri_is_bad_input(s3, credentials):
    run = s3.uri("run", credentials).replace(s3.name, "no-such-bucket")
    process = command("train", AWKWARD, "--local", "--run-dir", run)
    assert process.wait() == 2, process.output
    assert "secret" not in process.output
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("s3://key:a/b+c@bucket/run", "s3://bucket/run"),
        ("s3://b/run?secret_key=x&region=y", "s3://b/run?region=y"),
        ("gs://anonymous@b/run", "gs://anonymous@b/run"),
        ("s3://b/me@home?endpoint_override=localhost:9000", None),
        ("http://localhost:9000/me@home", None),
    ],
)
def test_what_counts_as_a_credential(uri, shown):
    assert without_credentials(uri) == (shown or uri)
