"""With `--address http://...`, the command is sent to that cluster as a Ray job."""

import contextlib
import dataclasses
import io
import re
import shlex
import sys
from pathlib import Path
from typing import Any

import typer

from unbroken.credentials import is_credential
from unbroken.errors import InputError
from unbroken.interop.init_from.lineage import InitOptions, parse_init
from unbroken.launch.leaks import refuse_leaks_in_upload
from unbroken.launch.length import UnreadLengths
from unbroken.launch.on_ray.connection import cluster_address, submit
from unbroken.launch.plan import plan_train
from unbroken.recipes.code import SCRIPT, Code, code_of_script
from unbroken.recipes.reference import RecipeReference, find_recipe
from unbroken.settings.config import Config, overlaid, unambiguous_setting
from unbroken.settings.secret_options import (
    credentials_in,
    refuse_credentials,
    revealed,
    secrets_in,
)
from unbroken.settings.text import parse_assignments, read_mapping, show_value
from unbroken.storage.location import is_uri, local_path

_JOBS_SERVER = ("http://", "https://")
_FLAGS = {"prompt_file": "--prompts", "as_json": "--json"}  # the others have their parameter's name
_PRINTED_JSON = re.compile(r"^\{$.*^\}$", re.MULTILINE | re.DOTALL)


def submit_if_remote(command: str, parameters: dict[str, Any]) -> None:
    """Exits with the job's status, or returns if the command is to run here.

    The user's code is loaded here first, which also finds bad input before anything is sent.
    """
    flags = dict(parameters)
    address = cluster_address(flags.pop("address")) or ""
    is_remote = address.startswith(_JOBS_SERVER)
    if not is_remote or flags.get("local") or (command == "sweep" and flags["dry_run"]):
        return
    if flags["run_dir"] or not flags.get("dry_run"):
        _check_location(flags["run_dir"], "the run directory")
    assignments = list(flags.pop("assignments") or ())
    given, upload = parse_assignments(assignments), _Upload()

    if command in ("train", "check"):
        from_file = read_mapping(flags["config"]) if flags["config"] else {}
        recipe = find_recipe(flags.pop("recipe"), [from_file, given])
        values = overlaid(from_file, given, recipe.load().Options)
        unrecorded = _secrets(
            plan_train(recipe, values, None, None, lengths=UnreadLengths()).config
        )
        if unrecorded.keys() & from_file.keys():  # so the file must not be uploaded
            rest = {key: value for key, value in from_file.items() if key not in given}
            unrecorded, flags["config"] = rest | unrecorded, None
        init_flags = (flags[field.name] for field in dataclasses.fields(InitOptions))
        if command == "train" and parse_init(*init_flags):
            _check_location(flags["init_from"], "--init-from")
        subject, flags["config"] = upload.recipe(recipe), upload.file(flags["config"])
    elif command == "sweep":
        from unbroken.sweeps.planning import plan_sweep
        from unbroken.sweeps.space import read_space

        space = read_space(flags["space"], {"recipe": flags["recipe"]})
        if space.init_from:
            _check_location(space.init_from, "init_from")
        plan = plan_sweep(space, given, lengths=UnreadLengths())
        config = plan.config(plan.trainings[0])
        refuse_credentials(config.values() | {axis.key: axis.values for axis in plan.axes}, {})
        unrecorded = _secrets(config)
        flags["recipe"] = upload.recipe(plan.recipe)
        subject = upload.file(path := flags.pop("space"))
        if space.folder:
            upload.code(code_of_script(Path(local_path(path))), Path(subject).parent)
        texts = {str(file): data.decode(errors="replace") for file, data in upload.files.items()}
        refuse_leaks_in_upload(config, texts)
    else:
        subject = flags.pop("run_dir")
        if flags.get("new_code"):
            raise InputError(
                "`resume` sends no files to the cluster. Repeat the `train` command instead: "
                f"unbroken train FILE --run-dir {shlex.quote(subject)} --new-code --address ..."
            )
        unrecorded = _maybe_secrets(given)

    words, hidden = _arguments(assignments, unrecorded, flags)
    raise typer.Exit(submit(address, [command, subject, *words], upload.files, hidden))


