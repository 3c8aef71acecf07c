"""Weights that Hugging Face's libraries saved, under the names that their own loaders give them.

A library is used only if the recipe's model is made with it.
"""

import copy
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import nn

from unbroken.errors import InputError
from unbroken.interop.init_from.adapters import doubts_about, placed_by_peft, require_same_settings
from unbroken.interop.init_from.skeleton import skeleton
from unbroken.interop.names import NameGroups, Weights, plain_name
from unbroken.interop.prefixes import Rename
from unbroken.interop.source import Source
from unbroken.wording import listed, printable

_ADAPTED = re.compile(r"\.(base_layer|original_module)(?=\.)")  # where peft moves a layer


@dataclass
class Fitted:
    """A source with the model's names."""

    source: Source
    notes: list[str] = field(default_factory=list)  # what was done, for the user to read
    doubts: list[str] = field(default_factory=list)  # each ends in an advice, without a full stop
    is_adapter: bool = False  # it is not meant to hold frozen weights


class _Place(NamedTuple):
    """A part of the model that a library can load: a whole network, or one of its adapters."""

    path: str  # empty, or with a dot at its end
    adapter: str | None = None


class _Fit(NamedTuple):
    rank: tuple[int, ...]
    place: _Place
    prefix: str  # of the source's names that go there
    weights: Weights


def read_by_libraries(source: Source, model: nn.Module, wanted: Weights, may_guess: bool) -> Fitted:
    """`wanted` is the model's state dict. Names that no library can place stay as they are."""
    has_strays = not source.first_weights.keys() <= wanted.keys()
    has_library = any(_loader(m) or hasattr(m, "peft_config") for m in model.modules())
    if not (has_strays or source.configs) or not has_library:
        return Fitted(source)
    reader = _Reader(source, model, wanted)
    return reader.apply(_choose(source, list(reader.fits(may_guess and has_strays))))


def trainers_groups(model: nn.Module, trainable: list[str]) -> list[NameGroups]:
    """How transformers' Trainer groups these parameters, if the recipe uses that library."""
    if "transformers" not in sys.modules:
        return []
    try:
        decayed = sys.modules["transformers"].Trainer.get_decay_parameter_names(None, model)
    except (AttributeError, ImportError):
        return []
    plain = set(map(plain_name, decayed))
    return [[[n for n in trainable if n in plain], [n for n in trainable if n not in plain]]]


class _Reader:
    def __init__(self, source: Source, model: nn.Module, wanted: Weights) -> None:
        self._source = source
        self._layers = skeleton(model, wanted)
        self._wanted = {_ADAPTED.sub("", name): value for name, value in wanted.items()} | {
            **wanted
        }
        self._errors: list[str] = []

    def fits(self, may_guess: bool) -> Iterator[_Fit]:
        """Each part of the source in each place where a library makes more of it than its names."""
        given = self._source.first_weights
        tops = ["".join(name.partition(".")[:2]) for name in given if "." in name]
        for place in self._places():
            prefixes = [place.path, *([f"{place.path}{place.adapter}."] if place.adapter else [])]
            if may_guess:  # diffusers' scripts put a model's role before its adapter's names
                prefixes += ["", *self._source.configs, *(tops if place.adapter else [])]
            for prefix in dict.fromkeys(prefixes):
                if not (part := self._part(given, prefix)):
                    continue
                weights = self._load(place, prefix, part)
                if self._is_made_for(place, prefix, part, weights):
                    rank = (*self._likeness(place, prefix), *self._count(weights))
                    yield _Fit(rank, place, prefix, weights)

    def _is_made_for(self, place: _Place, prefix: str, part: Weights, loaded: Weights) -> bool:
        count, plain = self._count(loaded), self._count(Rename("", place.path).apply(part))
        if ("peft_type" if place.adapter else "model_type") in self._config(prefix):
            return count >= max(plain, (1, 0))
        if place.adapter:  # peft takes any of the model's weights, also a whole base model's
            own = (
                name for name in loaded if name in self._wanted and "modules_to_save" not in name
            )
            return count > plain and any(place.adapter in name.split(".") for name in own)
        return count > plain

    def apply(self, fits: list[_Fit]) -> Fitted:
        if not fits:
            return Fitted(self._source, list(dict.fromkeys(self._errors)))
        weights = {}
        for kind, own in self._source.weights.items():
            parts = [self._part(own, fit.prefix) for fit in fits]
            taken = {fit.prefix + n for fit, part in zip(fits, parts, strict=True) for n in part}
            weights[kind] = {name: value for name, value in own.items() if name not in taken}
            for fit, part in zip(fits, parts, strict=True):
                is_first = own is self._source.first_weights
                weights[kind] |= (
                    fit.weights if is_first else self._load(fit.place, fit.prefix, part)
                )
        fitted = Fitted(replace(self._source, weights=weights, is_in_order=False))
        for _, (path, adapter), prefix, _ in fits:
            what = f"adapter {adapter!r}" if adapter else type(self._layers[path]).__name__
            where = f" in {path[:-1]}" if path else ""
            note = f"The source's {prefix}* are read as the model's {what}{where}."
            fitted.notes.append(printable(note.replace("'s * ", "'s weights ", 1)))
            if adapter:
                layer, config = self._layers[path], self._config(prefix)
                require_same_settings(layer.peft_config[adapter], config)
                part = self._part(self._source.first_weights, prefix)
                fitted.doubts += doubts_about(layer, adapter, part, config)
                fitted.is_adapter = True
        if fitted.is_adapter:
            fitted.notes.append(
                "Frozen weights that the source lacks stay as the recipe made them."
            )
        return fitted

    def _places(self) -> Iterator[_Place]:
        adapted = [p for p, m in self._layers.items() if getattr(m, "peft_config", None)]
        for path in _outermost(adapted):
            yield from (_Place(path, name) for name in self._layers[path].peft_config)
        yield from map(_Place, _outermost([p for p, m in self._layers.items() if _loader(m)]))

    def _config(self, prefix: str) -> Mapping[str, Any]:
        return self._source.configs.get(prefix, {})

    def _part(self, weights: Weights, prefix: str) -> Weights:
        """The names under `prefix`, without it, and without those that were saved on their own."""
        inner = tuple(p for p in self._source.configs if p.startswith(prefix) and p != prefix)
        return Rename(prefix).apply({n: v for n, v in weights.items() if not n.startswith(inner)})

    def _load(self, place: _Place, prefix: str, part: Weights) -> Weights:
        layer, known = self._layers[place.path], Rename(place.path).apply(self._wanted)
        try:
            with warnings.catch_warnings(action="ignore"):
                if place.adapter:
                    fresh = skeleton(layer, known)[""]
                    part = placed_by_peft(fresh, place.adapter, part, self._config(prefix))
                else:
                    part = _loader(layer)(layer, part, known)
        except (ImportError, LookupError, RuntimeError, ValueError) as error:
            if prefix in self._source.configs:  # any other prefix was only a try
                self._errors.append(printable(f"The model's own library cannot load it: {error}"))
            return {}
        return {(place.path if n in known else prefix) + n: value for n, value in part.items()}

    def _count(self, weights: Weights) -> tuple[int, int]:
        """How many have one of the model's names, and how many its shape too."""
        pairs = [(v, self._wanted[name]) for name, v in weights.items() if name in self._wanted]
        return len(pairs), sum(getattr(a, "shape", 0) == getattr(b, "shape", 0) for a, b in pairs)

    def _likeness(self, place: _Place, prefix: str) -> tuple[int, int]:
        """Whether the names say that `prefix` is for this part of the model, and this adapter."""
        folders = self._source.location.split("/")[-2:]  # peft names a folder after its adapter
        is_named = f".{prefix}".endswith(f".{place.adapter}.")
        part = prefix.removesuffix(f"{place.adapter}.") if is_named else prefix
        is_alike = part == place.path or (bool(part) and place.path.endswith(f".{part}"))
        named = is_named or (place.adapter in folders and not prefix)
        return is_alike, 2 if named else int(place.adapter == "default")


