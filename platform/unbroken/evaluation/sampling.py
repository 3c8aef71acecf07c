"""Drawing samples from a model, for previews, for sample scores and for `unbroken sample`."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from unbroken.determinism.digests import joint_digest
from unbroken.determinism.numerics import autocast
from unbroken.determinism.randomness import seed_generators
from unbroken.errors import InputError
from unbroken.recipes.prompts import preview_method
from unbroken.recipes.recipe import NoImagesError
from unbroken.recipes.setup import Setup
from unbroken.samples import Images, Samples
from unbroken.samples.returned import Captioned, are_images, as_samples, encodable
from unbroken.settings import limits
from unbroken.settings.schema import Settings
from unbroken.wording import did_you_mean

T = TypeVar("T")

_TRIED = 2


@dataclass(frozen=True)
class Sampler:
    """Draws `count` samples, cycling through `prompts` and `classes` (by default all classes)."""

    setup: Setup
    model: nn.Module
    count: int
    seed: int
    classes: Sequence[int] = ()
    prompts: Sequence[str] = ()
    method: str = "sample"

    @property
    def batches(self) -> list[range]:
        return batch_ranges(self.count, self.setup.settings.sample_batch_size)

    def batch_at(self, start: int) -> Samples:
        """The one of `batches` that begins at `start`."""
        positions = range(self.count)[start : start + self.setup.settings.sample_batch_size]
        batch = as_samples(self._draw(positions), len(positions), self.method)
        captions = batch.captions or encodable(_cycle(self.prompts, positions))
        return replace(batch, labels=self._labels(positions), captions=captions)

    def images(self, positions: range) -> Tensor:
        """One of `batches` as the recipe drew it, to be scored."""
        drawn = self._draw(positions)
        images = drawn.samples if isinstance(drawn, Captioned) else drawn
        if not are_images(images, len(positions)):
            raise _cannot_score(as_samples(drawn, len(positions), self.method))
        return images

    @torch.no_grad()
    def _draw(self, positions: range) -> Any:
        """Draw one of `batches`. Its noise depends only on the seed and its first position."""
        labels = self._labels(positions)
        wanted = torch.tensor(labels).to(self.setup.device) if labels else None
        keywords = {"prompts": _cycle(self.prompts, positions)} if self.prompts else {}
        draw = getattr(self.setup.recipe, self.method)
        seed_generators(self.seed, "sample", positions.start)
        with autocast(self.setup.settings, self.setup.device):
            return draw(self.model, len(positions), wanted, **keywords)

    def _labels(self, positions: range) -> list[int]:
        return _cycle(self.classes or range(self.setup.recipe.num_classes), positions)


def draw_preview(setup: Setup, model: nn.Module, count: int) -> Samples:
    """`count` samples, or one for each of `preview_prompts` if those are more."""
    settings, method = setup.settings, preview_method(type(setup.recipe))
    prompts = settings.preview_prompts or ()
    count = max(count, len(prompts))
    # The rehearsal at a run's start draws fewer, but must refuse a preview that would be too large.
    full_count = max(count, settings.preview_count)
    limits.SHOWN_SAMPLES.check(full_count, "preview_count")
    sampler = Sampler(setup, model, count, settings.val_seed, (), prompts, method)
    batches = of_one_form((sampler.batch_at(each.start) for each in sampler.batches), method)
    if isinstance(first := next(batches), Images):
        first.check_room(full_count, ".png", "preview_count")
    samples = Samples.join(itertools.chain([first], batches))
    # A run tries a preview at its start, which is the first chance to see what `sample` returns.
    if settings.eval_features and method == "sample" and not isinstance(samples, Images):
        raise _cannot_score(samples)
    return samples


def require_repeatable(draw: Callable[[int], Any], settings: Settings) -> None:
    """For a process that gets only some of the batches. `draw` takes a number of samples."""
    if settings.deterministic and joint_digest(draw(_TRIED)) != joint_digest(draw(_TRIED)):
        raise InputError(
            "sample() gave other samples for the same seed, so several workers would not give "
            "those of one process, and might all draw the same. Take its noise from the global "
            "generators, which are seeded for each batch, and give --new-code. Or give --workers 1."
        )


def of_one_form(batches: Iterable[Samples], method: str) -> Iterator[Samples]:
    """Refuses a batch that differs from the first in kind or size, as they cannot be joined."""
    form = None
    for batch in batches:
        if form not in (None, batch.form):
            raise InputError(f"{method}() returned {form}, and then {batch.form}.")
        form = batch.form
        yield batch


def batch_ranges(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def _cycle(values: Sequence[T], positions: range) -> list[T]:
    return [values[position % len(values)] for position in positions] if values else []


def _cannot_score(samples: Samples) -> NoImagesError:
    return NoImagesError(
        f"Sample scores (eval_features) compare images, but sample() returns {samples.noun}. "
        "Compute a score of your own in metrics()."
    )


def class_numbers(labels: str | Sequence[int | str], setup: Setup) -> list[int]:
    """Parse --labels, which has the classes' numbers or names."""
    count = setup.recipe.num_classes
    if not count:
        raise InputError("The model is not conditional, so it takes no --labels.")
    names = _class_names(setup)[:count]
    known = {str(i): i for i in range(count)} | {n: i for i, n in enumerate(names)}
    if isinstance(labels, str):
        labels = [labels] if labels in known else [w.strip() for w in labels.strip("[]").split(",")]
    words = list(map(str, labels))
    for word in words:
        if word not in known:
            hint = "" if word.isdecimal() else did_you_mean(word, names)
            raise InputError(
                f"There is no class {word!r}.{hint} Give names or numbers from 0 to "
                f"{count - 1}, as in --labels 0,1."
            )
    return [known[word] for word in words]


def _class_names(setup: Setup) -> list[str]:
    """The data set's `classes` if the data was read anyway, or else the recipe's `class_names`."""
    has_data = setup.has_read_data
    names = getattr(setup.data.train.dataset, "classes", ()) if has_data else ()
    own = getattr(setup.recipe, "class_names", ())
    return list(map(str, names)) or list(map(str, own if isinstance(own, list | tuple) else ()))
