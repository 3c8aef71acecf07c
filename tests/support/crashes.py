"""What a kill can leave in storage: found by watching one run, or by a real kill.

A snapshot is what the storage held before one operation, which is what a kill at that moment would
have left. It maps each name to its bytes, and a folder's name ends in a slash. Resuming one needs
no new process, so tests resume all of them, and really kill only at a sample of the operations.
"""

import contextlib
import fcntl
import itertools
import os
import pickle
import shutil
import signal
import sys
import threading
from pathlib import Path

from tests.support.buckets import Bucket
from unbroken.storage.folder import UNFINISHED

_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate", "os.link"}
_TENSOR_FILES = (".th", ".index", ".safetensors")
_SNAPSHOTS = Path("snapshots.pickles")


def _before_each_operation(callback):
    """For the rest of this process. `callback` gets the file whose write is ending, or None."""

    def on_event(event, arguments):
        if event in _CHANGES or (event == "open" and arguments[2] & os.O_WRONLY):
            callback(None)

    def sync(descriptor):
        path = Path(f"/proc/self/fd/{descriptor}").resolve()
        callback(path if path.name.startswith(UNFINISHED) and path.is_file() else None)

    sys.addaudithook(on_event)
    os.fsync = sync


def die_at(fatal):
    """Die before the `fatal`-th call that changes the disk; a write is cut in the middle."""
    operations = itertools.count(1)

    def count(written):
        if next(operations) == fatal:
            if written:
                os.truncate(written, written.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    _before_each_operation(count)


def take_snapshots(run):
    """Snapshot `run` wherever `die_at` could die. Several processes may do so at once."""
    run, output, this_thread = Path(run).resolve(), _SNAPSHOTS.resolve(), threading.local()

    def take(written):
        if getattr(this_thread, "is_taking", False):
            return
        this_thread.is_taking = True
        with output.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # holds back the next operation of all other writers
            snapshot = _read_when_still(run)
            if written and written.is_relative_to(run):
                name = str(written.relative_to(run))
                snapshot[name] = _first_half(snapshot[name])
            pickle.dump(snapshot, file)
        this_thread.is_taking = False

    _before_each_operation(take)


def _read_when_still(folder):
    """Another writer may be in the middle of an operation, so read until two readings agree."""
    last = None
    while True:
        with contextlib.suppress(FileNotFoundError):
            if (now := _read(folder)) == last:
                return now
            last = now


def _read(folder):
    snapshot = {}
    for parent, _, files in os.walk(folder):
        prefix = f"{parent}/".removeprefix(f"{folder}/")
        snapshot[prefix or "./"] = b""
        snapshot |= {prefix + name: Path(parent, name).read_bytes() for name in files}
    return snapshot


def snapshots_on_disk(run):
    """The distinct ones that `take_snapshots` took, and `run` as it ended."""
    snapshots = []
    with _SNAPSHOTS.open("rb") as file:
        while file.peek(1):
            snapshots.append(pickle.load(file))
    return _distinct([*snapshots, _read(Path(run))])


def restored_on_disk(snapshots, run):
    """Makes `run` each snapshot in turn, and yields the snapshot's number."""
    for number, snapshot in _announced(snapshots):
        _restore_on_disk(snapshot, run)
        yield number


def _restore_on_disk(snapshot, run):
    shutil.rmtree(run, ignore_errors=True)
    for name, data in snapshot.items():
        if name.endswith("/"):
            Path(run, name).mkdir(parents=True, exist_ok=True)
        else:
            Path(run, name).write_bytes(data)


def snapshots_in_bucket(bucket, work):
    """The distinct contents of `bucket` while `work()` changes it through the proxy.

    Each upload of tensors also gives a snapshot in which only half of the upload was stored.
    """
    snapshots, ask_server, one_at_a_time = [bucket.objects()], bucket.ask_server, threading.RLock()

    def ask_and_take(method, *request):
        with one_at_a_time:
            answer = ask_server(method, *request)
            if method not in ("GET", "HEAD"):
                before, after = snapshots[-1], bucket.objects()
                for name, data in after.items() - before.items():
                    if name.endswith(_TENSOR_FILES):
                        snapshots.append(before | {name: _first_half(data)})
                snapshots.append(after)
            return answer

    bucket.ask_server = ask_and_take
    work()
    bucket.ask_server = ask_server
    return _distinct(snapshots)


def restored_in_buckets(snapshots, beside):
    """Yields a new bucket for each snapshot, on the server of the bucket `beside`."""
    for _, snapshot in _announced(snapshots):
        with Bucket(beside.scheme, beside.server_port) as bucket:
            for name, data in snapshot.items():
                bucket.put(name, data)
            yield bucket


def cut_off_at(bucket, fatal, is_counted=lambda path: True):
    """Let no change land from the `fatal`-th on. Returns an event that is set at that request."""
    changes, struck = itertools.count(1), threading.Event()

    def judge(method, path):
        # On GCS, a POST only opens an upload.
        is_change = method in ("PUT", "DELETE") or (method, bucket.scheme) == ("POST", "s3")
        if is_change and is_counted(path) and next(changes) == fatal:
            struck.set()
            return "cut" if path.endswith(_TENSOR_FILES) else "drop"
        return "drop" if struck.is_set() and method != "GET" else None

    bucket.judge = judge
    return struck


class _Rewindable:
    """Storage that can be put back to what a kill would have left."""

    _countdown, _left = 0, None

    def left_by_kill(self, fatal, work):
        """What there was before the `fatal`-th operation of `work()`. None if it has fewer."""
        self._countdown, self._left = fatal, None
        try:
            work()
        finally:
            self._countdown = 0
        return self._left

    def _is_fatal(self):
        self._countdown -= 1
        return self._countdown == 0


class RewindableDisk(_Rewindable):
    """It watches for the rest of this process."""

    def __init__(self, root):
        self._root, one_at_a_time = Path(root).resolve(), threading.RLock()

        def before_operation(_written):
            with one_at_a_time:
                if self._is_fatal():
                    self._left = self.contents()

        _before_each_operation(before_operation)

    def uri(self, name):
        return str(self._root / name)

    def contents(self):
        return _read_when_still(self._root)

    def restore(self, snapshot):
        _restore_on_disk(snapshot, self._root)


class RewindableS3(_Rewindable):
    def __init__(self, bucket):
        self._bucket, ask_server, one_at_a_time = bucket, bucket.ask_server, threading.RLock()
        self.uri, self.contents = lambda name: bucket.uri(name, proxied=True), bucket.objects

        def ask(method, *request):
            with one_at_a_time:
                if method not in ("GET", "HEAD") and self._is_fatal():
                    self._left = self.contents()
                return ask_server(method, *request)

        bucket.ask_server = ask

    def restore(self, snapshot):
        """Without heartbeats, whose silence the next command would have to wait out."""
        now, bucket = self.contents(), self._bucket
        for name in now.keys() - snapshot.keys():
            bucket.delete(name)
        for name, data in snapshot.items() - now.items():
            if not name.endswith(".heartbeat"):
                bucket.put(name, data)


def _first_half(data):
    return data[: len(data) // 2]


def _distinct(snapshots):
    return list({frozenset(snapshot.items()): snapshot for snapshot in snapshots}.values())


def _announced(snapshots):
    """Prints what sets each apart, so that a failed test's output shows where the kill was."""
    for number, (before, snapshot) in enumerate(itertools.pairwise([{}, *snapshots])):
        changed = sorted({name for name, _ in before.items() ^ snapshot.items()})
        print(f"Snapshot {number} of {len(snapshots)}, after a change of", *changed)
        yield number, snapshot
