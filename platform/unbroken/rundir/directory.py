"""Making, recognising and updating a run directory."""

from __future__ import annotations

import contextlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from unbroken.checkpointing import shelf
from unbroken.errors import InputError, newer_format
from unbroken.rundir import ownership
from unbroken.settings.text import dump_mapping, parse_mapping
from unbroken.storage import open_folder
from unbroken.storage.folder import Folder
from unbroken.storage.uris import in_job_upload

if TYPE_CHECKING:  # it imports torch, for which `status` should not wait
    from unbroken.recipes.reference import RecipeReference

FORMAT_VERSION = 1

RECORD = "run.json"
CONFIG = "config.yaml"
TRAIN_LOG = "train_log.csv"
LOG = "log.jsonl"
ATTEMPTS = "attempts"
CODE = "code"
SAMPLES = "samples"
SNAPSHOTS = "snapshots"
TENSORBOARD = "tensorboard"

# Schedulers and shells put their output in a run's folder before it starts.
_HARMLESS = re.compile(r"\..*|.*\.(out|err|log)|lost\+found")


@dataclass(frozen=True)
class RunRecord:
    """run.json. It makes a folder a run, and config.yaml is its copy for people."""

    recipe: dict[str, Any]
    settings: dict[str, Any]
    code: str | None = None  # the copy of a recipe that was given as a file
    lineage: dict[str, Any] | None = None  # of a run that was started with --init-from

    @classmethod
    def read(cls, folder: Folder, recipe: RecipeReference | None = None) -> Self | None:
        """Given the recipe, a damaged record is made up for by config.yaml."""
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

    @classmethod
    def require(cls, folder: Folder) -> Self:
        try:
            record = cls.read(folder)
        except OSError as error:
            raise InputError(f"Cannot read {folder}: {error.strerror or error}.") from None
        if record is None:
            raise InputError(f"There is no run in {folder}: it has no {RECORD}.")
        return record

    def find_recipe(self, folder: Folder) -> tuple[RecipeReference, bool]:
        """The recipe, and whether its file is gone so that the run's own copy stands in."""
        from unbroken.recipes.reference import RecipeReference, read_source

        if self.code is None:
            return RecipeReference(**self.recipe), False
        path = Path(self.recipe["target"])
        copy = None if path.exists() else folder.read_if_present(self.code)
        source = read_source(path) if copy is None else copy.decode()
        return RecipeReference(**self.recipe, source=source), copy is not None


def code_path(recipe: RecipeReference) -> str | None:
    """Named by content, so every version that trained the run stays."""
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
    # A kill in between must leave a run. So a new record goes first. An update goes last, and the
    # newer config.yaml then reads as the same changes, made by hand.
    for name in reversed(files) if new else files:
        if folder.read_if_present(name) != files[name]:
            folder.write(name, files[name])


def read_config(folder: Folder) -> dict[str, Any]:
    """config.yaml as it is now. Someone may have edited it."""
    return parse_mapping(folder.read_if_present(CONFIG) or b"", folder.show(CONFIG))


def require_lasting(folder: Folder) -> None:
    if in_job_upload(folder.location):
        raise InputError(
            "In a Ray job, a relative path lands in Ray's temporary folder, where results would "
            "be lost. Give an absolute path that every node shares, or s3://... or gs://..., "
            "as --run-dir or --out."
        )


def require_fit_for_output(folder: Folder, name: str) -> None:
    require_lasting(folder)
    if re.search(rf"/({shelf.FOLDER}|{SNAPSHOTS})/step-\d+/[^/]*$", folder.show(name)):
        raise InputError(f"{folder.show(name)} lies inside a checkpoint. Choose another place.")


def require_vacant(folder: Folder, wanted: str = "run") -> None:
    found = sorted(name for name in folder.list() if not _HARMLESS.fullmatch(name))
    if found:
        listed = ", ".join(found[:3]) + (", ..." if len(found) > 3 else "")
        raise InputError(
            f"{folder} is not a {wanted}, and holds other files ({listed}). "
            "Choose a new or empty --run-dir."
        )


def next_numbered(name: str) -> Folder:
    """Claim `runs/NNN-name` under the working directory."""
    parent = Path("runs")
    require_lasting(open_folder(parent))
    parent.mkdir(exist_ok=True)
    while True:
        numbers = (re.match(r"(\d{3,})-", path.name) for path in parent.iterdir())
        number = 1 + max((int(match[1]) for match in numbers if match), default=0)
        with contextlib.suppress(FileExistsError):  # another command took the number first
            (path := parent / f"{number:03d}-{name}").mkdir()
            return open_folder(path)


def discard(folder: Folder) -> None:
    """Undo a run that failed before its first step. Only what a run writes is touched."""
    folders = (shelf.FOLDER, SNAPSHOTS, ATTEMPTS, CODE, SAMPLES, TENSORBOARD, ownership.FOLDER)
    for name in sorted(folder.list()):  # attempts/ first, which would tell of a lost checkpoint
        if name in folders:
            folder.delete_folder(name)
        elif name.startswith((CONFIG, TRAIN_LOG, LOG)) and not _HARMLESS.fullmatch(name):
            folder.delete(name)
    folder.delete(RECORD)
