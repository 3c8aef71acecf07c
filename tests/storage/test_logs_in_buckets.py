"""No row is lost or repeated, whenever a request lands, and a long run closes in few requests."""

import contextlib
import itertools
import json
import random
import secrets
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import unbroken
from tests.support.looking import findings, status
from tests.support.runs import bits, log, train
from unbroken.run import event_files
from unbroken.run.log_format import json_line
from unbroken.run.log_writer import LogWriter
from unbroken.storage import object_store, open_folder, segmented_log
from unbroken.storage.disk import DiskFolder
from unbroken.storage.folder import Entry
from unbroken.storage.segmented_log import SegmentedLog


class SlowStore(DiskFolder):
    """Objects in memory. A change may fail, or succeed, and in either case land again later."""

    moves_atomically = False

    def __init__(self, seed=0, faults=0.0):
        super().__init__(Path("absent"))
        self.objects, self.delayed, self.requests = {}, [], 0
        self.random, self.faults = random.Random(seed), faults

    def write(self, name, content, cached=True):
        chunks = [content] if isinstance(content, bytes) else []
        if callable(content):
            content(type("Sink", (), {"write": staticmethod(chunks.append)}))
        self._change(name, b"".join(chunks))

    def delete(self, name):
        self._change(name, None)

    def _change(self, name, data):
        self.requests += 1
        fate = self.random.random()
        if fate < 2 * self.faults:
            self.delayed.append((name, data))
        if fate < self.faults:
            raise OSError("no answer")
        self.land(name, data)

    def land(self, name, data):
        self.objects[name] = data
        if data is None:
            del self.objects[name]

    def deliver(self, count):
        self.random.shuffle(self.delayed)
        for _ in range(min(count, len(self.delayed))):
            self.land(*self.delayed.pop())

    def list(self, name=""):
        self.requests += 1
        paths = ((path.rpartition("/"), len(data)) for path, data in [*self.objects.items()])
        return {base: Entry(size, False) for (home, _, base), size in paths if home == name}

    def read(self, name, start=0, stop=None):
        self.requests += 1
        if name not in self.objects:
            raise FileNotFoundError(name)
        return self.objects[name][start:stop]

    def stamp(self, name):
        self.requests += 1
        return (len(self.objects[name]), 0) if name in self.objects else None

    def log(self, name):
        return SegmentedLog(self, name)


def until_done(action, *arguments):
    while True:
        with contextlib.suppress(OSError):
            return action(*arguments)


def copy_of(files, place):
    for name, data in files.items():
        open_folder(place).write(name, data)
    return place


@pytest.mark.parametrize("seed", range(30))
def test_a_log_is_a_file_whenever_its_writes_and_deletions_land(seed, monkeypatch):
    store = SlowStore(seed, faults=0.15)
    draw = store.random
    monkeypatch.setattr(segmented_log.time, "time", lambda: draw.randrange(10))  # any clocks
    expected = b""
    if seed % 3 == 0:  # as release 0.2 left it
        store.objects = {"log": b"joined", f"log.part-{6:014d}": b" and not"}
        expected = b"joined and not"
    for _ in range(12):
        writer = until_done(store.log("log").claim)
        expected = expected[: draw.choice([None, None, draw.randint(0, len(expected))])]
        until_done(writer.truncate, len(expected))
        for _ in range(draw.randrange(8)):
            data, kind = draw.randbytes(draw.randint(1, 20)), draw.random()
            if kind < 0.7:
                until_done(writer.append, len(expected), data)
                expected += data
            elif kind < 0.8:
                until_done(writer.replace, [expected := data])
            else:
                until_done(writer.compact)
            store.deliver(draw.randrange(3))
            assert store.log("log").read() == expected
            assert store.log("log").read(3, 11) == expected[3:11]
            assert not store.log("log").stranded()
        store.faults = 1.0  # the writer is killed with a request under way
        with contextlib.suppress(OSError):
            writer.append(len(expected), b"after the checkpoint")
        store.faults = 0.15
        store.deliver(draw.randrange(3))
    store.faults = 0.0
    store.log("log").truncate(len(expected))
    store.deliver(10**6)
    store.log("log").compact()
    assert store.log("log").read() == store.objects["log"] == expected


def test_after_a_month_of_appends_a_close_takes_a_few_requests():
    store, minutes, most = SlowStore(), 30 * 24 * 60, 0
    writer = store.log("log")
    for minute in range(minutes):
        before = store.requests
        writer.append(8 * minute, b"%08d" % minute)
        most = max(most, store.requests - before)
    assert (most < 30, store.requests < 4 * minutes, len(store.objects) < 20) == (True,) * 3
    store.requests = 0
    writer.compact()
    assert store.requests < 20
    assert store.objects["log"] == b"".join(b"%08d" % minute for minute in range(minutes))


