"""Builds the parser of the `sandyard` command from its subcommands.

Each subcommand has its own module, which parses the arguments, calls the library and prints the result. Only the chosen
subcommand is imported, so that the others do not slow down its start.
"""

import importlib
import os
import sys
import warnings
from typing import Annotated

import typer

from sandyard import __version__
from sandyard.cli.messages import show_warning
from sandyard.cli.streams import fill_closed_streams

# Each subcommand is a module that defines a function of the same name, and a `Parser` class if it needs custom argument
# parsing.
# A subcommand that has its own subcommands defines a Typer `app` instead.
_SANDBOX_COMMANDS = (
    *("run", "batch", "report", "build", "cache", "doctor", "init"),
    *("create", "exec", "shell", "cp", "diff", "snapshot", "ls", "rm", "gc", "log"),
)
_SUBCOMMANDS = (*_SANDBOX_COMMANDS, "agent", "chat", "acp", "mcp", "conversations", "serve", "keys")

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(context: typer.Context, asked: bool) -> None:
    if asked and not context.resilient_parsing:  # resilient_parsing is set during shell completion
        print(f"sandyard {__version__}")
        raise typer.Exit


@app.callback()
def _sandyard(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Run untrusted code in sandboxes."""


def prepare() -> None:
    """Set up this process, and add to `app` the subcommand that the arguments name, or else all of them."""
    fill_closed_streams()
    warnings.showwarning = show_warning
    chosen = [name for name in sys.argv[1:2] if name in _SUBCOMMANDS]
    # Skip pydantic's search for plugins, which reads the metadata of every installed package.
    if set(chosen) <= set(_SANDBOX_COMMANDS):
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    for name in chosen or _SUBCOMMANDS:
        module = importlib.import_module(f"sandyard.cli.{name}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command(cls=getattr(module, "Parser", None))(getattr(module, name))
