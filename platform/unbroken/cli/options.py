"""Arguments, flags and helpers that several commands share."""

from typing import Annotated, Any

import typer

from unbroken.monitoring.events import EventSink


def option(metavar: str, meaning: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=meaning, **limits)


def flag(name: str, meaning: str) -> Any:
    return typer.Option(name, help=meaning)


def argument(metavar: str, meaning: str) -> Any:
    return typer.Argument(metavar=metavar, help=meaning)


def key_values(meaning: str) -> Any:
    return typer.Argument(metavar="KEY=VALUE", help=meaning, show_default=False)


def parse_settings(assignments: list[str] | None) -> dict[str, Any]:
    from unbroken.launch.on_ray import parcel
    from unbroken.settings.text import parse_assignments

    return parse_assignments([*(assignments or []), *parcel.received()])


def display() -> EventSink:
    from unbroken.launch.display import Display

    return Display()


Run = Annotated[str, argument("RUN", "The run's directory or URI.")]
Trained = Annotated[
    str, argument("RUN", "The directory or URI of a run, or of a sweep for its best.")
]
Recipe = Annotated[
    str, argument("RECIPE", "A name such as edm, or file.py, file.py:Class or module:Class.")
]
Settings = Annotated[
    list[str] | None,
    key_values("Settings, such as lr=3e-4 or betas=[0.9,0.99]. `unbroken settings` lists them."),
]
FreeSettings = Annotated[
    list[str] | None,
    key_values("Settings that do not affect training, such as guidance=2 or sample_batch_size=32."),
]
Config = Annotated[str | None, option("FILE", "A YAML file of settings. KEY=VALUE overrides it.")]
Step = Annotated[
    str | None,
    option(
        "STEP", "last, best or a step. By default last, or for a sweep the step that won.", "--step"
    ),
]
WEIGHTS = (
    "raw, ema, ema2, ..., a post-hoc EMA such as sigma_rel=0.08, or a file. "
    "By default those that won a sweep, or else ema."
)
Weights = Annotated[str | None, option("NAME", WEIGHTS)]
Prefix = Annotated[
    str | None,
    option("OLD[=NEW]", "Take the names that begin with OLD, and remove or replace that."),
]
NewCode = Annotated[
    bool, flag("--new-code", "Use the code's files as they are now, and not the run's own copy.")
]
Json = Annotated[bool, flag("--json", "Print JSON, for scripts.")]
RunDir = Annotated[
    str | None,
    option(
        "DIR_OR_URI", "Where results go: a path, s3:// or gs://. By default a new one in runs/."
    ),
]
Workers = Annotated[
    str | None,
    option("N|MIN:MAX", "How many Ray workers. A range is elastic. By default one per microbatch."),
]
PoolWorkers = Annotated[
    str | None,
    option("N", "Share the work among this many Ray workers. By default this process does it."),
]
PoolAddress = Annotated[
    str | None,
    option(
        "ADDRESS",
        "Work on this Ray cluster, as in `train`. Without --workers, it takes all the room there.",
        "--address",
    ),
]
Local = Annotated[bool, flag("--local", "Run in this process, or in torchrun's, without Ray.")]
Inexact = Annotated[bool, flag("--inexact", "Go on where the run cannot be exact, and say so.")]
StopAt = Annotated[int | None, option("STEP", "Save and stop at this step. No schedule changes.")]
StopAfter = Annotated[str | None, option("TIME", "Save and stop after this long, such as 3h50m.")]
MaxFailures = Annotated[int, option("N", "Restarts allowed after workers die; -1 for no limit.")]
Address = Annotated[
    str | None,
    option(
        "ADDRESS",
        "An existing Ray cluster: auto or HOST:PORT on one of its nodes, or http://HOST:8265 from "
        "elsewhere. By default RAY_ADDRESS, or else a private Ray on this machine.",
        "--address",
    ),
]
Gpus = Annotated[float | None, option("N", "0, 1 or a fraction. By default 1 if there are GPUs.")]
Cpus = Annotated[float | None, option("N", "CPUs to reserve. By default the `threads` setting.")]
AcceleratorType = Annotated[str | None, option("NAME", "Use only this kind of GPU, such as A10G.")]
