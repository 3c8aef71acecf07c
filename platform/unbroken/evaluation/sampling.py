"""Drawing samples from a model, for previews, for sample scores and for `unbroken sample`."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from unbroken.determinism.numerics import autocast, local_device
from unbroken.determinism.randomness import seed_generators
from unbroken.errors import InputError
from unbroken.evaluation.sample_output import sample_writer
from unbroken.evaluation.trained import ModelLoader
from unbroken.monitoring.events import EventSink, Info, Warned
from unbroken.monitoring.progress_bar import progress_bar
from unbroken.recipes.prompts import check_prompts, preview_method
from unbroken.recipes.recipe import NoImagesError, require_sample
from unbroken.recipes.setup import Setup
from unbroken.run.run import RunReader
from unbroken.samples import Images, Samples
from unbroken.samples.returned import Captioned, are_images, as_samples, encodable
from unbroken.settings import limits
from unbroken.wording import counted, did_you_mean

T = TypeVar("T")

_DEFAULT_COUNT = 100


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

    def __iter__(self) -> Iterator[Samples]:
        form = None
        for positions in _each_batch(self.count, self.setup.settings.sample_batch_size):
            batch = as_samples(self._draw(positions), len(positions), self.method)
            if form not in (None, batch.form):
                raise InputError(f"{self.method}() returned {form}, and then {batch.form}.")
            form = batch.form
            captions = batch.captions or encodable(_cycle(self.prompts, positions))
            yield replace(batch, labels=self._labels(positions), captions=captions)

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
    # A trial draws fewer than a real preview, and must still find that a real one is too large.
    full_count = max(count, settings.preview_count)
    limits.SHOWN_SAMPLES.check(full_count, "preview_count")
    batches = iter(Sampler(setup, model, count, settings.val_seed, (), prompts, method))
    if isinstance(first := next(batches), Images):
        first.check_room(full_count, ".png", "preview_count")
    samples = Samples.join(itertools.chain([first], batches))
    # A run tries a preview at its start, which is the first chance to see what `sample` returns.
    if settings.eval_features and method == "sample" and not isinstance(samples, Images):
        raise _cannot_score(samples)
    return samples


def batch_ranges(count: int, size: int) -> list[range]:
    return list(_each_batch(count, size))


def _each_batch(count: int, size: int) -> Iterator[range]:
    return (range(start, min(start + size, count)) for start in range(0, count, size))


def _cycle(values: Sequence[T], positions: range) -> list[T]:
    return [values[position % len(values)] for position in positions] if values else []


def _cannot_score(samples: Samples) -> NoImagesError:
    return NoImagesError(
        f"Sample scores (eval_features) compare images, but sample() returns {samples.noun}. "
        "Compute a score of your own in metrics()."
    )


def sample_to(
    run: RunReader,
    out: str | None,
    changes: Mapping[str, Any],
    *,
    count: int | None,
    weights: str | None,
    step: int | str,
    seed: int,
    labels: str | Sequence[int | str] | None,
    prompts: Sequence[str],
    report: EventSink,
) -> Samples | None:
    """`unbroken sample`. Without `out`, it returns the samples. The run may be live."""
    subject = "The number of prompts" if prompts and not count else "--count"
    count = count or len(prompts) or _DEFAULT_COUNT
    if out is None:
        limits.SHOWN_SAMPLES.check(count, subject)
    write = None if out is None else sample_writer(out, count, subject)
    loader = ModelLoader(run, changes)
    check_prompts(loader.recipe_type, "sample", bool(prompts), "--prompt or --prompts")
    if "preview_prompts" in changes.keys() - loader.recipe_type.Options.model_fields.keys():
        raise InputError("preview_prompts is for training. Here, give --prompt or --prompts.")
    if count < len(prompts):
        report(Warned(f"With --count {count}, not all of the {len(prompts):,} prompts are used."))
    weights = weights or loader.default_weights(report)
    checkpoint = loader.read_checkpoint(step, [weights], report)
    with loader.build(checkpoint, weights, local_device(), report) as setup:
        del checkpoint  # the model has its own copy
        require_sample(setup.recipe)
        classes = () if labels is None else _classes(labels, setup)
        sampler = Sampler(setup, setup.model.eval(), count, seed, classes, prompts)
        if write is None:
            return Samples.join(_with_progress(sampler, report))
        where = write(_with_progress(sampler, report))
    source = f"the {weights} weights of step {setup.recipe.step}"
    report(Info(f"Wrote {counted(count, 'sample')} from {source} to {where}"))
    return None


def _with_progress(sampler: Sampler, report: EventSink) -> Iterator[Samples]:
    were_finite = True
    with progress_bar("Drawing samples", sampler.count) as advance:
        for batch in sampler:
            yield batch
            advance(len(batch.items))
            were_finite &= batch.were_finite
    if not were_finite and isinstance(batch, Images):
        report(Warned("Some pixels were not finite, and are black or white. Is guidance too high?"))
    elif not were_finite:
        report(Warned("Some of the audio was not finite, and is silent or clipped there."))


def _classes(labels: str | Sequence[int | str], setup: Setup) -> list[int]:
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
