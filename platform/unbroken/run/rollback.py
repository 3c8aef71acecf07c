"""Rolling a run back. What came later moves to rolled-back/NNN/, which is a run of its own."""

import itertools
from dataclasses import dataclass
from typing import Self

from unbroken.checkpointing.commit import Guard, commit_strategy
from unbroken.checkpointing.reader import FROZEN
from unbroken.checkpointing.writer import CheckpointWriter
from unbroken.monitoring.events import AT_STEP
from unbroken.run.attempts import record_move
from unbroken.run.citation import loses_cited_step
from unbroken.run.layout import ATTEMPTS, CODE, CONFIG, LOG, RECORD, ROLLED_BACK, TRAIN_LOG
from unbroken.run.previews import stored_previews
from unbroken.run.run import RunReader
from unbroken.storage.folder import UNFINISHED, Folder


@dataclass(frozen=True)
class RollBack:
    step: int
    reached: int  # the step that the run had got to
    number: int  # of its folder in rolled-back/

    @classmethod
    def to(cls, run: RunReader, step: int) -> Self | None:
        """None if nothing came after `step`."""
        reached = run.reached_step(run.last_attempt(), run.checkpoints.steps())
        if max(reached, run.checkpoints.newest_step()) <= step:
            return None
        taken = [int(name) for name in run.folder.list(ROLLED_BACK) if name.isdecimal()]
        return cls(step, reached, max(taken, default=0) + 1)

    def carry_out(self, run: RunReader, guard: Guard, is_recorded: bool) -> str:
        """Returns where the later steps are. After a kill, a second call does the rest.

        Each thing is copied before it is removed. The newest checkpoint goes last, so that a reader
        finds the run's old end or its new one. The next attempt cuts the logs back.
        """
        folder = run.folder
        aside = RunReader(folder.child(f"{ROLLED_BACK}/{self.number:03d}"))
        place = aside.folder.show_relative()
        if not is_recorded:
            with guard():
                _copy_history(folder, aside.folder)
                reason = f"rolled back from step {self.reached}, which is kept in {place}"
                has_checkpoint, last = self.step in run.checkpoints.steps(), run.last_attempt()
                record_move(folder, self.step, has_checkpoint, reason, last, is_roll_back=True)
        if loses_cited_step(folder, self.step):  # the sweep's post-hoc EMAs need every snapshot
            for step in sorted({*run.snapshots.steps()} - {*aside.snapshots.steps()}):
                CheckpointWriter(aside.snapshots, guard).copy_from(run.snapshots, step)
        for own, theirs in ((run.snapshots, aside.snapshots), (run.checkpoints, aside.checkpoints)):
            copied = theirs.steps()
            for later in (step for step in own.steps() if step > self.step):
                if later not in copied:
                    CheckpointWriter(theirs, guard).copy_from(own, later)
                new_home = f"{ROLLED_BACK}/{self.number:03d}/{own.path(later)}"
                commit_strategy(folder)(folder, guard).remove(own.path(later), new_home)
        return place


def is_under_way(run: RunReader, step: int) -> bool:
    """Whether the run went back to `step`, and has not ended as planned since."""
    for attempt in reversed(run.attempts()):
        if attempt.is_roll_back:
            return attempt.from_step == step
        if attempt.status in ("finished", "diverged") or attempt.reason == AT_STEP.reason:
            break
    return False


def _copy_history(folder: Folder, aside: Folder) -> None:
    def files_in(name: str) -> list[str]:
        found = folder.child(name).walk(lambda part: part.startswith(UNFINISHED))
        return [f"{name}/{path}" for path in found]

    for path in (*files_in(ATTEMPTS), *files_in(CODE), *folder.list().keys() & {CONFIG, RECORD}):
        aside.write(path, folder.read(path))
    for path in itertools.chain(files_in(FROZEN), *stored_previews(folder).values()):
        aside.copy(path, folder, path)
    for name in (LOG, TRAIN_LOG):
        aside.write_blocks(name, folder.log(name).blocks())
