"""train_log.csv, which is derived from log.jsonl.

The stored file adds only what the log cannot give: whether a `null` was inf or nan, and the rows
that a damaged log has lost. It is read leniently, since people open it in a spreadsheet.
"""

import contextlib
import csv
import heapq
import io
import itertools
import math
import re
from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

from unbroken.run.log_format import CSV_COLUMNS, CSV_EVENTS, CSV_HEADER, Row, csv_line, parse_row
from unbroken.run.log_reader import LogReader

_EVENTS = {number: event for event, number in CSV_EVENTS.items()}
_LINE_OF_TABLE = re.compile(rb'"event": ?"(?:%s)"' % "|".join(CSV_EVENTS).encode())
_CELLS = re.compile(rb"[-+.,\deinfa]*")


class TableCheck(NamedTuple):
    size: int | None  # where the rows up to the last step end; None if they are not as derived
    has_foreign_text: bool  # text that log.jsonl cannot give back, such as an edit


def check_table(table: LogReader, log: LogReader, last_step: int) -> TableCheck:
    if not table.size:  # an attempt's first flush writes the header
        return TableCheck(None if any(_logged_rows(log, last_step)) else 0, False)
    stored, size = table.lines(), 0
    for line in derive_table(table, log, last_step, fill_gaps=True):
        if (found := next(stored, b"")) != line:
            return TableCheck(None, not line.startswith(found))
        size += len(line)
    return TableCheck(size, not all(_is_later(line, last_step) for line in stored))


def derive_table(
    table: LogReader, log: LogReader, last_step: int, fill_gaps: bool
) -> Iterator[bytes]:
    """The lines of the file, up to `last_step`. `fill_gaps` keeps rows that only `table` has."""
    yield CSV_HEADER
    logged = ((row["step"], True, row) for row in _logged_rows(log, last_step))
    stored = ((row["step"], False, row) for row in _stored_rows(table, last_step))
    merged = heapq.merge(logged, stored, key=itemgetter(0))
    for _, group in itertools.groupby(merged, itemgetter(0)):
        rows = {is_logged: row for _, is_logged, row in group}
        old = rows.get(False, {})
        if row := rows.get(True):
            nulls = (key for key, value in row.items() if value is None)
            yield csv_line(row | {key: _non_finite(old.get(key)) for key in nulls})
        elif fill_gaps:
            yield csv_line(old)


def _non_finite(stored: float | None) -> float:
    return stored if stored in (math.inf, -math.inf) else math.nan


def _logged_rows(log: LogReader, last_step: int) -> Iterator[Row]:
    for block in filter(_LINE_OF_TABLE.search, log.blocks()):
        for row in map(parse_row, filter(_LINE_OF_TABLE.search, io.BytesIO(block))):
            if row.get("event") in CSV_EVENTS and row["step"] <= last_step:
                yield row


def _stored_rows(table: LogReader, last_step: int) -> Iterator[Row]:
    """The rows that can be read and are in order, whatever the separator and the quoting."""
    lines = (line.decode("utf-8-sig", "replace") for line in table.lines())
    header, previous = next(lines, ""), -1
    separator = max(",;\t", key=header.count)
    with contextlib.suppress(csv.Error):
        header_cells = next(csv.reader([header], delimiter=separator))
        columns = header_cells if set(CSV_COLUMNS) <= set(header_cells) else CSV_COLUMNS
        for line in lines:
            with contextlib.suppress(csv.Error, ValueError, KeyError):
                cells = dict(zip(columns, *csv.reader([line], delimiter=separator), strict=True))
                row: Row = {key: _number(cells[key]) for key in CSV_COLUMNS if cells[key]}
                row["event"] = _EVENTS[row["event"]]
                if previous < row["step"] <= last_step:
                    previous = row["step"]
                    yield row


def _number(cell: str) -> float:
    return int(cell) if cell.isdecimal() else float(cell.replace(",", "."))


def _is_later(line: bytes, last_step: int) -> bool:
    """Whether this is a row after `last_step`, or the start of one that a kill cut short."""
    step = line.partition(b",")[0]
    is_later = not line.endswith(b"\n") or (step.isdigit() and float(step) > last_step)
    return is_later and _CELLS.fullmatch(line.removesuffix(b"\n")) is not None
