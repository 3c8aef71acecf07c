"""Turning `duration` into `max_steps`, which all else reads. It takes a look at the data."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import torch

from unbroken.datasets.batches import BatchRequest
from unbroken.datasets.order import DataOrder
from unbroken.datasets.sets.shards import unannounced
from unbroken.determinism.numerics import numerics
from unbroken.determinism.randomness import CPU
from unbroken.errors import InputError
from unbroken.launch.launcher import launcher_for
from unbroken.launch.on_ray.connection import will_embed
from unbroken.launch.options import LaunchOptions, WorkerRange
from unbroken.launch.tasks import DoTask
from unbroken.monitoring.events import EventSink, ignore
from unbroken.recipes.reference import RecipeReference
from unbroken.recipes.setup import Setup
from unbroken.settings.changes import is_free
from unbroken.settings.config import Config, is_whole, resolve, with_stored_keys
from unbroken.settings.duration import Duration
from unbroken.settings.schema import Settings

# The examples whose targets are counted, and how many at a time. A run's length depends on both.
_SAMPLE, _SAMPLE_BATCH = 4096, 16
# Besides the batch sizes, the options and what the recipe reads, these decide the steps.
_DECIDING = ("duration", "seed", "data_rules", "drop_last", "shuffle_window", "skip_damaged")


class _Found(NamedTuple):
    steps: int
    read: frozenset[str]  # the settings that the recipe has read on the way


class Lengths:
    """One command's. It remembers what it has found, since a sweep asks for every trial."""

    def __init__(self, options: LaunchOptions | None = None, report: EventSink = ignore) -> None:
        """With `options` that name a cluster, a worker reads the data, which this node may lack."""
        self._options, self._report = options, report
        self._known: dict[frozenset[str], dict[str, int]] = {}  # by the settings read

    def applied(
        self, recipe: RecipeReference, config: Config, stored: Mapping[str, Any] | None = None
    ) -> Config:
        """With the `max_steps` that its duration comes to. `stored` are the run's values so far."""
        if config.settings.duration is None:
            return config
        old = stored and resolve(type(config.options), {}, stored)
        if (
            old
            and _batches(old) == _batches(config)
            and old.settings.duration == config.settings.duration
        ):
            return _with_steps(config, old.settings.max_steps)
        return _with_steps(config, self._steps(recipe, config))

    def require_unedited(
        self,
        recipe: RecipeReference,
        config: Config,
        in_file: Mapping[str, Any],
        direct: Mapping[str, Any],
    ) -> None:
        """A copy of stored settings has both lengths, and an edit of `max_steps` would be lost."""
        key, options_type = config.key("duration"), type(config.options)
        is_from_file = config.settings.duration and key not in with_stored_keys(
            direct, options_type
        )
        if not (is_from_file and is_whole(in_file)):
            return
        if (written := in_file["max_steps"]) == config.settings.max_steps:
            return
        try:  # the command's own settings may be why they differ
            steps = self._steps(recipe, resolve(options_type, {}, in_file))
        except (InputError, OSError):  # such as for data that has moved
            return
        if steps != written:
            raise InputError(
                f"The settings file has max_steps: {written}, and a {key} of "
                f"{config.settings.duration}, which comes to {steps} steps. Choose one: add "
                f"max_steps={written} or {key}={config.settings.duration} to the command."
            )

    def _steps(self, recipe: RecipeReference, config: Config) -> int:
        for read, known in self._known.items():
            if steps := known.get(_identity(config, read)):
                return steps
        found = self._find(_Search(recipe, config.values()), config.settings.threads)
        self._known.setdefault(found.read, {})[_identity(config, found.read)] = found.steps
        return found.steps

    def _find(self, search: "_Search", threads: int) -> _Found:
        options = self._options
        if not options or options.local or will_embed(options.address):
            return search.run(CPU)
        launcher = launcher_for(dataclasses.replace(options, workers=WorkerRange(1, 1)))
        search = dataclasses.replace(search, recipe=search.recipe.portable())
        with launcher.pool(search.start, self._report, threads) as map_tasks:
            (found,) = map_tasks([None])
        return _Found(*found)


class UnreadLengths(Lengths):
    """For a command that is only checked here, and then sent to where the data is."""

    def _steps(self, recipe: RecipeReference, config: Config) -> int:
        return config.settings.max_steps


