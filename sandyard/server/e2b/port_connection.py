"""Speaks HTTP/1.1 to a program in a sandbox, which may answer with anything."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from typing import Any

import h11
from starlette.requests import HTTPConnection

from sandyard.sandboxes.concurrency.socket_stream import SocketStream
from sandyard.sandboxes.network.http_connection import MAX_HEADERS
from sandyard.server.bodies import STALL_SECONDS
from sandyard.server.e2b.port_headers import RawHeaders
from sandyard.server.errors import Refusal

_HIGHEST_STATUS = 599


class PortConnection:
    """A connection for one request."""

    def __init__(self, stream: SocketStream) -> None:
        self.stream, self.http = stream, h11.Connection(h11.CLIENT, MAX_HEADERS)
        self._writing = asyncio.Lock()

    async def write(self, data: bytes) -> None:
        """Send bytes. Raises `OSError` if the program has closed the connection, or has stopped reading."""
        async with asyncio.timeout(STALL_SECONDS), self._writing:
            await self.stream.send(data)

    async def send(self, event: h11.Event) -> None:
        await self.write(self.http.send(event) or b"")

    async def send_head(self, request: HTTPConnection, headers: RawHeaders) -> None:
        path, query = request.scope["raw_path"], request.scope["query_string"]
        try:
            target = path + b"?" + query if query else path
            head = h11.Request(method=request.scope.get("method", "GET"), target=target, headers=headers)
        except h11.LocalProtocolError as error:
            raise Refusal(400, str(error)) from None
        await self.send(head)

    async def receive_head(self) -> h11.Response | h11.InformationalResponse:
        """Return the final response, or the one that switches protocols."""
        while isinstance(head := await self._receive(), h11.InformationalResponse):
            if head.status_code == 101:
                return head
        if not isinstance(head, h11.Response) or head.status_code > _HIGHEST_STATUS:
            raise _not_http()
        return head

    async def receive_body(self) -> AsyncIterator[bytes]:
        while isinstance(event := await self._receive(), h11.Data):
            yield bytes(event.data)

    async def _receive(self) -> object:
        await asyncio.sleep(0)  # One read can hold thousands of tiny chunks, and other requests must not wait for them.
        try:
            while (event := self.http.next_event()) is h11.NEED_DATA:
                self.http.receive_data(await self.stream.receive())
        except h11.RemoteProtocolError:
            raise _not_http() from None
        return event


async def until_one_ends(*directions: Coroutine[Any, Any, None]) -> None:
    """Run the coroutines until one returns or fails, and then cancel the others."""
    tasks = [asyncio.create_task(each) for each in directions]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()


def _not_http() -> Refusal:
    return Refusal(502, "The program on the sandbox's port closed the connection, or did not answer in HTTP")
