"""Reading a search space from a YAML file, a Python file or a mapping. This imports no Ray."""

import importlib.util
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError

from unbroken.errors import InputError
from unbroken.launch.options import Hardware, parse_duration
from unbroken.settings import limits
from unbroken.settings.bounds import check_extent
from unbroken.settings.text import read_mapping
from unbroken.storage.location import Location, is_uri, local_path
from unbroken.wording import did_you_mean, shortened

_SUFFIXES = (".yaml", ".yml", ".py")


class Asha(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    grace_steps: PositiveInt | None = None  # the first rung
    reduction_factor: int = Field(3, ge=2)


class Pbt(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    interval_steps: PositiveInt | None = None
    fraction: float = Field(
        default=0.25, gt=0, le=0.5
    )  # of the population, that each round replaces


def _as_groups(value: Any) -> Any:
    is_one_group = isinstance(value, list | tuple) and value and isinstance(value[0], str)
    return [value] if is_one_group else value or []


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, int | Path) else value


def _true_means_defaults(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value


class Space(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    recipe: Any
    space: dict[str, Any]
    settings: Annotated[dict[str, Any], BeforeValidator(lambda value: value or {})] = {}

    metric: str = "val_loss_ema"
    mode: Literal["min", "max"] = "min"  # only a stored sweep may leave an unclear one to this
    search: Literal["grid", "random", "optuna", "pbt"] = "grid"
    paired: Annotated[list[list[str]], BeforeValidator(_as_groups)] = []
    replicates: PositiveInt | None = None
    samples: PositiveInt | None = None
    ema_samples: Annotated[int, Field(gt=0, le=64)] | None = None
    search_seed: int = Field(0, ge=0, lt=2**31)
    asha: Annotated[Asha | None, BeforeValidator(_true_means_defaults)] = None
    search_lag: PositiveInt | None = None
    pbt: Annotated[Pbt | None, BeforeValidator(_true_means_defaults)] = None

    init_from: Annotated[str | None, BeforeValidator(_as_text)] = None
    init_step: int | str | None = None
    init_weights: str | None = None
    init_ema: str | None = None
    init_partial: bool = False
    keep_progress: bool = False
    init_key: str | None = None
    init_prefix: str | None = None

    workers: PositiveInt = 1
    gpus_per_worker: float | None = None
    cpus_per_worker: float | None = None
    accelerator_type: str | None = None
    concurrency: PositiveInt | None = None
    time_budget: Annotated[float | None, BeforeValidator(parse_duration)] = None

    # Where the space came from. These are not keys of its file.
    name: str = "sweep"
    folder: str | None = None

    @property
    def hardware(self) -> Hardware:
        return Hardware(self.gpus_per_worker, self.cpus_per_worker, self.accelerator_type)


_KEYS = [key for key in Space.model_fields if key not in ("name", "folder")]


def read_space(source: str | Path | Mapping[str, Any], flags: Mapping[str, Any] = {}) -> Space:
    """Flags that are not None override the source."""
    if isinstance(source, Mapping):
        return _validate({**source}, flags, "The space", {})
    location = _locate(str(source))
    parsed = Location.parse(location)
    path = Path(parsed.address if parsed.is_uri else location)
    values = _run_python(path) if path.suffix == ".py" else read_mapping(location)
    folder = None if parsed.is_uri else path.parent
    recipe = values.get("recipe")
    if folder and isinstance(recipe, str) and (folder / recipe.partition(":")[0]).is_file():
        values["recipe"] = str(folder / recipe)  # this wins over the working directory
    is_users_python = path.suffix == ".py" and folder != _built_in_folder()
    origin = {"name": path.stem, "folder": str(folder) if is_users_python else None}
    return _validate(values, flags, str(source), origin)


def built_in_spaces() -> dict[str, Path]:
    files = (file for file in sorted(_built_in_folder().iterdir()) if file.suffix in _SUFFIXES)
    return {file.stem: file for file in files if not file.name.startswith("_")}


def _built_in_folder() -> Path:
    spec = importlib.util.find_spec("tune_spaces")
    return Path(spec.origin).parent if spec and spec.origin else Path(__file__).parent / "none"


def _locate(source: str) -> str:
    if is_uri(source):
        return source
    path = Path(local_path(source))
    if path.is_file():
        return str(path)
    if path.suffix:
        raise InputError(f"There is no file {path}.")
    for suffix in _SUFFIXES:
        if (built_in := _built_in_folder() / f"{source}{suffix}").is_file():
            return str(built_in)
    raise InputError(
        f"There is no space {source!r}.{did_you_mean(source, built_in_spaces())} "
        f"Give one of {', '.join(built_in_spaces())}, or a .yaml or .py file."
    )


def _run_python(path: Path) -> dict[str, Any]:
    """The file's variables are the keys. A variable that is nearly a key counts as a typo."""
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    variables = runpy.run_path(str(path), run_name="_unbroken_space")
    values = {key: variables[key] for key in _KEYS if key in variables}
    for name, value in variables.items():
        is_plain = isinstance(value, str | int | float | dict)
        hint = did_you_mean(name, set(_KEYS) - values.keys(), likeness=0.85)
        if hint and is_plain and name.islower() and name not in _KEYS:
            raise InputError(f"{path} sets {name}, which is not a key of a space.{hint}")
    recipe = values.get("recipe")
    if getattr(recipe, "__module__", None) == "_unbroken_space":
        values["recipe"] = f"{path}:{getattr(recipe, '__name__', '')}"
    return values


def _validate(
    values: dict[str, Any], flags: Mapping[str, Any], source: str, origin: dict[str, Any]
) -> Space:
    for key in values:
        if key not in _KEYS:
            hint = did_you_mean(key, _KEYS, likeness=0.7) or " Settings go under `settings:`."
            raise InputError(f"{source} has an unknown key {shortened(key)!r}.{hint}")
    given = {key: value for key, value in flags.items() if value is not None}
    values = {key: value for key, value in values.items() if (key, value) != ("recipe", None)}
    check_extent(values | given)
    try:
        space = Space.model_validate(values | given | origin)
    except ValidationError as error:
        raise _describe(error, source) from None
    limits.WORKERS.check(space.workers, "workers")
    limits.THREADS.check(space.cpus_per_worker or 0, "cpus_per_worker")
    factor = space.asha and space.asha.reduction_factor
    counts = {
        "samples": space.samples,
        "replicates": space.replicates,
        "concurrency": space.concurrency,
        "reduction_factor": factor,
    }
    for key, count in counts.items():
        limits.SWEEP_COUNT.check(count or 0, key)
    for key, search in (("pbt", "pbt"), ("search_lag", "optuna")):
        if getattr(space, key) and space.search != search:
            raise InputError(f"{source} has `{key}:`, which needs `search: {search}`.")
    for key in ("asha", "replicates"):
        if getattr(space, key) and space.search == "pbt":
            raise InputError(f"`search: pbt` does not go with `{key}:`.")
    return space


def _describe(error: ValidationError, source: str) -> InputError:
    problem = error.errors()[0]
    key = shortened(".".join(map(str, problem["loc"])))
    if problem["type"] == "missing":
        return InputError(f"{source} needs `{key}:`.")
    if problem["type"] == "extra_forbidden":
        hint = did_you_mean(str(problem["loc"][-1]), [*Asha.model_fields, *Pbt.model_fields])
        return InputError(f"{source} has an unknown key {key!r}.{hint}")
    return InputError(f"{source}: {key} {problem['msg'].removeprefix('Input ').lower()}.")
