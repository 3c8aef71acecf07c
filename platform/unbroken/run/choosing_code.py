"""Which code a command runs for a stored run: the run's own copy, or the files as they are now."""

import contextlib
import dataclasses
import shlex
from datetime import datetime
from pathlib import Path
from typing import Any

from unbroken.errors import DamageError, InputError, os_errors_as_input
from unbroken.monitoring.events import EventSink, Info, Warned
from unbroken.recipes.code import SCRIPT, Code, read_text
from unbroken.recipes.recipe import Recipe
from unbroken.recipes.reference import RecipeReference, as_it_is_now, find_recipe, parse_recipe
from unbroken.run.record import RunRecord
from unbroken.run.revision import settle
from unbroken.run.run import RunReader
from unbroken.run.stored_code import code_of_step, code_path, is_same_code, read_code
from unbroken.storage.folder import Folder, read_errors_as_input
from unbroken.wording import listed

Given = str | Path | type[Recipe]

_NEW_CODE = "--new-code (in Python, new_code=True)"
_NOT_IN_COPY = (
    "The copy is imported afresh, so it lacks whatever this program has set on the class or its "
    'modules, as under `if __name__ == "__main__":`.'
)


def recipe_to_read(
    run: RunReader, given: Given | None, new_code: bool, report: EventSink, step: int | None = None
) -> RecipeReference:
    """For a command that only reads the run. With `step`, the copy is the one that trained it."""
    settings = run.record.settings
    if given is not None:
        require_same_class(run.folder, run.record, recipe := find_recipe(given, settings))
        return recipe
    if new_code:
        return _new_code(run, settings, report)
    return _ready(_with_reminder(_copy(run, step)), settings, report)


def recipe_to_train(
    folder: Folder | None,
    given: Given | None,
    settings: Any,
    new_code: bool,
    report: EventSink,
    from_step: int | None = None,
) -> RecipeReference:
    """For `train` and `resume`. An unfinished edit of the run's own files is never even run."""
    if folder:
        with os_errors_as_input(f"Cannot use {folder} for the run"):
            settle(folder)
    if given is not None and not (folder and has_record(RunReader(folder))):
        return find_recipe(given, settings)
    assert folder
    run = RunReader(folder)
    stored, settings = RecipeReference(**run.record.recipe), [run.record.settings, settings]
    other = None if given is None or _names(given, stored) else find_recipe(given, settings)
    if other and other.class_name != stored.class_name:
        return other  # which the plan refuses
    try:
        copy = _copy(run, None if from_step is None else max(from_step, 1), other)
    except InputError:
        if not new_code and (run.last_attempt() or run.checkpoints.steps()):
            raise
        return other or as_it_is_now(stored, settings)
    if other and not (other.code and copy.code):
        return _adopted(run, copy, other, report)
    copy = _with_reminder(copy, other)
    if new_code or (copy.reminder and has_failed_untrained(run)):
        return _adopted(run, copy, other or _new_code(run, settings, report), report)
    if other and not copy.reminder:  # the caller's own class, then
        return _adopted(run, copy, other, report)
    if other and other.main == copy.main:  # the data files beside it may have moved with it
        copy = dataclasses.replace(copy, target=other.target, search_path=other.search_path)
    if isinstance(given, type):
        copy = dataclasses.replace(copy, reminder=f"{copy.reminder} {_NOT_IN_COPY}")
    return _adopted(run, copy, _ready(copy, settings, report), report)


def require_same_class(
    folder: Folder, record: RunRecord, recipe: RecipeReference, advice: str = ""
) -> None:
    if (stored := record.recipe["class_name"]) != recipe.class_name:
        raise InputError(f"{folder} holds a run of {stored}, not of {recipe.class_name}.{advice}")


def _new_code(run: RunReader, settings: Any, report: EventSink) -> RecipeReference:
    """The files are read where the run found them, which a copied or moved project is not."""
    stored, place = RecipeReference(**run.record.recipe), shlex.quote(run.folder.show_relative())
    advice = f"To train with files elsewhere: unbroken train FILE --run-dir {place} --new-code"
    if stored.kind == "file" and not Path(stored.target).exists():
        raise InputError(f"Cannot read the recipe {stored.target}: it is not there. {advice}")
    recipe = as_it_is_now(stored, settings)
    if recipe.code and code_path(recipe.code) == run.record.code:
        report(Info(f"The code in {recipe.folder} is what the run has already. {advice}"))
    return recipe


