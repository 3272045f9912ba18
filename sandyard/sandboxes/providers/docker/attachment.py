"""The stream to a process in a container, whose stdout and stderr the daemon sends down one socket."""

import socket
import struct
from collections.abc import Callable
from typing import Any

from sandyard.sandboxes.sockets import SocketStream

_HEADER = struct.Struct("!B3xI")  # stream, length
_STDOUT = 1


class Attachment:
    def __init__(self, hijacked: Any, on_stderr: Callable[[bytes], None]) -> None:
        """`hijacked` is what the SDK's `attach_socket` returns: a TLS socket, or a file around a plain one."""
        self._hijacked = hijacked
        self._stream = SocketStream(hijacked if isinstance(hijacked, socket.socket) else hijacked._sock)
        self._on_stderr = on_stderr
        self._partial_header = b""
        self._kind = self._remaining = 0

    async def send(self, data: bytes) -> None:
        await self._stream.send(data)

    async def receive(self) -> bytes:
        while data := await self._stream.receive():
            if stdout := self._separate(self._partial_header + data):
                return stdout
        return b""

    def close(self) -> None:
        self._stream.close()
        release(self._hijacked)

    def _separate(self, data: bytes) -> bytes:
        stdout = []
        position = 0
        while len(data) - position >= (1 if self._remaining else _HEADER.size):
            if not self._remaining:
                self._kind, self._remaining = _HEADER.unpack_from(data, position)
                position += _HEADER.size
            piece = data[position : position + self._remaining]
            position += len(piece)
            self._remaining -= len(piece)
            if self._kind == _STDOUT:
                stdout.append(piece)
            else:
                self._on_stderr(piece)
        self._partial_header = data[position:]
        return b"".join(stdout)


def release(hijacked: Any) -> None:
    """The SDK keeps the HTTP response on the socket, and the descriptor stays open until that is closed."""
    hijacked._response.close()
