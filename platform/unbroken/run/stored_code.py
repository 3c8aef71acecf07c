"""code/ in a run: each version of the user's code, in a folder that is named by its content.

DIGEST.json lists the files of DIGEST/, with the git commit and the packages' versions.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from unbroken.errors import DamageError
from unbroken.migrations import single_file_code
from unbroken.recipes.code import SCRIPT, Code, Source, place_of, source_digest
from unbroken.run.attempts import Attempt
from unbroken.run.layout import CODE
from unbroken.run.sealed import seal, unseal
from unbroken.storage.folder import Folder

if TYPE_CHECKING:  # it imports torch, which `status` should not wait for
    from unbroken.recipes.reference import RecipeReference

_LIST = ".json"


def code_path(code: Code) -> str:
    """What run.json and the attempts call this version."""
    return f"{CODE}/{code.digest}{_LIST}"


def folder_of(path: str) -> str:
    return path.removesuffix(_LIST)


def script_in(path: str, code: Code) -> str:
    """Where the copy of a recipe's file lies. Its modules lie beside it, so it can be run there."""
    return path if single_file_code.file_name(path) else f"{folder_of(path)}/{code.place(SCRIPT)}"


def code_files(code: Code) -> dict[str, bytes]:
    """By name, with the list last."""
    folder, sources = folder_of(code_path(code)), code.sources.items()
    files = {f"{folder}/{code.place(name)}": each.text.encode() for name, each in sources}
    modules = [
        {"name": name, "path": each.path, "xxh3_64": source_digest(each.text)}
        for name, each in sources
    ]
    return files | {code_path(code): seal({"modules": modules, **code.versions})}


def read_code(folder: Folder, path: str) -> Code:
    """Raises DamageError."""
    if name := single_file_code.file_name(path):
        text = _read_text(folder, path, single_file_code.digest_in(path))
        return Code({SCRIPT: Source(name, text)})
    try:
        versions = unseal(_read(folder, path), folder.show(path))
        sources = {}
        for each in versions.pop("modules"):
            file = f"{folder_of(path)}/{place_of(each['name'], each['path'])}"
            sources[each["name"]] = Source(each["path"], _read_text(folder, file, each["xxh3_64"]))
        if code_path(code := Code(sources, versions)) == path:
            return code
    except (ValueError, TypeError, KeyError):
        pass
    raise DamageError(f"{folder.show(path)} is damaged")


def damage_to_code(folder: Folder, path: str | None) -> list[str]:
    try:
        if path:
            read_code(folder, path)
    except DamageError as error:
        return [f"{error}. The next resume writes it again, unless the code has been edited."]
    return []


def _read(folder: Folder, path: str) -> bytes:
    try:
        return folder.read(path)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise DamageError(f"{folder.show(path)} is missing") from None


def _read_text(folder: Folder, path: str, digest: str) -> str:
    text = _read(folder, path).decode(errors="replace")
    if not source_digest(text).startswith(digest):
        raise DamageError(f"{folder.show(path)} has changed since the run stored it")
    return text


def is_same_code(path: str | None, recipe: RecipeReference) -> bool:
    """Whether `recipe` has the code that a run has stored, as far as the run can tell."""
    if path and single_file_code.file_name(path):
        script = recipe.code.sources.get(recipe.main)
        digest = source_digest(script.text) if script else ""
        return digest.startswith(single_file_code.digest_in(path))
    return path in (None, code_path(recipe.code))


def are_other_versions(first: str, second: str) -> bool:
    """False if either run does not say, or keeps only the recipe's file."""
    return first != second and first.endswith(_LIST) and second.endswith(_LIST)


def code_notes(stored: str | None, recipe: RecipeReference) -> tuple[str, ...]:
    """For the attempt's record, among the settings that the command has changed."""
    if not stored or is_same_code(stored, recipe):
        return ()
    return (f"code: {folder_of(stored)} -> {folder_of(code_path(recipe.code))}",)


def _history(attempts: Iterable[Attempt]) -> list[Attempt]:
    """Those that brought in a version of the code, unless their steps were undone since."""
    history: list[Attempt] = []
    for attempt in (each for each in attempts if each.code):
        history = [each for each in history if (each.from_step or 0) < (attempt.from_step or 0)]
        if not history or history[-1].code != attempt.code:
            history.append(attempt)
    return history


def steps_with_new_code(attempts: Iterable[Attempt]) -> list[int]:
    """The steps that were done each time that the run took other code."""
    history = enumerate(_history(attempts))
    return [step for i, a in history if (step := a.from_step) and (i or "code" in a.changed_keys)]


def code_of_step(attempts: Iterable[Attempt], step: int) -> str | None:
    """The version that trained `step`, which counts from 1. Releases before 0.3 did not say."""
    earlier = [each.code for each in _history(attempts) if (each.from_step or 0) < step]
    return earlier[-1] if earlier else None
