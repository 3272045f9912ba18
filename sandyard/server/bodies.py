"""Limits the size of a request's body, and how long the server waits for each part of it."""

import asyncio
import codecs

from pydantic_core import from_json
from starlette.requests import HTTPConnection
from starlette.types import Message, Receive

from sandyard.sandboxes.settings.units import format_size
from sandyard.sandboxes.shared.frames import count_values
from sandyard.server.errors import Refusal

STALL_SECONDS = 60.0
MAX_VALUES = 20_000  # in one JSON message. Validating each takes the event loop several microseconds.


class LimitedBody:
    """An ASGI `receive` function that refuses a body which is too large, or has stopped arriving.

    A route that streams its body may change `max_size` and `stall_seconds` before it starts reading. Any other
    JSON body must pass `check_json`.
    """

    def __init__(self, request: HTTPConnection, receive: Receive, max_size: float) -> None:
        self.max_size = max_size
        self.stall_seconds: float | None = STALL_SECONDS
        self._receive, self._declared = receive, int(request.headers.get("content-length", 0))
        self._size, self._is_complete = 0, False
        content_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        self._is_json = content_type.endswith("json") and not content_type.startswith("application/connect+")
        self._usual_size, self._json = max_size, bytearray()
        request.state.body = self

    @staticmethod
    def of(request: HTTPConnection) -> "LimitedBody":
        body: LimitedBody = request.state.body
        return body

    async def __call__(self) -> Message:
        if self._is_complete:
            return await self._receive()
        self._check(self._declared)
        try:
            async with asyncio.timeout(self.stall_seconds):
                message = await self._receive()
        except TimeoutError:
            raise Refusal(408, "The request's body stopped arriving", {"Connection": "close"}) from None
        self._size += len(message.get("body", b""))
        self._is_complete = not message.get("more_body")
        self._check(self._size)
        if self._is_json and self.max_size == self._usual_size:
            self._json += message.get("body", b"")
            if self._is_complete and self._json:
                check_json(bytes(self._json))
                self._json.clear()
        return message

    def _check(self, size: int) -> None:
        if size > self.max_size:
            raise Refusal(413, f"The request's body is over the limit of {format_size(int(self.max_size))}")


def check_json(text: bytes) -> None:
    """Refuse JSON that has too many values, or that Python's own parser would let through although it is not text."""
    if len(text) > MAX_VALUES and count_values(text) > MAX_VALUES:
        raise Refusal(413, f"The request has more than {MAX_VALUES} JSON values")
    try:
        from_json(text.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise Refusal(400, f"The request is not valid JSON: {error}") from None
