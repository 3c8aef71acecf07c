"""The commands that look for what went wrong."""

import typer

commands = typer.Typer()
