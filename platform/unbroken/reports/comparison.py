"""One run or several, side by side: what the page shows of them."""

from collections.abc import Mapping
from dataclasses import dataclass

from unbroken.reports.charts import Chart, Plotted, charts_of
from unbroken.reports.curves import History, read_history
from unbroken.reports.previews import Preview, previews_of
from unbroken.reports.run_status import RunStatus
from unbroken.reports.unreadable import Unreadable, try_reading
from unbroken.rundir.reading import read_log
from unbroken.settings.text import show_value
from unbroken.storage.folder import Folder

_PREVIEW_BYTES = 2_000_000


@dataclass(frozen=True)
class Comparison:
    names: list[str]  # in the order of their colours
    charts: list[Chart]
    previews: dict[str, list[Preview]]
    differences: dict[str, list[str]]  # each key's value in each run
    shared: dict[str, str]
    problems: list[str]


def compare(runs: Mapping[str, RunStatus], weights: Mapping[str, str] = {}) -> Comparison:
    """`weights` names the EMA that stands for a run, where that is not its first."""
    plotted, previews, problems = [], {}, []
    count = 10 if len(runs) == 1 else 5 if len(runs) <= 8 else 2  # five fill a laptop's row

    def read(folder: Folder) -> tuple[History, list[Preview]]:
        history = read_history(read_log(folder))
        return history, previews_of(folder, count, _PREVIEW_BYTES // len(runs))

    for name, run in runs.items():
        if isinstance(found := try_reading(read, run.folder), Unreadable):
            problems.append(found.reason)
            found = read_history(b""), []
        history, previews[name] = found
        resumes = [attempt["from_step"] for attempt in run.attempts[1:] if "from_step" in attempt]
        plotted.append(Plotted(name, history, resumes, weights.get(name, "ema")))

    every = [run.settings for run in runs.values()]
    keys = dict.fromkeys(key for own in every for key in own)
    rows = {key: [show_value(own[key]) if key in own else "" for own in every] for key in keys}
    return Comparison(
        names=list(runs),
        charts=charts_of(plotted),
        previews={name: own for name, own in previews.items() if own},
        differences={key: row for key, row in rows.items() if len(set(row)) > 1},
        shared={key: row[0] for key, row in rows.items() if len(set(row)) == 1},
        problems=problems,
    )