def require_one_length(given: Mapping[str, Any], config: Config) -> None:
    """Stored settings hold both, and their `max_steps` is only what the duration came to."""
    key = config.key("duration")
    if given.get(key) is not None and "max_steps" in given and not is_whole(given):
        raise InputError(f"Give {key} or max_steps, not both.")


@dataclass(frozen=True)
class _Search:
    recipe: RecipeReference
    values: dict[str, Any]

    @contextlib.contextmanager
    def start(self, device: torch.device, report: EventSink) -> Iterator[DoTask]:
        yield lambda _: self.run(device)

    def run(self, device: torch.device) -> _Found:
        config = resolve(self.recipe.load().Options, {}, self.values)
        found = self._once(config, device)
        may_depend_on_itself = "max_steps" in found.read
        if may_depend_on_itself and self._once(_with_steps(config, found.steps), device) != found:
            raise InputError(
                f"{config.key('duration')} has no meaning here, since the data of "
                f"{self.recipe.class_name} depends on max_steps. Give max_steps instead."
            )
        return found

    def _once(self, config: Config, device: torch.device) -> _Found:
        # Deterministic mode would only import torch's compiler.
        settings = config.settings.model_copy(update={"deterministic": False})
        with numerics(settings, device), unannounced():
            setup = Setup(self.recipe.load(), config, device)
            return _Found(_steps_of(setup), frozenset(setup.reads.found))


def _steps_of(setup: Setup) -> int:
    """The fewest that reach the duration."""
    (amount, unit), order = Duration.parse(setup.settings.duration), setup.data.order
    if unit == "epochs":
        whole, part = divmod(amount, 1)
        start, end = (_examples_in_epochs(order, count) for count in (whole, whole + 1))
        examples = start + part * (end - start)
    else:
        examples = 1000 * amount if unit == "kimg" else amount / _tokens_per_example(setup)
    return _first_step(lambda step: order.examples_before(step) >= examples)


def _examples_in_epochs(order: DataOrder, count: int) -> int:
    return order.examples_before(_first_step(lambda step: order.position(step)[0] >= count))


def _first_step(has_reached: Callable[[int], bool]) -> int:
    """A binary search, since `bisect` needs an end."""
    low, high = -1, 1
    while not has_reached(high):
        high *= 2
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if has_reached(middle) else (middle, high)
    return high


def _tokens_per_example(setup: Setup) -> Fraction:
    name, given = type(setup.recipe).__name__, f"duration={setup.settings.duration}"
    if setup.has_whole_batch_loss:
        raise InputError(f"{given}: a whole-batch loss counts no tokens. Give epochs or kimg.")
    if not setup.counts_targets:
        raise InputError(
            f"{given} needs a count of tokens, and {name} has none. Give epochs or kimg, take "
            "the labels from load_text, or add a method count_targets(batch)."
        )
    batches, order = setup.data.train, setup.data.first_order
    examples = order.sample(min(order.size, _SAMPLE), seed=0)
    passes = enumerate(batches.passes(examples, _SAMPLE_BATCH))
    requests = batches.fetched(BatchRequest(("duration", n), own) for n, own in passes)
    if not (total := math.fsum(setup.count(batches[r], len(r.indices)) for r in requests)):
        raise InputError(f"{given} would never end: {name} counts no token in its training data.")
    return Fraction(total) / len(examples)


def _with_steps(config: Config, steps: int) -> Config:
    if steps == config.settings.max_steps:
        return config
    return resolve(type(config.options), config.values() | {"max_steps": steps}, {})


def _batches(config: Config) -> list[tuple[int, int]]:
    """Each batch size, with the step from which it holds."""
    sizes = [(0, config.settings.batch_size)]
    for step, stage in config.stages:
        if stage.settings.batch_size != sizes[-1][1]:
            sizes.append((step, stage.settings.batch_size))
    return sizes


def _identity(config: Config, read: frozenset[str]) -> str:
    options = {k: v for k, v in config.stored_options.items() if not is_free(k, config.options)}
    names = [name for name in Settings.model_fields if name in read or name in _DECIDING]
    return repr((_batches(config), options, [getattr(config.settings, name) for name in names]))
