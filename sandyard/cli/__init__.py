"""Implements the `sandyard` command.

Each subcommand has its own module, which parses the arguments, calls the library and prints the result. Only the chosen
subcommand is imported, so that the others do not slow down its start.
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

# Each subcommand is a module that defines a function of the same name, and a `Parser` class if it needs custom argument
# parsing.
# A subcommand that has its own subcommands defines a Typer `app` instead.
_SANDBOX_COMMANDS = (
    *("run", "batch", "report", "build", "cache", "doctor", "init"),
    *("create", "exec", "shell", "cp", "diff", "snapshot", "ls", "rm", "gc", "log"),
)
_SUBCOMMANDS = (*_SANDBOX_COMMANDS, "agent", "chat", "acp", "mcp", "conversations")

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


def main() -> None:
    """Run the command line and exit."""
    fill_closed_streams()
    warnings.showwarning = show_warning
    chosen = [name for name in sys.argv[1:2] if name in _SUBCOMMANDS]
    # Skip pydantic's search for plugins, which reads the metadata of every installed package.
    if set(chosen) <= set(_SANDBOX_COMMANDS):
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    with _without_garbage_collection():
        for name in chosen or _SUBCOMMANDS:
            module = importlib.import_module(f"{__name__}.{name}")
            if hasattr(module, "app"):
                app.add_typer(module.app, name=name)
            else:
                app.command(cls=getattr(module, "Parser", None))(getattr(module, name))
    app(prog_name="sandyard")


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause garbage collection during the block, and exclude the objects that exist by then from later collections.

    Imported modules live until the process exits, and scanning them would take a tenth of a short run's time.
    """
    collector.disable()
    yield
    collector.freeze()
    collector.enable()
