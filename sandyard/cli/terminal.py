"""Lends this process's terminal to a shell in a sandbox."""

import asyncio
import errno
import os
import signal
import sys
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import typer

from sandyard import Process, Result, Sandbox, SandyardError
from sandyard.cli.output import Outlet
from sandyard.cli.screen import ScreenFilter
from sandyard.cli.streams import read_as_it_comes

_ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)


def is_there() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


@contextmanager
def ending_on_hang_up() -> Iterator[None]:
    """A terminal can go away before any use of it. Whatever fails first, that ends this process as SIGHUP would."""
    try:
        yield
    except (OSError, termios.error, SandyardError) as error:
        # For a moment, a terminal that is hanging up refuses output and still passes for a terminal.
        if is_there() and error.args[:1] != (errno.EIO,):
            raise
        with suppress(OSError):
            sys.stderr.close()  # Python would flush a failed message again at exit, and change the exit code.
        raise typer.Exit(128 + signal.SIGHUP) from None


def _size() -> tuple[int, int]:
    """Rows and columns. A terminal whose size was never set reports zeros."""
    columns, rows = os.get_terminal_size(sys.stdout.fileno())
    return rows or 24, columns or 80


async def hand_over_shell(box: Sandbox) -> Result:
    """Pass keys, output and the window's size until the shell ends. However that goes, the terminal is put back.

    Raises `typer.Exit` on a signal that would have ended this process, and when the terminal's input ends.
    """
    variables = {"TERM": kind} if (kind := os.environ.get("TERM")) else None
    process = await box.aspawn('exec "$SHELL"', pty=_size(), env=variables)
    loop = asyncio.get_running_loop()
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGWINCH, *_ENDING_SIGNALS):
        loop.add_signal_handler(number, signals.put_nowait, number)
    signals.put_nowait(signal.SIGWINCH)  # The window may have changed while the process was starting.

    with _raw_screen() as screen:
        jobs = [_show_output(process, screen), _send_keys(process), _obey(signals, process)]
        tasks = [asyncio.create_task(job) for job in jobs]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        first = next(task for task in tasks if task.done())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    # The signal of a hang-up may come after its other signs, and must not cut the clean-up short.
    loop.remove_signal_handler(signal.SIGHUP)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    if ending_signal := first.result():
        raise typer.Exit(128 + ending_signal)
    return await process.await_()


@contextmanager
def _raw_screen() -> Iterator[Outlet]:
    """In raw mode Ctrl-C is a key like any other, so it is the sandbox's terminal that makes a signal of it."""
    screen = Outlet(sys.stdout, ScreenFilter)
    modes = termios.tcgetattr(sys.stdin)
    tty.setraw(sys.stdin, termios.TCSADRAIN)  # which keeps what was typed ahead
    try:
        yield screen
    finally:
        # A terminal that has gone away needs no mending.
        with suppress(OSError):
            screen.finish()
        with suppress(termios.error):
            # Unread input was meant for the sandbox, and must not reach the user's own shell.
            termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, modes)


async def _show_output(process: Process, screen: Outlet) -> None:
    async for chunk in process:
        screen.write(chunk)


async def _send_keys(process: Process) -> int:
    """A raw terminal's input ends only when it hangs up."""
    with suppress(OSError):
        async for keys in read_as_it_comes(sys.stdin.fileno()):
            with suppress(BrokenPipeError):  # The process has ended, and its last output is still to be shown.
                await process.awrite(keys)
    return signal.SIGHUP


async def _obey(signals: asyncio.Queue[int], process: Process) -> int:
    while (number := await signals.get()) == signal.SIGWINCH:
        await process.aresize(*_size())
    return number
