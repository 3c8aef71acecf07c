"""A sweep's code is the version that sweep.json names. Each trial keeps a copy, as any run does."""

import contextlib
import inspect
import sys

from unbroken import __version__
from unbroken.errors import InputError
from unbroken.monitoring.events import EventSink
from unbroken.recipes.code import source_digest
from unbroken.recipes.reference import RecipeReference, recipe_names
from unbroken.run.choosing_code import has_failed_untrained, has_record, recipe_to_train
from unbroken.run.layout import CODE, TRIALS
from unbroken.run.run import RunReader
from unbroken.run.stored_code import damage_to_code
from unbroken.storage.folder import Folder
from unbroken.sweeps.records import SweepRecord
from unbroken.sweeps.space import Space

_DIGITS = 8  # of a digest, which every release has put into the name of a run's copy


def recipe_to_sweep(
    folder: Folder | None, space: Space, settings: object, new_code: bool, report: EventSink
) -> RecipeReference:
    trial = _trial_with_the_code(folder) if folder else None
    given = [space.settings, space.space, settings]
    return recipe_to_train(trial, space.recipe, given, new_code, report)


def _trial_with_the_code(folder: Folder) -> Folder | None:
    """If the copies are all damaged, it is one of those."""
    found = None
    with contextlib.suppress(InputError, OSError):  # the sweep reports what it cannot read
        if not ((record := SweepRecord.read(folder)) and record.code):
            return None
        for name in sorted(folder.list(TRIALS)):
            run = RunReader(folder.child(f"{TRIALS}/{name}"))
            path = (name.isdecimal() and has_record(run) and run.record.code) or ""
            if path.startswith(f"{CODE}/{record.code[:_DIGITS]}") and not has_failed_untrained(run):
                found = run.folder
                if not damage_to_code(found, path):
                    break
    return found


def recipe_digest(recipe: RecipeReference) -> str | None:
    """Of the user's code, or else of the file that defines the recipe."""
    return recipe.code.digest if recipe.code else _digest_of_file(recipe)


def recipe_has_changed(folder: Folder, recipe: RecipeReference) -> bool:
    record = SweepRecord.read(folder)
    if record is None:
        return False
    # A built-in's file changes with each release. Only within one is a change the user's edit.
    built_ins = [f"train_fns.{name}" for name in recipe_names()]
    if record.release != __version__ and recipe.load().__module__ in built_ins:
        return False
    return record.code not in (recipe_digest(recipe), _digest_of_file(recipe))  # as 0.2 stored it


def _digest_of_file(recipe: RecipeReference) -> str | None:
    if main := recipe.code.sources.get(recipe.main):
        return source_digest(main.text)
    with contextlib.suppress(OSError, TypeError, KeyError):
        return source_digest(inspect.getsource(sys.modules[recipe.load().__module__]))
    return None
