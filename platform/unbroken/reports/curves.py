"""log.jsonl as curves of a bounded length. Arrow parses it, as it may have millions of rows."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.json
from numpy.typing import NDArray

Floats = NDArray[np.float64]

MOST_POINTS = 400
_CHUNK_BYTES = 1 << 22
_LARGEST = 1e150  # sums and axes must stay finite
_NOT_CURVES = {"step", "epoch", "batch_index", "elapsed_s", "kimg", "skipped"}
_KNOWN = pyarrow.json.ParseOptions(
    pyarrow.schema({"event": pyarrow.string(), "step": pyarrow.int64()})
)


@dataclass(frozen=True)
class Curve:
    """Each point stands for the rows up to its step. Their extremes stay, so no spike is lost."""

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
    skips: Floats  # the steps that were not finite


def read_history(log: bytes) -> History:
    points: dict[tuple[str, bool], list[tuple[Floats, Floats]]] = defaultdict(list)
    skips: list[Floats] = [np.empty(0)]
    for table in _tables(log):
        steps, is_train = _numbers(table, "step"), _is(table, "train")
        is_evaluation = _is(table, "validation") | _is(table, "epoch")
        skips.append(steps[_is(table, "skip") & (steps >= 0)])
        for name, kind in zip(table.column_names, table.schema.types, strict=True):
            if name in _NOT_CURVES or kind not in (pyarrow.int64(), pyarrow.float64()):
                continue
            values = _numbers(table, name)
            # The row of step 0 has the peak rate, which no step has used yet.
            sound = np.isfinite(values) & (steps > 0 if name == "lr" else steps >= 0)
            for rows, is_of_training in ((is_train & sound, True), (is_evaluation & sound, False)):
                if rows.any():
                    points[name, is_of_training].append((steps[rows], values[rows]))

    # Evaluations repeat the training's values more coarsely, so those only stand in.
    chosen = {name: points.get((name, True), pieces) for (name, _), pieces in points.items()}
    if "train_loss_finite" in chosen:  # one NaN would take its whole window out of train_loss
        chosen["train_loss"] = chosen.pop("train_loss_finite")
    curves = {name: _thin(*np.concatenate(pieces, axis=1)) for name, pieces in chosen.items()}
    return History(curves, np.concatenate(skips))


def _thin(steps: Floats, values: Floats) -> Curve:
    order = np.argsort(steps, kind="stable")
    steps, values = steps[order], values[order].clip(-_LARGEST, _LARGEST)
    if len(steps) <= MOST_POINTS:
        return Curve(steps, values, values, values)
    edges = np.linspace(steps[0], steps[-1], MOST_POINTS, endpoint=False)
    starts = np.unique(np.searchsorted(steps, edges))
    ends = np.append(starts[1:], len(steps))
    lows, highs = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    means = np.add.reduceat(values, starts) / (ends - starts)
    return Curve(steps[ends - 1], means.clip(lows, highs), lows, highs)


def _numbers(table: pyarrow.Table, name: str) -> Floats:
    """NaN where a row has none."""
    return table[name].to_numpy().astype(np.float64)


def _is(table: pyarrow.Table, event: str) -> NDArray[np.bool_]:
    return pyarrow.compute.equal(table["event"], event).fill_null(False).to_numpy()


def _tables(log: bytes) -> Iterator[pyarrow.Table]:
    start = 0
    while start < len(log):
        end = log.find(b"\n", start + _CHUNK_BYTES) + 1 or len(log)
        yield from _parse(log[start:end])
        start = end


def _parse(lines: bytes) -> Iterator[pyarrow.Table]:
    """Lines that do not parse together are halved, until a torn or damaged one is left alone."""
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1)
    try:
        if lines.startswith(b"{"):  # pyarrow 21 crashes on a first line that says `null`
            yield pyarrow.json.read_json(pyarrow.BufferReader(lines), options, _KNOWN)
            return
    except pyarrow.ArrowException:
        pass
    half = len(lines) // 2
    if middle := lines.find(b"\n", half, -1) + 1 or lines.rfind(b"\n", 0, half) + 1:
        yield from _parse(lines[:middle])
        yield from _parse(lines[middle:])
