"""A connected socket, plain or TLS, as an async byte stream."""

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
    """For one reader and one writer at a time. A broken connection reads as its end."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        self._socket = connected
        self._loop = asyncio.get_running_loop()
        self._readable, self._writable = asyncio.Event(), asyncio.Event()
        self._is_watched = self._has_reader = False
        self._closed = False
        keep_from_forks(connected)

    async def receive(self) -> bytes:
        while not self._closed:
            # Always passing through the loop keeps one busy stream from starving the rest.
            if not (isinstance(self._socket, ssl.SSLSocket) and self._socket.pending()):
                await self._until_readable()
            try:
                return self._socket.recv(_RECEIVE_SIZE)
            except _NOT_READY:
                continue
            except OSError:
                break
        return b""

    async def send(self, data: bytes) -> None:
        """Raises `OSError` if the other end has gone."""
        rest = memoryview(data)
        while rest:
            if self._closed:
                raise BrokenPipeError
            try:
                rest = rest[self._socket.send(rest) :]
            except _NOT_READY:
                await self._until_writable()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        self._readable.set()
        self._writable.set()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    async def _until_readable(self) -> None:
        """The socket stays registered from one read to the next, which saves two system calls for each."""
        if not self._is_watched:
            self._is_watched = True
            self._loop.add_reader(self._socket.fileno(), self._on_readable)
        self._readable.clear()
        self._has_reader = True
        try:
            await self._readable.wait()
        finally:
            self._has_reader = False

    def _on_readable(self) -> None:
        if self._has_reader:
            self._readable.set()
        else:
            self._is_watched = False
            self._loop.remove_reader(self._socket.fileno())

    async def _until_writable(self) -> None:
        self._writable.clear()
        self._loop.add_writer(self._socket.fileno(), self._writable.set)
        try:
            await self._writable.wait()
        finally:
            if not self._closed:
                self._loop.remove_writer(self._socket.fileno())


def keep_from_forks(opened: socket.socket) -> None:
    """Have a forked child drop its copy, so that closing the socket here ends it."""
    _open_sockets.add(opened)


def _let_go_after_fork() -> None:
    """A sandbox ends when its owner's end of the stream closes, which a forked child's copy would prevent."""
    with open(os.devnull) as nothing:
        for inherited in list(_open_sockets):
            if inherited.fileno() >= 0:
                os.dup2(nothing.fileno(), inherited.fileno(), inheritable=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_after_fork)
