"""The root command, which gathers the others."""

from typing import Annotated

import typer

from unbroken import __version__
from unbroken.cli import debugging, exchanging, generating, launching, reporting

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group in (launching, generating, exchanging, reporting, debugging):
    app.add_typer(group.commands)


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

    Exit status: 0 done or stopped as asked, 1 failed or diverged, 2 bad input, 128+N signal N.
    """
