"""`Evaluator.score` cut into tasks for a pool. Results are added in order, to keep its bits."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import nn

from unbroken.datasets.batches import BatchRequest
from unbroken.evaluation.conditions import Condition
from unbroken.evaluation.evaluator import Evaluator, LossPass, Scores, named_scores
from unbroken.evaluation.feature_cache import cache_statistics, cached_statistics
from unbroken.evaluation.model_copy import copies_freed
from unbroken.evaluation.sample_scores import SampleScorer
from unbroken.evaluation.sampling import batch_ranges, require_repeatable
from unbroken.evaluation.statistics import RealBatch, RealImages, Statistics, Vectors
from unbroken.launch.launcher import Launcher
from unbroken.launch.tasks import DoTask, MapTasks
from unbroken.monitoring.events import EventSink
from unbroken.monitoring.progress_bar import progress_bar
from unbroken.settings.schema import Settings

# Takes a cell, which stands for a set of weights under some free options.
Prepare = Callable[[Any], tuple[Evaluator, Mapping[str, Any]]]
OpenWorker = Callable[[torch.device, EventSink], AbstractContextManager[Prepare]]

_MOST_TASKS_FOR_A_LOSS = 200


class _Images(NamedTuple):
    real_batches: list[range]
    sample_batches: list[range]
    no_real: RealImages
    no_samples: Statistics
    method: dict[str, Any]
    tried_data: str


def score_cells(
    open_worker: OpenWorker,
    cells: Sequence[Any],
    launcher: Launcher,
    settings: Settings,
    report: EventSink,
) -> Iterator[tuple[dict[str, float], dict[str, Any]]]:
    """Yields each cell's scores, and how its samples were scored. All share the `settings`."""
    start = functools.partial(_start, open_worker, settings, launcher.options.shares_tasks)
    with launcher.pool(start, report, settings.threads) as map_tasks:
        known: dict[str, RealImages] = {}
        for number, cell in enumerate(cells, 1):
            calls = _Calls(map_tasks, cell, f" ({number} of {len(cells)})" * (len(cells) > 1))
            requests, images = calls.one(_Worker.plan)  # a free option may change the data
            passes = {name: _loss_passes(calls, name, own) for name, own in requests.items()}
            scores = calls.one(_Worker.losses_and_metrics, passes)
            if images:
                real = known.get(images.tried_data) or _real_images(calls, images)
                known = {images.tried_data: real}
                scores.append(("val", _sample_scores(calls, images, real)))
            yield named_scores(scores), images.method if images else {}


class _Calls(NamedTuple):
    """Calls a method of `_Worker` in the pool, for one cell."""

    map_tasks: MapTasks
    cell: Any
    which: str

    def one(self, method: Callable[..., Any], *arguments: Any) -> Any:
        (result,) = self.map_tasks([(self.cell, method, arguments)])
        return result

    def fold(
        self, title: str, method: Callable[..., Any], work: list[Any], add: Callable[[Any], None]
    ) -> None:
        """Each item of `work` is a number of examples, followed by the method's arguments."""
        results = self.map_tasks([(self.cell, method, arguments) for _, *arguments in work])
        with progress_bar(title + self.which, sum(size for size, *_ in work)) as advance:
            for (size, *_), result in zip(work, results, strict=True):
                add(result)
                advance(size)


def _loss_passes(calls: _Calls, purpose: str, requests: list[BatchRequest]) -> list[LossPass]:
    work, passes = [], list[LossPass]()
    for span in batch_ranges(len(requests), math.ceil(len(requests) / _MOST_TASKS_FOR_A_LOSS) or 1):
        own = requests[span.start : span.stop]
        work.append((sum(len(each.indices) for each in own), purpose, own, span.start))
    calls.fold(f"Computing {purpose}_loss", _Worker.loss_passes, work, passes.extend)
    return passes