def _choose(source: Source, fits: list[_Fit]) -> list[_Fit]:
    """The best fits, with each place and each part of the source in at most one."""
    chosen = []
    while fits:
        best = max(fits, key=lambda fit: fit.rank)
        rivals = [fit for fit in fits if best.place == fit.place or best.prefix == fit.prefix]
        if len(equals := [fit for fit in rivals if fit.rank == best.rank]) > 1:
            ways = [
                Rename(prefix, path + (f"{adapter}." if adapter not in (None, "default") else ""))
                for _, (path, adapter), prefix, _ in equals
            ]
            raise InputError(
                f"{source} fits the model in several ways. Choose one with --init-prefix: "
                f"{listed(ways, 20)}"
            )
        chosen.append(best)
        fits = [fit for fit in fits if best.place != fit.place and best.prefix != fit.prefix]
    return chosen


def _outermost(paths: list[str]) -> list[str]:
    return [path for path in paths if not any(path != p and path.startswith(p) for p in paths)]


def _loader(layer: nn.Module) -> Any:
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(layer).__mro__}
    if ("transformers", "PreTrainedModel") in kinds:
        return _by_transformers
    return _by_diffusers if ("diffusers", "ModelMixin") in kinds else None


def _by_transformers(model: Any, given: Weights, known: Weights) -> Weights:
    """From version 5 on, it saves some models under their old names, and experts one by one.

    Its whole loader would copy every tensor on every worker. What is only renamed stays mapped.
    """
    try:
        from transformers import conversion_mapping
        from transformers import core_model_loading as loading
    except ImportError:
        return given
    rules = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    result: dict[str, Any] = {}
    pending: dict[str, Any] = {}
    for old in sorted(given, key=loading.dot_natural_key):
        for some in ((renamings, converters), ([], [])):
            new, pattern = loading.rename_source_key(old, *some, model.base_model_prefix, known)
            if new in known:
                break
        if new not in known or (pattern is None and new in result):
            result[old] = given[old]
        elif pattern is None:
            result[new] = given[old]
        else:
            if new not in pending:
                pending[new] = copy.deepcopy(by_pattern[pattern])
            pending[new].add_tensor(new, old, pattern, given[old])
    for new, converter in pending.items():
        for name, value in converter.convert(new, model=model, config=model.config).items():
            result[name] = value[0] if isinstance(value, list) else value
    return result


def _by_diffusers(model: Any, given: Weights, _known: Weights) -> Weights:
    """Its older models have other names for their attention layers."""
    getattr(model, "_fix_state_dict_keys_on_load", len)(state := dict(given))
    return state
