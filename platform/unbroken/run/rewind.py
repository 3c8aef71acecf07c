"""Cutting the logs back to a checkpoint's step. Whatever cannot be read is named, and kept."""

import itertools

from unbroken.checkpointing.commit import Guard
from unbroken.monitoring.events import EventSink, Warned
from unbroken.run.layout import LOG, TRAIN_LOG, set_aside
from unbroken.run.log_reader import LogReader
from unbroken.run.log_survey import LOG_MEND, expected_rows, survey_log
from unbroken.run.run import RunReader
from unbroken.run.train_log import check_table, derive_table


def rewind_logs(
    run: RunReader, guard: Guard, report: EventSink, attempt: int, last_step: int
) -> bool:
    """Returns whether log.jsonl is whole up to `last_step`."""
    is_whole = _rewind_log(run, guard, report, attempt, last_step)
    _rewind_table(run, guard, report, last_step, fill_gaps=not is_whole)
    return is_whole


def _rewind_log(
    run: RunReader, guard: Guard, report: EventSink, attempt: int, last_step: int
) -> bool:
    folder, log = run.folder, run.folder.log(LOG).claim()
    newest = run.checkpoints.newest_manifest()
    settings = newest.details.settings if newest and newest.details else {}
    reader = run.read_log()
    due = expected_rows(run, settings, last_step, before_attempt=attempt)
    survey = survey_log(reader, due, last_step, reads_on=True)
    problems = survey.problems(folder, past_the_end=False)
    if problems:
        report(Warned(f"{'. '.join(problems)}. {LOG_MEND}"))
    with guard():
        stranded = log.stranded()
        is_short = survey.missing.count and survey.end < reader.size  # cut in the middle of a row
        if survey.has_damage_past_the_end or is_short or stranded:
            rest = itertools.chain(log.blocks(survey.end), map(folder.read, stranded))
            place = set_aside(folder, LOG, rest)
            report(Warned(f"The end of {folder.show(LOG)} is damaged, and is kept as {place}."))
        log.truncate(survey.end)
        if survey.end and log.read(survey.end - 1) != b"\n":  # an editor has dropped it
            log.append(survey.end, b"\n")
    return not problems


def _rewind_table(
    run: RunReader, guard: Guard, report: EventSink, last_step: int, fill_gaps: bool
) -> None:
    folder, file = run.folder, run.folder.log(TRAIN_LOG).claim()
    table, log = LogReader.read(folder, TRAIN_LOG), run.read_log()
    check, kept = check_table(table, log, last_step), ""
    with guard():
        if (stranded := file.stranded()) or check.has_foreign_text:
            old = itertools.chain(file.blocks(), map(folder.read, stranded))
            kept = f" The old file is kept as {set_aside(folder, TRAIN_LOG, old)}."
        file.truncate(table.size if check.size is None else check.size)
        if check.size is None:
            file.replace(derive_table(table, log, last_step, fill_gaps))
    if check.size is None or kept:
        path = folder.show(TRAIN_LOG)
        report(Warned(f"{path} did not match {LOG}, and is written again.{kept}"))
