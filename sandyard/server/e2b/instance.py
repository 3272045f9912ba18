"""Defines `Instance`, the named Sandyard sandbox behind an E2B sandbox that is not paused."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from sandyard.sandboxes import internal
from sandyard.sandboxes.sandbox import Sandbox
from sandyard.server.activity import Slot
from sandyard.server.context import Context
from sandyard.server.e2b import start_command
from sandyard.server.e2b.records import Environment, SandboxRecord
from sandyard.server.e2b.running import Running
from sandyard.server.e2b.starting import Starter

# The server ends a sandbox on time. These are added to its own ttl, which applies if the server is not running.
_SPARE_SECONDS, _SPARE_SECONDS_TO_PAUSE = 15, 3600


class Instance:
    """Starts, connects to and destroys the sandbox, and holds its place in the quota. Calls must take turns."""

    def __init__(
        self, context: Context, starter: Starter, id: str, on_loss: Callable[[Running], Coroutine[Any, Any, None]]
    ) -> None:
        self.slot: Slot | None = None
        self.running: Running | None = None
        self._context, self._starter, self._on_loss = context, starter, on_loss
        self._name = f"e2b-{id}"

    def take_slot(self, record: SandboxRecord, end: Callable[[], Awaitable[object]], *, is_new: bool) -> None:
        slot = Slot(record.id, record.owner, "e2b", record.alias or record.template, end)
        self.slot = self._context.activity.take(slot, is_new=is_new)

    def release_slot(self) -> None:
        if self.slot:
            self._context.activity.release(self.slot)
            self.slot = None

    async def start(self, record: SandboxRecord, seconds: float) -> Environment:
        """Start the sandbox and its template's start command, and return the environment to store while it runs."""
        environment = record.environment
        has_commands = environment.start_command or environment.ready_command
        ttl = _ttl(record, seconds) + (start_command.READY_SECONDS if has_commands else 0)
        config = await self._starter.settings(record)
        box = await self._starter.start(self._name, config.merge(ttl=ttl), environment)
        try:
            await start_command.run(self._adopt(box, environment), environment)
        except start_command.StartCommandError as error:
            if not record.is_paused:  # A refusal to resume would leave its files out of reach.
                raise
            self._context.activity.record(record.owner, record.id, f"was resumed, but is not ready. {error.detail}")
        return environment.model_copy(update={"snapshot": None, "is_root": config.user == "root"})

    async def connection(self, record: SandboxRecord) -> Running:
        """Return the connection, after attaching if there is none. Raises `SandboxLostError` if the sandbox is gone."""
        return self.running or self._adopt(await internal.attach(self._name, self._context.config), record.environment)

    async def disconnect(self) -> None:
        running, self.running = self.running, None
        if running:
            await running.box.aclose()

    async def destroy(self) -> None:
        running, self.running = self.running, None
        try:
            await internal.destroy(self._name, self._context.config)
        finally:
            if running:  # Closing it first would tell the commands' clients that the sandbox may still be running.
                await running.box.aclose()

    def _adopt(self, box: Sandbox, environment: Environment) -> Running:
        internal.audit_log(box).show_variables()
        self.running = running = Running(self._context, box, environment)
        if self.slot:
            self.slot.box = box
        self._context.start_task(self._report_loss(running))
        return running

    async def _report_loss(self, running: Running) -> None:
        await internal.wait_until_ended(running.box)
        await asyncio.sleep(0.1)  # The provider notices a moment later that the sandbox has exited.
        await self._on_loss(running)


async def extend(running: Running, record: SandboxRecord, seconds: float) -> None:
    """Let the sandbox run for `seconds` more, even if the server stops."""
    await running.box.aextend(_ttl(record, seconds))


def _ttl(record: SandboxRecord, seconds: float) -> float:
    return seconds + (_SPARE_SECONDS_TO_PAUSE if record.auto_pause else _SPARE_SECONDS)
