"""`RunReader`, through which everything reads a stored run, and `kind_of`, which recognises one."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from unbroken.checkpointing.manifest import MANIFEST, SHARD, SUFFIX
from unbroken.checkpointing.reader import CHECKPOINTS, CheckpointReader, SingleCheckpointReader
from unbroken.errors import InputError
from unbroken.run.attempts import Attempt, attempt_numbers, read_attempt, read_attempts
from unbroken.run.claims import OWNER
from unbroken.run.layout import ATTEMPTS, RECORD, SNAPSHOTS
from unbroken.run.log_reader import LogReader, read_logged_step
from unbroken.run.ownership import is_owned
from unbroken.run.record import RunRecord, has_our_config
from unbroken.settings.bounds import check_counts
from unbroken.settings.changes import refused_on_reading
from unbroken.settings.config import Config, resolve
from unbroken.settings.schema import Options
from unbroken.settings.secret_options import refuse_credentials
from unbroken.storage import open_folder, open_parent
from unbroken.storage.folder import Folder, read_errors_as_input
from unbroken.storage.location import LocationLike

if TYPE_CHECKING:  # it imports torch, which `status` should not wait for
    from unbroken.recipes.reference import RecipeReference


class RunReader:
    """A run's record, attempts, log and checkpoints. It only reads, so the run may be live.

    The folder need not hold a whole run: one that a Checkpointer wrote has only checkpoints.
    """

    def __init__(self, place: Folder | LocationLike) -> None:
        self.folder = place if isinstance(place, Folder) else open_folder(place)
        self.checkpoints = CheckpointReader(self.folder)
        self.snapshots = CheckpointReader(self.folder, SNAPSHOTS)

    def read_record(self, recipe: RecipeReference | None = None) -> RunRecord | None:
        """The record as it is now, or None if there is none."""
        return RunRecord.read(self.folder, recipe)

    @functools.cached_property
    def record(self) -> RunRecord:
        """The record, read once. An InputError if there is none."""
        with read_errors_as_input(self.folder):
            record = self.read_record()
        if record is None:
            raise InputError(f"There is no run in {self.folder}: it has no {RECORD}.")
        return record

    def has_lost_its_record(self) -> bool:
        """A Checkpointer's folder never had one, but may hold the user's own config.yaml."""
        has_none = RECORD not in self.folder.list()
        return has_none and (bool(self.last_attempt()) or has_our_config(self.folder))

    def attempts(self) -> list[Attempt]:
        """Oldest first."""
        return read_attempts(self.folder, attempt_numbers(self.folder))

    def last_attempt(self) -> Attempt:
        return read_attempt(self.folder, max(attempt_numbers(self.folder), default=0))

    def is_live(self) -> bool:
        return is_owned(self.folder)

    def read_log(self) -> LogReader:
        return LogReader.read(self.folder)

    def logged_step(self) -> int:
        return read_logged_step(self.folder)

    def reached_step(self, last_attempt: Attempt, saved_steps: Iterable[int]) -> int:
        """How far the run got. One that is live or was killed may have got a little further."""
        if last_attempt.step is not None:
            return last_attempt.step
        return max(self.logged_step(), last_attempt.from_step or 0, *saved_steps)

    def config(self, options_type: type[Options], changes: Mapping[str, Any]) -> Config:
        """The run's settings, with `changes` that leave training alone."""
        stored = resolve(options_type, {}, self.record.settings).values()
        config = resolve(options_type, stored, changes)
        refuse_credentials(config.values(), stored)
        if refused := refused_on_reading(stored, config):
            raise InputError(f"{refused[0].key} shaped the training, so it cannot change now.")
        check_counts(config.settings, stored)
        return config


class Kind(enum.Enum):
    RUN = enum.auto()  # also the folder of a Checkpointer
    CHECKPOINTS = enum.auto()  # a run's checkpoints/ or snapshots/
    CHECKPOINT = enum.auto()
    DAMAGED_CHECKPOINT = enum.auto()  # it has lost its manifest, or all its other files
    OTHER = enum.auto()


def kind_of(folder: Folder) -> Kind:
    """Other trainers also write a run.json or step-N folders, so no one name decides this."""
    listing, run = folder.list(), RunReader(folder)
    folders = {name for name, entry in listing.items() if entry.is_folder}
    if RECORD in listing and (folders & {OWNER, ATTEMPTS} or _has_our_record(run)):
        return Kind.RUN
    if ATTEMPTS in folders and run.last_attempt().from_step is not None:
        return Kind.RUN
    if CHECKPOINTS in folders and (OWNER in folders or _has_a_manifest(run.checkpoints)):
        return Kind.RUN
    has_parts = any(name.endswith(SUFFIX) or SHARD.fullmatch(name) for name in listing)
    has_manifest = MANIFEST in listing
    if has_parts and has_manifest:
        return Kind.CHECKPOINT
    has_steps = any(name.startswith("step-") for name in folders)
    if has_steps and _has_a_manifest(checkpoints_in(folder, Kind.CHECKPOINTS)):
        return Kind.CHECKPOINTS
    if (has_parts or has_manifest) and folder.location.name.startswith("step-"):
        return Kind.DAMAGED_CHECKPOINT
    return Kind.OTHER


def checkpoints_in(folder: Folder, kind: Kind) -> CheckpointReader:
    """The reader for a folder of any kind but OTHER."""
    if kind is Kind.RUN:
        return RunReader(folder).checkpoints
    if kind is Kind.CHECKPOINTS:
        return CheckpointReader(*open_parent(folder.location))
    return SingleCheckpointReader(folder)


def _has_our_record(run: RunReader) -> bool:
    with contextlib.suppress(InputError):
        return run.read_record() is not None
    return has_our_config(run.folder)  # the record is damaged, newer, or another trainer's


def _has_a_manifest(reader: CheckpointReader) -> bool:
    return any(MANIFEST in reader.folder.list(reader.path(step)) for step in reader.folders())
