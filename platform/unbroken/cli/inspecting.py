"""The commands that describe and debug runs and recipes. None of them changes a run."""

import contextlib
from typing import Annotated

import typer

from unbroken.cli import options
from unbroken.cli.options import argument, display, flag, key_values, option, parse_settings
from unbroken.errors import InputError

commands = typer.Typer()


@commands.command()
def status(
    path: Annotated[
        str, argument("PATH", "A run, a sweep, a folder of them, or a checkpoint.")
    ] = "runs",
    as_json: options.Json = False,
) -> None:
    """Show the progress of a run, a sweep or a folder of runs.

    Shows the state (running, stopped, killed, failed, diverged or finished), the step, the best
    score, the checkpoints and the restarts. It changes nothing, and is safe while a run is live.
    The exit status is 0 whatever the state. For a checkpoint, even another trainer's, it names the
    layout, the step and the parts.
    """
    from unbroken.reports.status import print_status

    print_status(path, as_json)


@commands.command()
def report(
    paths: Annotated[
        list[str], argument("PATH", "Runs, sweeps or folders of them: paths or URIs.")
    ],
    out: Annotated[str, option("FILE.html", "Where the page goes.")],
) -> None:
    """Write an HTML report on runs or sweeps.

    The page has curves, previews and settings, and a sweep's leaderboard and heat map. It needs no
    other file and no network. Several runs share their charts.
    """
    from unbroken.reports.page import write_report

    write_report(paths, out)


@commands.command("list")
def list_choices() -> None:
    """List the recipes and search spaces that can be given by name."""
    from unbroken.reports.catalogue import print_choices

    print_choices()


@commands.command()
def settings(
    recipe: Annotated[
        str | None, argument("RECIPE", "Also list this recipe's options and defaults.")
    ] = None,
) -> None:
    """List every setting, with its default and meaning."""
    from unbroken.reports.catalogue import print_settings

    print_settings(recipe)


@commands.command()
def track(
    path: Annotated[str, argument("PATH", "A run, a sweep, or a folder of them.")],
    trackers: Annotated[
        list[str] | None, argument("TRACKER", "wandb or mlflow. By default each run's `trackers`.")
    ] = None,
) -> None:
    """Send stored runs to Weights & Biases or MLflow. Steps that are there are not sent again."""
    from unbroken.reports.track import track

    track(path, trackers or [], display())


@commands.command()
def replay(
    run: options.Run,
    step: Annotated[int, option("N", "The step to show, counted from 1 as in the logs.", "--step")],
    assignments: Annotated[
        list[str] | None,
        key_values("Settings that do not affect training, or data=PATH for a local copy."),
    ] = None,
    anomaly: Annotated[
        bool, flag("--anomaly", "Name the module and line where a NaN or inf begins.")
    ] = False,
    pdb: Annotated[bool, flag("--pdb", "Open pdb in the recipe's loss().")] = False,
    microbatch: Annotated[
        int | None, option("N", "The microbatch in which --pdb stops. By default 0, the first.")
    ] = None,
    profile: Annotated[
        bool, flag("--profile", "Write a torch profiler trace of the step, and show its summary.")
    ] = False,
    out: Annotated[
        str | None, option("FILE", "Where the trace goes. By default step-N.trace.json.")
    ] = None,
    new_code: Annotated[
        bool,
        flag(
            "--new-code/--stored-code",
            "Use the code's files as they are now, and not the copy that trained the step.",
        ),
    ] = False,
) -> None:
    """Run one step of a run again, and inspect it.

    Trains from the nearest earlier checkpoint in this process, however many workers the run had.
    Shows each microbatch's examples and loss, and the largest gradient norms by layer. Exits 1 if
    the results differ from the logged values. The run is only read, and may be live.
    """
    import bdb

    if microbatch is not None and not pdb:
        raise InputError("--microbatch says where --pdb stops. Add --pdb.")
    if out is not None and not profile:
        raise InputError("--out says where --profile writes. Add --profile.")
    if profile and (pdb or anomaly):
        raise InputError("--pdb and --anomaly would distort the times. Give --profile alone.")

    from unbroken.debugging.replay.command import replay
    from unbroken.monitoring.progress_bar import progress_bar

    changes = parse_settings(assignments)
    with contextlib.suppress(bdb.BdbQuit):
        replay(
            run,
            step,
            changes,
            display(),
            anomaly=anomaly,
            debug_microbatch=(microbatch or 0) if pdb else None,
            trace=(out or f"step-{step}.trace.json") if profile else None,
            new_code=new_code,
            track=progress_bar,
        )


@commands.command()
def check(
    context: typer.Context,
    recipe: options.Recipe,
    assignments: options.Settings = None,
    config: options.Config = None,
    steps: Annotated[
        int | None, option("N", "How far to train. By default 6, or past the end of a short epoch.")
    ] = None,
    workers: Annotated[int | None, option("N", "Check on this many Ray workers.", min=1)] = None,
    run_dir: Annotated[
        str | None,
        option("DIR_OR_URI", "A folder that all nodes share, for the check's temporary runs."),
    ] = None,
    address: options.Address = None,
    gpus_per_worker: options.Gpus = None,
    cpus_per_worker: options.Cpus = None,
    accelerator_type: options.AcceleratorType = None,
) -> None:
    """Check that a recipe trains and resumes bit for bit.

    Trains the first steps several times: repeated, resumed, without validation, with loader workers
    and on 3 workers. If any bit differs, exits 1 and names the first step and tensor that differ,
    and the likely cause. Needs no Ray, and leaves no files.

    With --workers, it checks the same on a cluster: it trains on that many Ray workers, kills one,
    and resumes on fewer.
    """
    from unbroken.cli.remote import submit_if_remote
    from unbroken.debugging.check.command import find_faults, ray_options
    from unbroken.launch.options import Hardware

    hardware = Hardware(gpus_per_worker, cpus_per_worker, accelerator_type)
    if on_ray := ray_options(workers, address, hardware, run_dir):
        submit_if_remote("check", context.params)
    settings = parse_settings(assignments)
    if failure := find_faults(recipe, settings, config, steps, display(), on_ray, run_dir):
        print(f"\n{failure}")
        raise typer.Exit(1)


@commands.command()
def diff(
    a: Annotated[str, argument("A", "A run, or one checkpoint's folder.")],
    b: Annotated[str, argument("B", "The one to compare it with.")],
    step: Annotated[
        int | None, option("N", "Compare up to this checkpoint. By default the last.", "--step")
    ] = None,
) -> None:
    """Tell whether two runs have the same bits.

    Compares weights, EMAs, optimizer and recipe state, logged values and previews. Exits 0 if they
    are bit-identical. Otherwise exits 1, with the settings that differ, the first logged step that
    differs, the tensors that differ most, and whatever could not be read. Runs no recipe code.
    """
    from unbroken.debugging.diff.command import diff

    raise typer.Exit(0 if diff(a, b, step, display()) else 1)


@commands.command()
def verify(
    path: Annotated[str, argument("PATH", "A run, a checkpoint, a sweep or a folder of runs.")],
) -> None:
    """Check the checkpoints, snapshots, records and logs for damage.

    Names each damaged or missing file, and then exits 1.
    Changes nothing, so the run may be live.
    """
    from unbroken.debugging.verify import verify

    raise typer.Exit(0 if verify(path, display()) else 1)