def _adopted(
    run: RunReader, copy: RecipeReference, recipe: RecipeReference, report: EventSink
) -> RecipeReference:
    """An earlier release kept one file at most, so only their times vouch for the other modules."""
    if copy.code.versions:
        return _like(copy, recipe)
    files = [recipe.file(name) for name in recipe.code.sources if name not in copy.code.sources]
    if not (files and (started := run.last_attempt().started)):
        return recipe
    report(Info(f"The run has no copy of {listed(files)}, and takes each as it is now."))
    since = datetime.fromisoformat(started).timestamp() + 1  # which is stored in whole seconds
    newer = [file.name for file in files if file.exists() and file.stat().st_mtime > since]
    doubt = f"{listed(newer)} may have been edited since the run last started" if newer else ""
    return dataclasses.replace(recipe, doubt=doubt)


def has_record(run: RunReader) -> bool:
    """The plan says what is wrong with one that cannot be read."""
    with contextlib.suppress(InputError, OSError):
        return run.read_record() is not None
    return False


def has_failed_untrained(run: RunReader) -> bool:
    """Then an edit is the mend, and no trained step depends on the old code."""
    first = run.record.lineage["first_step"] if run.record.lineage else 0
    has_failed = run.last_attempt().status in ("failed", "diverged")
    return has_failed and run.checkpoints.newest_step() <= first


def _names(given: Given, stored: RecipeReference) -> bool:
    """Whether the command names the run's recipe where it was, judged without running it."""
    if not isinstance(given, str | Path):
        return False
    named = parse_recipe(given)
    if (named.kind, named.target) != (stored.kind, stored.target) or named.kind == "name":
        return False
    top = Path(named.folder, named.target.partition(".")[0])
    has_moved = named.folder != stored.folder and (top.exists() or top.with_suffix(".py").exists())
    return named.class_name in ("", stored.class_name) and not has_moved


def _copy(
    run: RunReader, step: int | None, other: RecipeReference | None = None
) -> RecipeReference:
    """Nothing is run, unless the copy is damaged. Then the files serve, if they are the same."""
    stored = RecipeReference(**run.record.recipe)
    with read_errors_as_input(run.folder):
        path = (step and code_of_step(run.attempts(), step)) or run.record.code
        try:
            code = read_code(run.folder, path) if path else Code()
        except DamageError as error:
            with contextlib.suppress(Exception):
                present = other or as_it_is_now(stored, run.record.settings)
                if is_same_code(path, present):
                    return present
            raise InputError(
                f"The run's copy of its code is damaged: {error}. Restore it, or give "
                f"{_NEW_CODE} to use the files as they are now."
            ) from None
    if step and (SCRIPT in code.sources) != (stored.kind == "file"):
        return _copy(run, None, other)  # the recipe was named in another way then
    return dataclasses.replace(stored, code=code)


def _with_reminder(copy: RecipeReference, other: RecipeReference | None = None) -> RecipeReference:
    """A file that is gone, as on another machine, is not worth a word."""
    edited = []
    for name, kept in copy.code.sources.items():
        theirs = other.main if other and name == copy.main else name
        if other is None:
            file, text = copy.file(name), read_text(copy.file(name))
        elif theirs in other.code.sources:
            file, text = other.file(theirs), other.code.sources[theirs].text
        else:
            continue
        if text not in (None, kept.text):
            edited.append(file.relative_to(Path.cwd()) if Path.cwd() in file.parents else file)
    if not edited:
        return copy
    have, them = ("has", "the file as it is") if len(edited) == 1 else ("have", "them as they are")
    reminder = (
        f"{listed(edited)} {have} been edited, so the run's own copy is used. "
        f"{_NEW_CODE} uses {them} now."
    )
    return dataclasses.replace(copy, reminder=reminder)


def _ready(copy: RecipeReference, settings: Any, report: EventSink) -> RecipeReference:
    if copy.reminder:
        report(Warned(copy.reminder))
    if not copy.code.versions:  # an earlier release kept one file at most
        return copy.completed(settings)
    return dataclasses.replace(copy, loaded=copy.load())


def _like(copy: RecipeReference, recipe: RecipeReference) -> RecipeReference:
    """Code that the run has already keeps the commit and the versions that it came with."""
    if code_path(copy.code) == code_path(recipe.code):
        return dataclasses.replace(recipe, code=Code(recipe.code.sources, copy.code.versions))
    return recipe
