"""Holds one key's MCP sessions, and ends those that their clients have abandoned."""

import asyncio
import secrets
import time
from contextlib import suppress
from typing import Any

from mcp.server import Server
from mcp.server.streamable_http import StreamableHTTPServerTransport

from sandyard.sandboxes.settings.config import Config
from sandyard.server.context import Context
from sandyard.server.errors import Refusal
from sandyard.server.mcp_http.sandbox import SessionSandbox

MAX_WITHOUT_SANDBOX = 1000
_UNUSED_SECONDS = 86400


class Session:
    """A sandbox and the SDK's transport. A session that a URL names has no `server`, and never uses its transport."""

    def __init__(self, context: Context, sandbox: SessionSandbox, id: str, server: Server[Any] | None) -> None:
        self.id, self.sandbox, self.last_used = id, sandbox, time.monotonic()
        self.transport = StreamableHTTPServerTransport(id, is_json_response_enabled=True)
        self.is_ready, self.should_end = asyncio.Event(), asyncio.Event()
        self.task = context.start_task(self._run(server))

    async def end(self) -> None:
        """End the session, and return once its sandbox is gone."""
        self.should_end.set()
        await asyncio.wait([self.task])

    async def _run(self, server: Server[Any] | None) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                if server:
                    tasks.create_task(self._serve(server))
                    await self.is_ready.wait()
                await self._wait_for_end()
                await self.transport.terminate()
        finally:
            await self.sandbox.close()

    async def _serve(self, server: Server[Any]) -> None:
        async with self.transport.connect() as (incoming, outgoing):
            self.is_ready.set()
            await server.run(incoming, outgoing, server.create_initialization_options())
        self.should_end.set()

    async def _wait_for_end(self) -> None:
        while not self.should_end.is_set():
            left = _UNUSED_SECONDS if self.sandbox.is_in_use else self.last_used + _UNUSED_SECONDS - time.monotonic()
            if left <= 0:
                self.should_end.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(self.should_end.wait(), left)


class Sessions:
    """The sessions of one key. Each is kept after its idle sandbox has gone, since a client may not open another."""

    def __init__(self, context: Context, config: Config, owner: str) -> None:
        self._context, self._config, self._owner = context, config, owner
        self._by_id: dict[str, Session] = {}

    async def open(self, server: Server[Any]) -> Session:
        session = self._add(secrets.token_hex(16), server)
        await session.is_ready.wait()
        return session

    def require(self, id: str) -> Session:
        """Return the session that a client has opened. Another key's is reported as missing."""
        if not (session := self._find(id)) or not session.is_ready.is_set():
            raise Refusal(404, "This MCP session has ended, or is another key's. Open a new one")
        return session

    def named(self, name: str) -> Session:
        """Return the session that has this name in URLs, and make it if there is none."""
        return self._find(id := f"named:{name}") or self._add(id, None)

    def _find(self, id: str) -> Session | None:
        if not (session := self._by_id.get(id)) or session.should_end.is_set():
            return None
        session.last_used = time.monotonic()
        return session

    def _add(self, id: str, server: Server[Any] | None) -> Session:
        unused = [each for each in self._by_id.values() if not (each.sandbox.is_in_use or each.should_end.is_set())]
        if len(unused) >= MAX_WITHOUT_SANDBOX:
            min(unused, key=lambda each: each.last_used).should_end.set()
        sandbox = SessionSandbox(self._context, self._config, self._owner)
        session = self._by_id[id] = Session(self._context, sandbox, id, server)
        session.task.add_done_callback(lambda _: self._forget(session))
        return session

    def _forget(self, session: Session) -> None:
        if self._by_id.get(session.id) is session:
            del self._by_id[session.id]
