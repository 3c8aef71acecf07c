"""Damage to a run's files other than its checkpoints: what is wrong, and how to mend it."""

from unbroken.errors import InputError
from unbroken.run.layout import CONFIG, LOG, RECORD, TRAIN_LOG
from unbroken.run.log_reader import LogReader
from unbroken.run.log_survey import LOG_MEND, expected_rows, survey_log
from unbroken.run.record import RunRecord, read_config
from unbroken.run.run import RunReader
from unbroken.run.train_log import check_table
from unbroken.settings.changes import Change, is_free
from unbroken.settings.config import PREFIX, resolve, unambiguous_setting
from unbroken.settings.schema import Options
from unbroken.wording import listed

_LENGTHS = ("max_steps", PREFIX + "duration")
CONFIG_MEND = f"Correct it, or delete it: the next resume writes it again from {RECORD}."
_RESUME_MENDS = "The next resume writes it again."


def examine_config(run: RunReader, record: RunRecord) -> tuple[list[str], list[str]]:
    """The damage to config.yaml, and notes on what may be an edit. Runs no recipe code."""
    path, stored = run.folder.show(CONFIG), record.settings
    if run.folder.stamp(CONFIG) is None:
        return [f"{path} is missing. {_RESUME_MENDS}"], []
    try:
        config = read_config(run.folder)
    except InputError as error:
        return [f"{error} {CONFIG_MEND}"], []
    if lacking := [key for key in stored if key not in config]:
        return [f"{path} lacks {listed(lacking)}. {CONFIG_MEND}"], []
    edits = [Change(k, stored.get(k), new) for k, new in config.items() if stored.get(k) != new]
    ours = [edit.key for edit in edits if unambiguous_setting(edit.key)]
    try:
        resolve(Options, {}, {key: config[key] for key in ours if is_free(key)})
    except InputError as error:
        return [f"{path}: {error} {CONFIG_MEND}"], []
    if refused := [key for key in ours if not is_free(key) and key not in _LENGTHS]:
        return [f"{path} has changed {listed(refused)}, which a resume refuses. {CONFIG_MEND}"], []
    return [], [f"{path} was edited: {listed(edits)}."] if edits else []


def has_stale_log_copy(run: RunReader) -> bool:
    """In a bucket, a kill or a late write can leave the plain files behind their segments."""
    return not all(run.folder.log(name).is_compact() for name in (LOG, TRAIN_LOG))


def examine_logs(run: RunReader) -> tuple[list[str], list[str]]:
    """The damage to log.jsonl, and that to train_log.csv. The run may be live."""
    # The checkpoint is read first, since the logs are never behind it.
    newest, settings, last_step = run.checkpoints.newest_manifest(), {}, -1
    if newest and (details := newest.details):
        settings, last_step = details.settings, newest.step - (not details.observed)
    due = expected_rows(run, settings, last_step)
    log, table = run.read_log(), LogReader.read(run.folder, TRAIN_LOG)
    problems = survey_log(log, due).problems(run.folder)
    of_log = [f"{'. '.join(problems)}. {LOG_MEND}"] if problems else []
    check = check_table(table, log, last_step)
    if check.size is not None and not check.has_foreign_text:
        return of_log, []
    state = f"does not match {LOG}" if table.size else "is missing or empty"
    return of_log, [f"{run.folder.show(TRAIN_LOG)} {state}. {_RESUME_MENDS}"]