def submit_reader_if_remote(context: typer.Context) -> None:
    """The same for `sample` and `eval`, which take RAY_ADDRESS only if they are asked for Ray."""
    flags = dict(context.params)
    address = cluster_address(flags["address"]) or ""
    asks_for_ray = any(
        map(flags.get, ("address", "workers", "cpus_per_worker", "accelerator_type"))
    )
    if not (asks_for_ray and address.startswith(_JOBS_SERVER)):
        return
    if flags["new_code"]:
        raise InputError(
            f"`{context.info_name}` sends no code to the cluster, and uses the run's own copy. For "
            "--new-code, run it on a node of the cluster, with --address auto."
        )
    _check_location(run := flags.pop("run"), "the run directory")
    if "out" in flags:
        _check_location(flags["out"], "--out")
    for name in ("weights", "features", "reference"):
        for each in str(flags.get(name) or "").split(","):
            if is_uri(each) or (Path(each).suffix and Path(local_path(each)).exists()):
                _check_location(each, f"--{name}")
    upload, assignments = _Upload(), list(flags.pop("assignments") or ())
    flags |= {"address": "auto", "prompt_file": upload.file(flags.get("prompt_file"))}
    words, hidden = _arguments(assignments, _maybe_secrets(parse_assignments(assignments)), flags)
    log = _Echo()  # a job has one stream, and --json must print nothing else
    with contextlib.redirect_stdout(log if flags.get("as_json") else sys.stdout):
        status = submit(address, [str(context.info_name), run, *words], upload.files, hidden)
    if printed := _PRINTED_JSON.search(text := log.getvalue(), max(text.rfind("\n{\n"), 0)):
        print(printed[0])
    raise typer.Exit(status)


class _Echo(io.StringIO):
    def write(self, text: str) -> int:
        print(text, end="", file=sys.stderr, flush=True)
        return super().write(text)


def _arguments(
    assignments: list[str], unrecorded: dict[str, Any], flags: dict[str, Any]
) -> tuple[list[str], list[str]]:
    """Those for the job's command, and those that Ray must not write down."""
    words = [each for each in assignments if each.partition("=")[0].strip() not in unrecorded]
    for name, given in flags.items():
        flag = _FLAGS.get(name, f"--{name.replace('_', '-')}")
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is True:
                words.append(flag)
            elif value is not None and value is not False:
                words.append(f"{flag}={value}")
    return words, [f"{key}={show_value(value)}" for key, value in unrecorded.items()]


def _maybe_secrets(given: dict[str, Any]) -> dict[str, Any]:
    """The recipe is not at hand, so any of its options may be a secret."""
    return {
        key: value
        for key, value in given.items()
        if not unambiguous_setting(key) or credentials_in(key, value)
    }


def _secrets(config: Config) -> dict[str, Any]:
    """The options that have one, also from this machine's environment."""
    return {key: revealed(value) for key, value in config.values().items() if secrets_in(value)}


class _Upload:
    """The files to upload, each by its path in the job's working directory."""

    def __init__(self) -> None:
        self.files: dict[Path, bytes] = {}

    def file(self, name: Any) -> Any:
        """Add a local file, and return its path in the job. Other names are returned unchanged."""
        if name is None or not (path := Path(local_path(name))).is_file():
            return name
        self.files[_place(path)] = path.read_bytes()
        return str(_place(path))

    def code(self, code: Code, folder: Path) -> None:
        sources = code.sources.items()
        self.files |= {folder / code.place(name): each.text.encode() for name, each in sources}

    def recipe(self, recipe: RecipeReference) -> str:
        if recipe.kind == "name":
            return recipe.target
        script = _place(recipe.file(SCRIPT)) if recipe.kind == "file" else None
        self.code(recipe.code, script.parent if script else Path())
        return f"{script or recipe.target}:{recipe.class_name}"


def _place(path: Path) -> Path:
    if path.is_relative_to(Path.cwd()):
        return path.relative_to(Path.cwd())
    return "elsewhere" / path.relative_to(path.anchor)


def _check_location(location: str | None, what: str) -> None:
    if not location or not (is_uri(location) or location.startswith("/")):
        raise InputError(
            f"On a cluster, {what} must be an absolute path that every node shares, "
            "or s3://... or gs://..."
        )
    if is_credential("", location):
        raise InputError("A job's command is public. Give the cluster its credentials another way.")
