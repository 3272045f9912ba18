"""Runs the tool calls of one MCP session in a sandbox that counts against its key's quota while it exists."""

import asyncio
import secrets

from mcp.types import CallToolResult

from sandyard.mcp_server.handlers import ToolHandlers
from sandyard.mcp_server.tools import Call
from sandyard.sandboxes import internal
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import SandyardError
from sandyard.sandboxes.lifecycle.launch import retried
from sandyard.sandboxes.sandbox import Sandbox
from sandyard.sandboxes.settings.config import Config
from sandyard.sandboxes.settings.server import ServerSettings
from sandyard.server import policy
from sandyard.server.activity import Slot
from sandyard.server.context import Context
from sandyard.server.errors import Refusal
from sandyard.toolkit.restarting_scope import RestartingScope

_IDLE_SECONDS = 1800


def idle_seconds(settings: ServerSettings) -> float:
    return min(_IDLE_SECONDS, settings.max_ttl)


class SessionSandbox:
    """A sandbox that starts at a tool call, and is destroyed when there has been none for `idle_seconds`."""

    def __init__(self, context: Context, config: Config, owner: str) -> None:
        self._context, self._owner, self._loop = context, owner, asyncio.get_running_loop()
        self._scope = RestartingScope(config, self._start)
        self._handlers = ToolHandlers(self._scope)
        self._calls, self._is_closed = 0, False
        self._slot: Slot | None = None
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_in_use(self) -> bool:
        return bool(self._calls or self._slot)

    async def carry_out(self, call: Call) -> CallToolResult:
        self._calls += 1
        self._stop_timer()
        try:
            return await self._handlers.carry_out(call)
        finally:
            self._calls -= 1
            if not (self._calls or self._is_closed):
                self._timer = self._loop.call_later(idle_seconds(self._context.settings), self._expire)

    async def close(self) -> None:
        self._is_closed = True
        self._stop_timer()
        await self._scope.aclose()

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _expire(self) -> None:
        self._context.start_task(self._scope.aexpire())

    async def _start(self) -> Sandbox:
        """Start a sandbox. This runs on the background loop, and only the server's loop may change the quotas."""
        slot = Slot(f"mcp-{secrets.token_hex(8)}", self._owner, "mcp", policy.BASE)
        try:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._take(slot), self._loop))
            slot.box = box = await retried(lambda: Sandbox.astart(self._scope.config))
        except BaseException:
            asyncio.run_coroutine_threadsafe(self._release(slot), self._loop)
            raise
        internal.audit_log(box).show_variables()
        background.start_task(self._release_at_end(box, slot))
        return box

    async def _release_at_end(self, box: Sandbox, slot: Slot) -> None:
        await internal.wait_until_ended(box)
        if not self._loop.is_closed():
            asyncio.run_coroutine_threadsafe(self._release(slot), self._loop)

    async def _take(self, slot: Slot) -> None:
        try:
            self._slot = self._context.activity.take(slot)
        except Refusal as refusal:
            raise SandyardError(refusal.detail) from None
        self._context.activity.record(slot.key, slot.id, "started")

    async def _release(self, slot: Slot) -> None:
        self._context.activity.release(slot)
        if self._slot is slot:
            self._slot = None
        if slot.box:
            self._context.activity.record(slot.key, slot.id, "ended")
