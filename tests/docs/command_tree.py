"""The real command line's commands and flags, with nothing run."""

import warnings
from functools import cache
from unittest.mock import patch

import typer

from sandyard import cli
from sandyard.cli.subcommands import app


@cache
def command_tree():
    with patch("sys.argv", ["sandyard"]), patch.object(typer.Typer, "__call__"), warnings.catch_warnings():
        cli.main()
    return typer.main.get_command(app)


def subcommands(command):
    return getattr(command, "commands", {})


def flags(command):
    return {flag for parameter in command.params for flag in parameter.opts if flag.startswith("-")}