def test_tensorboard_shows_each_step_once_whenever_a_write_lands(monkeypatch):
    monkeypatch.setattr(event_files, "_FULL_BYTES", 400)
    store = SlowStore()
    for attempt, steps in enumerate([range(1, 30), range(21, 61)], 1):
        store.faults = 0.0
        writer = LogWriter(store, contextlib.nullcontext, print, attempt, steps[0] - 1)
        store.faults = 0.25
        for step, event in itertools.product(steps, ["train", "validation"]):
            writer.record({"event": event, "step": step, "loss": attempt})
            until_done(writer.sync)
        until_done(writer.close if attempt == 2 else writer.stop)
    store.deliver(10**6)
    shown = EventAccumulator(f"{copy_of(store.objects, 'run')}/tensorboard", {"tensors": 0})
    shown.Reload()
    for tag in ("train/loss", "validation/loss"):
        points = [(each.step, each.tensor_proto.float_val[0]) for each in shown.Tensors(tag)]
        assert points == [(step, 1 + (step > 20)) for step in range(1, 61)]


def test_every_write_of_the_logs_lands_again_after_the_run_has_finished(s3, unbroken_bits):
    s3.judge = lambda method, path: (
        "twice" if method in ("PUT", "DELETE") and "log." in path else None
    )
    run = s3.uri("run", proxied=True)
    train(run, stop_at=7)
    train(run)
    rows = log(run)
    s3.heal()
    assert s3.deliver() > 20
    assert log(run) != rows  # the plain copy is that of step 7 again
    assert unbroken.open_run(run).log()["step"].to_pylist() == [row["step"] for row in rows]
    assert findings(run) == ""
    unbroken.resume(run, local=True)
    assert (log(run), bits(run)) == (rows, unbroken_bits)


def test_the_status_comes_first_and_a_copy_on_a_disk_has_every_row(s3, unbroken_bits, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(object_store, "RETRY_WAITS", ())
    s3.judge = lambda method, path: "503" if method == "PUT" and path.endswith("jsonl") else None
    with pytest.raises((OSError, unbroken.UnbrokenError)):
        train(s3.uri("run", proxied=True), stop_at=7)
    assert (status(s3.uri("run"))["state"], status(s3.uri("run"))["step"]) == ("stopped", 7)

    copy_of({name: data for name, data in s3.objects().items() if name[-1] != "/"}, ".")
    assert findings("run") == ""
    train("run")
    assert bits("run") == unbroken_bits
    assert list(Path("run").glob(".*segments")) == []

    # Copied back over the old segments, its longer log counts.
    open_folder(s3.uri("run")).write("log.jsonl", Path("run/log.jsonl").read_bytes())
    assert open_folder(s3.uri("run")).log("log.jsonl").read() == Path("run/log.jsonl").read_bytes()


def test_a_plain_copy_that_is_cut_or_deleted_loses_nothing():
    store, whole = SlowStore(), secrets.token_bytes(100)
    store.log("log").replace([whole])
    for damaged in (whole[:40], b"", None):
        store.land("log", damaged)
        assert (store.log("log").read(), store.log("log").is_compact()) == (whole, False)


def test_the_parts_of_a_killed_run_of_an_earlier_release_are_taken_over():
    store, rows = SlowStore(), [json_line({"event": "skip", "step": n}) for n in range(1, 400)]
    store.objects["log.jsonl"] = rows[0]
    for offset, row in zip(itertools.accumulate(map(len, rows)), rows[1:], strict=False):
        store.objects[f"log.jsonl.part-{offset:014d}"] = row
    old = dict(store.objects)
    assert store.log("log.jsonl").read() == b"".join(rows)
    writer = LogWriter(store, contextlib.nullcontext, pytest.fail, 2, last_step=390)
    for step in (391, 392):
        writer.record({"event": "skip", "step": step, "again": True})
        writer.sync()
    writer.close()
    assert [name for name in store.objects if ".part-" in name] == []
    found = list(map(json.loads, store.objects["log.jsonl"].splitlines()))
    assert [(row["step"], "again" in row) for row in found] == [(n, n > 390) for n in range(1, 393)]
    whole = store.objects["log.jsonl"]
    store.objects |= old
    assert store.log("log.jsonl").read() == whole
