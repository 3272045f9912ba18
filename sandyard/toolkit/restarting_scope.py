"""A sandbox that starts when it is first used, and is replaced if it is lost."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Self

from sandyard.sandboxes import internal
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.concurrency.background import on_loop
from sandyard.sandboxes.errors import SandboxLostError, SandyardError
from sandyard.sandboxes.lifecycle.conversation_sandbox import CLOSED
from sandyard.sandboxes.lifecycle.launch import retried
from sandyard.sandboxes.sandbox import Sandbox
from sandyard.sandboxes.settings.config import Config
from sandyard.sandboxes.state.audit import AuditLog
from sandyard.toolkit.file_routing import HostFiles
from sandyard.toolkit.prompts import describe_loss
from sandyard.toolkit.scopes import INTERRUPTED


class RestartingScope:
    """A scope with one sandbox at a time, which starts at first use and is replaced at the next call if it is lost.

    The MCP server has one for its client. An agent has one for runs with no conversation, and one for each fork. The
    object is both a `Scope` and the `SandboxHandle` that the scope returns. Use it on the background loop.

    `start` provides each sandbox. By default that is an unnamed one made from `config`, which ends with this process.
    `mounts` gives the host's own access to the mounts. `name` labels audit records made before the first start.
    """

    def __init__(
        self,
        config: Config,
        start: Callable[[], Awaitable[Sandbox]] | None = None,
        *,
        mounts: Mapping[str, HostFiles] | None = None,
        name: str | None = None,
    ) -> None:
        self.id, self.config, self.mounts = f"restarting-{secrets.token_hex(8)}", config, mounts or {}
        self.audit = AuditLog(None, name, config.provider, config.env.values())
        self._new_sandbox = start or (lambda: retried(lambda: Sandbox.astart(config)))
        self._start: asyncio.Task[Sandbox] | None = None
        self._closing: set[asyncio.Task[None]] = set()
        self._last_id: str | None = None
        self._was_replaced = self._is_closed = False

    def handle(self, thread_id: object = None) -> Self:
        return self

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Sandbox]:
        start, box = await self._started()
        if not await internal.is_healthy(box):
            self._discard(start)
            start, box = await self._started()
        try:
            yield box
        except SandboxLostError as error:
            self._discard(start)
            outlook = CLOSED if self._is_closed else f"{error}. The next call gets a new sandbox."
            raise SandyardError(f"{INTERRUPTED} {outlook}") from None

    async def take_notice(self) -> str | None:
        was_replaced, self._was_replaced = self._was_replaced, False
        return describe_loss(self.config, "it expired, crashed or was removed") if was_replaced else None

    @on_loop
    async def areset(self) -> None:
        """Close the sandbox, or cancel its start, and wait until that is done. The next call starts a new one."""
        self._discard(self._start)
        self._last_id, self._was_replaced = None, False
        await asyncio.shield(asyncio.gather(*self._closing))

    @on_loop
    async def aexpire(self) -> None:
        """Close the sandbox as `areset` does, but have the next call tell the model that its sandbox was lost."""
        self._discard(self._start)
        await asyncio.shield(asyncio.gather(*self._closing))

    @on_loop
    async def aclose(self) -> None:
        self._is_closed = True
        await self.areset()

    async def _started(self) -> tuple[asyncio.Task[Sandbox], Sandbox]:
        """Return the current sandbox and the task that started it, starting one if there is none.

        Cancelling the caller does not cancel the start. Otherwise a `setup` that takes longer than the caller is
        willing to wait would never finish.
        """
        if self._is_closed:
            raise SandyardError(CLOSED)
        # The task inherits the caller's context, so that the start appears in the caller's trace.
        start = self._start = self._start or asyncio.create_task(self._launch())
        await asyncio.wait([start])
        if start.cancelled():
            reset = "The sandbox was reset while it was starting, so this call was not carried out."
            raise SandyardError(CLOSED if self._is_closed else reset)
        if start.exception() and self._start is start:
            self._start = None
        return start, start.result()

    async def _launch(self) -> Sandbox:
        if self._closing:  # Never run two at once, and let the previous sandbox finish syncing its mounts.
            await asyncio.wait(self._closing)
        box = await self._new_sandbox()
        self.audit = internal.audit_log(box)
        # `start` may have reconnected to the same named sandbox, in which case nothing was lost.
        self._was_replaced |= self._last_id not in (None, box.id)
        self._last_id = box.id
        return box

    def _discard(self, start: asyncio.Task[Sandbox] | None) -> None:
        """Begin to close the sandbox that `start` provides, unless a reset or another call has already done so."""
        if start and start is self._start:
            self._start = None
            start.cancel()
            closing = background.start_task(_close(start))
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)


async def _close(start: asyncio.Task[Sandbox]) -> None:
    await asyncio.wait([start])
    if not (start.cancelled() or start.exception()):
        with suppress(SandboxLostError):
            await start.result().aclose()
