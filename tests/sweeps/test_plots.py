"""Where the charts of a sweep put its results. results.png and the report show the same ones."""

import io

import numpy as np
import pytest
from PIL import Image

from unbroken.sweeps.plots import SweepPlots, plot_results
from unbroken.sweeps.ranking import rank
from unbroken.sweeps.records import Trial
from unbroken.sweeps.variants import Variant


def plots_of(results, search="grid", mode="min"):
    """Each result is a trial's values, its score, and any other fields."""
    trials = [
        Trial(number=n, values=values, metrics={"loss": score}, **{"status": "finished"} | fields)
        for n, (values, score, fields) in enumerate(results, 1)
    ]
    ranking = rank(trials, [Variant("ema", {}, {})], "loss", mode, search)
    return SweepPlots(ranking, list(results[0][0]), "loss", mode, search)


def read_off(ticks, fractions):
    """The values at these places of a linear axis, by its ticks alone."""
    line = np.polyfit([tick.fraction for tick in ticks], [float(tick.text) for tick in ticks], 1)
    return pytest.approx(np.polyval(line, fractions[~np.isnan(fractions)]).tolist())


@pytest.mark.parametrize(("mode", "best"), [("min", ("0.1", 2)), ("max", ("0.01", 5))])
def test_results_lie_at_their_ticks(mode, best):
    results = [({"lr": lr}, score, {}) for lr, score in ((0.1, 2), (0.01, 5), (1, 3))]
    (chart,) = plots_of([*results, ({"lr": 10}, 99, {"status": "pruned"})], mode=mode).charts()
    marks, levels = {mark.label: mark for mark in chart.marks}, dict(chart.x_ticks)
    line = marks["best at that value"]
    assert [levels[x] for x in line.x] == ["0.01", "0.1", "1"]
    assert read_off(chart.y_ticks, line.y) == [5, 2, 3]
    assert (levels[marks["best"].x[0]], read_off(chart.y_ticks, marks["best"].y)) == (
        best[0],
        [best[1]],
    )
    assert levels[marks["pruned or diverged"].x[0]] == "10"


def test_replicates_show_their_spread():
    (chart,) = plots_of([({"lr": 1, "seed": s}, 4 + s, {}) for s in range(3)]).charts()
    (bar,) = (mark for mark in chart.marks if "std" in mark.label)
    assert (chart.y_label, read_off(chart.y_ticks, bar.y)) == ("mean loss", [6, 4])


def test_a_trial_of_pbt_has_the_scores_of_its_ancestor_until_it_parts():
    ancestor = {"lr": 1}, 6, {"step": 30, "rungs": {10: 9, 20: 8}}
    heir = {"lr": 1, "changes": {"10": {"lr": 2}}}, 2, {"step": 30, "rungs": {20: 4}}
    history, scores = plots_of([ancestor, heir], "pbt").charts()
    assert [dict(history.y_ticks)[y] for y in history.marks[-1].y] == ["1", "1", "2", "2"]
    assert read_off(scores.x_ticks, scores.marks[-1].x) == [10, 20, 30]
    assert read_off(scores.y_ticks, scores.marks[-1].y) == [9, 4, 2]


def test_values_of_any_kind_and_equal_scores_make_a_picture():
    kinds = ["$x^", None, [0.9, 0.99], True]
    results = [({"kind": kinds[n % 4], "lr": 10.0**-n}, 0, {}) for n in range(12)]
    assert Image.open(io.BytesIO(plot_results(plots_of(results)))).size == (1650, 418)
