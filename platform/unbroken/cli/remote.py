"""With `--address http://...`, a command is sent to that cluster as a job."""

import os
from pathlib import Path
from typing import Any

import typer

from unbroken.errors import InputError
from unbroken.launching.on_ray.connection import cluster_address
from unbroken.launching.on_ray.shipping import users_modules
from unbroken.launching.on_ray.submission import submit
from unbroken.storage.uris import is_uri, local_path, without_credentials


def submit_if_remote(command: str, parameters: dict[str, Any]) -> None:
    """Exits with the job's status, or returns if the command is to run here."""
    flags = dict(parameters)
    address = cluster_address(flags.pop("address")) or ""
    if (
        flags.get("local")
        or flags.get("dry_run")
        or not address.startswith(("http://", "https://"))
    ):
        return
    subject = flags.pop({"train": "recipe", "resume": "run_dir", "sweep": "space"}[command])
    assignments = list(flags.pop("assignments") or ())
    _check_location(subject if command == "resume" else flags["run_dir"])

    named = [] if command == "resume" else [subject, flags.get("config")]
    shipped = {text: file for text in named if text and (file := _local_file(text))}
    found = _code_folders(command, subject, assignments, flags.get("config"))
    folders = [Path(local_path(folder)) for folder in found if folder]
    files = {*shipped.values(), *(file for folder in folders for file in users_modules(folder))}
    root = Path(os.path.commonpath([*folders, *(file.parent for file in files)] or [Path("/")]))

    def translate(value: Any) -> str:
        if value not in shipped:
            return str(value)
        return str(shipped[value].relative_to(root)) + value.removeprefix(_without_class(value))

    given = {name: v for name, v in flags.items() if v is not None and v is not False}
    options = [f"--{name.replace('_', '-')}={translate(v)}" for name, v in given.items()]
    raise typer.Exit(
        submit(address, [command, translate(subject), *assignments, *options], files, root)
    )


def _check_location(location: str | None) -> None:
    if not location or not (is_uri(location) or location.startswith("/")):
        raise InputError(
            "On a cluster, the run directory must be an absolute path that every node shares, "
            "or s3://... or gs://..."
        )
    if without_credentials(location) != location:
        raise InputError("A job's command is public. Give the cluster its credentials another way.")


def _without_class(text: str) -> str:
    return text.rpartition(":")[0] if ".py:" in text else text


def _local_file(text: str) -> Path | None:
    file = Path(local_path(_without_class(text)))
    return file if file.is_file() else None


def _code_folders(
    command: str, subject: str, assignments: list[str], config: str | None
) -> list[str | None]:
    """Where the user's code is. Loading it here also finds bad input before anything is sent."""
    from unbroken.launching.plan import plan_train
    from unbroken.recipes.reference import find_recipe
    from unbroken.settings.text import parse_assignments, read_mapping

    given = parse_assignments(assignments)
    if command == "resume":
        return []
    if command == "train":
        recipe = find_recipe(subject)
        plan_train(recipe, (read_mapping(config) if config else {}) | given, None, None)
        return [recipe.search_path]
    from unbroken.sweeps.design import design_sweep
    from unbroken.sweeps.space import read_space

    space = read_space(subject)
    return [design_sweep(space, given).recipe.search_path, space.folder]
