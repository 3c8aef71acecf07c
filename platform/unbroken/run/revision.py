"""All that one command changes in a run's or a sweep's records, committed by a single write.

That write is a journal, which holds the new files and names any roll-back. Whoever owns the run
carries the journal out and then deletes it. So after a kill the command is either not begun, or is
finished by the next one.
"""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import xxhash

from unbroken.checkpointing.commit import Guard
from unbroken.errors import InputError
from unbroken.monitoring.events import EventSink, Info, ignore
from unbroken.run.attempts import attempt_numbers
from unbroken.run.layout import CONFIG, RECORD, set_aside
from unbroken.run.ownership import Fence, own
from unbroken.run.record import config_values, read_config, with_values
from unbroken.run.rollback import RollBack
from unbroken.run.run import RunReader
from unbroken.run.sealed import seal, unseal
from unbroken.storage.folder import Folder

JOURNAL = ".unbroken-pending.json"
_FORMAT_VERSION = 1
_AS_TEXT = "latin-1"  # gives any bytes back as they were


@dataclass(frozen=True)
class Revision:
    files: dict[str, bytes]  # those that differ from the stored ones, in the order of writing
    roll_back: RollBack | None = None
    last_attempt: int = 0  # its number, when the revision was made
    # A digest of each value in config.yaml, to tell later edits by.
    old_config: dict[str, str] = field(default_factory=dict)
    keeps_old_record: bool = False  # in damaged/, as it could not be read
    obsolete: Sequence[str] = ()  # files to delete

    @classmethod
    def of(
        cls, folder: Folder, files: dict[str, bytes], from_step: int | None, is_rebuilt: bool
    ) -> Self:
        """The caller owns the run."""
        files = {name: new for name, new in files.items() if folder.read_if_present(name) != new}
        old_config = read_config(folder)
        if RECORD not in files and CONFIG in files and config_values(files[CONFIG]) == old_config:
            del files[CONFIG]  # which spares the user's comments
        roll_back = None if from_step is None else RollBack.to(RunReader(folder), from_step)
        digests = {key: _digest(value) for key, value in old_config.items()}
        return cls(files, roll_back, _last_attempt(folder), digests, is_rebuilt)

    @property
    def alters_the_run(self) -> bool:
        return bool(self.roll_back) or RECORD in self.files

    def is_due(self, folder: Folder) -> bool:
        """Whether it has yet to be committed. Workers that restart get the same job again."""
        if folder.stamp(JOURNAL) or _last_attempt(folder) > self.last_attempt:
            return False
        return bool(self.roll_back) or folder.read_if_present(RECORD) != self.files[RECORD]

    def commit(self, folder: Folder, ticket: str, report: EventSink) -> None:
        if not (self.files or self.roll_back or self.obsolete):
            return
        guard = Fence(folder, ticket).guard
        texts = {name: content.decode(_AS_TEXT) for name, content in self.files.items()}
        content = dataclasses.asdict(self) | {"files": texts, "format_version": _FORMAT_VERSION}
        with guard():
            if self.keeps_old_record and (unreadable := folder.read_if_present(RECORD)):
                set_aside(folder, RECORD, [unreadable])
            folder.write(JOURNAL, seal(content))
        self._carry_out(folder, guard, report)

    def _carry_out(self, folder: Folder, guard: Guard, report: EventSink) -> None:
        """Each action may have been done already."""
        if self.roll_back:
            is_begun = _last_attempt(folder) > self.last_attempt
            place = self.roll_back.carry_out(RunReader(folder), guard, is_begun)
            report(
                Info(f"Rolled back to step {self.roll_back.step}. What came later is in {place}")
            )
        with guard():
            for parent in {name.rpartition("/")[0] for name in self.files} - {""}:
                folder.clear_unfinished(parent)  # what a kill left of an earlier try
            for name, content in self.files.items():
                folder.write(name, self._with_edits(folder, content) if name == CONFIG else content)
            for name in (*self.obsolete, JOURNAL):
                folder.delete(name)

    def _with_edits(self, folder: Folder, config: bytes) -> bytes:
        """config.yaml may have been edited since the plan. The next resume takes those edits."""
        try:
            now, new = read_config(folder), config_values(config)
        except InputError:  # the next resume says what is wrong with it
            return folder.read(CONFIG)
        edits = {
            key: value
            for key, value in now.items()
            if _digest(value) != self.old_config.get(key) and value != new.get(key, ...)
        }
        return with_values(config, edits) if edits else config


def finish_revision(folder: Folder, ticket: str, report: EventSink = ignore) -> None:
    """Carry out what a killed command has committed. An owner does this before all else."""
    if (journal := folder.read_if_present(JOURNAL)) is None:
        return
    revision, guard = _decode(journal, folder), Fence(folder, ticket).guard
    # In a bucket, a request that was repeated may land long after the journal was carried out.
    if _last_attempt(folder) <= revision.last_attempt + bool(revision.roll_back):
        revision._carry_out(folder, guard, report)
    else:
        with guard():
            folder.delete(JOURNAL)


def settle(folder: Folder) -> None:
    """`finish_revision`, for a command that does not own the run yet."""
    if folder.stamp(JOURNAL):
        with own(folder) as ticket:
            finish_revision(folder, ticket)


def _decode(journal: bytes, folder: Folder) -> Revision:
    try:
        content = unseal(journal, folder.show(JOURNAL), _FORMAT_VERSION)
    except ValueError:
        raise InputError(
            f"{folder.show(JOURNAL)} is damaged. Delete it, and repeat the run's last command."
        ) from None
    del content["format_version"]
    content["files"] = {name: text.encode(_AS_TEXT) for name, text in content["files"].items()}
    content["roll_back"] = content["roll_back"] and RollBack(**content["roll_back"])
    return Revision(**content)


def _last_attempt(folder: Folder) -> int:
    return max(attempt_numbers(folder), default=0)


def _digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, default=repr).encode())
