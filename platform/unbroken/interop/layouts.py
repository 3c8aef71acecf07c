"""The layouts that have a name: which files make them up, and where they keep their counters."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from unbroken.errors import InputError
from unbroken.interop.contents import AmbiguousKeyError, finite_score, first_count, read_contents
from unbroken.interop.files import CheckpointFiles
from unbroken.interop.folders import (
    MODEL_FILE,
    files_left,
    read_configs,
    read_folder,
    read_model,
)
from unbroken.interop.prefixes import names_an_average
from unbroken.interop.source import Source
from unbroken.wording import listed, printable

FIVE_FILE = re.compile(r"(.+)-(model|model-ema|opt|sched|scaler)\.th")
SPLIT = {"raw": "pytorch_model_module.pt", "ema": "pytorch_model_ema.pt"}
DEEPSPEED = "mp_rank_00_model_states.pt"

_UNAVERAGED = "current_model_state"  # Lightning's WeightAveraging puts the average in state_dict


def read_layout(files: CheckpointFiles, name: str, key: str | None, whole: bool) -> Source:
    """The checkpoint that the file `name` is, or is part of. Without a name, the folder.

    `whole` is as for `open_source`.
    """
    with explaining(files, name):
        if not name:
            source = _folder(files, key, whole)
        elif match := FIVE_FILE.fullmatch(name):
            source = _five_file(files, match[1], key)
        elif name in SPLIT.values():
            content = _weight_files(files, {"model": SPLIT["raw"], "ema": SPLIT["ema"]})
            source = replace(read_contents(content, key), layout="split", keys={})
        else:
            source = _one_file(files, name, key)
            source = replace(source, configs=read_configs(files.folder, name) if whole else {})
    has_own_folder = not name or name == DEEPSPEED or MODEL_FILE.fullmatch(name)
    objects = [f"objects of {listed(files.unloaded)}"] if files.unloaded else []
    ignored = (*source.ignored, *(files_left(files) if has_own_folder else ()), *objects)
    step = source.updates if source.step is None else source.step
    return replace(source, step=step, ignored=ignored, is_in_order=files.are_in_order)


@contextlib.contextmanager
def explaining(files: CheckpointFiles, name: str) -> Iterator[None]:
    shown = printable(files.folder.show(name))
    try:
        yield
    except AmbiguousKeyError as error:
        raise InputError(f"{shown} {error}") from None
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        files.refuse_if_unloaded(shown)
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{shown} is in no known layout: {printable(cause)}.") from None


def _folder(files: CheckpointFiles, key: str | None, whole: bool) -> Source:
    content, paths = read_folder(files, key, whole)
    source = read_contents(content, key)
    homes = paths.get(source.keys.get("raw", ""), {}) if whole else {}
    configs = {
        prefix + inner: config
        for prefix, path in homes.items()
        for inner, config in read_configs(files.folder, path).items()
    }
    source = replace(source, configs=configs)
    is_plain = content.keys() == {"model"}
    return replace(source, layout="bare", keys={}) if is_plain else replace(source, layout="folder")


def _one_file(files: CheckpointFiles, name: str, key: str | None) -> Source:
    content = read_model(files, name) if MODEL_FILE.fullmatch(name) else files.load(name)
    if not isinstance(content, Mapping):
        raise TypeError(f"it holds a {type(content).__name__}, not a dict")
    if name == DEEPSPEED and content.get("mp_world_size", 1) != 1:
        raise ValueError("it is one shard of a model-parallel checkpoint; merge them first")

    def is_average(each: str) -> bool:
        return names_an_average(each) or (each == "state_dict" and _UNAVERAGED in content)

    folder_name = files.folder.show("_").split("/")[-2]
    stages = [each for each in map(str, content) if each.endswith("_model")]
    favourites = [f"{folder_name}_model", *stages * (len(stages) == 1)] * ("global_step" in content)
    source = read_contents(content, key, [*favourites, _UNAVERAGED], is_average)
    if source.layout == "bare":
        return source
    epoch = first_count(content, ["epoch"])
    source = replace(source, epoch=None if epoch is None else epoch + 1)
    model, own_step = source.keys.get("raw", ""), first_count(content, ["step", "global_step"])

    if model == "model_state_dict":
        examples = first_count(content, ["cur_nimg"])
        return replace(source, layout="restart-v1", step=own_step, epoch=epoch, examples=examples)
    if model == "module":
        return _deepspeed(source, content, folder_name)
    if model == "model" and source.unnamed_ema is not None:
        return replace(source, layout="score-sde", step=own_step)
    if model in stages and "global_step" in content:
        best = content.get("best_score")
        best = best.get(model.removesuffix("_model")) if isinstance(best, Mapping) else best
        return replace(source, layout="staged", best_score=finite_score(best))
    return replace(source, layout="lightning") if "pytorch-lightning_version" in content else source


def _deepspeed(source: Source, content: Mapping[str, Any], tag: str) -> Source:
    """Its optimizer is in other files, or holds flattened groups."""
    counted = first_count(content, ["global_steps"])  # DeepSpeed's own, which a restart may reset
    step = first_count(content, ["steps"])
    if step is None:
        number = re.fullmatch(r"(\d+)(\.pt)?", tag)
        step = int(number[1]) if number else counted
    examples = first_count(content, ["global_samples"]) if counted == step else None
    return replace(source.without_optimizer(), layout="deepspeed", step=step, examples=examples)


def _five_file(files: CheckpointFiles, prefix: str, key: str | None) -> Source:
    names = {part: f"{prefix}-{part}.th" for part in ("model", "model-ema")}
    if not (content := _weight_files(files, names)):
        raise ValueError(f"there is no {prefix}-model.th beside it")
    for part in ("opt", "sched", "scaler"):
        if files.folder.stamp(path := f"{prefix}-{part}.th"):
            content[part] = files.load_extra(path)
    source = read_contents(content, key)
    step = first_count(scheduler := content.get("sched") or {}, ["last_epoch"])
    rows = _training_rows(files.folder.read_if_present(f"{prefix}-log.jsonl") or b"")
    scores = [finite_score(row.get("best_fid")) for row in rows]
    epoch = first_count(rows[-1], ["epoch"]) if rows else None
    return replace(
        source,
        layout="five-file",
        keys={},
        step=step,
        epoch=None if epoch is None else epoch + 1,
        best_score=min((score for score in scores if score is not None), default=None),
        scheduler=scheduler or content.get("sched"),
    )


def _training_rows(log: bytes) -> list[dict[str, Any]]:
    rows = []
    for line in log.splitlines():
        with contextlib.suppress(ValueError, AttributeError):  # a kill may cut the last line short
            if (row := json.loads(line)).get("type") == "train_loss":
                rows.append(row)
    return rows


def _weight_files(files: CheckpointFiles, names: Mapping[str, str]) -> dict[str, Any]:
    return {key: files.load(name) for key, name in names.items() if files.folder.stamp(name)}
