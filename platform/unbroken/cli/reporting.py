"""The commands that say what there is, and what it did."""

from typing import Annotated

import typer

from unbroken.cli.options import option

commands = typer.Typer()


@commands.command()
def status(
    path: Annotated[
        str,
        typer.Argument(metavar="PATH", help="A run, a sweep, a folder of them, or a checkpoint."),
    ] = "runs",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """Say where a run, a sweep or a folder of runs stands.

    Shows the state (running, stopped, killed, failed, diverged or finished), the step, the best
    score, the checkpoints and the restarts. It changes nothing, and is safe while a run is live.
    The exit status is 0 whatever the state. Of a checkpoint, also another trainer's, it names the
    layout, the step and the parts.
    """
    from unbroken.reports.status import print_status

    print_status(path, as_json)


@commands.command()
def report(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="PATH", help="Runs, sweeps or folders of them: paths or URIs."),
    ],
    out: Annotated[str, option("FILE.html", "Where the page goes.")],
) -> None:
    """Write one HTML page on runs or sweeps.

    It has curves, previews and settings, and a sweep's leaderboard and heat map. Several runs
    share their charts. The page needs no other file and no network.
    """
    from unbroken.reports.page import write_report

    write_report(paths, out)


@commands.command("list")
def list_choices() -> None:
    """List the recipes and the search spaces that have a name."""
    from unbroken.reports.catalogue import print_choices

    print_choices()


@commands.command()
def settings(
    recipe: Annotated[
        str | None,
        typer.Argument(
            metavar="RECIPE",
            help="Also show the options and defaults of this name, file.py or module:Class.",
        ),
    ] = None,
) -> None:
    """List every setting, with its default and meaning."""
    from unbroken.reports.catalogue import print_settings

    print_settings(recipe)
