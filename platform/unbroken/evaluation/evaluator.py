"""Scoring a set of weights, both in a validation during training and for `unbroken eval`."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from unbroken.checkpointing.metrics import Metric
from unbroken.checkpointing.state_dicts import plain_state_dict
from unbroken.checkpointing.weight_sets import RAW
from unbroken.datasets.batches import Batches, BatchRequest, to_device
from unbroken.datasets.order import Indices
from unbroken.determinism.microbatches import share
from unbroken.determinism.numerics import autocast
from unbroken.determinism.randomness import generators_preserved, seed_generators
from unbroken.evaluation.model_copy import copies_freed, model_with
from unbroken.evaluation.sample_scores import SampleScorer
from unbroken.evaluation.sampling import draw_preview
from unbroken.evaluation.statistics import RealImages
from unbroken.monitoring.activity import Activity
from unbroken.monitoring.events import EventSink, Stop, Warned, ignore
from unbroken.monitoring.progress_bar import Advance, Track, no_progress_bar
from unbroken.parallel.group import WorkerGroup
from unbroken.parallel.sharding.layout import Layout
from unbroken.recipes.losses import (
    BatchMeans,
    as_floats,
    check_ema_names,
    join_phases,
    joined,
    named_losses,
    weighted_means,
)
from unbroken.recipes.phase import Loss, seed_key
from unbroken.recipes.recipe import Recipe, overrides
from unbroken.recipes.setup import Setup
from unbroken.recipes.whole_batch import concatenated, encode, is_whole_batch
from unbroken.samples import Samples
from unbroken.settings.schema import Settings
from unbroken.wording import counted, listed

_TRAIN_BATCHES_WITHOUT_VALIDATION = 4
_BATCHES_OF_A_WORKER_IN_A_ROUND = 32

LossPass = tuple[BatchMeans, list[str]]  # and the damaged examples that were left out
Scores = list[tuple[str, dict[str, float]]]  # each with the prefix of its names


class EvaluationInterrupted(Exception):
    """A worker was asked to stop during an evaluation. Raised on all workers."""

    def __init__(self, stop: Stop) -> None:
        self.stop = stop


def validation_batch_size(settings: Settings) -> int:
    return settings.val_batch_size or math.ceil(settings.batch_size / settings.microbatches)


class Evaluator:
    """Works on a copy of the model and restores the generators, so that training is unaffected."""

    def __init__(
        self,
        setup: Setup,
        group: WorkerGroup | None = None,
        should_stop: Callable[[], Stop | None] = lambda: None,
        track: Track = no_progress_bar,
        score_samples: bool = True,
        layout: Layout | None = None,
        report: EventSink = ignore,
    ) -> None:
        self._report_once = report
        self._setup = setup
        self._layout = layout or Layout()
        self._data = setup.data
        self._settings = settings = setup.config.settings  # a change must not alter the noise
        self._group = group or WorkerGroup.single(setup.device)
        self._should_stop, self._track = should_stop, track
        self._batch_size = validation_batch_size(settings)
        if setup.has_whole_batch_loss:  # whose value depends on the size of the batch
            self._batch_size = settings.val_batch_size or settings.batch_size
        self.scorer = None
        self._real: RealImages | None = None
        if score_samples and settings.eval_features is not None:
            with generators_preserved():
                self.scorer = SampleScorer(setup)

    def evaluate(self, weight_sets: Mapping[str, Any], full: bool) -> dict[str, float]:
        """The validation losses of each set of weights. If `full`, all other scores too."""
        return {
            str(Metric(quantity, name)): value
            for name, weights in weight_sets.items()
            for quantity, value in self.score(weights, full).items()
        }

    @copies_freed()
    def score(self, weights: Mapping[str, Any], full: bool) -> dict[str, float]:
        with self.model_with(weights) as model:
            scores = self.losses_and_metrics(model, full, {})
            if full and self.scorer:
                scores.append(("val", self._sample_scores(self.scorer, model)))
        return named_scores(scores)

    def losses_and_metrics(
        self, model: nn.Module, full: bool, known: Mapping[str, list[LossPass]]
    ) -> Scores:
        """`known` has the passes of the sets that others have computed with `loss_passes`."""
        self._group.clock.enter(Activity.VALIDATION)
        scores = [
            (prefix, self._mean_losses(model, prefix, batches, examples, known.get(prefix)))
            for prefix, (batches, examples) in self._sets(full).items()
        ]
        if full:
            self._group.clock.enter(Activity.METRICS)
            scores.append(("val", self._metrics(model)))
        return scores

    def requests_to_share(self) -> dict[str, list[BatchRequest]]:
        """For a pool. None if the recipe has `metrics`, which may read what `loss` has counted."""
        sets = {} if overrides(self._setup.recipe, "metrics") else self._sets(full=True)
        return {prefix: self._requests(prefix, *own) for prefix, own in sets.items()}

    def loss_passes(
        self, model: nn.Module, purpose: str, requests: list[BatchRequest], first: int
    ) -> list[LossPass]:
        """Some of a set's requests, from the number `first` on."""
        batches, _ = self._sets(full=True)[purpose]
        with contextlib.closing(batches.fetched(requests)) as fetched:
            numbered = enumerate(fetched, first)
            return [self._pass(model, purpose, batches, request, n) for n, request in numbered]

    @copies_freed()
    def first_batch_loss(self) -> float:
        """What the log gives as the training loss at step 0, before any step has produced one."""
        with self.model_with(plain_state_dict(self._setup.model)) as model:
            examples = self._data.first_order.batch(0)
            means = self._mean_losses(model, "train_eval", self._data.train, examples)
        return means.get("loss", math.nan)

    @copies_freed()
    def preview(self, weight_sets: Mapping[str, Any]) -> Samples | None:
        """Rank 0 draws from the first EMA, or from the raw weights of a run that has none."""
        if self._group.rank and not self._layout.rows:
            return None
        with self.model_with(weight_sets.get("ema", weight_sets[RAW])) as model:
            count = self._settings.preview_count
            return None if self._group.rank else draw_preview(self._setup, model, count)

    @copies_freed()
    def rehearse(self, weights: Mapping[str, Any], validates: bool, samples: bool) -> list[str]:
        """Run the recipe's code for a validation and a preview on one batch, without sharing it.

        Returns the names of the quantities that were measured.
        """
        settings, found = self._settings, []
        with attributes_restored(self._setup.recipe), self.model_with(weights) as model:
            if validates:
                for prefix, (batches, examples) in self._sets(full=True).items():
                    # Near this worker's own share, so that it fetches no other node's shards.
                    own = examples[len(examples) * self._group.rank // self._group.size :]
                    first = self._requests(prefix, batches, own[: self._batch_size])[0]
                    (_, means), _ = self._pass(model, prefix, batches, first, 0)
                    found.append((prefix, means))
                found.append(("val", self._metrics(model)))
                found.append(("val", dict.fromkeys(self.scorer.names if self.scorer else (), 0.0)))
            if samples and not self._group.rank:
                count = min(settings.preview_count, settings.sample_batch_size)
                draw_preview(self._setup, model, count)
        return list(named_scores(found))

    def _sets(self, full: bool) -> dict[str, tuple[Batches, Indices]]:
        validation, size = self._data.validation, self._data.validation_size
        sets = {"val": (validation, np.arange(size))} if validation else {}
        return sets | {"train_eval": (self._data.train, self._train_examples)} if full else sets

    @functools.cached_property
    def _train_examples(self) -> Indices:
        """The examples for train_eval: the run's first batches, as many as validation has."""
        order = self._data.first_order
        validation_batch = self._settings.val_batch_size or order.batch_size
        count = math.ceil(self._data.validation_size / validation_batch)
        count = min(count or _TRAIN_BATCHES_WITHOUT_VALIDATION, order.steps_per_epoch)
        return order.first_examples(count)

    @contextlib.contextmanager
    def model_with(self, weights: Mapping[str, Any]) -> Iterator[nn.Module]:
        with generators_preserved(), model_with(self._setup, weights, self._layout) as model:
            yield model

    def _mean_losses(
        self,
        model: nn.Module,
        purpose: str,
        batches: Batches,
        examples: Indices,
        passes: list[LossPass] | None = None,
    ) -> dict[str, float]:
        passes = passes or self._passes_in_group(model, purpose, batches, examples)
        means = weighted_means([own for own, _ in passes])
        damaged = [example for _, examples in passes for example in examples]
        if not damaged or batches is self._data.train:  # the steps count those
            return means
        count = counted(len(damaged), "damaged example")
        self._report_once(Warned(f"Validation leaves out {count}: {listed(damaged, 4)}."))
        self._report_once = ignore  # every validation would say the same
        return joined(means, {"damaged": len(damaged)})

    def _passes_in_group(
        self, model: nn.Module, purpose: str, batches: Batches, examples: Indices
    ) -> list[LossPass]:
        requests = self._requests(purpose, batches, examples)
        ends = itertools.accumulate((len(request.indices) for request in requests), initial=0)
        spans = list(itertools.starmap(range, itertools.pairwise(ends)))
        own = share(len(requests), self._group.rank, self._group.size)
        with contextlib.closing(batches.fetched(requests[own.start : own.stop])) as fetched:

            def measure(index: int) -> LossPass:
                next(fetched, None)
                return self._pass(model, purpose, batches, requests[index], index)

            return self._map(f"Computing {purpose}_loss", measure, spans)

    def _requests(self, purpose: str, batches: Batches, examples: Indices) -> list[BatchRequest]:
        """The seeds ignore the step and the weights, so every evaluation sees the same noise."""
        passes, seed = batches.passes(examples, self._batch_size), self._settings.val_seed
        return [BatchRequest((seed, purpose, "data", n), own) for n, own in enumerate(passes)]

    def _pieces(self, request: BatchRequest) -> list[BatchRequest]:
        """A whole batch is encoded in microbatches, as in training."""
        if not self._setup.has_whole_batch_loss:
            return [request]
        size = math.ceil(self._settings.batch_size / self._settings.microbatches)
        starts = range(0, len(request.indices), size)
        return [BatchRequest((*request.key, n), request.indices[n : n + size]) for n in starts]

    def _pass(
        self, model: nn.Module, purpose: str, batches: Batches, request: BatchRequest, number: int
    ) -> LossPass:
        setup, seed = self._setup, self._settings.val_seed
        pieces = self._pieces(request)
        loaded = [batches[piece] for piece in pieces]
        damaged = [example.text for each in loaded for example in each.damaged]
        sizes = (len(piece.indices) for piece in pieces)
        counts = {n: float(c) for n, c in enumerate(map(setup.count, loaded, sizes)) if c}
        if not (count := math.fsum(counts.values())):
            return (0, {}), damaged
        unused = dict(enumerate(loaded))  # a loss may change its batch, so each call gets its own

        def compute(phase: str, loss: Loss, with_gradients: bool) -> dict[str, float]:
            def seeded(n: int) -> Any:
                own = to_device((unused.pop(n, None) or batches[pieces[n]]).batch, setup.device)
                seed_generators(
                    seed, purpose, "loss", number, *seed_key(phase), *([n] if n else [])
                )
                return own

            with torch.set_grad_enabled(with_gradients), autocast(self._settings, setup.device):
                if is_whole_batch(loss):
                    rows = [encode(setup.recipe, model, seeded(n), int(counts[n])) for n in counts]
                    whole = concatenated(rows).as_returned()
                    return as_floats(named_losses(setup.recipe.whole_batch_loss(model, whole)))
                each = (as_floats(named_losses(loss(model, seeded(n)))) for n in counts)
                return weighted_means([*zip(counts.values(), each, strict=True)])

        def measure(phase: str, loss: Loss) -> dict[str, float]:
            try:
                return compute(phase, loss, with_gradients=False)
            except RuntimeError as error:
                # A loss may take gradients itself, as R1 does. Any other error must not be tried
                # again: with gradients on, torch may choose other kernels, and give other bits.
                if "require grad" not in str(error):
                    raise
            return compute(phase, loss, with_gradients=True)

        if not overrides(setup.recipe, "build_phases"):  # then no optimizer need be built
            return (count, measure("", setup.recipe.loss)), damaged
        means = {name: measure(name, phase.loss) for name, phase in setup.phases.items()}
        every = {name: phase.every for name, phase in setup.phases.items()}
        return (count, join_phases(means, every)), damaged

    @torch.no_grad()
    def _metrics(self, model: nn.Module) -> dict[str, float]:
        """The recipe's own metrics. Only rank 0 logs, so the other workers skip them."""
        recipe = self._setup.recipe
        if self._group.rank or not overrides(recipe, "metrics"):
            return {}
        seed_generators(self._settings.val_seed, "metrics")
        with autocast(self._settings, self._setup.device):
            return as_floats(recipe.metrics(model))

    def _sample_scores(self, scorer: SampleScorer, model: nn.Module) -> dict[str, float]:
        """Every worker draws samples. Only rank 0 logs, so the others skip the comparison."""
        real = self._real or scorer.new_real()
        if not self._real:
            self._fold("Scoring real images", scorer.embed_real, scorer.real_batches, real.add)
        self._real, samples = real, scorer.new_samples()

        def embed(positions: range) -> Any:
            return scorer.embed_samples(model, positions, real.conditions(positions))

        leads = not self._group.rank
        add = samples.add if leads else lambda _: None
        self._fold("Scoring samples", embed, scorer.sample_batches, add)
        return scorer.compare(samples, real) if leads else {}

    def _fold(
        self,
        title: str,
        work: Callable[[range], Any],
        batches: list[range],
        add: Callable[[Any], None],
    ) -> None:
        """Add each batch's result, in order. They are gathered in rounds, to bound the memory."""
        length = _BATCHES_OF_A_WORKER_IN_A_ROUND * self._group.size
        with self._track(title, sum(map(len, batches))) as advance:
            for start in range(0, len(batches), length):
                numbers = range(len(batches))[start : start + length]
                for result in self._share(lambda n: work(batches[n]), batches, numbers, advance):
                    add(result)

    def _map(self, title: str, work: Callable[[int], Any], batches: list[range]) -> list[Any]:
        if not batches:
            return []
        with self._track(title, batches[-1].stop) as advance:
            return self._share(work, batches, range(len(batches)), advance)

    def _share(
        self, work: Callable[[int], Any], batches: list[range], numbers: range, advance: Advance
    ) -> list[Any]:
        """Share the calls `work(batch number)` among the workers. Each gets all the results."""
        results, stop = [], None
        group, own = self._group, share(len(numbers), self._group.rank, self._group.size)
        collectives = group.recipes_collectives()
        for index in numbers[own.start : own.stop]:
            if (stop := self._should_stop()) and group.recipes_collectives() == collectives:
                break
            results.append(work(index))
            advance(len(batches[index]))
            group.clock.enter(group.clock.activity)
        may_communicate = not own or group.recipes_collectives() != collectives
        if may_communicate and len(own) * group.size < len(numbers):
            work(0)  # discarded; it joins any collectives in the busier workers' last batch
        everyone = group.gather((results, stop))
        if stop := next((stop for _, stop in everyone if stop), None):
            raise EvaluationInterrupted(stop)
        return [result for results, _ in everyone for result in results]


def named_scores(scores: Scores) -> dict[str, float]:
    """Each value under its prefix and its name."""
    named = joined(*({f"{prefix}_{k}": v for k, v in own.items()} for prefix, own in scores))
    check_ema_names(named)
    return named


@contextlib.contextmanager
def attributes_restored(recipe: Recipe) -> Iterator[None]:
    """So that a recipe which counts its validations, or keeps their best, misses a rehearsal."""
    before = dict(vars(recipe))
    try:
        yield
    finally:
        vars(recipe).clear()
        vars(recipe).update(before)
