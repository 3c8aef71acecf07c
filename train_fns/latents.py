"""Precomputed latents in shards, each with its label or caption, for `flow`."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import unbroken
from train_fns.image_recipe import Shape

LABEL_FIELDS = ("label", "labels", "cls")
CAPTION_FIELDS = ("caption", "text", "txt", "prompt")
INSPECTED = 64  # examples, for the shape and for captions to sample from
MOST_CLASSES = 100_000


class Latents(NamedTuple):
    train: unbroken.ShardSet
    validation: unbroken.ShardSet | None
    shape: Shape
    classes: Sequence[str]
    some_captions: Sequence[str]


class _Pairing:
    """Makes (latent, label or caption) of an item, once it has been told what the shards hold."""

    def __init__(self, column: str) -> None:
        self.column = column
        self.target: str | None = None
        self.numbers: Mapping[Any, int] | None = None  # of the labels

    def __call__(self, item: dict[str, Any]) -> tuple[Tensor, Any]:
        for field in filter(None, (self.column, self.target)):
            if item.get(field) is None:
                raise unbroken.DamagedExampleError(f"it has no {field}")
        latent = torch.as_tensor(item[self.column]).float()
        if self.target is None:
            return latent, 0
        target = item[self.target]
        if self.numbers is not None:
            return latent, self.numbers[target]
        caption = target[0] if isinstance(target, list) and target else target
        if not isinstance(caption, str):
            raise unbroken.DamagedExampleError(f"its {self.target} is no text")
        return latent, caption


def load_latents(
    data: str | None, column: str, labels: bool | str, captions: bool | str, splits: Any
) -> Latents:
    pairing = _Pairing(column)
    train, validation = unbroken.load_shards(data, pairing, splits=splits)
    field = functools.partial(_field, train.fields)
    field(column, ())
    classes: list[str] = []
    if captions:
        if (target := field(captions, CAPTION_FIELDS)) is None:
            raise unbroken.InputError(f"Name the captions among {train.fields}: captions=NAME.")
        pairing.target = target
    elif target := field(labels, LABEL_FIELDS):
        columns = (_as_list(split.column(target)) for split in (train, validation) if split)
        numbers = _numbers([label for own in columns for label in own if label is not None])
        pairing.target, pairing.numbers, classes = target, numbers, list(map(str, numbers))
    try:
        first = _first_sound(train)
        channels, height, width = first[0][0].shape
    except (TypeError, ValueError, RuntimeError):
        raise unbroken.InputError(
            f"latent_column={column} must hold arrays of numbers, each shaped C×H×W."
        ) from None
    texts = sorted({text for _, text in first}) if captions else []
    return Latents(train, validation, (channels, height, width), classes, texts)


def _first_sound(train: unbroken.ShardSet) -> list[tuple[Tensor, Any]]:
    """A damaged example is named or skipped when training comes to it."""
    found = []
    for index in range(min(len(train), INSPECTED)):
        with contextlib.suppress(unbroken.DamagedExampleError):
            found.append(train[index])
    return found or [train[0]]


def _field(fields: Sequence[str], wanted: bool | str, usual: Sequence[str]) -> str | None:
    if isinstance(wanted, str) and wanted not in fields:
        raise unbroken.InputError(f"The shards have no field {wanted!r}, only {fields}.")
    if isinstance(wanted, str):
        return wanted
    return next((name for name in usual if wanted and name in fields), None)


def _as_list(values: Any) -> list[Any]:
    return values.tolist() if hasattr(values, "tolist") else values


def _numbers(labels: list[Any]) -> dict[Any, int]:
    """As for images: whole numbers are kept, and texts are numbered in sorted order."""
    if labels and all(isinstance(label, int) and 0 <= label < MOST_CLASSES for label in labels):
        return {number: number for number in range(max(labels) + 1)}
    if not labels or not all(isinstance(label, str) for label in labels):
        raise unbroken.InputError(
            f"The labels must be text, or whole numbers from 0 to {MOST_CLASSES - 1:,}. "
            "Mend them, or do without them: labels=false."
        )
    ordered = sorted(set(labels), key=int if all(map(str.isdecimal, labels)) else str)
    return {label: number for number, label in enumerate(ordered)}
