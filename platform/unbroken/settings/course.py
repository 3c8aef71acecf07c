"""For how many steps two runs are the same, although their settings differ.

A run's course lists the steps at which its training takes a turn, such as a change or the start of
a decay. Two runs have the same bits until their courses part. That decides what a resume may
change, and which trials of a sweep can share their beginning.
"""

import itertools
import json
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from unbroken.settings.config import Config
from unbroken.settings.schedules import decay_start
from unbroken.settings.schema import Settings

# The settings that shape the rate after its plateau. Unless the recipe itself reads them, two runs
# may differ in these and still begin alike.
DECAY_SETTINGS = (
    "max_steps",
    "lr_schedule",
    "lr_final_ratio",
    "lr_decay_fraction",
    "lr_reference_steps",
)


class Turn(NamedTuple):
    step: int  # the steps that are done before it
    what: str


class Position(NamedTuple):
    """A point that the run is known to have passed. It tells where a warmup in kimg ends."""

    step: int = 0
    examples: int = 0


_START = Position()


def course(config: Config, known: Position = _START, read: Collection[str] = ()) -> list[Turn]:
    """The first turn holds the values that the run is built with, free ones included.

    `read` are those of DECAY_SETTINGS that the recipe reads.
    """
    future = {*DECAY_SETTINGS, "duration", "changes", "skip_steps"} - {*read}
    turns = [Turn(0, values := _values_without(future, config))]
    turns += [Turn(step - 1, "skip") for step in config.settings.skip_steps or ()]
    largest = max(settings.batch_size for settings in config.every_settings())
    starts, decay = sorted({0, *(step for step, _ in config.stages)}), None
    for start, stop in itertools.pairwise([*starts, math.inf]):
        stage, start = config.at(int(start)), int(start)
        if (now := _values_without(future, stage)) != values:
            turns.append(Turn(start, values := now))
        first, shape = _decay(stage.settings, known, largest)
        if decay and first > start:
            turns.append(Turn(start, "plateau"))
            decay = None
        if first < stop and shape != decay:
            turns.append(Turn(int(max(first, start)), json.dumps(decay := shape)))
    return [turns[0], *sorted(turns[1:])]


def shared_steps(first: Sequence[Turn], second: Sequence[Turn]) -> float:
    """Infinite if the courses never part. The end of a run is no turn."""
    for one, other in itertools.zip_longest(first, second):
        if one != other:
            return min(turn.step for turn in (one, other) if turn)
    return math.inf


def extension_step(config: Config) -> int | None:
    """Where a `wsd` run's decay begins. From there it can be made longer, so that step is kept."""
    steps = config.settings.max_steps
    for start, stop in itertools.pairwise([0, *(step for step, _ in config.stages), steps]):
        settings = config.at(start).settings
        if settings.lr_schedule == "wsd" and max(start, decay_start(settings)) < min(stop, steps):
            return max(start, decay_start(settings)) or None
    return None


def _values_without(settings: Collection[str], config: Config) -> str:
    keys = set(map(config.key, settings))
    return json.dumps({key: value for key, value in config.values().items() if key not in keys})


def _decay(settings: Settings, known: Position, largest_batch: int) -> tuple[float, list[Any]]:
    """The least steps before the rate leaves its plateau, and what shapes it from then on."""
    name, warmup = settings.lr_schedule, settings.warmup_steps or 0
    if examples := 1000 * (settings.lr_rampup_kimg or 0):
        since = known if known.examples <= examples else _START
        warmup = since.step + int(examples - since.examples) // largest_batch
    if name == "constant":
        return math.inf, []
    if name == "inverse_sqrt":
        return settings.lr_reference_steps or warmup, [name, settings.lr_reference_steps]
    shape = [name, settings.max_steps, settings.lr_final_ratio]
    return (
        (decay_start(settings), [*shape, decay_start(settings)])
        if name == "wsd"
        else (warmup, shape)
    )
