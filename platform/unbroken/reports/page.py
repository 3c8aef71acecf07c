"""`unbroken report`: one HTML file that needs nothing else."""

import base64
import functools
import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import resources
from typing import TypeVar

import jinja2

from unbroken import __version__
from unbroken.errors import InputError
from unbroken.inspection.stored_run import write_output
from unbroken.reports.charts import SIDE
from unbroken.reports.comparison import Comparison, compare
from unbroken.reports.run_status import RunStatus
from unbroken.reports.status import problems, warn_of
from unbroken.reports.survey import FolderStatus, nothing_there, survey
from unbroken.reports.sweep_status import SweepStatus
from unbroken.reports.unreadable import Unreadable
from unbroken.storage import Location, open_parent
from unbroken.storage.uris import is_uri
from unbroken.sweeps.heat_map import HeatMap, heat_map
from unbroken.sweeps.values import show
from unbroken.wording import printable

Found = TypeVar("Found", bound=RunStatus | SweepStatus)

_MOST_RUNS_DRAWN = 20  # ten colours, plain and dashed
_MOST_TRIALS_DRAWN = 8
_MOST_BANDS = 10  # rows or columns of a heat map


@dataclass(frozen=True)
class _SweepSection:
    status: SweepStatus
    heat: HeatMap | None
    leaders: Comparison | None


def write_report(locations: Sequence[Location], out: Location) -> None:
    if not open_parent(out)[1].lower().endswith((".html", ".htm")):
        raise InputError("--out must be a file that ends in .html.")
    found = [item for location in locations for item in _expand(location)]
    named = _named(item for item in found if not isinstance(item, Unreadable))
    runs = {name: run for name, run in named.items() if isinstance(run, RunStatus)}
    sweeps = {name: _section(s) for name, s in named.items() if isinstance(s, SweepStatus)}
    drawn = compare(dict(list(runs.items())[-_MOST_RUNS_DRAWN:])) if runs else None

    faults = [problem for item in found for problem in problems(item)]
    for comparison in (drawn, *(section.leaders for section in sweeps.values())):
        faults += comparison.problems if comparison else []
    warn_of(faults := list(dict.fromkeys(faults)))
    if not named:
        raise InputError("None of these runs can be read, so there is nothing to report.")
    title = ", ".join([*named][:3]) + f" and {len(named) - 3} more" * (len(named) > 3)
    page = _template().render(
        title=title, runs=runs, drawn=drawn, sweeps=sweeps, faults=faults, now=datetime.now(UTC)
    )
    print(f"Wrote {printable(write_output(out, page.encode(errors='replace')))}")


def _expand(location: Location) -> list[RunStatus | SweepStatus | Unreadable]:
    found = survey(location)
    if found is None:
        raise nothing_there(location)
    return list(found.entries.values()) if isinstance(found, FolderStatus) else [found]


def _named(found: Iterable[Found]) -> dict[str, Found]:
    """Each once, by as little of the end of its path as tells them all apart."""
    distinct = {str(item.folder): item for item in found}
    paths = [(path.partition("?")[0] if is_uri(path) else path).split("/") for path in distinct]
    for length in range(1, max(map(len, paths), default=0) + 1):
        names = ["/".join(parts[-length:]) for parts in paths]
        if len(set(names)) == len(names):
            return dict(zip(names, distinct.values(), strict=True))
    return distinct


def _section(sweep: SweepStatus) -> _SweepSection:
    counted = [entry for entry in sweep.entries if entry.counts]
    has_map = counted and sweep.axes
    heat = heat_map(list(sweep.axes), counted, sweep.mode, _MOST_BANDS) if has_map else None
    runs: dict[str, RunStatus] = {}
    weights = {}
    for trial in sweep.trials.values():
        if isinstance(trial.run, RunStatus) and len(runs) < _MOST_TRIALS_DRAWN:
            name = f"trial {trial.best.trial.number}"
            runs[name], weights[name] = trial.run, trial.best.weights
    return _SweepSection(sweep, heat, compare(runs, weights) if runs else None)


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("unbroken.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"show": show, "count": "{:,}".format}
    environment.tests["finite"] = math.isfinite
    files = resources.files("unbroken.reports") / "templates"
    style, script = ((files / name).read_text("utf-8") for name in ("page.css", "readout.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals.update(
        SIDE=SIDE, style=style, script=script, script_hash=digest, version=__version__
    )
    return environment.get_template("page.html")
