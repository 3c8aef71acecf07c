"""The command that hands weights to other tools."""

import typer

commands = typer.Typer()
