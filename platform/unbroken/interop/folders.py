"""The folders that Hugging Face's libraries and Accelerate write, as a dict with a key a file."""

import json
import re
import shlex
from collections.abc import Collection, Mapping
from typing import Any

from unbroken.errors import InputError
from unbroken.interop.files import FILE_SUFFIXES, OTHER_SUFFIXES, CheckpointFiles
from unbroken.interop.prefixes import names_an_average
from unbroken.storage.folder import Folder
from unbroken.wording import listed, printable

MODEL_FILE = re.compile(
    r"(?:diffusion_)?(?:pytorch_|adapter_)?model(?:_fsdp)?(?P<number>_\d+)?(?P<variant>\.\w+)?"
    r"(?P<shard>-\d+-of-\d+)?\.(?P<format>safetensors|bin)(?P<index>\.index(?:\.\w+)?\.json)?"
)
_TRAINING_FILE = re.compile(
    r"((?:optimizer|scheduler|scaler)(?:_\d+)?|custom_checkpoint_\d+)\.(?:pt|bin|pkl)"
)
_NO_WEIGHTS = re.compile(r"training_args\.bin|rng_state(_\d+)?\.pth|sampler(_\d+)?\.bin")
_TRAINER_STATE = "trainer_state.json"
_SAVED_SUFFIXES = (*FILE_SUFFIXES, *OTHER_SUFFIXES, ".pkl")


def is_one_checkpoint(names: Collection[str]) -> bool:
    """Whether a folder with these entries is one checkpoint, and not a place for several."""
    formats = {match["format"] for name in names if (match := MODEL_FILE.fullmatch(name))}
    files = [name for name in names if name.endswith(FILE_SUFFIXES) and may_be_weights(name)]
    has_parts = "model_index.json" in names or "optimizer.bin" in names
    is_distributed = any(name.endswith(".distcp") for name in names)
    return "safetensors" in formats or (bool(formats or has_parts or is_distributed) and not files)


def may_be_weights(name: str) -> bool:
    return not (_TRAINING_FILE.fullmatch(name) or _NO_WEIGHTS.fullmatch(name))


def read_folder(files: CheckpointFiles, key: str | None) -> dict[str, Any]:
    """Models in sub-folders count only if the folder has none itself, as a pipeline's."""
    folder, listing = files.folder, files.folder.list()
    _refuse_distributed(folder, listing)
    content: dict[str, Any] = {k: read_model(files, f) for k, f in _model_files(listing).items()}
    for name in () if content else sorted(n for n, entry in listing.items() if entry.is_folder):
        _refuse_distributed(folder.child(name), inside := folder.list(name))
        if file := _model_files(inside).get("model"):
            is_wanted = key in (None, name) or names_an_average(name)
            content[name] = read_model(files, f"{name}/{file}", shapes_only=not is_wanted)
    for name in sorted(listing):
        if match := _TRAINING_FILE.fullmatch(name):
            content[match[1]] = files.load_extra(name, is_needed=name.startswith("optimizer"))
    if _TRAINER_STATE in listing:
        content["global_step"] = _read_json(folder, _TRAINER_STATE).get("global_step")
    return {name: value for name, value in content.items() if value is not None}


def read_model(files: CheckpointFiles, path: str, shapes_only: bool = False) -> Any:
    """One file, or all the shards that an index names."""
    if not path.endswith(".json"):
        return files.load(path, shapes_only)
    folder, weights = files.folder, {}
    homes: Mapping[str, str] = _read_json(folder, path)["weight_map"]
    parent = path[: path.rfind("/") + 1]
    for shard in dict.fromkeys(homes.values()):
        if "/" in shard or not folder.stamp(parent + shard):
            shown = printable(folder.show(path))
            raise InputError(f"{shown} names {printable(shard)}, which is not beside it.")
        weights.update(files.load(parent + shard, shapes_only))
    if lacking := [name for name in homes if name not in weights]:
        raise ValueError(f"its shards lack {listed(lacking)}, which their index names")
    return weights


def files_left(files: CheckpointFiles) -> list[str]:
    """What a checkpoint's folder holds besides the files that were read, but for plain text."""
    entered = {path.partition("/")[0] for path in files.fingerprints}
    return [
        f"{name}/" if entry.is_folder else name
        for name, entry in sorted(files.folder.list().items())
        if name not in entered and not name.startswith(".")
        if entry.is_folder or name.endswith(_SAVED_SUFFIXES)
    ]


def _model_files(names: Collection[str]) -> dict[str, str]:
    """By key: `model`, `model_1`, ... Of several files for one, the plain safetensors wins."""
    matches = filter(None, map(MODEL_FILE.fullmatch, sorted(names)))

    def rank(match: re.Match[str]) -> tuple[bool, ...]:
        is_variant = bool(match["variant"]) or (match["index"] or "").count(".") > 2
        return bool(match["shard"]), is_variant, match["format"] == "bin", "adapter" in match[0]

    found: dict[str, re.Match[str]] = {}
    for match in sorted(matches, key=rank):
        found.setdefault(f"model{match['number'] or ''}", match)
    for match in found.values():
        if match["shard"]:
            raise ValueError(f"{match[0]} is a shard, and its .index.json is missing")
    return {key: match[0] for key, match in found.items()}


def _read_json(folder: Folder, name: str) -> Any:
    try:
        return json.loads(folder.read(name))
    except ValueError as error:
        raise InputError(f"{printable(folder.show(name))} is damaged: {error}.") from None


def _refuse_distributed(folder: Folder, names: Collection[str]) -> None:
    if any(name.endswith(".distcp") for name in names):
        place = printable(shlex.quote(folder.show_relative()))
        raise InputError(
            f"{printable(folder)} is a torch.distributed.checkpoint folder. Its index is a pickle, "
            "which could run code, so it is not read. If you trust it, convert it on a disk, and "
            "give the new file:\n"
            f"python -m torch.distributed.checkpoint.format_utils dcp_to_torch {place} whole.pt"
        )
