"""Starts, pauses, resumes and ends one E2B sandbox, and keeps its record in step.

The record is always saved before the files that it replaces are deleted, so a server that is killed loses nothing.
"""

import asyncio
import functools
import math
import time
from collections.abc import Callable
from contextlib import suppress

from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import ProviderError, SandboxLostError, SandyardError
from sandyard.server import errors
from sandyard.server.activity import Slot
from sandyard.server.context import Context, log
from sandyard.server.e2b.instance import Instance, extend
from sandyard.server.e2b.records import Environment, SandboxRecord
from sandyard.server.e2b.running import Running
from sandyard.server.e2b.saved_files import delete_files, save_files
from sandyard.server.e2b.starting import Starter
from sandyard.server.errors import Refusal

DEFAULT_SECONDS = 300
_RETRY_SECONDS = 10


class E2BSandbox:
    """One sandbox, running or paused. Its methods can be called at the same time, and take turns."""

    def __init__(
        self, context: Context, starter: Starter, record: SandboxRecord, on_gone: Callable[[str], object]
    ) -> None:
        self.record = record
        self._context, self._on_gone = context, on_gone
        self._instance = Instance(context, starter, record.id, self._reconnect)
        self._lock, self._is_gone = asyncio.Lock(), False
        self._timer: asyncio.TimerHandle | None = None
        self._failures = 0  # how often in a row it could not be paused or removed at its deadline

    @property
    def slot(self) -> Slot | None:
        return self._instance.slot

    async def create(self, seconds: float) -> None:
        async with self._lock:
            try:
                self._take_slot()
                await self._save()
                await self._start(self.record, seconds)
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
                    await self._instance.destroy()
                else:
                    self._take_slot(is_new=False)
                    await self._connection()
            self._set_timer()

    async def running(self) -> Running:
        """Return the connection to the sandbox, after resuming it if the client asked for that."""
        if self._instance.running and not self._lock.locked():
            return self._instance.running
        async with self._lock:
            if self._is_gone or (self.record.is_paused and not self.record.auto_resume):
                raise errors.sandbox_gone()
            if self.record.is_paused:
                await self._resume(min(DEFAULT_SECONDS, self._context.settings.max_ttl), {})
            return await self._connection()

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
        await self._instance.disconnect()

    def _require_present(self) -> None:
        if self._is_gone:
            raise Refusal(404, f"Sandbox {self.record.id} not found")

    def _require_running(self) -> None:
        self._require_present()
        if self.record.is_paused:
            raise Refusal(404, f"Sandbox {self.record.id} is paused. Connect to it first")

    def _take_slot(self, *, is_new: bool = True) -> None:
        self._instance.take_slot(self.record, functools.partial(self.kill, "was ended by the operator"), is_new=is_new)

    async def _start(self, record: SandboxRecord, seconds: float) -> None:
        environment = await self._instance.start(record, seconds)
        await self._save(environment=environment, is_paused=False, ends=time.time() + seconds)
        self._note("started")

    async def _resume(self, seconds: float, limits: dict[str, float]) -> None:
        paused = self.record.environment
        resized = paused.model_copy(update={"limits": paused.limits | limits})
        self._take_slot()
        try:
            await self._instance.destroy()  # in case that failed when it was paused
            await self._start(self.record.model_copy(update={"environment": resized}), seconds)
        except BaseException:
            if self.record.is_paused:  # Otherwise the running sandbox now has the only recorded copy of the files.
                self._instance.release_slot()
                with suppress(SandyardError):
                    await self._instance.destroy()
            raise
        await delete_files(paused)

    async def _connection(self) -> Running:
        try:
            return await self._instance.connection(self.record)
        except SandboxLostError as error:
            await self._remove("was found gone")
            raise errors.sandbox_gone(error) from None

    async def _reconnect(self, lost: Running) -> None:
        async with self._lock:
            if self._instance.running is lost:
                self._instance.running = None
                with suppress(ProviderError, Refusal):
                    await self._connection()

    async def _snapshot(self, purpose: str) -> Environment:
        return await save_files((await self._connection()).box, self.record.environment, purpose, self.record.id)

    async def _pause(self) -> None:
        environment = await self._snapshot("pause")
        try:
            await self._save(environment=environment, is_paused=True, ends=time.time())
        except SandyardError:
            await delete_files(environment)
            raise
        self._instance.release_slot()
        self._note("was paused")
        await self._instance.destroy()

    async def _remove(self, reason: str | None) -> None:
        try:
            await self._instance.destroy()
        except SandyardError:
            if reason:  # Without one, the start has failed, and that is the error to report.
                raise
        self._is_gone = True
        self._on_gone(self.record.id)
        self._instance.release_slot()
        self._set_timer()
        await asyncio.to_thread(lambda: self.record.path.unlink(missing_ok=True))
        if self.record.is_paused:
            await delete_files(self.record.environment)
        if reason:
            self._note(reason)

    async def _end_in(self, seconds: float) -> None:
        await extend(await self._connection(), self.record, seconds)
        await self._save(ends=time.time() + seconds)

    async def _save(self, **changes: object) -> None:
        record = self.record.model_copy(update=changes)

        def save() -> None:
            record.save(record.path)
            self.record = record

        await background.in_thread(save)  # If this is cancelled, `self.record` must still say what the file does.
        self._set_timer()

    def _seconds_left(self) -> float:
        return math.inf if self._is_gone else self.record.deadline - time.time()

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
                log.warning("Sandbox %s could not be paused or removed: %s", self.record.id, error)
                self._note(f"could not be paused or removed at its timeout. {error}")
                self._set_timer(at_least=_RETRY_SECONDS * 4 ** min(self._failures, 4))
                self._failures += 1
            else:
                self._failures = 0

    def _note(self, text: str) -> None:
        self._context.activity.record(self.record.owner, self.record.id, text)
