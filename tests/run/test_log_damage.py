"""A resume cuts the logs back, names their damage, and deletes nothing that it cannot read."""

import contextlib
import csv
import io
import math
import re
import shutil
import tracemalloc
from pathlib import Path

import pytest

import unbroken
from tests.support.looking import findings
from tests.support.runs import all_files, bits, log, table, train
from unbroken.debugging.diff.logs import RunLog, compare_logs
from unbroken.launch import execution
from unbroken.run.log_format import json_line
from unbroken.run.log_writer import LogWriter
from unbroken.run.run import RunReader
from unbroken.storage import open_folder

LOG, TABLE = Path("run/log.jsonl"), Path("run/train_log.csv")


@pytest.fixture
def run(stopped):
    return shutil.copytree(stopped, "run")


def rewind(run, last_step, attempt=9):
    said = []
    LogWriter(open_folder(run), contextlib.nullcontext, said.append, attempt, last_step).close()
    return " ".join(warning.text for warning in said)


def kept(run="run"):
    folder = open_folder(run)
    return [folder.read(f"damaged/{name}") for name in sorted(folder.list("damaged"))]


def resaved(data, **dialect):
    """With few digits, a byte order mark and CRLF, and with decimal commas beside semicolons."""
    text, point = io.StringIO(), "," if dialect.get("delimiter") == ";" else "."
    rounded = re.sub(r"(\.\d{4})\d+", r"\1", data.decode())
    rows = ([cell.replace(".", point) for cell in line.split(",")] for line in rounded.split())
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue().encode("utf-8-sig")


@pytest.mark.parametrize("torn", [b"", b"9", b'{"event": "tr', b"\0\0\0\n\0"])
def test_a_torn_last_line_loses_nothing_and_blocks_nothing(run, torn, unbroken_bits):
    for path in (LOG, TABLE):
        path.write_bytes(path.read_bytes() + torn)
    train(run)
    assert bits(run) == unbroken_bits


def test_what_a_kill_leaves_is_no_damage(run):
    whole = LOG.read_bytes(), TABLE.read_bytes()
    LOG.write_bytes(whole[0] + json_line({"event": "skip", "step": 11}) + b'{"event": "tr')
    TABLE.write_bytes(whole[1] + b"12,4,3,0,0.5,inf,,,,1e-05,1.5\n13,5")
    assert (findings(run), rewind(run, 10), kept()) == ("", "", [])
    assert (LOG.read_bytes(), TABLE.read_bytes()) == whole


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: resaved(data, delimiter=";"),
        lambda data: resaved(data, quoting=csv.QUOTE_ALL),
        lambda data: data.decode().encode("utf-16"),
        lambda data: data.replace(b"\n5,", b"\n4,"),
        lambda data: data + b"my note\n",
        lambda data: bytes(len(data)),
    ],
)
def test_a_changed_table_is_kept_and_derived_again(run, damage):
    whole = TABLE.read_bytes()
    TABLE.write_bytes(damage(whole))
    assert "train_log.csv does not match log.jsonl. The next resume" in findings(run)
    assert "damaged/train_log-1.csv" in rewind(run, 10, attempt=2)
    assert (TABLE.read_bytes(), kept(), findings(run)) == (whole, [damage(whole)], "")


def test_a_resume_of_a_finished_run_writes_a_deleted_table_again(run):
    train(run)
    whole = TABLE.read_bytes()
    TABLE.unlink()
    assert "train_log.csv is missing" in findings(run)
    assert unbroken.resume(run, local=True).status == "finished"
    assert (TABLE.read_bytes(), kept(), findings(run)) == (whole, [], "")


@pytest.mark.parametrize("location", ["disk", "s3"], indirect=True)
def test_cells_that_are_not_finite_survive_a_spreadsheet(location):
    folder = open_folder(location)
    writer = LogWriter(folder, contextlib.nullcontext, print, 1, -1)
    values = {"train_loss": math.nan, "val_loss": math.inf, "val_loss_ema": -math.inf}
    for step in (1, 2):
        writer.record({"event": "validation", "step": step, **values, "lr": 1 / 3})
        writer.sync()
    writer.close()
    whole = folder.read("train_log.csv")
    folder.write("train_log.csv", resaved(whole, delimiter=";"))
    rewind(location, 2, attempt=2)
    assert folder.read("train_log.csv") == whole


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda data: b"".join(data.splitlines(True)[:3]), "lacks steps 5, 8 and 10"),
        (lambda data: data[:-20], "lacks step 10"),
        (lambda data: data.replace(b'"val_loss": ', b'"val_loss": x', 1), "damaged in line 1"),
        (lambda data: data.replace(b'"step": 4,', b'"step": 94,'), "lacks step 4"),
        (lambda data: data.replace(b"{", b"["), "lacks steps 0, 4, 5, 8 and 10"),
        (lambda data: bytes(len(data)), "lacks steps 0, 4, 5, 8 and 10"),
    ],
)
def test_a_damaged_log_is_named_and_kept(run, damage, expected, unbroken_bits, capsys):
    LOG.write_bytes(damaged := damage(LOG.read_bytes()))
    assert expected in findings(run)
    for _ in ("goes on", "is finished already"):
        train(run)
        assert expected in capsys.readouterr().err
    assert expected in findings(run)
    assert all(line in b"".join([LOG.read_bytes(), *kept()]) for line in damaged.splitlines())
    assert [row | {"elapsed_s": None} for row in table(run)] == unbroken_bits["table"]


