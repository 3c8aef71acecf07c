"""Releases 0.1 and 0.2 wrote no winner.json. Their results.parquet has the same, best first."""

import functools
import json
import re
from typing import Any


@functools.lru_cache(1)  # a sweep's status asks for each of its trials
def winners_in_results(results: bytes, sweep_record: bytes) -> list[dict[str, Any]]:
    """Every scored result, or none if no trial has finished. Damage raises ValueError."""
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.read_table(pyarrow.BufferReader(results)).to_pylist()
    except OSError as error:
        raise ValueError(error) from None
    metric = json.loads(sweep_record)["identity"]["metric"]
    rows = [row for row in rows if row[metric] is not None]
    is_of_ema = re.fullmatch(r"(val|train_eval)_.*_ema", metric)  # the rows say `ema` in any case
    return [
        {
            "trial": row["trial"],
            "step": row["step"],
            "weights": row["weights"] if is_of_ema else "raw",
            "settings": {},
            "metric": metric,
            "score": row[metric],
        }
        for row in rows
        if rows[0]["status"] == "finished"
    ]
