"""Letting peft say where an adapter's tensors go, and checking that they will mean the same."""

import copy
import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unbroken.errors import InputError
from unbroken.interop.names import Weights
from unbroken.wording import listed, printable

_WRAPPER = "base_model.model."  # before every name in a PeftModel
_DIFFUSERS_NAME = re.compile(r"lora(_linear_layer)?\.(up|down)\.")
# Settings that only matter to training or saving, or that show in the tensors' names and shapes.
_FREE_SETTINGS = re.compile(
    r".*(dropout|init|target_|save|_path|tokenizer).*|r|rank_pattern|exclude_modules|layers_.*|"
    r"(lora_)?bias|use_dora|fan_in_fan_out|inference_mode|task_type|revision|auto_mapping|"
    r"peft_version|(runtime|eva)_config|tfinal|total_step|deltaT|beta\d|orth_reg_weight"
)
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


def placed_by_peft(model: Any, adapter: str, given: Weights, config: Mapping[str, Any]) -> Weights:
    """What peft would load into `model`, which must be a skeleton, under the model's names."""
    import peft

    ours = model.peft_config[adapter] = copy.copy(model.peft_config[adapter])
    if config.get("peft_version"):  # peft corrects what some of its versions saved
        ours.peft_version = config["peft_version"]
    state = _in_pefts_names(given)
    if not isinstance(model, peft.PeftModel | peft.PeftMixedModel):
        state = {name.removeprefix(_WRAPPER): value for name, value in state.items()}
    elif not (ours.is_prompt_learning or any(name.startswith("base_model.") for name in state)):
        state = {_WRAPPER + name: value for name, value in state.items()}
    outside = {} if ours.is_prompt_learning else _held_outside_the_state(model, adapter)
    lost = {n: state[n] for n in outside.keys() & state if not torch.equal(outside[n], state[n])}

    if ours.is_prompt_learning:  # some encoders copy their values, and do not load them
        for tensor in model.prompt_encoder[adapter].to_empty(device="cpu").state_dict().values():
            tensor.fill_(torch.nan)
    loaded: dict[str, Any] = {}

    def record(prefix: str, weights: Weights, *_: Any, **__: Any) -> None:
        loaded.update((prefix + name, value) for name, value in weights.items())

    for path, layer in model.named_modules():
        layer.load_state_dict = partial(record, path and f"{path}.")
    while True:
        try:
            peft.set_peft_model_state_dict(model, dict(state), adapter)
            break
        except KeyError as error:  # such as a head that only the recipe saves
            if (name := error.args[0]) in state:
                raise
            state[name] = torch.empty((), device="meta")
    own = model.state_dict()
    if ours.is_prompt_learning:
        loaded.pop("prompt_embeddings", None)  # its encoder has taken it
        loaded |= {n: v for n, v in own.items() if _has_values(v) and not v.isnan().any()}
    placed = {value.data_ptr() for name, value in loaded.items() if name in own}
    return lost | {
        name: value
        for name, value in loaded.items()
        if _has_values(value) and (name in own or value.data_ptr() not in placed)
    }


def require_same_settings(ours: Any, config: Mapping[str, Any]) -> None:
    """With another lora_alpha, say, the same tensors are another model."""
    changes = []
    for key, value in ours.to_dict().items():
        theirs = config.get(key, value)
        if key == "init_lora_weights":  # PiSSA and others take the adapter out of the base
            differs = theirs != value and not {theirs, value} <= {*_INITS_THAT_KEEP_THE_BASE}
        elif isinstance(value, set) and isinstance(theirs, list):
            differs = not _FREE_SETTINGS.fullmatch(key) and set(theirs) != value
        else:
            differs = not _FREE_SETTINGS.fullmatch(key) and _plain(theirs) != _plain(value)
        if differs:
            changes.append(f"{key}={theirs!r} (the recipe has {_plain(value)!r})")
    if changes:
        raise InputError(
            "The source's adapter would compute something else under the recipe's settings. "
            f"Give the recipe's {type(ours).__name__} {listed(changes, 20)}."
        )


def doubts_about(model: Any, adapter: str, given: Weights, config: Mapping[str, Any]) -> list[str]:
    """What may make the recipe's model another than the source's, though the tensors fit."""
    ours, base = model.peft_config[adapter], config.get("base_model_name_or_path")
    if base and not ours.base_model_name_or_path and getattr(model, "name_or_path", None) == "":
        return [
            f"The adapter was trained on {printable(base)}, and the recipe's base model does not "
            "come from from_pretrained(). Load it so"
        ]
    if copied := {*(config.get("modules_to_save") or ())} - {
        *(getattr(ours, "modules_to_save", None) or ())
    }:
        return [  # or they would replace the base's own, and whatever is tied to those
            f"The adapter has trained its own {listed(sorted(copied))}. Name the same in the "
            "recipe's modules_to_save"
        ]
    is_for_diffusers = any(map(_DIFFUSERS_NAME.search, given)) or any(
        kind.__module__.startswith("diffusers.") for kind in type(model).__mro__
    )
    scales = {
        layer.scaling.get(adapter, 1)
        for layer in model.modules()
        if isinstance(vars(layer).get("scaling"), dict)
    }
    if is_for_diffusers and not config and scales - {1}:
        return [
            "The source does not say how its LoRA is scaled, so diffusers takes lora_alpha to be "
            "r. The recipe has another. Set lora_alpha to r"
        ]
    return []


def _in_pefts_names(given: Weights) -> dict[str, Any]:
    if not any(map(_DIFFUSERS_NAME.search, given)):
        return dict(given)
    from diffusers import utils

    if any("lora_linear_layer" in name for name in given):  # a text encoder's
        given = utils.convert_state_dict_to_peft(given)
    return dict(utils.convert_unet_state_dict_to_peft(given))


def _held_outside_the_state(model: Any, adapter: str) -> dict[str, Tensor]:
    """What peft saves and no checkpoint of ours can, such as SHiRA's mask. The recipe makes it."""
    import peft

    saved = peft.get_peft_model_state_dict(model, None, adapter, save_embedding_layers=False)
    return {name: value.cpu() for name, value in saved.items() if _has_values(value)}


def _has_values(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_meta


def _plain(value: Any) -> Any:
    """As a configuration file gives it back. peft has None, {} and [] for an unused setting."""
    value = json.loads(json.dumps(value, default=str))
    return None if value in ({}, []) else value
