"""Trying what a command would do to a run, before anything is changed.

Only a worker can find that the data has changed, or that the recipe refuses a new value. So the
workers first load the checkpoint and take one step, with a saver that stores nothing. Then rank 0
commits, and all start again, since the step has changed their state.
"""

import dataclasses
from collections.abc import Callable

from unbroken.determinism.numerics import release_memory
from unbroken.errors import UnbrokenError
from unbroken.monitoring.events import Outcome, ignore
from unbroken.run.revision import finish_revision
from unbroken.storage import open_folder
from unbroken.worker.job import Job, Worker


def try_out_and_commit(job: Job, worker: Worker, run: Callable[[Job, Worker], Outcome]) -> None:
    """`run` returns on no worker before all have taken the step."""
    assert job.revision
    folder = open_folder(job.location)
    if job.revision.is_due(folder):
        run(job, dataclasses.replace(worker, report=ignore, observe=None))
        release_memory()
        worker.clock.restart()
        if worker.rank == 0:
            try:
                job.revision.commit(folder, job.ticket, worker.report)
            except OSError as error:
                raise UnbrokenError(f"Cannot write to {folder}: {error}. Try again.") from None
    elif worker.rank == 0:  # an earlier rank 0 may have been lost on the way
        finish_revision(folder, job.ticket, worker.report)
