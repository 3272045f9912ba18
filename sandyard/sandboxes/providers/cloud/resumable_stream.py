"""Builds a reliable byte stream on a vendor's text stream, which may disconnect, repeat data or lose some.

Each line is `kind offset received base64 checksum`. A sender keeps data until the other end confirms it, and a receiver
accepts only the bytes that come next. Both ends run this file, so it uses only the standard library of Python 3.8.
"""

from __future__ import annotations

import binascii

DATA, PING, AGAIN, END = b"D", b"P", b"A", b"E"

WINDOW = 2 << 20
_MAX_PAYLOAD = 192 << 10
_MAX_LINE = 2 * _MAX_PAYLOAD


class ResumableStream:
    """One end of the stream. This class does no I/O: write what `next_line` returns, and `feed` it what is read."""

    def __init__(self) -> None:
        self.lines_heard = 0
        # The other end's closing message. Set once that end has finished and all its data has arrived.
        self.closing_message: bytes | None = None
        self._unconfirmed = bytearray()
        self._confirmed = self._sent = 0
        self._received = self._received_when_confirmed = 0
        self._asked_again_at = -1
        self._pending_kinds: list[bytes] = []  # the kinds of line that must be sent even if there is no data
        self._own_closing_message: bytes | None = None
        self._partial_line = b""

    @property
    def has_room(self) -> bool:
        return len(self._unconfirmed) < WINDOW

    @property
    def backlog(self) -> int:
        """The number of bytes that the other end has not confirmed."""
        return len(self._unconfirmed)

    def put(self, data: bytes) -> None:
        self._unconfirmed += data

    def ping(self) -> None:
        """Make both ends report their offsets, which reveals any lost data."""
        self._asked_again_at = -1
        self._schedule(PING)

    def finish(self, closing_message: bytes = b"") -> None:
        self._own_closing_message = closing_message
        self._schedule(DATA)

    def next_line(self) -> bytes | None:
        """Return the next line to write, or `None` if there is none. Writing a line twice does no harm."""
        offset = self._sent
        start = offset - self._confirmed
        payload = bytes(self._unconfirmed[start : start + _MAX_PAYLOAD])
        if not (payload or self._pending_kinds):
            return None
        kind = self._pending_kinds.pop(0) if self._pending_kinds else DATA
        self._sent += len(payload)
        self._received_when_confirmed = self._received
        if self._own_closing_message is not None:
            if kind == DATA and not payload:
                kind, payload = END, self._own_closing_message
            else:
                self._schedule(DATA)
        body = b"%s %d %d %s" % (kind, offset, self._received, binascii.b2a_base64(payload, newline=False))
        # The leading newline ends any partial line that a failed write left behind.
        return b"\n%s %d\n" % (body, binascii.crc32(body))

    def feed(self, text: bytes) -> bytes:
        """Process text from the other end, which may stop in mid-line, and return the new bytes of the stream."""
        *lines, rest = (self._partial_line + text).split(b"\n")
        self._partial_line = rest if len(rest) <= _MAX_LINE else b""
        return b"".join(self._take(line) for line in lines if line)

    def _take(self, line: bytes) -> bytes:
        try:
            kind, offset, confirmed, payload = _parse(line)
        except ValueError:
            self._ask_again()
            return b""
        self.lines_heard += 1
        if self._confirmed < confirmed <= self._confirmed + len(self._unconfirmed):
            del self._unconfirmed[: confirmed - self._confirmed]
            self._confirmed, self._sent = confirmed, max(self._sent, confirmed)
        if kind == AGAIN:
            self._sent = self._confirmed
        if kind in (AGAIN, PING):
            self._schedule(DATA)
        if kind == PING:
            self._asked_again_at = -1
        if offset > self._received:
            self._ask_again()
            return b""
        if kind == END:
            self.closing_message = payload
            return b""
        fresh = payload[self._received - offset :]
        self._received += len(fresh)
        # Each write costs a request to the vendor, so send a separate confirmation only after a lot of data. Otherwise
        # it goes with the next line.
        if self._received - self._received_when_confirmed >= WINDOW // 4:
            self._schedule(DATA)
        return fresh

    def _ask_again(self) -> None:
        if self._asked_again_at != self._received:
            self._asked_again_at = self._received
            self._schedule(AGAIN)

    def _schedule(self, kind: bytes) -> None:
        if kind not in self._pending_kinds:
            self._pending_kinds.append(kind)


def _parse(line: bytes) -> tuple[bytes, int, int, bytes]:
    body, _, checksum = line.rpartition(b" ")
    if binascii.crc32(body) != int(checksum):
        raise ValueError("a damaged line")
    kind, offset, confirmed, payload = body.split(b" ")
    return kind, int(offset), int(confirmed), binascii.a2b_base64(payload)
