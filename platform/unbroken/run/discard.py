"""Undoing a new run that was refused. Only what a run writes is deleted."""

import contextlib
import itertools
import re

from unbroken.checkpointing.commit import commit_strategy
from unbroken.checkpointing.reader import FROZEN
from unbroken.run.claims import forget_claims
from unbroken.run.layout import ATTEMPTS, CODE, CONFIG, LOG, RECORD, SAMPLES, TENSORBOARD, TRAIN_LOG
from unbroken.run.previews import stored_previews
from unbroken.run.revision import JOURNAL
from unbroken.run.run import RunReader
from unbroken.storage.folder import Folder
from unbroken.storage.segmented_log import segments_folder

# The files that a run writes, by their folder. In a bucket, a log may have parts.
_OWN = {
    FROZEN: r"[0-9a-f]{32}\.th",
    TENSORBOARD: r"events\.out\.tfevents\.\d+\.unbroken(\.part-.*|\.\d+\.(draft|final))?",
    "": rf"({LOG}|{TRAIN_LOG})(\.part-.*)?",
    ATTEMPTS: r"\d{4,}\.json",
}


def discard(folder: Folder) -> None:
    """The caller owns the run. A kill on the way leaves one that the same command starts again."""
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
    folder.delete_folder(CODE)
    for name in (JOURNAL, CONFIG, RECORD):
        folder.delete(name)
    forget_claims(folder)


def _delete_own(folder: Folder, parent: str) -> None:
    for name in folder.list(parent):
        if re.fullmatch(_OWN[parent], name):
            folder.delete(f"{parent}/{name}".lstrip("/"))
