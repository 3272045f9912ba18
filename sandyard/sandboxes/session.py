"""A running sandbox, as the rest of the package sees it: an instance, and the channel to its guest."""

import asyncio
import contextvars
import errno
import os
import posixpath
import time
import warnings
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import TypeAdapter

from sandyard.sandboxes import exiting, portal
from sandyard.sandboxes.audit import Trail
from sandyard.sandboxes.channel import NOTHING, Channel, OnData
from sandyard.sandboxes.config import Config, Mount
from sandyard.sandboxes.errors import SandboxLostError, SandyardError, SandyardWarning
from sandyard.sandboxes.guest.frames import FILE_WORKERS
from sandyard.sandboxes.guest.nesting import innermost, is_within, normalise
from sandyard.sandboxes.providers.base import Enforcement, Instance

if TYPE_CHECKING:
    from sandyard.sandboxes.network.secrets import Vault
    from sandyard.sandboxes.sync.mirror import Mirror

T = TypeVar("T")
RemotePath = str | os.PathLike[str]

FILE_PATIENCE_SECONDS = 60.0
_CLOSED = "it was closed"
_CHANGES_FILES = {"put", "edit", "delete", "unpack"}

_open_sessions: set["Session"] = set()


class Session:
    """Lives on the background loop, and ends at the latest when Python exits.

    However it ends, the sandbox is destroyed, unless it `is_shared`: then it is only disconnected from. Where the
    instance cannot bind its mounts, they are synced around each command and file call, and before it is closed.
    """

    def __init__(
        self,
        id: str,
        provider: str,
        config: Config,
        enforcement: Enforcement,
        instance: Instance,
        name: str | None = None,
        expires: float | None = None,
        mounts: Mapping[str, Mount] | None = None,
        vault: "Vault | None" = None,
    ) -> None:
        self.id, self.provider, self.config, self.enforcement = id, provider, config, enforcement
        self.instance, self.name, self.expires = instance, name, expires
        self.is_shared = False
        self.vault = vault
        self.trail = Trail(id, name, provider, [*config.env.values(), *(vault.values if vault else ())])
        self.channel = Channel(instance, self._on_break)
        self._loop = portal.loop()
        self._ended = self._loop.create_future()
        # Calls wait for a worker here rather than in the guest, where their data would take its memory.
        self._file_workers = asyncio.Semaphore(FILE_WORKERS)
        self._users, self._last_used = 0, time.monotonic()
        self._failure_to_end: SandyardError | None = None
        self._closer = contextvars.Context()  # so that the last span joins the trace of whoever closes it
        self._mirror = self._mirror_of(mounts) if config.mounts and not instance.binds_mounts else None
        self._last_sync: asyncio.Task[None] | None = None
        _open_sessions.add(self)
        if config._allowed_hosts():
            from sandyard.sandboxes.network.gateway import open_gateway

            open_gateway(self)

    @property
    def idle_seconds(self) -> float:
        return 0 if self._users else time.monotonic() - self._last_used

    def touch(self) -> None:
        self._last_used = time.monotonic()

    def absolute(self, path: RemotePath) -> str:
        return posixpath.join(self.config.workdir, os.fspath(path))

    @contextmanager
    def working_on(self, path: str | None) -> Iterator[None]:
        """Keep the sandbox from counting as idle, and give an error from the guest the path that it is about."""
        self._users += 1
        try:
            yield
        except OSError as error:
            if path and error.errno and not error.filename:
                error.filename = path
            raise
        finally:
            self._users -= 1
            self.touch()

    async def file_call(
        self,
        operation: str,
        arguments: Mapping[str, Any],
        reply: TypeAdapter[T],
        *,
        send: AsyncIterator[bytes] | None = None,
        on_data: OnData | None = None,
    ) -> T:
        """Ask for one of the operations that the guest's file workers serve."""
        changes_mount = False
        if self._mirror and "path" in arguments:
            changes_mount = operation in _CHANGES_FILES and self._may_change_mount(arguments["path"])
            await self.sync_in()  # for any path, since a link may lead into a mount
        async with self.then_sync_out(changes_mount):
            return await self._file_call(operation, arguments, reply, send, on_data)

    async def fill_mounts(self) -> None:
        """The first sync. Raises `ProviderError` unless every file arrives."""
        if self._mirror:
            await self._mirror.fill()

    async def share_mounts(self) -> None:
        """Let other processes sync them too. Until then, the sync keeps nothing in the state folder."""
        if self._mirror:
            await self._mirror.share(self.id, self.expires or 0)

    async def sync_in(self) -> None:
        if self._mirror:
            with self.working_on(None):
                await self._mirror.push()

    @asynccontextmanager
    async def then_sync_out(self, is_needed: bool = True) -> AsyncIterator[None]:
        """After a failure or a cancellation, nobody waits for the sync."""
        if not (self._mirror and is_needed):
            yield
            return
        try:
            yield
        except BaseException:
            portal.in_background(self._salvage())
            raise
        with self.working_on(None):
            await self._mirror.pull()

    def take_sync_notices(self) -> list[str]:
        return self._mirror.take_notices() if self._mirror else []

    async def _file_call(
        self,
        operation: str,
        arguments: Mapping[str, Any],
        reply: TypeAdapter[T],
        send: AsyncIterator[bytes] | None,
        on_data: OnData | None,
    ) -> T:
        with self.working_on(arguments.get("path")):
            async with self._file_workers:
                result = await self.channel.call(
                    operation,
                    arguments,
                    reply,
                    patience=FILE_PATIENCE_SECONDS,
                    is_transfer=True,
                    send=send,
                    on_data=on_data,
                )
        self.trail.record_file_call(operation, arguments.get("path", ""))
        return result

    async def tell(self, operation: str, **arguments: object) -> None:
        """Ask for something that the guest does at once."""
        await self.channel.call(operation, arguments, NOTHING, patience=1)

    async def is_healthy(self) -> bool:
        try:
            await self.tell("ping")
        except SandboxLostError:
            return False
        return True

    def abandon(self) -> None:
        """Begin to close, from any thread, without waiting."""
        if self in _open_sessions:
            self._loop.call_soon_threadsafe(self.end, _CLOSED)

    def when_ended(self, callback: Callable[[], None]) -> None:
        """Call back once the instance has been let go of, or soon if it has been already."""
        self._ended.add_done_callback(lambda _: callback())

    async def close(self, reason: str = _CLOSED) -> None:
        if self._loop is not portal.loop():
            return  # This is a forked child, and the sandbox is its parent's.
        self._closer = contextvars.copy_context()
        await asyncio.shield(self.end(reason))
        failure, self._failure_to_end = self._failure_to_end, None
        if failure:
            raise failure

    def end(self, reason: str) -> asyncio.Task[str]:
        """Begin to close. Synced mounts come out first."""
        if not (self._mirror and self.channel.is_open):
            return self.channel.end(reason)
        self._last_sync = last_sync = self._last_sync or portal.in_background(self._sync_at_close())

        async def end_after_sync() -> str:
            await asyncio.wait([last_sync])
            return await self.channel.end(reason)

        return portal.in_background(end_after_sync())

    async def _sync_at_close(self) -> None:
        assert self._mirror
        try:
            await self._mirror.pull()
        except SandyardError as error:
            warnings.warn(f"The last changes in its mounts may be lost. {error}", SandyardWarning, stacklevel=1)

    async def _salvage(self) -> None:
        assert self._mirror
        with suppress(SandyardError):
            await self._mirror.pull()

    def _mirror_of(self, prepared: Mapping[str, Mount] | None) -> "Mirror":
        """Whoever starts a sandbox has `prepared` its mounts. Whoever attaches goes by the stored ledger."""
        from sandyard.sandboxes.sync.ledger import Ledger
        from sandyard.sandboxes.sync.mirror import Mirror

        return Mirror(self, prepared or self.config.mounts, None if prepared else Ledger(self.id, self.expires or 0))

    def _may_change_mount(self, path: str) -> bool:
        """Raises `OSError` for a path in a read-only mount, where modes alone would let the owner do too much."""
        normal = normalise(path)
        around = innermost(self.config.mounts, normal)
        if around and self.config.mounts[around].read_only:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)
        return bool(around) or any(is_within(point, normal) for point in self.config.mounts)

    async def _on_break(self, reason: str | None) -> str:
        if reason is None and self.expires and time.time() >= self.expires:
            reason = "its ttl ended"
        try:
            await (self.instance.disconnect() if self.is_shared else self.instance.destroy())
        except SandyardError as error:
            self._failure_to_end = None if reason is None else error
        finally:
            _open_sessions.discard(self)
            self._ended.set_result(None)
        if self.is_shared and reason == _CLOSED:
            return f"This connection to sandbox {self.name} was closed. Sandbox.attach() makes a new one"
        reason = reason or self.instance.last_words() or "it was removed from outside, or it ran out of memory"
        self._closer.run(self.trail.record, "disconnect" if self.is_shared else "end", reason=reason)
        return f"Sandbox {self.name or self.id} is gone: {reason}"


async def once(data: bytes) -> AsyncIterator[bytes]:
    yield data


def _close_all() -> None:
    async def close() -> None:
        await asyncio.gather(*(session.close() for session in _open_sessions), return_exceptions=True)

    if _open_sessions:
        portal.run(close())


exiting.register(_close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_sessions.clear)
