"""Giving another trainer's weights the names that the recipe's model has."""

import warnings
from collections import OrderedDict
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from unbroken import torch_private
from unbroken.errors import InputError
from unbroken.interop.init_from.libraries import Fitted, read_by_libraries
from unbroken.interop.init_from.matching import match_weights
from unbroken.interop.init_from.skeleton import skeleton
from unbroken.interop.names import Weights, plain_name, wrapper_prefix
from unbroken.interop.prefixes import Rename, best_renames
from unbroken.interop.source import Source
from unbroken.wording import listed, printable

_OPTIONAL = ("module", "base_layer", "modules_to_save", "default")  # DDP's wrapper, and peft's


def fit_names(source: Source, model: nn.Module, wanted: Weights, may_guess: bool) -> Fitted:
    """`wanted` is the model's state dict."""
    if source.inner_ema:
        has_its_own = any(name.startswith(source.inner_ema.prefixes) for name in wanted)
        source = source.without_inner_ema(is_a_layer=has_its_own)
    fitted = read_by_libraries(source, model, wanted, may_guess)
    source, notes = fitted.source, fitted.notes
    if not fitted.is_adapter and (beside := [n for n in source.ignored if "adapter_model." in n]):
        fitted.doubts.append(f"The source's {listed(beside)} would be left out. Give that file")
    if may_guess and (rename := _guess_prefix(source, model, wanted)):
        if left := [
            n for n, v in source.first_weights.items() if _is_weight(v) and not rename.of(n)
        ]:
            fitted.doubts.append(
                f"The model has no place for the source's {listed(left)}. To take only the rest, "
                f"give --init-prefix {printable(rename)}"
            )
        source = source.renamed(rename)
        old = f"{rename.old}*" if rename.old else "names"
        notes.append(printable(f"The source's {old} are taken as the model's {rename.new}*."))
    source = source.with_names(_by_wrappers(source.first_weights, wanted).get)
    weights = {kind: _translated(own, model, wanted) for kind, own in source.weights.items()}
    if any(weights[kind] is not own for kind, own in source.weights.items()):
        notes.append("The model's load hooks have translated some of the source's weights.")
    if not source.is_in_order:  # safetensors also holds a tied weight under only one of its names
        weights = {kind: {**match_weights(wanted, own)[0], **own} for kind, own in weights.items()}
    return replace(fitted, source=replace(source, weights=weights).in_order(wanted))


def _is_weight(value: Any) -> bool:
    """And not a counter, such as an EMA's wrapper has."""
    return not isinstance(value, Tensor) or value.ndim > 0 or value.is_floating_point()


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
    for prefix, layer in skeleton(model, wanted).items():
        if torch_private.has_load_hooks(layer) and any(name.startswith(prefix) for name in state):
            with warnings.catch_warnings(action="ignore"):  # that nothing is copied
                version = dict(versions.get(prefix[:-1], {}))
                torch_private.load_own_entries(layer, state, prefix, version)
    found = {name: value for name, value in state.items() if not getattr(value, "is_meta", False)}
    fitting = match_weights(wanted, found)[0]
    has_weights = any(getattr(value, "ndim", 0) for value in fitting.values())  # not just counters
    return found if has_weights and len(fitting) > len(matched) else given
