"""The `sandyard` command: one module for each subcommand, which parses, calls the library and renders.

Only the chosen subcommand is loaded, so that none slows the start of another.
"""

import gc as collector
import importlib
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from sandyard import __version__
from sandyard.cli.messages import show_warning
from sandyard.cli.streams import fill_closed_streams

__all__ = ["main"]

# Each is a module with a function of the same name, and with a `Parser` if it reads its arguments in its own way.
# One that has subcommands of its own has an `app` instead.
_SANDBOX_COMMANDS = ("run", "batch", "doctor", "init", "create", "exec", "shell", "cp", "ls", "rm", "gc", "log")
_SUBCOMMANDS = (*_SANDBOX_COMMANDS, "agent", "chat", "acp", "mcp", "conversations")

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(context: typer.Context, asked: bool) -> None:
    if asked and not context.resilient_parsing:  # which is how a half-typed line is read for completion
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
    chosen = [name for name in sys.argv[1:2] if name in _SUBCOMMANDS]
    if set(chosen) <= set(_SANDBOX_COMMANDS):  # Looking for them reads the metadata of every installed package.
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    with _never_collected():
        for name in chosen or _SUBCOMMANDS:
            module = importlib.import_module(f"{__name__}.{name}")
            if hasattr(module, "app"):
                app.add_typer(module.app, name=name)
            else:
                app.command(cls=getattr(module, "Parser", None))(getattr(module, name))
    app(prog_name="sandyard")


@contextmanager
def _never_collected() -> Iterator[None]:
    """Modules live until the exit, and searching them for garbage would take a tenth of a short run."""
    collector.disable()
    yield
    collector.freeze()
    collector.enable()