def test_the_rows_that_only_a_resaved_table_has_are_kept(run):
    steps = [row["step"] for row in table(run)]
    LOG.unlink()
    TABLE.write_bytes(resaved(TABLE.read_bytes(), delimiter=";"))
    assert "log.jsonl is missing" in rewind(run, 10, attempt=2)
    assert [row["step"] for row in table(run)] == steps
    assert "train_log" not in rewind(run, 10, attempt=3)


def test_a_last_row_without_its_newline_is_kept(run):
    LOG.write_bytes((whole := LOG.read_bytes())[:-1])
    assert (rewind(run, 10, attempt=2), LOG.read_bytes()) == ("", whole)


@pytest.mark.parametrize("release", ["0.2", "today"])
def test_segments_that_a_lost_one_has_cut_off_are_kept(s3, release):
    folder = open_folder(s3.uri("run"))
    rows = [json_line({"event": "skip", "step": n, "x": "-" * 10 ** (4 - n)}) for n in (1, 2, 3)]
    for place, row in enumerate(rows):
        offset = sum(map(len, rows[:place]))
        if release == "0.2":
            folder.write(f"log.jsonl.part-{offset:014d}", row)
        else:
            folder.log("log.jsonl").append(offset, row)
    files = folder.walk(lambda name: False).items()
    folder.delete(next(name for name, (size, _) in files if size == len(rows[1])))
    assert "damaged/log-1.jsonl" in rewind(s3.uri("run"), 3)
    assert (folder.read("log.jsonl"), kept(s3.uri("run"))) == (rows[0], [rows[2]])


def test_a_sparse_log_is_not_short(capsys, monkeypatch):
    sparse = {"log_every_updates": None, "val_every_updates": None, "keep_best": 0, "keep_last": 1}
    train("run", stop_at=3, **sparse)
    with monkeypatch.context() as patch:
        # It fails before an attempt records the change.
        patch.setattr(execution, "run_job", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            unbroken.resume("run", {"log_every_updates": 1}, local=True)
    changes = [{}, {"val_every_updates": 2}, {"log_every_updates": 5, "val_extra_steps": [1]}, {}]
    for stop_at, change in zip((5, 8, 11, 14), changes, strict=True):
        assert findings("run") == ""
        unbroken.resume("run", change, local=True, stop_at=stop_at)
    assert "log.jsonl" not in capsys.readouterr().err
    shutil.copytree("run", "copy", ignore=shutil.ignore_patterns("attempts"))
    assert findings("run") == findings("copy") == ""
    LOG.write_bytes(b"".join(json_line(row) for row in log("run") if row["step"] != 10))
    assert "lacks step 10" in findings("run")


def test_logs_that_were_left_whole_are_not_parsed_again(run, monkeypatch):
    monkeypatch.setattr("unbroken.run.log_writer.rewind_logs", None)
    train(run, stop_at=12)
    train(run)
    assert not [name for name in all_files(run) if name.startswith("damaged")]


@pytest.mark.parametrize(
    "row", [b'{"event": "epoch", "step": %d, "x": "%s"}\n', b"%d%s\n", b"%d%s"]
)
def test_a_long_log_is_rewound_and_compared_in_little_memory(row, monkeypatch):
    for module in ("storage.folder", "run.log_reader"):
        monkeypatch.setattr(f"unbroken.{module}.BLOCK_BYTES", 2**16)
    lines = [row % (step, b"-" * 4000) for step in range(1, 2001)]  # 8 MB
    open_folder("run").write("log.jsonl", b"".join(lines))
    tracemalloc.start()
    found = compare_logs(RunLog(RunReader("run")), RunLog(RunReader("run")))
    last = RunReader("run").logged_step()
    rewind("run", 1234)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6
    if row.startswith(b"{"):
        assert (found.rows, last, LOG.read_bytes()) == (2000, 2000, b"".join(lines[:1234]))
        assert len(table("run")) == 1234
        assert [line.step for line in RunReader("run").read_log().after(1000)] == [
            *range(1001, 1235)
        ]
    else:
        assert (found.rows, last, kept()) == (0, 0, [b"".join(lines)])
