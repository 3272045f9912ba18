"""Serves one client of a sandbox, over as many WebSockets as it needs to survive cut connections."""

import asyncio
import secrets
from collections.abc import Callable, Collection
from contextlib import suppress

from starlette.websockets import WebSocket, WebSocketDisconnect

from sandyard.sandboxes.hosting.hosted import Hosted, Terms
from sandyard.sandboxes.hosting.relay import Relay
from sandyard.sandboxes.providers.remote import protocol
from sandyard.sandboxes.providers.remote.link import Link
from sandyard.sandboxes.settings.units import format_size
from sandyard.sandboxes.shared.frames import ProtocolError

MAX_BACKLOG = 128 << 20
"""How much output the server holds for one client. Flow control keeps an honest client below this."""
MAX_BACKLOG_OF_KEY = 4 * MAX_BACKLOG
_SMALL_BACKLOG = 1 << 20  # A client with less is not the one to drop.


class Client:
    """One process's link to a sandbox. It ends when the client leaves, or has been cut off for `grace` seconds."""

    def __init__(self, key: str, hosted: Hosted, terms: Terms, keep: Callable[[], object] | None, grace: float) -> None:
        self.key, self.token = key, secrets.token_urlsafe(32)
        self._link, self._grace, self._loop = Link(), grace, asyncio.get_running_loop()
        self._relay = Relay(hosted, terms, self._send_from_any_thread, keep)
        self._carrying: asyncio.Task[None] | None = None
        self._serving: asyncio.Task[object] | None = None
        self._deadline = self._loop.call_later(grace, self.drop)
        self._is_finished = False
        self._gone = asyncio.Event()
        self.of_same_key: Collection[Client] = (self,)

    async def serve(self) -> None:
        """Pass the client's frames to the relay until the client has gone or been finished. Then stop its calls."""
        self._serving = asyncio.current_task()
        try:
            while not self._is_finished and (data := await self._link.receive()):
                await self._relay.feed(data)
        except ProtocolError as error:
            self.finish(f"the server received {error}")
        finally:
            self._serving = None
            await self._relay.close()

    async def wait_until_gone(self) -> None:
        await self._gone.wait()

    async def carry(self, websocket: WebSocket) -> None:
        """Use this WebSocket until it closes, or until the client resumes on another."""
        if self._carrying:
            self._carrying.cancel()
        if not self._is_finished:
            self._deadline.cancel()
        carrying = self._carrying = asyncio.create_task(self._carry(websocket))
        try:
            await asyncio.wait([carrying])
        finally:
            carrying.cancel()
            if self._carrying is carrying and not (self._is_finished or self._link.has_ended):
                self._wait_to_drop()

    def finish(self, reason: str) -> None:
        """Tell the client, after the output that it has not read yet, why it is no longer served."""
        if not self._is_finished:
            self._is_finished = True
            self._link.finish(reason)
            if not self._link.has_ended:
                self._wait_to_drop()
            self._stop_serving()

    def drop(self) -> None:
        self._deadline.cancel()
        self._link.end()
        self._gone.set()
        self._stop_serving()

    def _stop_serving(self) -> None:
        serving, self._serving = self._serving, None
        if serving and serving is not asyncio.current_task():
            serving.cancel()  # It may be waiting for a guest that does not read.

    def _wait_to_drop(self) -> None:
        self._deadline.cancel()
        self._deadline = self._loop.call_later(self._grace, self.drop)

    async def _carry(self, websocket: WebSocket) -> None:
        async def read() -> bytes:
            message = await websocket.receive()
            if message["type"] == "websocket.disconnect":
                raise WebSocketDisconnect(message["code"])
            return message.get("bytes") or b""

        try:
            await self._link.carry(read, websocket.send_bytes)
        except WebSocketDisconnect as closed:
            if closed.code != protocol.LEAVING:
                return
        except RuntimeError:  # Starlette and uvicorn raise this for a write to a WebSocket that has closed.
            return
        self.drop()

    def _send_from_any_thread(self, frame: bytes) -> None:
        with suppress(RuntimeError):  # The server has stopped.
            self._loop.call_soon_threadsafe(self._send, frame)

    def _send(self, frame: bytes) -> None:
        backlog = self._link.stream.backlog
        if (
            backlog > _SMALL_BACKLOG
            and sum(each._link.stream.backlog for each in self.of_same_key) > MAX_BACKLOG_OF_KEY
        ):
            self.drop()
        elif backlog > MAX_BACKLOG:
            self.finish(f"the server had {format_size(MAX_BACKLOG)} of output that this client had not read")
        if not (self._is_finished or self._link.has_ended):
            self._link.put(frame)
