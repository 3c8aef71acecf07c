"""`unbroken sample`: images from a run's weights. It only reads the run, so that may be live."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

from unbroken.errors import InputError, did_you_mean
from unbroken.events import Report, Said, Warned
from unbroken.images import Samples, as_png
from unbroken.inspection.stored_run import StoredRun, write_output
from unbroken.inspection.trained import default_weights, rebuild
from unbroken.progress_bar import progress_bar
from unbroken.recipes.recipe import Recipe, require_sample
from unbroken.storage import open_folder
from unbroken.storage.folder import Folder
from unbroken.training.arithmetic import arithmetic, local_device
from unbroken.training.drawing import Drawing

_FORMATS = {".png": Samples.png, ".npz": Samples.npz}


def sample_to(
    location: str,
    out: str,
    changes: Mapping[str, Any],
    *,
    count: int,
    weights: str | None,
    step: str,
    seed: int,
    labels: str | None,
    report: Report,
) -> None:
    write = _writer(out)
    run, device = StoredRun.open(location, changes), local_device()
    weights = weights or default_weights(run.config.settings, report)
    with arithmetic(run.config.settings, device):
        trained, data = rebuild(run, step, weights, device, report)
        require_sample(trained.recipe)
        classes = () if labels is None else _classes(labels, trained.recipe, data.train.dataset)
        drawing = Drawing(trained.recipe, trained.model, count, seed, classes)
        where = write(_tracked(drawing, report))
    source = f"the {weights} weights of step {trained.step}"
    report(Said(f"Wrote {count} samples from {source} to {where}"))


def _tracked(drawing: Drawing, report: Report) -> Iterator[Samples]:
    were_finite = True
    with progress_bar("Drawing samples", drawing.count) as advance:
        for batch in drawing:
            yield batch
            advance(len(batch.images))
            were_finite &= batch.were_finite
    if not were_finite:
        report(Warned("Some pixels were not finite, and are black or white. Is guidance too high?"))


def _writer(out: str) -> Callable[[Iterable[Samples]], str]:
    """Refuses a bad --out before anything is drawn."""
    path = out.partition("?")[0]
    ending = "" if path.endswith("/") else PurePosixPath(path).suffix.lower()
    if ending in _FORMATS:
        return lambda batches: write_output(out, _FORMATS[ending](Samples.join(batches)))
    if ending:
        raise InputError(
            f"--out must end in .png (a grid), .npz (arrays) or / (a folder), not in {ending!r}."
        )
    folder = open_folder(out)
    try:
        found = [name for name in folder.list() if not name.startswith(".")]
    except OSError as error:
        raise InputError(f"Cannot use {folder} as a folder: {error.strerror or error}.") from None
    if found:
        raise InputError(f"{folder} is not empty, and samples would mix with what is there.")
    return lambda batches: _write_folder(folder, batches)


def _write_folder(folder: Folder, batches: Iterable[Samples]) -> str:
    """Flat, as scoring tools want it, and with the labels where `data=` finds them."""
    names: list[str] = []
    labels: list[int] = []
    for batch in batches:
        for image in batch.images:
            names.append(f"{len(names):06d}.png")
            write_output(folder.child(names[-1]).location, as_png(image))
        labels += [] if batch.labels is None else batch.labels.tolist()
    if labels:
        listing = json.dumps({"labels": list(zip(names, labels, strict=True))})
        write_output(folder.child("dataset.json").location, listing.encode())
    return folder.show()


def _classes(labels: str, recipe: Recipe, dataset: Any) -> list[int]:
    """By name, where the data set has `classes`, or else by number."""
    if not recipe.num_classes:
        raise InputError("The model is not conditional, so it takes no --labels.")
    names = list(map(str, getattr(dataset, "classes", ())))[: recipe.num_classes]
    known = {str(i): i for i in range(recipe.num_classes)} | {n: i for i, n in enumerate(names)}
    words = [labels] if labels in known else [w.strip() for w in labels.strip("[]").split(",")]
    for word in words:
        if word not in known:
            hint = "" if word.isdecimal() else did_you_mean(word, names)
            raise InputError(
                f"There is no class {word!r}.{hint} Give names or numbers from 0 to "
                f"{recipe.num_classes - 1}, as in --labels 0,1."
            )
    return [known[word] for word in words]
