"""Giving a run the steps that another has done already, when both begin alike."""

import contextlib
import itertools
from collections.abc import Iterator

from unbroken.checkpointing.manifest import Manifest
from unbroken.checkpointing.reader import CheckpointReader, frozen_path
from unbroken.checkpointing.writer import CheckpointWriter, Retention
from unbroken.run import tensorboard
from unbroken.run.attempts import attempt_numbers, record_move
from unbroken.run.layout import LOG, TRAIN_LOG
from unbroken.run.log_reader import LogLine, LogReader
from unbroken.run.previews import stored_previews
from unbroken.run.run import RunReader
from unbroken.run.train_log import derive_table
from unbroken.settings.config import Config
from unbroken.settings.course import extension_step


def take_steps(run: RunReader, source: RunReader, step: int, config: Config, reason: str) -> None:
    """Bring `run` to the `source`'s checkpoint of `step`. The caller owns `run`.

    The checkpoint comes last, so after a kill the logs are at most ahead, as after any kill.
    The source may be training, but must keep that checkpoint.
    """
    folder, had = run.folder, max(run.checkpoints.steps(), default=-1)
    manifests = {s: m for s, m in source.checkpoints.manifests().items() if had < s <= step}
    log = source.read_log()

    def lines(after: int) -> Iterator[LogLine]:
        return itertools.takewhile(lambda line: line.step <= step, log.after(after))

    table = derive_table(LogReader.read(source.folder, TRAIN_LOG), log, step, fill_gaps=True)
    for name, content in ((LOG, (line.text for line in lines(-1))), (TRAIN_LOG, table)):
        folder.log(name).compact()
        folder.write_blocks(name, content)
    scalars = (tensorboard.scalars(row) for row in map(LogLine.row, lines(had)) if row)
    events = tensorboard.file_of(max(attempt_numbers(folder), default=0) + 1)
    folder.write_blocks(events, itertools.chain([tensorboard.opening(had + 1)], scalars))
    for shown, paths in stored_previews(source.folder).items():
        for path in paths if had < shown <= step else ():
            folder.copy(path, source.folder, path)
    for taken, snapshot in source.snapshots.manifests().items():
        if had < taken <= step:
            _copy(source.snapshots, run.snapshots, snapshot)

    settings, pinned = config.values(), [_first(run), extension_step(config) or -1]
    retention = Retention(1, settings["keep_best"], settings["keep_every_updates"], pinned)
    for kept in sorted(manifests.keys() - retention.expired(manifests)):
        details = manifests[kept].run_details.model_copy(update={"settings": settings})
        manifest = manifests[kept].model_copy(update={"details": details})
        # The source may have pruned an earlier one by now.
        with contextlib.suppress(*([] if kept == step else [FileNotFoundError])):
            _copy(source.checkpoints, run.checkpoints, manifest)
    record_move(folder, step, True, reason, like=source.last_attempt())


def _first(run: RunReader) -> int:
    """The step of the checkpoint that --init-from made, or one that no run has."""
    return run.record.lineage["first_step"] if run.record.lineage else -1


def _copy(source: CheckpointReader, target: CheckpointReader, manifest: Manifest) -> None:
    if manifest.frozen and not target.folder.stamp(path := frozen_path(manifest.frozen)):
        target.folder.copy(path, source.folder, path)
    CheckpointWriter(target, contextlib.nullcontext).copy_from(source, manifest.step, manifest)