def _real_images(calls: _Calls, images: _Images) -> RealImages:
    """They are read even if their statistics are cached, to prove that they are the same."""

    def fold(title: str, with_vectors: bool) -> RealImages:
        real = copy.deepcopy(images.no_real)
        work = [(len(each), each, with_vectors) for each in images.real_batches]
        calls.fold(title, _Worker.embed_real, work, real.add)
        return real

    key = calls.one(_Worker.cache_key)
    if key and (cached := cached_statistics(key)):
        digest, state = cached
        if (real := fold("Reading real images", with_vectors=False)).digest == digest:
            real.statistics.load_state_dict(state)
            return real
    real = fold("Scoring real images", with_vectors=True)
    if key:
        cache_statistics(key, real)
    return real


def _sample_scores(calls: _Calls, images: _Images, real: RealImages) -> dict[str, float]:
    samples = images.no_samples
    work = [(len(each), each, real.conditions(each)) for each in images.sample_batches]
    calls.fold("Scoring samples", _Worker.embed_samples, work, samples.add)
    return calls.one(_Worker.compare, samples, real)  # a worker has the GPU


@contextlib.contextmanager
def _start(
    open_worker: OpenWorker,
    settings: Settings,
    is_shared: bool,
    device: torch.device,
    report: EventSink,
) -> Iterator[DoTask]:
    with open_worker(device, report) as prepare, contextlib.ExitStack() as held:
        yield _Worker(prepare, held, settings, is_shared).do


class _Worker:
    """Holds the model of one cell at a time."""

    _evaluator: Evaluator
    _model: nn.Module

    def __init__(
        self, prepare: Prepare, held: contextlib.ExitStack, settings: Settings, is_shared: bool
    ) -> None:
        self._prepare, self._held, self._settings = prepare, held, settings
        self._is_shared = self._must_try_twice = is_shared
        self._cell = None

    def do(self, task: tuple[Any, Callable[..., Any], Sequence[Any]]) -> Any:
        cell, method, arguments = task
        if cell != self._cell:
            self._held.close()
            self._evaluator, weights = self._prepare(cell)
            self._held.enter_context(copies_freed())
            self._model = self._held.enter_context(self._evaluator.model_with(weights))
            self._held.callback(vars(self).update, _model=None, _evaluator=None)  # to free them
            self._cell = cell
        return method(self, *arguments)

    @property
    def _scorer(self) -> SampleScorer:
        assert self._evaluator.scorer
        return self._evaluator.scorer

    def plan(self) -> tuple[dict[str, list[BatchRequest]], _Images | None]:
        requests = self._evaluator.requests_to_share() if self._is_shared else {}
        if not (scorer := self._evaluator.scorer):
            return requests, None
        empty = scorer.new_real(), scorer.new_samples()
        batches = scorer.real_batches, scorer.sample_batches
        return requests, _Images(*batches, *empty, scorer.method, scorer.tried_data)

    def cache_key(self) -> str | None:
        return self._scorer.cache_key

    def loss_passes(self, purpose: str, requests: list[BatchRequest], first: int) -> list[LossPass]:
        return self._evaluator.loss_passes(self._model, purpose, requests, first)

    def losses_and_metrics(self, passes: Mapping[str, list[LossPass]]) -> Scores:
        return self._evaluator.losses_and_metrics(self._model, True, passes)

    def embed_real(self, positions: range, with_vectors: bool) -> RealBatch:
        return self._scorer.embed_real(positions, with_vectors)

    def embed_samples(self, positions: range, conditions: Sequence[Condition]) -> Vectors:
        def embed(count: int) -> Vectors:
            return self._scorer.embed_samples(self._model, positions[:count], conditions[:count])

        if self._must_try_twice:
            require_repeatable(embed, self._settings)
            self._must_try_twice = False
        return embed(len(positions))

    def compare(self, samples: Statistics, real: RealImages) -> dict[str, float]:
        return self._scorer.compare(samples, real)
