"""Sends a reply piece by piece, and stops producing it as soon as the client has gone."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress

from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from sandyard.server import disconnects


class Stream(StreamingResponse):
    """A streamed reply. When the client disconnects, `chunks` is cancelled once, and can then await its clean-up.

    Starlette's own class would cancel that clean-up too. The request's body must have been read already.
    """

    def __init__(
        self, chunks: AsyncGenerator[bytes, None], media_type: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(chunks, media_type=media_type, headers=headers)
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def reply() -> None:
            async with aclosing(self._chunks):
                await self.stream_response(send)

        with suppress(ClientDisconnect):
            await disconnects.unless(self.listen_for_disconnect(receive), reply())
