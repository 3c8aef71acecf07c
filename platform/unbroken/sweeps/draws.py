"""Drawing a space's trainings, EMAs and free values, as a function of `search_seed`."""

import contextlib
import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Collection, Generator
from typing import Any

import numpy as np
from ray.tune.search.variant_generator import generate_variants

from unbroken.determinism.randomness import generators_preserved, seed_generators
from unbroken.errors import InputError
from unbroken.settings import limits
from unbroken.sweeps.axes import Axis
from unbroken.sweeps.space import Space
from unbroken.sweeps.variants import Values
from unbroken.wording import listed

_DEFAULT_EMA_SAMPLES = 8
_DRAWS_PER_EMA = 51
_SPARE_DRAWS = 200


def paired_axes(space: Space, axes: list[Axis], pinned: Collection[str]) -> list[list[Axis]]:
    """The axes in groups. Paired axes form one group, whose lists are zipped."""
    by_key = {axis.key: axis for axis in axes}
    groups = {axis.key: [axis] for axis in axes}
    for keys in ([key for key in pair if key not in pinned] for pair in space.paired):
        for key in keys:
            if key not in by_key or by_key[key].sampler:
                raise InputError(f"paired: {key} must be a list under `space:`, and no EMA.")
            if groups.get(key) != [by_key[key]] or keys.count(key) > 1:
                raise InputError(f"paired: {key} is there twice.")
        if len({len(by_key[key].values or ()) for key in keys}) > 1:
            raise InputError(f"paired: {listed(keys)} must have equally many values.")
        for key in keys[1:]:
            groups[keys[0]] += groups.pop(key)
    return list(groups.values())


def values_at(group: list[Axis], index: int) -> Values:
    return {axis.key: axis.values[index] for axis in group if axis.values}


def draw_trainings(
    groups: list[list[Axis]], space: Space, samples: int, canonical: Callable[[Values], Values]
) -> list[Values]:
    """Each grid point, `samples` times over. Raising `samples` only appends trainings."""
    as_grid = space.search == "grid"
    grid = [group for group in groups if as_grid and not group[0].sampler]
    wanted = samples * math.prod(len(axis.values or ()) for axis, *_ in grid)
    total = wanted * (space.replicates or 1)
    amount = f"of {total:,} trainings" if total < 10**12 else "this large"
    limits.TRAININGS.check(total, f"A sweep {amount}")
    domains = {axis.key: axis.for_tune(as_grid, by_index=bool(rest)) for axis, *rest in groups}
    distinct: dict[str, Values] = {}
    counts: Counter[str] = Counter()  # by grid point
    # Repeated draws are replaced, up to a limit, since a small space may run out of new values.
    with contextlib.closing(_sample(domains, space.search_seed)) as draws:
        for drawn in itertools.islice(draws, 2 * wanted + _SPARE_DRAWS):
            for group in (group for group in groups if len(group) > 1):
                drawn.update(values_at(group, drawn[group[0].key]))
            values = canonical(drawn)
            point = repr([values[axis.key] for group in grid for axis in group])
            if repr(values) not in distinct and counts[point] < samples:
                distinct[repr(values)] = values
                counts[point] += 1
            if len(distinct) == wanted:
                break
    return list(distinct.values())


def _sample(domains: dict[str, Any], seed: int) -> Generator[Values, None, None]:
    generator = np.random.RandomState(seed)
    with generators_preserved():  # `tune.sample_from` functions draw from the global generators
        seed_generators(seed, "search")
        while True:
            try:
                variants = list(generate_variants(domains, False, generator))
            except ValueError as error:
                raise InputError(f"A sampler failed: {error.__context__ or error!r}.") from None
            yield from (values for _, values in variants)


def _shared_count(space: Space, trained: list[Axis]) -> int:
    """How many values a sampled axis gets, if they all share a training."""
    only_sampled_axis = not any(axis.sampler for axis in trained) and space.search == "grid"
    return min(
        space.ema_samples or (only_sampled_axis and space.samples) or _DEFAULT_EMA_SAMPLES, 64
    )


def draw_free(groups: list[list[Axis]], space: Space, axes: list[Axis]) -> list[Values]:
    """Every trial is scored with the same values: all that are listed, times some joint draws."""
    lists = [
        [values_at(group, index) for index in range(len(values))]
        for group in groups
        if (values := group[0].values)
    ]
    if ranges := [group for group in groups if not group[0].values]:
        count = _shared_count(space, [axis for axis in axes if [axis] not in groups])
        lists.append(draw_trainings(ranges, space, count, dict))
    limits.TRAININGS.check(math.prod(map(len, lists)), "The number of free values for each trial")
    return [functools.reduce(operator.or_, parts, {}) for parts in itertools.product(*lists)]


def ema_values(axis: Axis, space: Space, axes: list[Axis]) -> list[Any]:
    """Every trial keeps the same EMAs, so that they can be compared across trials."""
    if axis.values is not None:
        if None in axis.values:
            raise InputError(
                f"space: {axis.key} cannot hold null. Every trial has raw weights too."
            )
        return axis.values
    count = _shared_count(space, axes)
    # Take evenly spaced quantiles of many draws, because a few plain draws would leave wide gaps.
    with contextlib.closing(_sample({axis.key: axis.sampler}, space.search_seed)) as draws:
        drawn = itertools.islice(draws, _DRAWS_PER_EMA * count)
        ordered = sorted(float(values[axis.key]) for values in drawn)
    return list(dict.fromkeys(ordered[_DRAWS_PER_EMA // 2 :: _DRAWS_PER_EMA]))
