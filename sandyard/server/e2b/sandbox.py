"""Starts, pauses, resumes and ends one E2B sandbox, and keeps its record in step.

The record is always saved before the files that it replaces are deleted, so a server that is killed loses nothing.
"""

import asyncio
import functools
import math
import secrets
import time
from collections.abc import Callable
from contextlib import suppress

from sandyard.sandboxes import internal
from sandyard.sandboxes.environments import snapshots
from sandyard.sandboxes.errors import ProviderError, SandboxLostError, SandyardError
from sandyard.sandboxes.sandbox import Sandbox
from sandyard.server import errors
from sandyard.server.activity import Slot
from sandyard.server.context import Context, log
from sandyard.server.e2b.records import Environment, SandboxRecord
from sandyard.server.e2b.running import Running
from sandyard.server.e2b.starting import Starter
from sandyard.server.errors import Refusal

DEFAULT_SECONDS = 300
# The server ends a sandbox on time. These are added to its own ttl, which applies if the server is not running.
_SPARE_SECONDS, _SPARE_SECONDS_TO_PAUSE = 15, 3600
_RETRY_SECONDS = 10


class E2BSandbox:
    """One sandbox, running or paused. Its methods can be called at the same time, and take turns."""

    def __init__(
        self, context: Context, starter: Starter, record: SandboxRecord, on_gone: Callable[[str], object]
    ) -> None:
        self.record = record
        self.slot: Slot | None = None
        self._context, self._starter, self._on_gone = context, starter, on_gone
        self._name = f"e2b-{record.id}"
        self._running: Running | None = None
        self._lock, self._is_gone = asyncio.Lock(), False
        self._timer: asyncio.TimerHandle | None = None

    async def create(self, seconds: float) -> None:
        async with self._lock:
            try:
                self._take_slot()
                await self._save()
                await self._start(self.record.environment, seconds)
            except BaseException:
                await self._remove(None)
                raise

    async def wait_for_start(self) -> None:
        async with self._lock:
            self._require_present()

    async def recover(self) -> None:
        """Take over a sandbox that an earlier server left."""
        async with self._lock:
            with suppress(SandyardError, Refusal):  # It is gone, or the next request tries to reach it again.
                if self.record.is_paused:
                    await internal.destroy(self._name, self._context.config)
                else:
                    self._take_slot(is_new=False)
                    await self._attach()
            self._set_timer()

    async def running(self) -> Running:
        """Return the connection to the sandbox, after resuming it if the client asked for that."""
        if self._running and not self._lock.locked():
            return self._running
        async with self._lock:
            if self._is_gone or (self.record.is_paused and not self.record.auto_resume):
                raise errors.sandbox_gone()
            if self.record.is_paused:
                await self._resume(min(DEFAULT_SECONDS, self._context.settings.max_ttl), {})
            return self._running or await self._attach()

    async def connect(self, seconds: float, limits: dict[str, float]) -> bool:
        """Make the sandbox run for at least `seconds`, and return whether it had to be resumed."""
        async with self._lock:
            self._require_present()
            if self.record.is_paused:
                await self._resume(seconds, limits)
                return True
            if time.time() + seconds > self.record.ends:
                await self._end_in(seconds)
            return False

    async def set_timeout(self, seconds: float) -> None:
        async with self._lock:
            self._require_running()
            await self._end_in(seconds)

    async def set_paused_retention(self, seconds: int | None) -> None:
        async with self._lock:
            self._require_present()
            await self._save(paused_retention=seconds)

    async def snapshot(self, purpose: str) -> Environment:
        """Return an environment with the sandbox's present files. The caller must delete its snapshot."""
        async with self._lock:
            self._require_running()
            return await self._snapshot(purpose)

    async def pause(self) -> None:
        async with self._lock:
            self._require_present()
            if self.record.is_paused:
                raise Refusal(409, f"Sandbox {self.record.id} is already paused")
            await self._pause()

    async def kill(self, reason: str = "was killed") -> None:
        async with self._lock:
            self._require_present()
            await self._remove(reason)

    async def disconnect(self) -> None:
        """Close the connection, and leave the sandbox for the next server."""
        if self._timer:
            self._timer.cancel()
        running, self._running = self._running, None
        if running:
            await running.box.aclose()

    def _require_present(self) -> None:
        if self._is_gone:
            raise Refusal(404, f"Sandbox {self.record.id} not found")

    def _require_running(self) -> None:
        self._require_present()
        if self.record.is_paused:
            raise Refusal(404, f"Sandbox {self.record.id} is paused. Connect to it first")

    def _take_slot(self, *, is_new: bool = True) -> None:
        record = self.record
        end = functools.partial(self.kill, "was ended by the operator")
        slot = Slot(record.id, record.owner, "e2b", record.alias or record.template, end)
        self.slot = self._context.activity.take(slot, is_new=is_new)

    def _release_slot(self) -> None:
        if self.slot:
            self._context.activity.release(self.slot)
            self.slot = None

    async def _start(self, environment: Environment, seconds: float) -> None:
        config = await self._starter.settings(self.record.model_copy(update={"environment": environment}))
        box = await self._starter.start(self._name, config.merge(ttl=self._ttl_for(seconds)), environment)
        try:
            changes = {"snapshot": None, "is_root": config.user == "root"}
            await self._save(
                environment=environment.model_copy(update=changes), is_paused=False, ends=time.time() + seconds
            )
        except BaseException:
            await box.adestroy()
            raise
        self._adopt(box)
        self._note("started")

    async def _resume(self, seconds: float, limits: dict[str, float]) -> None:
        paused = self.record.environment
        self._take_slot()
        try:
            await internal.destroy(self._name, self._context.config)  # in case that failed when it was paused
            await self._start(paused.model_copy(update={"limits": paused.limits | limits}), seconds)
        except BaseException:
            self._release_slot()
            raise
        await delete_files(paused)

    async def _attach(self) -> Running:
        try:
            return self._adopt(await internal.attach(self._name, self._context.config))
        except SandboxLostError as error:
            await self._remove("was found gone")
            raise errors.sandbox_gone(error) from None

    def _adopt(self, box: Sandbox) -> Running:
        internal.audit_log(box).show_variables()
        self._running = running = Running(self._context, box, self.record.environment)
        if self.slot:
            self.slot.box = box
        self._context.start_task(self._reconnect_after_loss(running))
        return running

    async def _reconnect_after_loss(self, running: Running) -> None:
        await internal.wait_until_ended(running.box)
        await asyncio.sleep(0.1)  # The provider notices a moment later that the sandbox has exited.
        async with self._lock:
            if self._running is running:
                self._running = None
                with suppress(ProviderError, Refusal):
                    await self._attach()

    async def _snapshot(self, purpose: str) -> Environment:
        box = (self._running or await self._attach()).box
        snapshot = await box.asnapshot(f"e2b-{purpose}-{self.record.id}-{secrets.token_hex(4)}")
        return self.record.environment.model_copy(update={"snapshot": snapshot.id})

    async def _pause(self) -> None:
        environment = await self._snapshot("pause")
        try:
            await self._save(environment=environment, is_paused=True, ends=time.time())
        except SandyardError:
            await delete_files(environment)
            raise
        self._release_slot()
        self._note("was paused")
        await self._destroy()

    async def _remove(self, reason: str | None) -> None:
        try:
            await self._destroy()
        except SandyardError as error:  # It still ends at its ttl.
            log.warning("Sandbox %s could not be destroyed: %s", self.record.id, error)
        self._is_gone = True
        self._on_gone(self.record.id)
        self._release_slot()
        self._set_timer()
        await asyncio.to_thread(lambda: self.record.path.unlink(missing_ok=True))
        if self.record.is_paused:
            await delete_files(self.record.environment)
        if reason:
            self._note(reason)

    async def _destroy(self) -> None:
        running, self._running = self._running, None
        await internal.destroy(self._name, self._context.config)
        if running:  # Closing it first would tell the commands' clients that the sandbox may still be running.
            await running.box.aclose()

    def _ttl_for(self, seconds: float) -> float:
        return seconds + (_SPARE_SECONDS_TO_PAUSE if self.record.auto_pause else _SPARE_SECONDS)

    async def _end_in(self, seconds: float) -> None:
        box = (self._running or await self._attach()).box
        await box.aextend(self._ttl_for(seconds))
        await self._save(ends=time.time() + seconds)

    async def _save(self, **changes: object) -> None:
        record = self.record.model_copy(update=changes)
        await asyncio.to_thread(lambda: record.save(record.path))
        self.record = record
        self._set_timer()

    def _seconds_left(self) -> float:
        record = self.record
        retention = math.inf if record.paused_retention is None else record.paused_retention
        return math.inf if self._is_gone else record.ends + (retention if record.is_paused else 0) - time.time()

    def _set_timer(self, at_least: float = 0) -> None:
        if self._timer:
            self._timer.cancel()
        if (seconds := max(self._seconds_left(), at_least)) < math.inf:
            self._timer = asyncio.get_running_loop().call_later(
                seconds, lambda: self._context.start_task(self._expire())
            )

    async def _expire(self) -> None:
        async with self._lock:
            try:
                if self._seconds_left() > 0:
                    self._set_timer()
                elif self.record.auto_pause and not self.record.is_paused:
                    await self._pause()
                else:
                    await self._remove("reached its timeout")
            except (SandyardError, OSError, Refusal) as error:
                log.warning("Sandbox %s could not be paused: %s", self.record.id, error)
                self._set_timer(at_least=_RETRY_SECONDS)

    def _note(self, text: str) -> None:
        self._context.activity.record(self.record.owner, self.record.id, text)


async def delete_files(environment: Environment) -> None:
    if environment.snapshot:
        await asyncio.to_thread(snapshots.delete, environment.snapshot)
