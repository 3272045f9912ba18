"""Wraps a connected socket, plain or TLS, as an async byte stream."""

import asyncio
import os
import socket
import ssl
import weakref
from contextlib import suppress

_RECEIVE_SIZE = 256 << 10
_NOT_READY = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class SocketStream:
    """An async stream over a socket, for one reader and one writer at a time."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        self._socket = connected
        self._loop = asyncio.get_running_loop()
        self._writable = asyncio.Event()
        self._arrival: asyncio.Future[None] | None = None  # set while a reader is waiting
        self._received: bytes | None = None
        self._is_watched = self._closed = False
        close_in_forks(connected)

    async def receive(self) -> bytes:
        """Return the next bytes, or `b""` if the connection is closed or broken.

        The socket stays registered with the loop between reads, which saves two system calls per read.
        """
        if isinstance(self._socket, ssl.SSLSocket) and not self._closed and self._socket.pending():
            self._read()
        # Yield to the loop even if the socket is readable, so that one busy stream cannot starve the others.
        if self._received is None and not self._closed:
            if not self._is_watched:
                self._is_watched = True
                self._loop.add_reader(self._socket.fileno(), self._on_readable)
            self._arrival = self._loop.create_future()
            try:
                await self._arrival
            finally:
                self._arrival = None
        data, self._received = self._received, None
        return data or b""

    async def send(self, data: bytes) -> None:
        """Send all of `data`. Raises `OSError` if the connection is closed."""
        rest = memoryview(data)
        while rest:
            if self._closed:
                raise BrokenPipeError
            try:
                rest = rest[self._socket.send(rest) :]
            except _NOT_READY:
                await self._until_writable()

    def send_descriptors(self, descriptors: list[int]) -> None:
        """Send copies of descriptors, with one byte, over a Unix socket. Raises `OSError` instead of waiting."""
        socket.send_fds(self._socket, [b"."], descriptors)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)
        self._writable.set()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _on_readable(self) -> None:
        if self._arrival is None:
            self._is_watched = False
            self._loop.remove_reader(self._socket.fileno())
        elif not self._arrival.done() and self._read():
            self._arrival.set_result(None)

    def _read(self) -> bool:
        """Read without blocking, and return whether there is data or an end of stream for `receive` to return."""
        try:
            if self._received is None:
                self._received = self._socket.recv(_RECEIVE_SIZE)
        except _NOT_READY:
            return False
        except OSError:
            self._received = b""
        return True

    async def _until_writable(self) -> None:
        self._writable.clear()
        self._loop.add_writer(self._socket.fileno(), self._writable.set)
        try:
            await self._writable.wait()
        finally:
            if not self._closed:
                self._loop.remove_writer(self._socket.fileno())


def close_in_forks(opened: socket.socket) -> None:
    """Make forked children close their copy of the socket, so that closing it here really ends the connection."""
    _open_sockets.add(opened)


def _close_inherited_sockets() -> None:
    """Replace each inherited socket with `/dev/null` in a forked child.

    A sandbox exits when the host closes its stream, and a copy held by the child would keep the stream open.
    """
    with open(os.devnull) as nothing:
        for inherited in list(_open_sockets):
            if inherited.fileno() >= 0:
                os.dup2(nothing.fileno(), inherited.fileno(), inheritable=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_sockets)
