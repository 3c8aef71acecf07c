"""What `unbroken prune` keeps of one run. This needs no recipe."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from unbroken.checkpointing.manifest import Manifest, best_first
from unbroken.checkpointing.writer import CheckpointWriter, Retention
from unbroken.run.ownership import Fence, own
from unbroken.run.record import RunRecord
from unbroken.run.revision import finish_revision
from unbroken.run.run import RunReader
from unbroken.settings.config import PREFIX, resolve
from unbroken.settings.course import extension_step
from unbroken.settings.schema import Options
from unbroken.storage.folder import UNFINISHED


@dataclass(frozen=True)
class Pruning:
    run: RunReader
    cited: Collection[int]
    manifests: dict[int, Manifest]  # all that could be read
    expired: list[int]
    kept: dict[int, str]  # each with the reason

    @classmethod
    def plan(cls, run: RunReader, cited: Collection[int]) -> Self:
        """Only reads. What stays is verified, and an older one stays too if that is damaged."""
        reader, record = run.checkpoints, run.read_record()
        manifests, decay = reader.manifests(), _decay_start(record) if record else None
        retention = Retention(1, 1, None, [*cited, *filter(None, [decay])])
        is_whole, sound = functools.cache(reader.is_whole), dict(manifests)
        while True:
            expired = retention.expired(sound)
            if not (damaged := [s for s in sound.keys() - expired if not is_whole(s)]):
                break
            sound = {step: each for step, each in sound.items() if step not in damaged}

        reasons = dict.fromkeys(sound, "once the best")
        reasons |= {decay: "its decay began here"} if decay else {}
        reasons |= {step: "it finished here" for step, m in sound.items() if m.has_finished_a_run}
        reasons |= dict.fromkeys(cited, "cited by its sweep")
        reasons |= {best.step: "best" for best in best_first(sound.values())[:1]}
        reasons |= dict.fromkeys(sorted(sound)[-1:], "last")
        left = sorted({*reader.steps()} - {*expired})
        kept = {step: reasons[step] if step in sound else "damaged" for step in left}
        return cls(run, cited, manifests, expired, kept)

    @functools.cached_property
    def leftovers(self) -> list[str]:
        """The folders that a killed save or pruning has left."""
        reader = self.run.checkpoints
        listed = self.run.folder.list(reader.name).items()
        drafts = (name for name, entry in listed if entry.is_folder and name.startswith(UNFINISHED))
        steps = {*reader.folders()} - {*self.kept, *self.expired}
        return [*(f"{reader.name}/{name}" for name in drafts), *map(reader.path, steps)]

    def files(self) -> dict[str, int]:
        """The size of each file that goes."""
        reader, folder = self.run.checkpoints, self.run.folder
        sizes = {f"{at}/{n}": e.size for at in self.leftovers for n, e in folder.list(at).items()}
        for step in self.expired:
            records = self.manifests[step].files.items()
            sizes |= {f"{reader.path(step)}/{name}": record.size for name, record in records}
        return sizes

    def carry_out(self) -> Self:
        """Returns what was done, which is another plan if the run has changed since this one."""
        if not (self.expired or self.leftovers):
            return self
        folder, reader = self.run.folder, self.run.checkpoints
        with own(folder) as ticket:
            finish_revision(folder, ticket)
            is_current = reader.manifests() == self.manifests
            plan = self if is_current else self.plan(self.run, self.cited)
            writer = CheckpointWriter(reader, Fence(folder, ticket).guard)
            writer.remove_unfinished()
            writer.remove(plan.expired)
        return plan


def _decay_start(record: RunRecord) -> int | None:
    """The step from which a `wsd` run can be made longer."""
    options = {*(record.options or ())}
    settings = {key: value for key, value in record.settings.items() if key not in options}
    for key in settings.keys() & {"changes", PREFIX + "changes"}:
        settings[key] = {
            step: {name: value for name, value in entry.items() if name not in options}
            for step, entry in (settings[key] or {}).items()
        }
    return extension_step(resolve(Options, {}, settings))
