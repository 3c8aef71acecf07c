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
    r"(?:(?:diffusion_)?(?:pytorch_|adapter_)?model(?:_fsdp)?|pytorch_lora_weights)"
    r"(?P<number>_\d+)?(?P<variant>\.\w+)?"
    r"(?P<shard>-\d+-of-\d+)?\.(?P<format>safetensors|bin)(?P<index>\.index(?:\.\w+)?\.json)?"
)
_TRAINING_FILE = re.compile(
    r"((?:optimizer|scheduler|scaler)(?:_\d+)?|custom_checkpoint_\d+)\.(?:pt|bin|pkl)"
)
_NO_WEIGHTS = re.compile(r"training_args\.bin|rng_state(_\d+)?\.pth|sampler(_\d+)?\.bin")
SAVED_STEP = re.compile(r"checkpoint[-_](\d+)")
_ADAPTER_CONFIG = "adapter_config.json"
_SAVED_BY_A_LIBRARY = {"config.json", _ADAPTER_CONFIG, "pytorch_lora_weights.safetensors"}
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


def saved_parts(folder: Folder, path: str = "", depth: int = 2) -> list[str]:
    """The folders that save_pretrained() has filled for the parts and adapters of one model.

    Each path is empty or ends in a slash.
    """
    listing = folder.list(path.rstrip("/"))
    is_saved = is_one_checkpoint(listing)
    found = [path] if is_saved and listing.keys() & _SAVED_BY_A_LIBRARY else []
    if depth and (_ADAPTER_CONFIG in listing or not is_saved):
        for name, entry in sorted(listing.items()):
            is_other = name.startswith(".") or SAVED_STEP.fullmatch(name) or names_an_average(name)
            if entry.is_folder and not is_other:
                found += saved_parts(folder, f"{path}{name}/", depth - 1)
    return found


def read_folder(
    files: CheckpointFiles, key: str | None, joins_parts: bool
) -> tuple[dict[str, Any], dict[str, dict[str, str]]]:
    """Also returns each model's files, by the prefix that their names have got.

    Models in sub-folders have keys only if the folder has none itself, as a pipeline's.
    """
    folder, listing = files.folder, files.folder.list()
    _refuse_distributed(folder, listing)
    paths = {name: {"": file} for name, file in _model_files(listing).items()}
    if joins_parts and key is None and len(parts := saved_parts(folder)) > 1:
        paths["model"] = {
            part.replace("/", "."): part + _model_files(folder.list(part.rstrip("/")))["model"]
            for part in parts
        }
    content = {name: _joined(files, homes) for name, homes in paths.items()}
    for name in () if content else sorted(n for n, entry in listing.items() if entry.is_folder):
        _refuse_distributed(folder.child(name), inside := folder.list(name))
        if file := _model_files(inside).get("model"):
            is_wanted = key in (None, name) or names_an_average(name)
            paths[name] = {"": f"{name}/{file}"}
            content[name] = read_model(files, f"{name}/{file}", shapes_only=not is_wanted)
    for name in sorted(listing):
        if match := _TRAINING_FILE.fullmatch(name):
            content[match[1]] = files.load_extra(name, is_needed=name.startswith("optimizer"))
    if _TRAINER_STATE in listing:
        content["global_step"] = _read_json(folder, _TRAINER_STATE).get("global_step")
    return {name: value for name, value in content.items() if value is not None}, paths


def _joined(files: CheckpointFiles, homes: Mapping[str, str]) -> Any:
    parts = {prefix: read_model(files, path) for prefix, path in homes.items()}
    if parts.keys() == {""}:
        return parts[""]
    return {prefix + name: value for prefix, part in parts.items() for name, value in part.items()}


def read_configs(folder: Folder, path: str) -> dict[str, Any]:
    """The settings that were saved with a file of weights, by the prefix of their model's names."""
    parent, slash, name = path.rpartition("/")
    beside = parent + slash + (_ADAPTER_CONFIG if name.startswith("adapter_") else "config.json")
    if MODEL_FILE.fullmatch(name) and "lora" not in name and folder.stamp(beside):
        return {"": dict(_read_json(folder, beside))}
    configs: dict[str, Any] = {}
    if name.endswith(".safetensors"):  # diffusers keeps an adapter's in the header
        with folder.open(path) as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        stored = (header.get("__metadata__") or {}).get("lora_adapter_metadata", "{}")
        for key, value in json.loads(stored).items():
            model, dot, setting = key.rpartition(".")
            configs.setdefault(model + dot, {})[setting] = value
    return configs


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
        is_adapter = "adapter" in match[0] or "lora" in match[0]
        return bool(match["shard"]), is_variant, match["format"] == "bin", is_adapter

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
