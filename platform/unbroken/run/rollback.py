"""Rolling a run back. What came later moves to rolled-back/NNN/, which is a run of its own."""

import contextlib
import itertools

from unbroken.checkpointing.commit import commit_strategy
from unbroken.checkpointing.reader import FROZEN
from unbroken.checkpointing.writer import CheckpointWriter
from unbroken.run.attempts import record_move
from unbroken.run.layout import ATTEMPTS, CODE, CONFIG, LOG, RECORD, ROLLED_BACK, TRAIN_LOG
from unbroken.run.previews import stored_previews
from unbroken.run.run import RunReader
from unbroken.storage.folder import UNFINISHED


def roll_back(run: RunReader, step: int) -> str | None:
    """The caller owns the run. Returns where the later steps are, if there were any.

    Each thing is copied before it is removed, the newest first. So after a kill the run is whole,
    at some step on the way. The next attempt cuts the logs back, as it does after any kill.
    """
    folder, last = run.folder, run.last_attempt()
    reached = run.reached_step(last, run.checkpoints.steps())
    if max(reached, run.checkpoints.newest_step()) <= step:
        return None
    taken = [int(name) for name in folder.list(ROLLED_BACK) if name.isdecimal()]
    aside = RunReader(folder.child(f"{ROLLED_BACK}/{max(taken, default=0) + 1:03d}"))
    small = [f"{name}/{file}" for name in (ATTEMPTS, CODE) for file in folder.list(name)]
    for path in (*small, *folder.list().keys() & {CONFIG, RECORD}):
        if UNFINISHED not in path:
            aside.folder.write(path, folder.read(path))
    frozen = [f"{FROZEN}/{file}" for file in folder.list(FROZEN) if UNFINISHED not in file]
    for path in itertools.chain(frozen, *stored_previews(folder).values()):
        aside.folder.copy(path, folder, path)
    for name in (LOG, TRAIN_LOG):
        aside.folder.write_blocks(name, folder.log(name).blocks())

    reason = f"rolled back from step {reached}, which is kept in {aside.folder.show_relative()}"
    record_move(folder, step, step in run.checkpoints.steps(), reason, like=last, is_roll_back=True)
    for own, theirs in ((run.checkpoints, aside.checkpoints), (run.snapshots, aside.snapshots)):
        writer = CheckpointWriter(theirs, contextlib.nullcontext)
        for later in reversed([found for found in own.steps() if found > step]):
            writer.copy_from(own, later)
            commit_strategy(folder)(folder, contextlib.nullcontext).remove(own.path(later))
    return aside.folder.show_relative()
