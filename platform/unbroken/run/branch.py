"""Giving a run the steps that another has done already, when both begin alike."""

import contextlib
import itertools
from collections.abc import Iterator

from unbroken.checkpointing.manifest import Manifest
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
        folder.log(name).replace(content)
    scalars = (tensorboard.scalars(row) for row in map(LogLine.row, lines(had)) if row)
    events = tensorboard.file_of(max(attempt_numbers(folder), default=0) + 1)
    folder.write_blocks(events, itertools.chain([tensorboard.opening(had + 1)], scalars))
    for shown, paths in stored_previews(source.folder).items():
        for path in paths if had < shown <= step else ():
            folder.copy(path, source.folder, path)
    snapshots = CheckpointWriter(run.snapshots, contextlib.nullcontext)
    for taken, snapshot in source.snapshots.manifests().items():
        if had < taken <= step:
            snapshots.copy_whole(source.snapshots, snapshot)

    checkpoints = CheckpointWriter(run.checkpoints, contextlib.nullcontext)
    for manifest in _as_its_own(run, manifests, config):
        # The source may have pruned an earlier one by now.
        with contextlib.suppress(*([] if manifest.step == step else [FileNotFoundError])):
            checkpoints.copy_whole(source.checkpoints, manifest)
    record_move(folder, step, True, reason, like=source.last_attempt())


def _as_its_own(run: RunReader, manifests: dict[int, Manifest], config: Config) -> list[Manifest]:
    """Those that `run` would have kept if it had trained these steps itself, oldest first."""
    first = run.record.lineage["first_step"] if run.record.lineage else -1
    settings, own = config.settings, {}
    for step, manifest in manifests.items():
        details = manifest.run_details
        if step >= first:  # an earlier one is the best of the run that the sweep forks
            details = details.model_copy(update={"settings": config.values()})
        own[step] = manifest.model_copy(update={"details": details})
    pinned = [first, extension_step(config) or -1]
    retention = Retention(1, settings.keep_best, settings.keep_every_updates, pinned)
    return [own[step] for step in sorted(own.keys() - retention.expired(own))]
