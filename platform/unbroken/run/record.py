"""run.json, which makes a folder a run, and config.yaml, its editable copy for people."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from unbroken.errors import InputError, newer_format
from unbroken.run.layout import CODE, CONFIG, RECORD
from unbroken.settings.text import dump_mapping, read_mapping_in
from unbroken.storage.folder import Folder

if TYPE_CHECKING:  # it imports torch, which `status` should not wait for
    from unbroken.recipes.reference import RecipeReference

FORMAT_VERSION = 1


@dataclass(frozen=True)
class RunRecord:
    recipe: dict[str, Any]
    settings: dict[str, Any]
    code: str | None = None  # the copy of a recipe that was given as a file
    lineage: dict[str, Any] | None = None  # of a run that was started with --init-from

    @classmethod
    def read(cls, folder: Folder, recipe: RecipeReference | None = None) -> Self | None:
        """If the record is damaged, config.yaml and the given `recipe` stand in for it."""
        data = folder.read_if_present(RECORD)
        if data is None:
            return None
        try:
            content = json.loads(data)
            version = content["format_version"]
            if version > FORMAT_VERSION:
                raise newer_format(folder.show(RECORD), version, FORMAT_VERSION)
            lineage = content.get("lineage")
            return cls(content["recipe"], content["settings"], content["code"], lineage)
        except (ValueError, TypeError, KeyError):
            settings = read_config(folder)
        if "microbatches" not in settings:
            raise InputError(f"{folder.show(RECORD)} is not the record of a run.")
        if recipe is None:
            raise InputError(
                f"{folder.show(RECORD)} is damaged. This writes it again: "
                f"unbroken train RECIPE --config {folder.uri(CONFIG)} --run-dir {folder}"
            )
        return cls(recipe.stored(), settings)


def code_path(recipe: RecipeReference) -> str | None:
    """Where the run keeps its copy of the recipe's file. Each version has a name of its own."""
    from unbroken.recipes.reference import source_digest

    if recipe.source is None:
        return None
    return f"{CODE}/{source_digest(recipe.source)[:8]}-{Path(recipe.target).name}"


def write_record(
    folder: Folder,
    recipe: RecipeReference,
    settings: dict[str, Any],
    new: bool,
    lineage: dict[str, Any] | None = None,
) -> None:
    code = code_path(recipe)
    record = {"recipe": recipe.stored(), "code": code, "settings": settings}
    if lineage:
        record["lineage"] = lineage
    files = {CONFIG: dump_mapping(settings)}
    if code and recipe.source:
        files[code] = recipe.source.encode()
    files[RECORD] = json.dumps({"format_version": FORMAT_VERSION, **record}, indent=1).encode()
    # A kill between these writes must leave a run that resumes. So a new run.json is written first.
    # An updated one is written last: until then, the new config.yaml counts as a user's edit.
    for name in reversed(files) if new else files:
        if folder.read_if_present(name) != files[name]:
            folder.write(name, files[name])


def read_config(folder: Folder) -> dict[str, Any]:
    """config.yaml as it is now. Someone may have edited it."""
    try:
        return read_mapping_in(folder, CONFIG)
    except FileNotFoundError:
        return {}
