"""Giving another trainer's weights the names that the recipe's model has."""

import copy
import warnings
from collections import OrderedDict
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from unbroken import torch_private
from unbroken.checkpointing.state_dicts import plain_paths
from unbroken.errors import InputError
from unbroken.interop.init_from.matching import match_weights
from unbroken.interop.names import Weights, plain_name, wrapper_prefix
from unbroken.interop.prefixes import Rename, best_renames
from unbroken.interop.source import Source
from unbroken.wording import listed, printable

_OPTIONAL = ("module", "default")  # DDP's wrapper, and the adapter's name that peft does not save


def fit_names(
    source: Source, model: nn.Module, wanted: Weights, may_guess: bool
) -> tuple[Source, list[str]]:
    """`wanted` is the model's state dict. Also returns what was done, for the user to read."""
    notes = []
    if source.inner_ema:
        has_its_own = any(name.startswith(source.inner_ema.prefixes) for name in wanted)
        source = source.without_inner_ema(is_a_layer=has_its_own)
    if may_guess and (rename := _guess_prefix(source, model, wanted)):
        source = source.renamed(rename)
        old = f"{rename.old}*" if rename.old else "names"
        notes.append(printable(f"The source's {old} are taken as the model's {rename.new}*."))
    source = source.with_names(_by_wrappers(source.first_weights, wanted).get)
    weights = {kind: _translated(own, model, wanted) for kind, own in source.weights.items()}
    if any(weights[kind] is not own for kind, own in source.weights.items()):
        notes.append("The model's load hooks have translated some of the source's weights.")
    if not source.is_in_order:  # safetensors also holds a tied weight under only one of its names
        weights = {kind: {**match_weights(wanted, own)[0], **own} for kind, own in weights.items()}
    return replace(source, weights=weights).in_order(wanted), notes


def _guess_prefix(source: Source, model: nn.Module, wanted: Weights) -> Rename | None:
    """A prefix is guessed only if no name fits as it is."""
    given = source.first_weights
    if _by_wrappers(given, wanted) or _translated(given, model, wanted).keys() & wanted.keys():
        return None
    renames = best_renames(given, wanted)
    if len(renames) > 1:
        raise InputError(
            f"The model fits several parts of {source}. Choose one with --init-prefix: "
            f"{listed(renames, 20)}"
        )
    return next(iter(renames), None)


def _by_wrappers(given: Weights, wanted: Weights) -> dict[str, str]:
    """The model's names for those that differ only in wrappers. `module` may also be a layer."""

    def bare(name: str) -> str:
        return ".".join(part for part in plain_name(name).split(".") if part not in _OPTIONAL)

    prefix = wrapper_prefix(wanted)  # the model's only child is called `module`
    free = {bare(name): name for name in wanted if name not in given}
    found = {name: prefix + name for name in given if prefix and prefix + name in wanted}
    rest = (name for name in given if name not in wanted and name not in found)
    return found | {name: free.pop(bare(name)) for name in rest if bare(name) in free}


def _translated(given: Weights, model: nn.Module, wanted: Weights) -> Weights:
    """What the layers' load hooks make of `given`, if more of that fits. Else `given` itself."""
    matched, mismatch = match_weights(wanted, given)
    if not (mismatch.missing or mismatch.reshaped):
        return given
    state, versions = OrderedDict(given), torch_private.layer_versions(given) or {}
    modules = dict(model.named_modules(remove_duplicate=False))
    for wrapped, path in plain_paths(model).items():
        layer = modules[wrapped]
        prefix = f"{path}." if path else ""
        if torch_private.has_load_hooks(layer) and any(name.startswith(prefix) for name in state):
            with warnings.catch_warnings(action="ignore"):  # that nothing is copied
                version = dict(versions.get(path, {}))
                torch_private.load_own_entries(_without_values(layer), state, prefix, version)
    found = {name: value for name, value in state.items() if not getattr(value, "is_meta", False)}
    fitting = match_weights(wanted, found)[0]
    has_weights = any(getattr(value, "ndim", 0) for value in fitting.values())  # not just counters
    return found if has_weights and len(fitting) > len(matched) else given


def _without_values(layer: nn.Module) -> nn.Module:
    """A copy that loading cannot change the layer through."""
    blank: Any = object.__new__(type(layer))
    blank.__dict__.update(layer.__dict__)
    for kind in (torch_private.PARAMETERS, torch_private.BUFFERS):
        tensors = copy.copy(blank.__dict__[kind])
        for name, tensor in tensors.items():
            if tensor is not None:
                tensors[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        blank.__dict__[kind] = tensors
    return blank
