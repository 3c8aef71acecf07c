"""The `prune` command."""

from typing import Annotated

import typer

import unbroken
from unbroken.cli.options import argument, flag

commands = typer.Typer()


@commands.command()
def prune(
    runs: Annotated[list[str], argument("RUN", "Runs or sweeps: directories or URIs.")],
    dry_run: Annotated[bool, flag("--dry-run", "Only say what would be deleted.")] = False,
) -> None:
    """Delete the checkpoints that are not the last, the best or cited by a sweep.

    One that a run once finished with stays too, and so do those that a longer run would need. What
    stays is verified first. Nothing is deleted if any of the runs is live.
    """
    unbroken.prune(*runs, dry_run=dry_run)
