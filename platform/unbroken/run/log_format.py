"""A log row as a line of log.jsonl or train_log.csv."""

import json
import math
from typing import Any

from unbroken.checkpointing.metrics import finite_or_none

Row = dict[str, Any]  # always has "event" and "step"

CSV_COLUMNS = (
    *("step", "epoch", "batch_index", "event", "train_loss", "val_loss", "val_loss_ema"),
    *("train_eval_loss", "train_eval_loss_ema", "lr", "elapsed_s"),
)
CSV_HEADER = (",".join(CSV_COLUMNS) + "\n").encode()
CSV_EVENTS = {"validation": 1, "epoch": 0}
_NOT_PLOTTED = {"step", "epoch", "batch_index", "elapsed_s"}


def json_line(row: Row) -> bytes:
    return json.dumps(finite_or_none(row)).encode() + b"\n"


def csv_line(row: Row) -> bytes:
    if row["event"] not in CSV_EVENTS:
        return b""
    cells = row | {"event": CSV_EVENTS[row["event"]]}
    return (",".join(str(cells.get(column, "")) for column in CSV_COLUMNS) + "\n").encode()


def plotted(row: Row) -> dict[str, float]:
    """The row's numbers, by their names in TensorBoard and the trackers."""
    return {
        f"{row['event']}/{key}": value
        for key, value in row.items()
        if isinstance(value, int | float) and key not in _NOT_PLOTTED
        if key != "lr" or math.isfinite(value)  # an optimizer may have no rate
    }


def parse_row(line: bytes) -> Row:
    """Empty if the line is damaged."""
    try:
        row = json.loads(line.decode()) if line.startswith(b"{") else {}
    except (ValueError, RecursionError):
        return {}
    return row if isinstance(row.get("event"), str) and type(row.get("step")) is int else {}
