"""`unbroken report`: writes one self-contained HTML page about runs and sweeps."""

import base64
import functools
import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import resources
from typing import TypeVar

import jinja2

from unbroken import __version__
from unbroken.charts.chart import SIDE, Chart, HeatMap
from unbroken.errors import InputError
from unbroken.reports.history import History, read_history
from unbroken.reports.previews import Preview, read_previews
from unbroken.reports.run_charts import PlottedRun, charts_of
from unbroken.reports.score_tables import ScoreTable, score_tables
from unbroken.reports.status import FolderStatus, print_warnings, problems_of, read_status
from unbroken.reports.status_reader import RunStatus, Unreadable, read_each, try_reading
from unbroken.reports.sweep_charts import (
    ParallelCoordinates,
    TrialCurves,
    parallel_coordinates,
    trial_curves,
)
from unbroken.reports.sweep_status import SweepStatus
from unbroken.run.layout import write_output
from unbroken.run.log_reader import LogReader
from unbroken.run.run import RunReader
from unbroken.settings.secret_options import for_showing
from unbroken.settings.text import show_value
from unbroken.storage import open_folder, open_parent
from unbroken.storage.folder import Folder
from unbroken.storage.location import LocationLike
from unbroken.sweeps.formatting import show_rounded
from unbroken.sweeps.plots import SweepPlots
from unbroken.sweeps.records import trial_path
from unbroken.wording import printable

Found = TypeVar("Found", bound=RunStatus | SweepStatus)

_MAX_RUNS_DRAWN = 20  # ten colours, plain and dashed
_MAX_TRIALS_DRAWN = 8
_MAX_TRIAL_CURVES = 1000
_MAX_BINS = 10  # rows or columns of a heat map


@dataclass(frozen=True)
class Comparison:
    """What the page shows of one run, or of several side by side."""

    names: list[str]  # in the order of their colours
    charts: list[Chart]
    previews: dict[str, dict[int, Preview]]  # by run and step
    scores: dict[str, list[ScoreTable]]  # by run
    differences: dict[str, list[str]]  # each key's value in each run
    shared: dict[str, str]
    problems: list[str]


@dataclass(frozen=True)
class _SweepSection:
    status: SweepStatus
    charts: list[Chart]
    heat: HeatMap | None
    parallel: ParallelCoordinates | None
    curves: TrialCurves
    leaders: Comparison | None


def write_report(locations: Sequence[LocationLike], out: LocationLike) -> None:
    if not open_parent(out)[1].lower().endswith((".html", ".htm")):
        raise InputError("--out must be a file that ends in .html.")
    page = render_report(locations).encode(errors="replace")
    print(f"Wrote {printable(write_output(out, page))}")


def render_report(locations: Sequence[LocationLike]) -> str:
    found = [item for location in locations for item in _expand(location)]
    named = _by_short_name(item for item in found if not isinstance(item, Unreadable))
    runs = {name: run for name, run in named.items() if isinstance(run, RunStatus)}
    sweeps = {name: _section(s) for name, s in named.items() if isinstance(s, SweepStatus)}
    drawn = _compare(dict(list(runs.items())[-_MAX_RUNS_DRAWN:])) if runs else None

    problems = [problem for item in found for problem in problems_of(item)]
    for comparison in (drawn, *(section.leaders for section in sweeps.values())):
        problems += comparison.problems if comparison else []
    problems = list(dict.fromkeys(problems))
    print_warnings(problems)
    if not named:
        raise InputError("None of these runs can be read, so there is nothing to report.")
    title = ", ".join([*named][:3])
    if len(named) > 3:
        title += f" and {len(named) - 3} more"
    return _template().render(
        title=title, runs=runs, drawn=drawn, sweeps=sweeps, problems=problems, now=datetime.now(UTC)
    )


def _expand(location: LocationLike) -> list[RunStatus | SweepStatus | Unreadable]:
    found = read_status(location)
    if found is None:
        raise InputError(f"There is no run, sweep or folder of runs at {open_folder(location)}.")
    return list(found.entries.values()) if isinstance(found, FolderStatus) else [found]


