"""Defines the wire format between host and guest: length-prefixed frames, each of which belongs to one call.

The host opens a call with `REQUEST`, and the guest closes it with `REPLY` or `ERROR`. These three have JSON bodies. In
between, either side may send raw bytes, but only as many as the other side has allowed with `CREDIT` frames. This flow
control is per call, so a slow call cannot block the others.
"""

from __future__ import annotations

import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import TypeVar

    Bytes = bytes | memoryview
    B = TypeVar("B", bytes, memoryview)

REQUEST, REPLY, ERROR, DATA, STDERR, END, CREDIT, CANCEL = range(1, 9)
MESSAGES = 9  # a third stream of output, which only a call that asks for it may get

MAX_REQUEST = 32 << 20
MAX_REPLY = 4 << 20
MAX_VALUES = 110_000  # in one reply
WINDOW = 512 << 10  # each side's initial credit in a call, unless the request sets `window`
# A larger window would move files faster, but a command's frames may have to wait behind a full window.
WIDE_WINDOW = 1 << 20
CHUNKS_IN_WINDOW = 4
MAX_CHUNK, WIDE_CHUNK = WINDOW // CHUNKS_IN_WINDOW, WIDE_WINDOW // CHUNKS_IN_WINDOW
FILE_WORKERS = 4
MAX_TUNNELS = 128  # the limit on connections to the proxy, and separately on those to forwarded ports
CONNECTED, HALF_CLOSED = b"+", b"."  # a tunnel's status messages, sent in `STDERR` frames

_PREFIX = struct.Struct("!BII")  # kind, call, length of the body
_CHUNK_OVERHEAD = 64


class ProtocolError(Exception):
    """The other end sent something that the format does not allow."""


def prefix(kind: int, call: int, body: Bytes) -> bytes:
    return _PREFIX.pack(kind, call, len(body))


def encode(kind: int, call: int, body: bytes = b"") -> bytes:
    return prefix(kind, call, body) + body


def require_few_values(body: bytes) -> None:
    """Raise `ProtocolError` if the JSON in `body` has too many values.

    Parsing and validating a great many tiny values would take hundreds of times as much memory as their text.
    """
    if len(body) > MAX_VALUES and count_values(body) > MAX_VALUES:
        raise ProtocolError(f"a reply of more than {MAX_VALUES} values")


def count_values(body: bytes) -> int:
    """Count the values in JSON without parsing it. A count over `MAX_VALUES` may be too high."""
    pieces = body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * MAX_VALUES)
    return sum(map(b"".join(pieces[::2]).count, b",[{"))


def chunks(data: B, window: int = WINDOW) -> Iterator[B]:
    size = window // CHUNKS_IN_WINDOW
    return (data[start : start + size] for start in range(0, len(data), size))


def cost(chunk: Bytes) -> int:
    """Return the credit that a chunk uses. A fixed overhead is added so that tiny chunks cannot flood the receiver."""
    return len(chunk) + _CHUNK_OVERHEAD


class Receipts:
    """Counts the chunks that have been consumed, so that credit is returned to the sender in a few large amounts."""

    def __init__(self, window: int) -> None:
        self._owed, self._enough = 0, window // 2

    def add(self, chunk: bytes) -> int:
        """Count a consumed chunk, and return the credit to send now, which is usually 0."""
        self._owed += cost(chunk)
        if self._owed < self._enough:
            return 0
        owed, self._owed = self._owed, 0
        return owed


class Decoder:
    """Parses a byte stream into frames, however the stream is split into pieces.

    A frame of an unknown kind or excessive length is rejected from its prefix, without waiting for its body.
    """

    def __init__(self, max_json: int) -> None:
        self._buffer = bytearray()
        self._max_body = {DATA: WIDE_CHUNK, STDERR: MAX_CHUNK, MESSAGES: MAX_CHUNK, END: 0, CANCEL: 0, CREDIT: 4}
        self._max_body.update(dict.fromkeys((REQUEST, REPLY, ERROR), max_json))

    def feed(self, data: bytes) -> list[tuple[int, int, bytes]]:
        """Return the `(kind, call, body)` of each frame that `data` completes."""
        self._buffer += data
        complete = []
        start = 0
        with memoryview(self._buffer) as view:
            while len(view) - start >= _PREFIX.size:
                kind, call, length = _PREFIX.unpack_from(view, start)
                if kind not in self._max_body:
                    raise ProtocolError(f"a frame of unknown kind {kind}")
                if length > self._max_body[kind]:
                    raise ProtocolError(f"a frame of {length} bytes, over the limit of {self._max_body[kind]}")
                end = start + _PREFIX.size + length
                if end > len(view):
                    break
                complete.append((kind, call, bytes(view[end - length : end])))
                start = end
        del self._buffer[:start]
        return complete
