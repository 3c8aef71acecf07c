"""How two checkpoints differ, value by value. One file of each is in memory at a time."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unbroken.checkpointing.manifest import Manifest
from unbroken.checkpointing.parts import SUFFIX, read_part, read_verified
from unbroken.checkpointing.shelf import Shelf
from unbroken.debugging import bits
from unbroken.wording import counted

_LONGEST_VALUE = 40


class Gap(NamedTuple):
    part: str
    name: str
    size: float  # ranks it: the distance relative to the larger norm, or infinite if it has none
    text: str


@dataclass
class CheckpointComparison:
    identical: list[str] = field(default_factory=list)  # files
    differing: dict[str, str] = field(default_factory=dict)  # how much of each file
    gaps: list[Gap] = field(default_factory=list)


def compare_checkpoints(
    a: tuple[Shelf, Manifest], b: tuple[Shelf, Manifest]
) -> CheckpointComparison:
    result = CheckpointComparison()
    parts = {file.removesuffix(SUFFIX) for _, manifest in (a, b) for file in manifest.files}
    for part in sorted(parts, key=bits.in_reading_order):
        file = part + SUFFIX
        places = [
            (shelf.folder, f"{shelf.path(manifest.step)}/{file}", manifest.files[file])
            for shelf, manifest in (a, b)
            if file in manifest.files
        ]
        if len(places) == 1:
            result.differing[file] = f"only in {'A' if file in a[1].files else 'B'}"
        elif places[0][2] == places[1][2]:
            for place in places:  # equal manifests prove nothing of the files
                read_verified(*place)
            result.identical.append(file)
        else:
            first, second = (bits.promised(part, read_part(*place)) for place in places)
            paths = first | second
            gaps = [
                Gap(part, bits.name_of(part, path), *found)
                for path in paths
                if (found := _gap(first, second, path))
            ]
            result.gaps += gaps
            if gaps:
                result.differing[file] = f"{len(gaps):,} of {counted(len(paths), 'value')} differ"
            else:
                result.identical.append(file)
    # The optimizer's moments are small and noisy, and would crowd out the weights.
    result.gaps.sort(key=lambda gap: (bits.in_reading_order(gap.part)[:2], -gap.size))
    return result


def _gap(
    first: dict[bits.Path, Any], second: dict[bits.Path, Any], path: bits.Path
) -> tuple[float, str] | None:
    if (path in first) != (path in second):
        return math.inf, f"only in {'A' if path in first else 'B'}"
    a, b = first[path], second[path]
    if bits.digest(a) == bits.digest(b):
        return None
    if isinstance(a, Tensor) and isinstance(b, Tensor) and (a.shape, a.dtype) == (b.shape, b.dtype):
        return _distance(a, b)
    return math.inf, f"{_describe(a)} against {_describe(b)}"


def _distance(a: Tensor, b: Tensor) -> tuple[float, str]:
    unlike = (bits.element_bytes(a) != bits.element_bytes(b)).any(dim=1)
    share = f"{int(unlike.sum()):,} of {counted(a.numel(), 'element')}"
    wide = torch.complex128 if a.is_complex() else torch.float64
    a, b = (bits.dense(tensor).flatten().to(wide) for tensor in (a, b))
    gaps = (a[unlike] - b[unlike]).abs()
    if not gaps.isfinite().all():
        return math.inf, f"{share}, some not finite"
    if not gaps.any():
        return 0.0, f"{share}, equal as numbers but not as bits"
    relative = float(gaps.norm() / max(tensor[tensor.isfinite()].norm() for tensor in (a, b)))
    return relative, f"{share}, by up to {gaps.max():.3g}, {relative:.3g} of the norm"


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    text = repr(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."
