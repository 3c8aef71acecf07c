"""The commands that say what there is, and what it did."""

import typer

commands = typer.Typer()
