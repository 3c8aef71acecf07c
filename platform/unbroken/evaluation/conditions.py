"""Finding the labels and captions in batches of real data, so that samples can be given them."""

import dataclasses
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unbroken.recipes.prompts import needs_prompts, takes_prompts
from unbroken.recipes.recipe import NoImagesError, Recipe, overrides

_HOOK = "labels_and_prompts"
_LABEL_KEYS = ("label", "labels", "class_labels", "cls", "y")
_CAPTION_KEYS = ("caption", "captions", "text", "txt", "prompt", "prompts")

Place = tuple[Any, ...]  # the keys that lead to a value in a batch


class Condition(NamedTuple):
    label: int | None
    prompt: str | None


class ConditionReader:
    """Settles on `batch`, of `count` random examples, where every batch has its conditions."""

    def __init__(self, recipe: Recipe, batch: Any, count: int) -> None:
        self._recipe, self._has_hook = recipe, overrides(recipe, _HOOK)
        self._label_place: Place | None = None
        self._prompt_place: Place | None = None
        entries = {} if self._has_hook else dict(_entries(batch))
        if recipe.num_classes and len(entries) > 1:  # else the data has only images
            self._label_place = self._choose(
                "labels", entries, _LABEL_KEYS, lambda v: len(self._labels(v) or ()) == count
            )
        has_texts = any(map(_are_texts, entries.values()))
        if has_texts and takes_prompts(type(recipe), "sample"):
            self._prompt_place = self._choose("captions", entries, _CAPTION_KEYS, _are_texts)
        elif needs_prompts(type(recipe), "sample") and not self._has_hook:
            raise self._refusal("its batches hold no captions")
        self.is_conditional = bool(self._has_hook or self._label_place or self._prompt_place)
        self(batch, count)

    def __call__(self, batch: Any, count: int) -> list[Condition]:
        """Examples with a negative label have none, and are left out."""
        if self._has_hook:
            found: Any = self._recipe.labels_and_prompts(batch)
            if not (isinstance(found, tuple) and len(found) == 2):
                raise self._refusal(f"{_HOOK}() returned no pair")
        else:
            entries: dict[Place | None, Any] = dict(_entries(batch))
            found = entries.get(self._label_place), entries.get(self._prompt_place)
        if found[0] is None and found[1] is None:
            return []
        labels: Any = [None] * count if found[0] is None else self._labels(found[0])
        if labels is None or len(labels) != count:
            classes = self._recipe.num_classes
            raise self._refusal(f"a batch of {count} has not as many labels below {classes}")
        prompts = [None] * count if found[1] is None else found[1]
        if found[1] is not None and not (_are_texts(prompts) and len(prompts) == count):
            raise self._refusal(f"a batch of {count} has not as many captions")
        conditions = map(Condition, labels, prompts)
        return [each for each in conditions if (each.label or 0) >= 0]

    def _labels(self, value: Any) -> list[int] | None:
        """None unless `value` has a class's number, or a one-hot row, for each example."""
        classes = self._recipe.num_classes
        if _is_list_of(numbers.Integral, value) or (
            isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
        ):
            value = torch.tensor(value)
        if not isinstance(value, Tensor) or value.ndim not in (1, 2):
            return None
        if value.shape[1:] == (classes,) and classes > 1:
            is_one_hot = ((value == 0) | (value == 1)).all() and (value.sum(1) == 1).all()
            return value.long().argmax(1).tolist() if is_one_hot else None
        if value.numel() != len(value) or (value != value.long()).any():
            return None
        labels = value.long().flatten().tolist()
        return labels if max(labels, default=0) < classes else None

    def _choose(
        self,
        noun: str,
        entries: Mapping[Place, Any],
        usual_keys: tuple[str, ...],
        fits: Callable[[Any], bool],
    ) -> Place:
        places = [place for place, value in entries.items() if fits(value)]
        places = [place for place in places if place and place[-1] in usual_keys] or places
        # Beside class numbers, a weight of 1.0 or a flag is not the label.
        places = [p for p in places if getattr(entries[p], "dtype", 0) == torch.int64] or places
        if len(places) != 1:
            amount = "several entries" if places else "no entry"
            raise self._refusal(f"{amount} of its batches could be the {noun}")
        return places[0]

    def _refusal(self, reason: str) -> NoImagesError:
        return NoImagesError(
            f"To score {type(self._recipe).__name__}, its samples must get the data's labels and "
            f"captions, but {reason}. Define {_HOOK}(self, batch) to return (labels, prompts) as "
            "sample() takes them, with None for either that the data lacks."
        )


def _entries(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, list | tuple) and not _is_list_of(str | numbers.Number, value):
        value = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _entries(inner, (*place, key))
    else:
        yield place, value


def _is_list_of(kind: Any, value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(each, kind) for each in value)


def _are_texts(value: Any) -> bool:
    return _is_list_of(str, value) and bool(value)
