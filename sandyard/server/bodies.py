"""Limits the size of a request's body, and how long the server waits for each part of it."""

import asyncio

from starlette.requests import HTTPConnection
from starlette.types import Message, Receive

from sandyard.sandboxes.settings.units import format_size
from sandyard.server.errors import Refusal

STALL_SECONDS = 60.0


class LimitedBody:
    """An ASGI `receive` function that refuses a body which is too large, or has stopped arriving.

    A route that streams its body may change `max_size` and `stall_seconds` before it starts reading.
    """

    def __init__(self, request: HTTPConnection, receive: Receive, max_size: float) -> None:
        self.max_size = max_size
        self.stall_seconds: float | None = STALL_SECONDS
        self._receive, self._declared = receive, int(request.headers.get("content-length", 0))
        self._size, self._is_complete = 0, False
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
        return message

    def _check(self, size: int) -> None:
        if size > self.max_size:
            raise Refusal(413, f"The request's body is over the limit of {format_size(int(self.max_size))}")
