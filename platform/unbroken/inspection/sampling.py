"""`unbroken sample`: images from a run's weights. It only reads the run, so that may be live."""

from functools import partial

import torch

from unbroken.checkpointing.plain_names import load_plain_state_dict
from unbroken.checkpointing.shelf import Shelf
from unbroken.errors import InputError
from unbroken.events import Report, Said, Warned
from unbroken.images import Samples
from unbroken.inspection.stored_run import StoredRun, write_output
from unbroken.recipes.recipe import instantiate, overrides, restore
from unbroken.schedules import ema_name, ema_profiles
from unbroken.settings.config import Config
from unbroken.storage import Location, open_parent
from unbroken.training.arithmetic import arithmetic, local_device
from unbroken.training.previews import draw
from unbroken.training.state import Data, build_model, load_part, weights_part

_FORMATS = {"png": Samples.png, "npz": Samples.npz}


def sample_to_file(
    run: Location,
    out: Location,
    changes: dict[str, object],
    *,
    count: int,
    weights: str | None,
    step: str,
    seed: int,
    report: Report,
) -> None:
    name = open_parent(out)[1]
    encode = _FORMATS.get(name.rpartition(".")[2].lower())
    if encode is None:
        raise InputError(f"--out must end in .png (a grid) or .npz (arrays), not {name!r}.")
    stored = StoredRun.open(run, changes)
    folder, recipe_type, config = stored.folder, stored.recipe_type, stored.config
    weights = _choose_weights(config, weights, report)
    checkpoint = Shelf(folder).choose(step, report, {weights_part(weights), "recipe"})

    device = local_device()
    with arithmetic(config.settings, device), torch.no_grad():
        recipe = instantiate(recipe_type, config, device)
        if not overrides(recipe, "sample"):
            raise InputError(f"The recipe {recipe_type.__name__} has no sample() method.")
        Data(recipe)  # a recipe may size its model by its data
        model = build_model(recipe)
        load_part(checkpoint.parts, weights_part(weights), partial(load_plain_state_dict, model))
        restore(recipe, checkpoint.manifest.step, checkpoint.parts["recipe"])
        samples = draw(recipe, model.eval(), count, seed)
    where = write_output(out, encode(samples))
    source = f"the {weights} weights of step {recipe.step}"
    report(Said(f"Wrote {count} samples from {source} to {where}"))


def _choose_weights(config: Config, wanted: str | None, report: Report) -> str:
    names = [*map(ema_name, range(len(ema_profiles(config.settings)))), "raw"]
    if wanted is None and names == ["raw"]:
        report(Warned("The run keeps no EMA, so the raw weights are used."))
    if wanted is not None and wanted not in names:
        raise InputError(f"The run has no {wanted!r} weights. It has {', '.join(names)}.")
    return wanted or names[0]