def _by_short_name(found: Iterable[Found]) -> dict[str, Found]:
    """Drop duplicates, and name each item by the shortest path suffix that tells all apart."""
    distinct = {str(item.folder): item for item in found}
    paths = [item.folder.location.without_query().split("/") for item in distinct.values()]
    for length in range(1, max(map(len, paths), default=0) + 1):
        names = ["/".join(parts[-length:]) for parts in paths]
        if len(set(names)) == len(names):
            return dict(zip(names, distinct.values(), strict=True))
    return distinct


def _section(sweep: SweepStatus) -> _SweepSection:
    finished = sweep.ranking.candidates
    plots = SweepPlots(sweep.ranking, list(sweep.axes), sweep.metric, sweep.mode, sweep.search)
    charts = plots.charts() if finished else []
    heat = plots.heat_map(_MAX_BINS) if finished and plots.keys else None
    parallel = parallel_coordinates(finished, sweep.metric, heat) if heat else None
    runs: dict[str, RunStatus] = {}
    weights = {}
    for trial in sweep.trials.values():
        if isinstance(trial.run, RunStatus) and len(runs) < _MAX_TRIALS_DRAWN:
            name = f"trial {trial.best.trial.number}"
            runs[name], weights[name] = trial.run, trial.best.weights
    leaders = _compare(runs, weights) if runs else None
    return _SweepSection(sweep, charts, heat, parallel, _curves_of(sweep), leaders)


def _curves_of(sweep: SweepStatus) -> TrialCurves:
    numbers = [number for number, trial in sweep.trials.items() if trial.run][:_MAX_TRIAL_CURVES]
    found = read_each(
        lambda folder: read_history(RunReader(folder).read_log()),
        sweep.folder,
        map(trial_path, numbers),
    )
    histories = {
        number: (history, sweep.trials[number].best.weights)
        for number, history in zip(numbers, found, strict=True)
        if isinstance(history, History)
    }
    return trial_curves(histories, sweep.metric)


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("unbroken.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "show": show_rounded,
        "count": "{:,}".format,
        "percent": "{:.2%}".format,
    }
    environment.tests["finite"] = math.isfinite
    files = resources.files("unbroken.reports") / "templates"
    style, script = ((files / name).read_text("utf-8") for name in ("page.css", "readout.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals.update(
        SIDE=SIDE, style=style, script=script, script_hash=digest, version=__version__
    )
    return environment.get_template("page.html")


def _compare(runs: Mapping[str, RunStatus], weights: Mapping[str, str] = {}) -> Comparison:
    """`weights` names the EMA to draw for each run. The default is the run's first."""
    plotted, previews, scores, problems = [], {}, {}, []
    count = 10 if len(runs) == 1 else 5 if len(runs) <= 8 else 2  # five fill a laptop's row

    def read(folder: Folder) -> tuple[History, dict[int, Preview], list[ScoreTable]]:
        history = read_history((stored := RunReader(folder)).read_log())
        return history, read_previews(folder, count, len(runs)), score_tables(stored)

    for name, run in runs.items():
        if isinstance(found := try_reading(read, run.folder), Unreadable):
            problems.append(found.reason)
            found = read_history(LogReader(b"")), {}, []
        history, previews[name], scores[name] = found
        resumes = [later.from_step for later in run.attempts[1:] if later.from_step is not None]
        resumes = [step for step in resumes if step not in run.changes]
        plotted.append(PlottedRun(name, history, resumes, run.changes, weights.get(name, "ema")))

    every = [{k: for_showing(k, v) for k, v in run.settings.items()} for run in runs.values()]
    keys = dict.fromkeys(key for own in every for key in own)
    rows = {key: [show_value(own[key]) if key in own else "" for own in every] for key in keys}
    return Comparison(
        names=list(runs),
        charts=charts_of(plotted),
        previews={name: own for name, own in previews.items() if own},
        scores=scores,
        differences={key: row for key, row in rows.items() if len(set(row)) > 1},
        shared={key: row[0] for key, row in rows.items() if len(set(row)) == 1},
        problems=problems,
    )
