"""The `unbroken` command. Each subcommand imports what it needs, so that --help is instant."""

import sys
from typing import Annotated

import typer

from unbroken import __version__
from unbroken.cli.evaluating import commands as evaluating
from unbroken.cli.exporting import commands as exporting
from unbroken.cli.inspecting import commands as inspecting
from unbroken.cli.launching import commands as launching
from unbroken.cli.pruning import commands as pruning
from unbroken.cli.scoring import commands as scoring
from unbroken.errors import UnbrokenError, explain

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group in (launching, evaluating, scoring, exporting, pruning, inspecting):
    app.add_typer(group)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"unbroken {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Train PyTorch models on Ray. Kill a run, resume it on any number of workers, and it ends
    with the same bits.

    The exit status is 0 if the command finished or stopped as asked, 1 if it failed or diverged,
    2 for bad input, and 128+N after signal N.
    """


def main() -> None:
    try:
        app(prog_name="unbroken")
    except UnbrokenError as error:
        text = explain(error)
        print(text if text.startswith("Traceback") else f"Error: {text}", file=sys.stderr)
        sys.exit(error.exit_status)
    except Exception as error:  # noqa: BLE001 (from the user's code; shown without our frames)
        print(explain(error), file=sys.stderr)
        sys.exit(1)
