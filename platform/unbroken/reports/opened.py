"""`open_run`: a stored run, for scripts and notebooks."""

import html
import os
from typing import TYPE_CHECKING, Any

from unbroken.errors import InputError
from unbroken.reports.status_reader import RunStatus, Unreadable, run_status, try_reading
from unbroken.run.layout import SWEEP_RECORD, TRIALS
from unbroken.run.log_reader import LogReader
from unbroken.storage import open_folder
from unbroken.storage.folder import read_errors_as_input
from unbroken.storage.location import LocationLike

if TYPE_CHECKING:
    import pyarrow


class Run:
    """Each attribute is read when you ask for it, so the run may be live. It is never written to.

    Any function that takes a run's location takes this too.
    """

    def __init__(self, location: LocationLike) -> None:
        self._folder = open_folder(location)
        self._read()

    @property
    def run_dir(self) -> str:
        return str(self._folder)

    @property
    def status(self) -> str:
        """`running`, `stopped`, `killed`, `failed`, `diverged` or `finished`."""
        return self._read().state

    @property
    def step(self) -> int:
        return self._read().step

    @property
    def settings(self) -> dict[str, Any]:
        """With the recipe's options, as config.yaml has them."""
        return self._read().settings

    @property
    def checkpoints(self) -> list[int]:
        """Their steps, oldest first."""
        return self._read().checkpoints

    def log(self, event: str | None = None) -> "pyarrow.Table":
        """The rows of log.jsonl, or those of one `event` with only the columns that it has."""
        import pyarrow.compute

        with read_errors_as_input(self._folder):
            tables = [
                table.filter(pyarrow.compute.field("event") == event) if event else table
                for table in LogReader.read(self._folder).tables()
            ]
        known = pyarrow.schema({"event": pyarrow.string(), "step": pyarrow.int64()})
        rows = pyarrow.concat_tables([known.empty_table(), *tables], promote_options="permissive")
        empty = [name for name in rows.column_names[2:] if rows[name].null_count == len(rows)]
        return rows.drop_columns(empty if event else [])

    def __fspath__(self) -> str:
        return os.fspath(self._folder.location)

    def __repr__(self) -> str:
        run = self._read()
        return f"<Run {self.run_dir}: {run.recipe}, {run.state}, step {run.step}/{run.max_steps}>"

    def _repr_html_(self) -> str:
        """Its report, in a frame that keeps the page's styles away from the notebook's."""
        from unbroken.reports.page import render_report

        page = html.escape(render_report([self]))
        style = "width: 100%; height: 720px; border: 0; resize: vertical"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'

    def _read(self) -> RunStatus:
        found = try_reading(run_status, self._folder)
        if isinstance(found, Unreadable):
            raise InputError(found.reason)
        if found is None and self._folder.stamp(SWEEP_RECORD):
            raise InputError(f"{self._folder} is a sweep. Its runs are in {TRIALS}/.")
        if found is None:
            raise InputError(f"There is no run in {self._folder}.")
        return found


def open_run(location: LocationLike) -> Run:
    """Open the run at a path or URI. This needs neither Ray nor the recipe's code."""
    return Run(location)
