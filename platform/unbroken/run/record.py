"""run.json, which makes a folder a run, and config.yaml, its editable copy for people."""

from __future__ import annotations

import contextlib
import json
import re
import shlex
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from unbroken.checkpointing.reader import CheckpointReader
from unbroken.errors import InputError
from unbroken.migrations import run_records
from unbroken.run.attempts import attempt_numbers, read_attempt
from unbroken.run.layout import CONFIG, RECORD
from unbroken.run.sealed import DamagedRecordError, seal, unseal
from unbroken.run.stored_code import code_files, code_path
from unbroken.settings.text import dump_mapping, parse_mapping, read_mapping_in
from unbroken.storage.folder import Folder

if TYPE_CHECKING:  # it imports torch, which `status` should not wait for
    from unbroken.recipes.reference import RecipeReference

FORMAT_VERSION = 1

_RECIPE_KEYS = {"kind", "target", "class_name", "search_path"}
_RECIPE_KINDS = ("name", "module", "file", "object")
_LINEAGE_KEYS = {
    *("source", "layout", "step", "best_score"),
    *("checkpoint", "fingerprint", "first_step", "options"),
}
# config.yaml repeats the lineage in a comment, as nothing else could restore it.
_LINEAGE_COMMENT = b"# lineage: "


@dataclass(frozen=True)
class RunRecord:
    recipe: dict[str, Any]
    settings: dict[str, Any]
    code: str | None = None  # where the run keeps its code
    lineage: dict[str, Any] | None = None  # of a run that was started with --init-from
    options: list[str] | None = None  # which keys of `settings` are the recipe's; None if rebuilt
    # If `resume --change` has added to `changes`: the entries that were given as a setting.
    planned_changes: dict[str, Any] | None = None
    last_change: str | None = None  # identifies the latest `resume --change`
    is_rebuilt: bool = False  # made from the run's other files, as run.json is damaged or missing

    @classmethod
    def read(cls, folder: Folder, recipe: RecipeReference | None = None) -> Self | None:
        """If the record is damaged or missing, one is made for the given `recipe`."""
        data = folder.read_if_present(RECORD)
        if data is None and not _has_attempts(folder):
            return None
        with contextlib.suppress(ValueError, TypeError, KeyError):
            return cls._decode(data or b"", folder)
        settings = _surviving_settings(folder)
        if settings is None:
            if data is None:
                return None
            raise InputError(
                f"{folder.show(RECORD)} is not the record of a run. If it was one, restore it "
                "from a copy, or train in a new --run-dir."
            )
        if recipe is None:
            raise _damaged_record(folder, "missing" if data is None else "damaged")
        lineage = _surviving_lineage(folder, data)
        return cls(recipe.stored(), settings, lineage=lineage, is_rebuilt=True)

    @classmethod
    def _decode(cls, data: bytes, folder: Folder) -> Self:
        stored = unseal(data, folder.show(RECORD), FORMAT_VERSION)
        content = run_records.upgrade_run_record(stored)
        recipe, settings = dict(content["recipe"]), dict(content["settings"])
        # All that can be checked in a record without a checksum.
        is_recipe = {"target", "class_name"} <= recipe.keys() <= _RECIPE_KEYS
        has_settings = {"max_steps", "microbatches"} <= settings.keys()
        if not (is_recipe and recipe["kind"] in _RECIPE_KINDS and has_settings):
            raise ValueError("it has other keys than a record")
        lineage, options = content.get("lineage"), content["options"]
        if run_records.is_from_first_release(stored) and _is_contradicted(folder, settings):
            raise ValueError("it has other settings than the run")
        steering = content.get("planned_changes"), content.get("last_change")
        return cls(recipe, settings, content["code"], lineage, options, *steering)


