"""Arguments and flags that several commands share."""

from typing import Annotated, Any

import typer


def option(metavar: str, meaning: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=meaning, **limits)


def assignments(meaning: str) -> Any:
    return typer.Argument(metavar="KEY=VALUE", help=meaning, show_default=False)


Run = Annotated[str, typer.Argument(metavar="RUN", help="The run's directory or URI.")]
Step = Annotated[str, option("STEP", "The checkpoint: last, best or a step.", "--step")]
Weights = Annotated[str | None, option("NAME", "raw, ema (the default), ema2, ...")]
Settings = Annotated[
    list[str] | None,
    assignments("Settings, such as lr=3e-4, betas=[0.9,0.99] or max_grad_norm=null."),
]
RunDir = Annotated[
    str | None, option("DIR_OR_URI", "A path, s3://... or gs://... By default a new one in runs/.")
]
Workers = Annotated[
    str | None,
    option("N|MIN:MAX", "Ray workers; a range is elastic. By default one per microbatch."),
]
Local = Annotated[bool, typer.Option("--local", help="Run in this process, without Ray.")]
StopAt = Annotated[int | None, option("STEP", "Save and stop here. No schedule changes.")]
StopAfter = Annotated[str | None, option("TIME", "Save and stop after, say, 3h50m.")]
MaxFailures = Annotated[int, option("N", "Restarts allowed after workers die; -1 for no limit.")]
Address = Annotated[
    str | None,
    option(
        "ADDRESS",
        "An existing cluster: auto or HOST:PORT on one of its nodes, http://HOST:8265 from "
        "elsewhere. By default RAY_ADDRESS.",
        "--address",
    ),
]
Gpus = Annotated[float | None, option("N", "0, 1 or a fraction. By default 1 if there are GPUs.")]
Cpus = Annotated[float | None, option("N", "By default the `threads` setting.")]
AcceleratorType = Annotated[str | None, option("NAME", "Use only this kind of GPU, such as A10G.")]
