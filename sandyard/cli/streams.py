"""Joins this process's standard streams to a command in a sandbox."""

import asyncio
import os
import select
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Self, TextIO

from sandyard import Chunk
from sandyard.cli.escapes import EscapeFilter

_READ_SIZE = 256 * 1024


def fill_closed_streams() -> None:
    """Treat a standard stream that the caller closed (`>&-`) as /dev/null."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115


@contextmanager
def reserved_stdout() -> Iterator[TextIO]:
    """Yield the real stdout. Until the block ends, prompts and whatever a user's tool prints go to stderr."""
    with open(os.dup(1), "w", encoding=sys.stdout.encoding) as stdout:
        os.dup2(2, 1)
        try:
            yield stdout
        finally:
            sys.stdout.flush()
            os.dup2(stdout.fileno(), 1)


def piped_stdin() -> AsyncIterator[bytes] | None:
    """Return standard input as it arrives, or None for a terminal, whose keystrokes are left for the shell."""
    return None if sys.stdin.isatty() else read_as_it_comes(sys.stdin.fileno())


async def read_as_it_comes(descriptor: int) -> AsyncIterator[bytes]:
    """Yield what arrives until its end. The wait can be cancelled."""
    while True:
        await _until_readable(descriptor)
        if not (data := os.read(descriptor, _READ_SIZE)):
            return
        yield data


async def _until_readable(descriptor: int) -> None:
    # A thread blocked in read() could not be cancelled, and O_NONBLOCK would change the pipe for its other users.
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    try:
        loop.add_reader(descriptor, readable.set)
    except PermissionError:
        return  # epoll refuses what is always readable: regular files and /dev/null.
    try:
        await readable.wait()
    finally:
        loop.remove_reader(descriptor)


class LiveOutput:
    """An `on_output` callback that gives a pipe or a file the exact bytes, and a terminal only what is safe."""

    def __init__(self) -> None:
        self._outlets = {"stdout": Outlet(sys.stdout), "stderr": Outlet(sys.stderr)}
        self._streams_are_joined = os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
        self._line_is_open = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        for outlet in self._outlets.values():
            outlet.finish()

    def __call__(self, chunk: Chunk) -> None:
        self._outlets[chunk.stream].write(chunk)
        if chunk.stream == "stderr" or self._streams_are_joined:
            self._line_is_open = not chunk.data.endswith(b"\n")

    def end_line(self) -> None:
        """Make the next message on stderr start on a line of its own."""
        if self._line_is_open:
            print(file=sys.stderr)
            self._line_is_open = False


class Outlet:
    """One of this process's output streams. If it is a terminal, it gets only what the filter lets through."""

    def __init__(self, stream: TextIO, make_filter: type[EscapeFilter] = EscapeFilter) -> None:
        self._stream = stream
        self._filter = make_filter() if stream.isatty() else None

    def write(self, chunk: Chunk) -> None:
        if self._filter:
            self._send(self._filter.feed(chunk.text).encode(self._stream.encoding, "replace"))
        else:
            self._send(chunk.data)

    def finish(self) -> None:
        if self._filter:
            self._send(self._filter.finish().encode())

    def _send(self, data: bytes) -> None:
        while data:
            select.select([], [self._stream], [])  # Some parents, such as Node, hand down non-blocking pipes.
            data = data[os.write(self._stream.fileno(), data) :]
