"""A run can keep as many workers busy as it has microbatches."""

import shlex

from unbroken.run.run import RunReader
from unbroken.settings.config import Config
from unbroken.worker.job import Job


def most_workers(job: Job, config: Config) -> int:
    """In any of the steps that are still to come."""
    done = RunReader(job.location).checkpoints.newest_step() if config.stages else 0
    stages = [config.at(done), *(stage for step, stage in config.stages if step > done)]
    return max(stage.settings.microbatches for stage in stages)


def how_to_grow(job: Job, config: Config, workers: int) -> str:
    run = RunReader(job.location)
    done = run.checkpoints.newest_step()
    if workers > (batch_size := config.at(done).settings.batch_size):
        return f"With batch_size={batch_size}, no more than that many can help."
    if not done:
        return f"To use {workers}, start the run with microbatches={workers}."
    place = shlex.quote(run.folder.show_relative())
    return f"To use {workers} from now on: unbroken resume {place} microbatches={workers} --change"
