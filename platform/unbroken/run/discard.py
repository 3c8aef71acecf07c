"""Undoing a new run that was refused. Only what a run writes is deleted."""

import contextlib
import itertools
import re

from unbroken.checkpointing.commit import commit_strategy
from unbroken.checkpointing.reader import FROZEN
from unbroken.errors import DamageError
from unbroken.recipes.code import Code
from unbroken.run.claims import forget_claims
from unbroken.run.layout import (
    ATTEMPTS,
    CODE,
    CONFIG,
    LOG,
    RECORD,
    SAMPLES,
    SCORE_FILE,
    SCORES,
    TENSORBOARD,
    TRAIN_LOG,
)
from unbroken.run.previews import stored_previews
from unbroken.run.revision import JOURNAL
from unbroken.run.run import RunReader
from unbroken.run.stored_code import code_files, read_code
from unbroken.storage.folder import Folder
from unbroken.storage.segmented_log import segments_folder

# The files that a run writes, by their folder. In a bucket, a log may have parts.
_OWN = {
    FROZEN: r"[0-9a-f]{32}\.th",
    TENSORBOARD: r"events\.out\.tfevents\.\d+\.unbroken(\.part-.*|\.\d+\.(draft|final))?",
    "": rf"({LOG}|{TRAIN_LOG})(\.part-.*)?",
    SCORES: SCORE_FILE,
    ATTEMPTS: r"\d{4,}\.json",
}
_LIST = r"[0-9a-f]{16}\.json"  # of the files in one version of the code


def is_refused_untrained(run: RunReader) -> bool:
    """Whether the run has ended in a refusal, and never saved any trained weights."""
    if not run.last_attempt().is_refused:
        return False
    lineage = run.record.lineage
    saved = [*run.checkpoints.folders(), *run.snapshots.folders()]
    saved += [each.checkpoint or 0 for each in run.attempts()]
    return max(saved) <= (lineage["first_step"] if lineage else 0)


def discard(folder: Folder, code: Code | None = None) -> None:
    """The caller owns the run. A kill on the way leaves one that the same command starts again."""
    delete_own_files(folder, code)
    forget_claims(folder)


def delete_own_files(folder: Folder, code: Code | None = None) -> None:
    """`code` is the command's own, which may be stored only in part."""
    run = RunReader(folder)
    _delete_own(folder, ATTEMPTS)  # first, as they vouch for checkpoints, and those for the logs
    for reader in (run.checkpoints, run.snapshots):
        for step in reader.folders():
            commit_strategy(folder)(folder, contextlib.nullcontext).remove(reader.path(step))
    for path in itertools.chain(*stored_previews(folder).values()):
        folder.delete(path)
    for name in (LOG, TRAIN_LOG):
        folder.delete_folder(segments_folder(name))
    for parent in _OWN:
        _delete_own(folder, parent)
    for parent in (*_OWN, SAMPLES, run.snapshots.name, run.checkpoints.name):
        folder.clear_unfinished(parent)
        if parent and not folder.list(parent):
            folder.delete_folder(parent)
    versions = [] if code is None else [code]
    for name in folder.list(CODE):
        with contextlib.suppress(DamageError):
            versions += [read_code(folder, f"{CODE}/{name}")] if re.fullmatch(_LIST, name) else []
    for path in itertools.chain(*map(code_files, versions)):
        folder.delete(path)
    _delete_if_empty(folder, CODE)
    for name in (JOURNAL, CONFIG, RECORD):
        folder.delete(name)


def _delete_if_empty(folder: Folder, parent: str) -> None:
    folder.clear_unfinished(parent)
    for name, entry in folder.list(parent).items():
        if entry.is_folder:
            _delete_if_empty(folder, f"{parent}/{name}")
    if not folder.list(parent):
        folder.delete_folder(parent)


def _delete_own(folder: Folder, parent: str) -> None:
    for name in folder.list(parent):
        if re.fullmatch(_OWN[parent], name):
            folder.delete(f"{parent}/{name}".lstrip("/"))
