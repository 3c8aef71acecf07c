"""`unbroken export` as a function. Its keyword arguments are the command's flags."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unbroken.checkpointing.weight_sets import weights_name
from unbroken.errors import InputError
from unbroken.evaluation.trained import ModelLoader
from unbroken.interop.export import export as export_weights
from unbroken.interop.export import trainable_names_of
from unbroken.interop.pretrained import export_pretrained
from unbroken.launch.display import Display
from unbroken.monitoring.events import ignore
from unbroken.recipes.importer import own_imports
from unbroken.recipes.recipe import Recipe
from unbroken.recipes.reference import find_recipe
from unbroken.run.choosing_code import recipe_to_read
from unbroken.run.winner import open_best
from unbroken.storage.location import LocationLike


@own_imports()
def export(
    source: LocationLike,
    out: LocationLike,
    settings: Mapping[str, Any] | None = None,
    *,
    weights: LocationLike | None = None,
    step: int | str | None = None,
    layout: str | None = None,
    overwrite: bool = False,
    recipe: str | Path | type[Recipe] | None = None,
    new_code: bool = False,
    key: str | None = None,
    prefix: str | None = None,
) -> None:
    """Write the weights of a run, or of another trainer's checkpoint, to `out`.

    A sweep's folder stands for its best result. `weights` is as for `load_model`.
    `recipe` is for a class that the run cannot find itself, such as one from a notebook's cell.
    """
    which = None if step is None else str(step)
    name = weights_name(weights) if weights else None
    common: dict[str, Any] = {"weights": name, "step": which, "overwrite": overwrite}
    if layout == "pretrained":
        if key or prefix:
            raise InputError("--layout pretrained takes a run's model whole: no --key or --prefix.")
        export_pretrained(
            source, out, Display(), changes=settings, recipe=recipe, new_code=new_code, **common
        )
        return
    if recipe is None and {*(settings or ())} - {"data"}:
        raise InputError("Settings need a recipe, or the layout `pretrained`.")
    trainable = None if recipe is None else trainable_names_of(find_recipe(recipe), settings or {})

    def open_loader() -> ModelLoader:
        (run, _), report = open_best(source, ignore), Display()
        return ModelLoader(run, recipe_to_read(run, recipe, new_code, report), settings or {})

    common |= {"layout": layout, "trainable": trainable, "key": key, "prefix": prefix}
    export_weights(source, out, Display(), open_loader=open_loader, **common)
