"""Decodes the body of an upload as it arrives: its compression, and its multipart form."""

import asyncio
import zlib
from collections import deque
from collections.abc import AsyncIterator

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from sandyard.sandboxes.session.pieces import PIECE
from sandyard.sandboxes.settings.units import format_size
from sandyard.server.errors import Refusal

GZIP = zlib.MAX_WBITS | 16
MAX_PARTS = 10_000

_PARSED_AT_ONCE = 64 << 10


async def decompressed(chunks: AsyncIterator[bytes], max_size: int) -> AsyncIterator[bytes]:
    """Yield the content of a gzip stream, in chunks of bounded size. Refuse it once that is over `max_size`."""
    member, size = zlib.decompressobj(GZIP), 0
    async for chunk in chunks:
        data = b""
        while chunk or (len(data) == PIECE and not member.eof):
            if member.eof:
                member = zlib.decompressobj(GZIP)
            try:
                data = await asyncio.to_thread(member.decompress, chunk, PIECE)
            except zlib.error as error:
                raise Refusal(400, f"The body is not valid gzip: {error}") from None
            if (size := size + len(data)) > max_size:
                raise Refusal(413, f"The decompressed body is over the limit of {format_size(max_size)}")
            chunk = member.unused_data if member.eof else member.unconsumed_tail
            yield data
    if not member.eof:
        raise Refusal(400, "The body ends in the middle of its gzip stream")


async def in_pieces(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Yield the same bytes in pieces of the size `PIECE`. Only the last is shorter, and none is empty."""
    pending = bytearray()
    async for chunk in chunks:
        pending += chunk
        while len(pending) >= PIECE:
            yield bytes(pending[:PIECE])
            del pending[:PIECE]
    if pending:
        yield bytes(pending)


class Form:
    """Reads a `multipart/form-data` body. Unlike Starlette's reader, it does not store the files."""

    def __init__(self, chunks: AsyncIterator[bytes], boundary: bytes) -> None:
        self._chunks, self._unparsed = chunks, b""
        # Each part adds its Content-Disposition, then the chunks of its content, and then `None`.
        self._parsed: deque[bytes | None] = deque()
        self._name = self._value = self._disposition = b""
        self._is_complete = False
        if not boundary:
            raise Refusal(400, "Content-Type: a multipart body needs a boundary")
        try:
            self._parser = MultipartParser(
                boundary,
                {
                    "on_header_field": self._on_header_name,
                    "on_header_value": self._on_header_value,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._on_headers_end,
                    "on_part_data": lambda data, start, end: self._parsed.append(data[start:end]),
                    "on_part_end": lambda: self._parsed.append(None),
                    "on_end": lambda: setattr(self, "_is_complete", True),
                },
            )
        except FormParserError as error:
            raise Refusal(400, f"Content-Type: {error}") from None

    async def files(self) -> AsyncIterator[tuple[str, AsyncIterator[bytes]]]:
        """Yield the file name and the content of each part named `file`. Read one before asking for the next."""
        count = 0
        while (disposition := await self._next()) is not None:
            if (count := count + 1) > MAX_PARTS:
                raise Refusal(413, f"An upload can have at most {MAX_PARTS} parts")
            options, content = parse_options_header(disposition)[1], self._content()
            if options.get(b"name") == b"file":
                yield options.get(b"filename", b"").decode(errors="replace"), content
            async for _ in content:
                pass

    async def _content(self) -> AsyncIterator[bytes]:
        while (chunk := await self._next()) is not None:
            yield chunk

    async def _next(self) -> bytes | None:
        while not (self._parsed or self._is_complete):
            if not self._unparsed:
                if (chunk := await anext(self._chunks, None)) is None:
                    raise Refusal(400, "The body ends in the middle of its multipart form")
                self._unparsed = chunk
            try:
                self._parser.write(self._unparsed[:_PARSED_AT_ONCE])
            except FormParserError as error:
                raise Refusal(400, f"The body is not a valid multipart form: {error}") from None
            self._unparsed = self._unparsed[_PARSED_AT_ONCE:]
            await asyncio.sleep(0)
        return self._parsed.popleft() if self._parsed else None

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._name += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def _on_header_end(self) -> None:
        if self._name.lower() == b"content-disposition":
            self._disposition = self._value
        self._name = self._value = b""

    def _on_headers_end(self) -> None:
        self._parsed.append(self._disposition)
        self._disposition = b""
