"""How two checkpoints differ, value by value. In memory is one part of each, or one tensor."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unbroken.checkpointing.manifest import SUFFIX, Manifest
from unbroken.checkpointing.reader import CheckpointReader
from unbroken.checkpointing.unread import read_tensors
from unbroken.debugging import bits
from unbroken.determinism import digests
from unbroken.wording import counted

_MAX_VALUE_LENGTH = 40


class ValueDifference(NamedTuple):
    part: str
    name: str
    size: float  # the distance relative to the larger norm, or infinity where that is undefined
    text: str


@dataclass
class CheckpointComparison:
    identical: list[str] = field(default_factory=list)  # file names
    differing: dict[str, str] = field(default_factory=dict)  # by file, how much of it differs
    values: list[ValueDifference] = field(default_factory=list)


def compare_checkpoints(
    a: tuple[CheckpointReader, Manifest], b: tuple[CheckpointReader, Manifest]
) -> CheckpointComparison:
    result = CheckpointComparison()
    parts = a[1].parts | b[1].parts
    for part in sorted(parts, key=bits.part_sort_key):
        file = part + SUFFIX
        records = [(m.files[m.parts[part]], m.frozen) for _, m in (a, b) if part in m.parts]
        if len(records) == 1:
            result.differing[file] = f"only in {'A' if part in a[1].parts else 'B'}"
        elif records[0] == records[1]:
            for reader, manifest in (a, b):  # equal checksums in manifests do not rule out damage
                reader.verify(manifest.step, {part})
            result.identical.append(file)
        else:
            first, second = (
                bits.comparable_leaves(part, reader.load_lazily(manifest.step, {part}).parts[part])
                for reader, manifest in (a, b)
            )
            paths = first | second
            values = [
                ValueDifference(part, digests.name_of(part, path), *found)
                for path in paths
                if (found := _compare_values(first, second, path))
            ]
            result.values += values
            if values:
                result.differing[file] = f"{len(values):,} of {counted(len(paths), 'value')} differ"
            else:
                result.identical.append(file)
    # Weights go first. The optimizer's moments are small and noisy, and would crowd them out.
    result.values.sort(key=lambda value: (bits.part_sort_key(value.part)[:2], -value.size))
    return result


def _compare_values(
    first: dict[digests.KeyPath, Any], second: dict[digests.KeyPath, Any], path: digests.KeyPath
) -> tuple[float, str] | None:
    if (path in first) != (path in second):
        return math.inf, f"only in {'A' if path in first else 'B'}"
    a, b = read_tensors(first[path]), read_tensors(second[path])
    if digests.digest(a) == digests.digest(b):
        return None
    if isinstance(a, Tensor) and isinstance(b, Tensor) and (a.shape, a.dtype) == (b.shape, b.dtype):
        return _distance(a, b)
    return math.inf, f"{_describe(a)} against {_describe(b)}"


def _distance(a: Tensor, b: Tensor) -> tuple[float, str]:
    differs = (digests.element_bytes(a) != digests.element_bytes(b)).any(dim=1)
    share = f"{int(differs.sum()):,} of {counted(a.numel(), 'element')}"
    wide = torch.complex128 if a.is_complex() else torch.float64
    a, b = (digests.dense(tensor).flatten().to(wide) for tensor in (a, b))
    errors = (a[differs] - b[differs]).abs()
    if not errors.isfinite().all():
        return math.inf, f"{share}, some not finite"
    if not errors.any():
        return 0.0, f"{share}, equal as numbers but not as bits"
    relative = float(errors.norm() / max(tensor[tensor.isfinite()].norm() for tensor in (a, b)))
    return relative, f"{share}, by up to {errors.max():.3g}, {relative:.3g} of the norm"


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    text = repr(value)
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[: _MAX_VALUE_LENGTH - 3]}..."
