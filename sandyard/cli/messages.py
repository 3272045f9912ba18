"""Sandyard's own words. Messages go to stderr, which leaves stdout to the command, to results and to listings."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import typer

from sandyard import ConfigError, SandyardError
from sandyard.cli.escapes import plain

_BROKEN_PIPE = 141  # as after SIGPIPE, which Windows lacks


def say(message: str) -> None:
    """Print a message, which may quote a sandbox or a file: none of its escape codes reach the terminal."""
    print(f"sandyard: {plain(message)}", file=sys.stderr)


def show(lines: Iterable[str]) -> None:
    """Print a listing on stdout, with no escape code. A failure to write is raised here, and not at exit."""
    for line in lines:
        sys.stdout.buffer.write(f"{plain(line)}\n".encode(sys.stdout.encoding, "backslashreplace"))
    sys.stdout.buffer.flush()


def show_warning(message: Warning | str, *_origin: object, **_details: object) -> None:
    """Stand in for `warnings.showwarning`, without the file name and source line."""
    say(f"warning: {message}")


@contextmanager
def reporting_failures(*, exit_code: int = 1, usage_exit_code: int = 2) -> Iterator[None]:
    """Turn each expected failure into a message and an exit code. Only a bug gives a traceback."""
    try:
        yield
    except BrokenPipeError:
        # The reader has what it wanted, as with `| head`.
        _discard_further_output()
        raise typer.Exit(_BROKEN_PIPE) from None
    except SandyardError as error:
        say(str(error))
        raise typer.Exit(usage_exit_code if isinstance(error, ConfigError) else exit_code) from None
    except OSError as error:
        say(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error))
        _discard_further_output()
        raise typer.Exit(exit_code) from None


def _discard_further_output() -> None:
    """Python flushes both streams at exit, and a write that has failed once would fail again there, noisily."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(nowhere, descriptor)
