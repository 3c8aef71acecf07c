"""Reading log.jsonl as curves with a bounded number of points."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pyarrow
import pyarrow.compute
from numpy.typing import NDArray

from unbroken.charts.scales import Floats
from unbroken.run.log_reader import LogReader

MAX_POINTS = 400
_LARGEST = 1e150  # values are clipped to this, so that sums and axes stay finite
_NOT_CURVES = {"step", "epoch", "batch_index", "elapsed_s", "kimg", "tokens", "skipped"}


@dataclass(frozen=True)
class Curve:
    """Each point summarises the rows since the last point, with extremes so that spikes show."""

    steps: Floats
    means: Floats
    lows: Floats
    highs: Floats

    @property
    def is_thinned(self) -> bool:
        return bool((self.lows < self.highs).any())


@dataclass(frozen=True)
class History:
    curves: dict[str, Curve]  # by metric
    skips: Floats  # the steps that were skipped


def read_history(log: LogReader) -> History:
    points: dict[tuple[str, bool], list[tuple[Floats, Floats]]] = defaultdict(list)
    skips: list[Floats] = [np.empty(0)]
    for table in log.tables():
        steps, is_train = _numbers(table, "step"), _is_event(table, "train")
        is_evaluation = _is_event(table, "validation") | _is_event(table, "epoch")
        skips.append(steps[_is_event(table, "skip") & (steps >= 0)])
        for name, kind in zip(table.column_names, table.schema.types, strict=True):
            if name in _NOT_CURVES or kind not in (pyarrow.int64(), pyarrow.float64()):
                continue
            values = _numbers(table, name)
            # The row of step 0 has the peak rate, which no step has used yet.
            usable = np.isfinite(values) & (steps > 0 if name == "lr" else steps >= 0)
            for rows, from_training in ((is_train & usable, True), (is_evaluation & usable, False)):
                if rows.any():
                    points[name, from_training].append((steps[rows], values[rows]))

    # Evaluation rows repeat the training values more coarsely, so training rows take precedence.
    chosen = {name: points.get((name, True), chunks) for (name, _), chunks in points.items()}
    if "train_loss_finite" in chosen:  # one NaN would take its whole window out of train_loss
        chosen["train_loss"] = chosen.pop("train_loss_finite")
    curves = {name: _thin(*np.concatenate(chunks, axis=1)) for name, chunks in chosen.items()}
    return History(curves, np.concatenate(skips))


def _thin(steps: Floats, values: Floats) -> Curve:
    order = np.argsort(steps, kind="stable")
    steps, values = steps[order], values[order].clip(-_LARGEST, _LARGEST)
    if len(steps) <= MAX_POINTS:
        return Curve(steps, values, values, values)
    edges = np.linspace(steps[0], steps[-1], MAX_POINTS, endpoint=False)
    starts = np.unique(np.searchsorted(steps, edges))
    ends = np.append(starts[1:], len(steps))
    lows, highs = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    means = np.add.reduceat(values, starts) / (ends - starts)
    return Curve(steps[ends - 1], means.clip(lows, highs), lows, highs)


def _numbers(table: pyarrow.Table, name: str) -> Floats:
    """The column, with NaN for rows that lack it."""
    return table[name].to_numpy().astype(np.float64)


def _is_event(table: pyarrow.Table, event: str) -> NDArray[np.bool_]:
    return pyarrow.compute.equal(table["event"], event).fill_null(False).to_numpy()
