"""The `sandyard` command: one module for each subcommand, which parses, calls the library and renders.

Every subcommand's module is loaded on every start, so each imports what is slow (rich) only once it is chosen.
"""

import warnings
from typing import Annotated

import typer

from sandyard import __version__
from sandyard.cli import batch, doctor, run
from sandyard.cli.messages import show_warning
from sandyard.cli.streams import fill_closed_streams

__all__ = ["main"]

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command(cls=run.RunCommand)(run.run)
app.command()(batch.batch)
app.command()(doctor.doctor)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"sandyard {__version__}")
        raise typer.Exit


@app.callback()
def _sandyard(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Run untrusted code in sandboxes."""


def main() -> None:
    """Run the command line and exit."""
    fill_closed_streams()
    warnings.showwarning = show_warning
    app(prog_name="sandyard")
