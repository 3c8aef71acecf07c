"""Opening a run to read it, and writing what comes of that."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from unbroken.errors import InputError
from unbroken.events import Report, Warned
from unbroken.recipes.recipe import Recipe
from unbroken.rundir.attempts import last_attempt
from unbroken.rundir.directory import RunRecord, require_fit_for_output
from unbroken.settings.config import Config, resolve
from unbroken.storage import Location, open_folder, open_parent
from unbroken.storage.folder import Content, Folder

if TYPE_CHECKING:
    from unbroken.training.state import Data


@dataclass(frozen=True)
class StoredRun:
    folder: Folder
    recipe_type: type[Recipe]
    config: Config

    @classmethod
    def open(cls, location: Location, free_changes: Mapping[str, Any]) -> Self:
        folder = open_folder(location)
        record = RunRecord.require(folder)
        recipe_type = record.find_recipe(folder)[0].load()
        config = resolve(recipe_type.Options, {}, record.settings)
        return cls(folder, recipe_type, config).changed(free_changes)

    def changed(self, free_changes: Mapping[str, Any]) -> Self:
        config = resolve(self.recipe_type.Options, self.config.values(), free_changes)
        for change in config.changes_from(self.config.values()):
            if not config.is_free(change.key) and change.key != "data":  # it may have moved
                raise InputError(f"{change.key} shaped the training, so it cannot change now.")
        return replace(self, config=config)

    def check_data(self, data: "Data", report: Report) -> None:
        here = {"train_size": data.order.size, "fingerprints": data.fingerprints}
        trained_on = last_attempt(self.folder)
        if any(trained_on.get(key, value) != value for key, value in here.items()):
            report(Warned("This is not the data that the run was trained on. Classes may differ."))


def write_output(location: Location, content: Content) -> str:
    """Returns where it went."""
    folder, name = open_parent(location)
    require_fit_for_output(folder, name)
    try:
        folder.write(name, content)
    except OSError as error:
        raise InputError(f"Cannot write {folder.show(name)}: {error.strerror or error}.") from None
    return folder.show(name)