def _damaged_record(folder: Folder, state: str) -> DamagedRecordError:
    words, how = ["--run-dir", str(folder)], "With the run's recipe and settings"
    if has_our_config(folder):
        words, how = ["--config", folder.uri(CONFIG), *words], "With the run's recipe"
    return DamagedRecordError(
        f"{folder.show(RECORD)} is {state}. {how}, this writes it again and resumes: "
        f"unbroken train RECIPE {shlex.join(words)}"
    )


def _is_contradicted(folder: Folder, settings: dict[str, Any]) -> bool:
    """Whether the run's other files show that these settings are damaged."""
    config = read_config(folder) if has_our_config(folder) else settings
    newest = CheckpointReader(folder).newest_manifest() if config != settings else None
    if not (newest and newest.details):
        return False
    changed = {k for n in attempt_numbers(folder) for k in read_attempt(folder, n).changed_keys}
    return run_records.has_damaged_settings(settings, config, newest.details.settings, changed)


def _has_attempts(folder: Folder) -> bool:
    """A Checkpointer's folder has none, and another trainer's attempts/ has other files."""
    return any(read_attempt(folder, n).from_step is not None for n in attempt_numbers(folder))


def _surviving_settings(folder: Folder) -> dict[str, Any] | None:
    """The checkpoint's come first: they have a checksum, and config.yaml may have been edited."""
    newest = CheckpointReader(folder).newest_manifest()
    if newest and newest.details:
        return newest.details.settings
    return read_config(folder) if has_our_config(folder) else None


def _surviving_lineage(folder: Folder, record: bytes | None) -> dict[str, Any] | None:
    config = folder.read_if_present(CONFIG) or b""
    comments = re.findall(rb"(?m)^%s(.*)" % _LINEAGE_COMMENT, config)
    # config.yaml may lack the comment. The lineage's part of the damaged record may still be whole.
    for text in (*comments, (record or b"").partition(b'"lineage": ')[2]):
        with contextlib.suppress(ValueError, TypeError):
            lineage = json.JSONDecoder().raw_decode(text.decode(errors="replace"))[0]
            if set(lineage) == _LINEAGE_KEYS:
                return lineage
    return None


def record_files(
    recipe: RecipeReference,
    settings: dict[str, Any],
    lineage: dict[str, Any] | None = None,
    **steering: Any,
) -> dict[str, bytes]:
    """By name, in the order of writing: what run.json refers to comes before it."""
    code = code_path(recipe.code)
    record: dict[str, Any] = {"recipe": recipe.stored(), "code": code, "settings": settings}
    record["options"] = list(recipe.load().Options.model_fields)
    record |= {key: value for key, value in steering.items() if value is not None}
    config = dump_mapping(settings)
    if lineage:
        record["lineage"] = lineage
        config += _LINEAGE_COMMENT + json.dumps(lineage).encode() + b"\n"
    files = code_files(recipe.code)
    return files | {RECORD: seal({"format_version": FORMAT_VERSION, **record}), CONFIG: config}


def read_config(folder: Folder) -> dict[str, Any]:
    """config.yaml as it is now. Someone may have edited it."""
    try:
        return _as_in_json(read_mapping_in(folder, CONFIG))
    except FileNotFoundError:
        return {}


def config_values(config: bytes) -> dict[str, Any]:
    return _as_in_json(parse_mapping(config, CONFIG))


def with_values(config: bytes, values: dict[str, Any]) -> bytes:
    """The text of a config.yaml that `record_files` gave, with some values replaced."""
    comments = re.findall(rb"(?m)^%s.*\n" % _LINEAGE_COMMENT, config)
    return dump_mapping(parse_mapping(config, CONFIG) | values) + b"".join(comments)


def _as_in_json(values: dict[str, Any]) -> dict[str, Any]:
    """With text as keys. `changes` has steps there."""
    mappings = ((key, value) for key, value in values.items() if isinstance(value, dict))
    return values | {key: {str(k): v for k, v in value.items()} for key, value in mappings}


def has_our_config(folder: Folder) -> bool:
    with contextlib.suppress(InputError):
        return "microbatches" in read_config(folder)
    return False
