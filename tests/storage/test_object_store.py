import collections
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.processes import command, train_on_gloo
from tests.support.runs import AWKWARD, all_files, bits, train
from unbroken.storage import open_folder
from unbroken.storage.segmented_log import SegmentedLog
from unbroken.storage.uris import without_credentials


def test_a_run_in_a_bucket_equals_one_on_disk(s3, unbroken_bits):
    run = s3.uri("mes expériences/run 1")
    train_on_gloo(3, run, AWKWARD, stop_at=6)
    train(run)
    assert bits(run) == unbroken_bits
    assert [name for name in all_files(run) if ".part-" in name] == []
    command("sample", run, "--count", 2, "--out", s3.uri("out/grid.png")).succeeds()
    assert open_folder(s3.uri("out")).read("grid.png").startswith(b"\x89PNG")


@pytest.mark.slow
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
    train(s3.uri("run"), stop_at=10)
    train(s3.uri("run"))
    assert max(seen.values()) > times
    assert bits(s3.uri("run", direct=True)) == unbroken_bits


def test_credentials_are_neither_stored_nor_shown(s3):
    run = s3.uri("run", credentials="someone:very-secret@")
    output = command("train", AWKWARD, "--local", "--stop-at", 5, "--run-dir", run).succeeds()
    assert f"unbroken resume '{s3.uri('run')}'" in output
    stored = [open_folder(run).read(name) for name in all_files(run) if not name.endswith("/")]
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


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.binary(min_size=1, max_size=9) | st.integers(0, 30) | st.none(), max_size=12))
def test_a_segmented_log_behaves_like_a_file(actions):
    folder = open_folder("logs")
    folder.delete_folder("")
    log, expected = SegmentedLog(folder, "a/log"), b""
    for action in actions:
        if action is None:
            log.compact()
            assert len(folder.list("a")) <= 1
        elif isinstance(action, int):
            log.truncate(action)
            expected = expected[:action]
        else:
            log.append(len(expected), action)
            expected += action
        assert (log.size(), log.read(), log.read(5)) == (len(expected), expected, expected[5:])
