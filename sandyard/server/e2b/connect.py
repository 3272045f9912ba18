"""Reads and writes the streams of the Connect protocol, in its JSON form, which envd's calls use.

Each message of a stream is a byte of flags, a length of four bytes and JSON. The last message has the flag `_END`.
"""

import asyncio
import json
import re
import struct
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import aclosing
from typing import Any, TypeVar

from pydantic import BaseModel
from starlette.requests import Request

from sandyard.server import errors
from sandyard.server.bodies import check_json
from sandyard.server.errors import Refusal
from sandyard.server.streams import Stream

M = TypeVar("M", bound=BaseModel)
Json = Mapping[str, Any]

MEDIA_TYPE = "application/connect+json"
MAX_MESSAGE = 4 << 20
OPENAPI = {
    "requestBody": {"content": {MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}}},
    "responses": {"200": {"content": {MEDIA_TYPE: {}}}},
}

_PREFIX = struct.Struct("!BI")
_END = 2
_KEEPALIVE_SECONDS = 50


class Decoder:
    """Splits a stream into its messages, however its bytes are divided into chunks."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._buffer += data
        while len(self._buffer) >= _PREFIX.size:
            flags, length = _PREFIX.unpack_from(self._buffer)
            if flags:
                raise errors.unsupported("compressed messages, or other flags, in a stream")
            if length > MAX_MESSAGE:
                raise Refusal(413, f"A message is over the limit of {MAX_MESSAGE >> 20} MiB")
            if len(self._buffer) < (end := _PREFIX.size + length):
                return
            message = bytes(self._buffer[_PREFIX.size : end])
            del self._buffer[:end]
            yield message

    def finish(self) -> None:
        if self._buffer:
            raise Refusal(400, "The stream ends in the middle of a message")


def encode(message: Json, flags: int = 0) -> bytes:
    body = json.dumps(message).encode()
    return _PREFIX.pack(flags, len(body)) + body


async def messages(request: Request, model: type[M]) -> AsyncIterator[M]:
    if request.headers.get("content-type", "").partition(";")[0].strip() != MEDIA_TYPE:
        raise errors.unsupported(f"streams of another type than {MEDIA_TYPE}")
    decoder = Decoder()
    async for chunk in request.stream():
        for message in decoder.feed(chunk):
            check_json(message)
            yield model.model_validate_json(message)
    decoder.finish()


async def only_message(request: Request, model: type[M]) -> M:
    found = None
    async for message in messages(request, model):
        if found:
            raise Refusal(400, "This call takes one message")
        found = message
    if not found:
        raise Refusal(400, "This call takes one message")
    return found


def reply(events: AsyncGenerator[Json, None]) -> Stream:
    """Stream `events`. An expected exception ends the stream with its error, as the protocol has no other way."""

    async def chunks() -> AsyncGenerator[bytes, None]:
        ending: Json = {}
        try:
            async with aclosing(events):
                async for event in events:
                    yield encode(event)
        except errors.EXPECTED as error:
            ending = {"error": errors.error_body(error, is_connect=True)}
        yield encode(ending, _END)

    return Stream(chunks(), MEDIA_TYPE)


async def next_or_keepalive(request: Request, queue: asyncio.Queue[Any], keepalive: Json) -> Any:
    """Return the queue's next item, or `keepalive` if none arrives within the interval that the client asked for."""
    if not queue.empty():
        return queue.get_nowait()
    try:
        async with asyncio.timeout(keepalive_seconds(request)):
            return await queue.get()
    except TimeoutError:
        return keepalive


def keepalive_seconds(request: Request) -> float:
    return _number(request, "keepalive-ping-interval") or _KEEPALIVE_SECONDS


def timeout(request: Request) -> float | None:
    """Return the seconds that the client allows for the call, or `None` for no limit."""
    return _number(request, "connect-timeout-ms") / 1000 or None


def _number(request: Request, header: str) -> int:
    if not re.fullmatch("[0-9]{1,10}", text := request.headers.get(header, "0")):
        raise Refusal(400, f"{header}: must be a whole number")
    return int(text)
