"""`Session`, the internal object behind a `Sandbox`: a provider's instance and the channel to its guest.

Commands use `channel.call` directly. File operations use `file_call`, which also syncs the mounts, waits for a free
file worker in the guest, and writes to the audit log.
"""

import asyncio
import contextvars
import functools
import os
import posixpath
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from pydantic import TypeAdapter

from sandyard.sandboxes.channel.channel import NOTHING, Channel, OnData
from sandyard.sandboxes.concurrency import background, exit_hooks
from sandyard.sandboxes.errors import ConfigError, ProviderError, SandboxLostError, SandyardError, printable
from sandyard.sandboxes.mounts.sync_hooks import CopyingSync, MountSync
from sandyard.sandboxes.providers.base import Enforcement, Instance
from sandyard.sandboxes.providers.registry import provider_class
from sandyard.sandboxes.settings.config import Config, Mount
from sandyard.sandboxes.shared.frames import FILE_WORKERS, WIDE_WINDOW, WINDOW
from sandyard.sandboxes.shared.protocol import USER_REFUSED
from sandyard.sandboxes.state.audit import AuditLog

if TYPE_CHECKING:
    from sandyard.sandboxes.network.secrets import SecretInjector

T = TypeVar("T")
RemotePath = str | os.PathLike[str]

FILE_REPLY_SECONDS = 60.0
_CLEAN_UP_SECONDS = 7.0  # how long to wait for the sandbox's removal before failing its calls
_EXIT_SECONDS = 3.0  # how long a provider may take to notice that a sandbox has exited
_CLOSED = "it was closed"
_EXPIRED = "its ttl ended"
_UNEXPLAINED = "it stopped without giving a reason, and may have been removed by another program"

_open_sessions: set["Session"] = set()


class Liveness(Protocol):
    """Checks whether a named sandbox still exists after its connection closes or stops responding."""

    async def is_gone(self, wait: float) -> bool: ...
    async def was_destroyed(self) -> bool: ...
    async def has_expired(self) -> bool: ...


class Session:
    """A connection to one running sandbox. Use it only on the background loop.

    A session that is still open when Python exits is closed then. Whenever it ends, for any reason, the sandbox is
    destroyed, unless `outlive_connection` was called.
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
        injector: "SecretInjector | None" = None,
    ) -> None:
        self.id, self.provider, self.config, self.enforcement = id, provider, config, enforcement
        self.instance, self.name, self.expires = instance, name, expires
        self.cache_entries: tuple[str, ...] = ()  # the ids of the cached images and packages that it uses
        self.latest_end: float | None = None  # the provider's limit on `expires`, if it has one
        self.is_attached = False  # whether `config` was read from a named sandbox's record
        self.clean_ups: list[Callable[[], Awaitable[None]]] = []  # run when the session ends; `close` waits for them
        self._liveness: Liveness | None = None
        self.injector = injector
        self.audit = AuditLog(id, name, provider, [*config.env.values(), *(injector.values if injector else ())])
        self.channel = Channel(instance, self._on_break)
        if instance._is_behind_server:
            self.channel.is_behind_server, self.channel.was_cut_since = True, instance._was_cut_since
        self.stop_proxy: Callable[[], object] = lambda: None
        self._loop = background.loop()
        self._ended = self._loop.create_future()
        # Queue file calls on the host, because in the guest their buffered data would use the sandbox's memory.
        self._file_workers = asyncio.Semaphore(FILE_WORKERS)
        self._users, self._last_used = 0, time.monotonic()
        self._failure_to_end: Exception | None = None
        # The context of the caller of `close`, so that the final audit event becomes a span in that caller's trace.
        self._closing_context = contextvars.Context()
        self.sync = CopyingSync(self, mounts) if config._shared_mounts() and not instance.binds_mounts else MountSync()
        _open_sessions.add(self)

    def outlive_connection(self, liveness: Liveness) -> None:
        """Leave the sandbox running when this session ends.

        Such a sandbox may be only paused or unreachable, so the session checks `liveness` before reporting it as lost.
        """
        self._liveness = liveness
        self.channel.on_silence = functools.partial(self._on_silence, liveness)

    @property
    def image(self) -> str | None:
        takes_image = self.instance.base or provider_class(self.provider).takes_image
        return self.instance._name_of_image(self.config) if takes_image else None

    @property
    def _root_size(self) -> int | None:
        return self.instance.root_size

    @property
    def idle_seconds(self) -> float:
        return 0 if self._users else time.monotonic() - self._last_used

    def touch(self) -> None:
        """Reset `idle_seconds` to zero."""
        self._last_used = time.monotonic()

    def absolute(self, path: RemotePath) -> str:
        return posixpath.join(self.config.workdir, os.fspath(path))

    def busy(self, path: str | None) -> "_Busy":
        """Return a context manager that keeps the sandbox from counting as idle.

        It also sets `path` as the file name of any `OSError` that leaves the block without one, and turns the guest's
        refusal of a `user` into a `ConfigError`.
        """
        return _Busy(self, path)

    async def file_call(
        self,
        operation: str,
        arguments: Mapping[str, Any],
        reply: TypeAdapter[T],
        *,
        send: AsyncIterator[bytes] | None = None,
        on_data: OnData | None = None,
    ) -> T:
        """Run a file operation in one of the guest's file workers, and return its reply."""
        path, destination = arguments.get("path"), arguments.get("destination")
        async with self.sync.around_file_call(operation, path, destination):
            with self.busy(path):
                async with self._file_workers:
                    result = await self.channel.call(
                        operation,
                        arguments,
                        reply,
                        reply_timeout=FILE_REPLY_SECONDS,
                        is_transfer=True,
                        send=send,
                        on_data=on_data,
                        window=WIDE_WINDOW if self.instance.is_near else WINDOW,
                    )
            self.audit.record_file_call(operation, path or "", arguments.get("user"), destination)
        return result

    async def request(self, operation: str, **arguments: object) -> None:
        """Run a quick operation that returns nothing, such as `ping` or `kill`."""
        await self.channel.call(operation, arguments, NOTHING, reply_timeout=1)

    async def is_healthy(self) -> bool:
        """Return whether the connection works. Raises `ProviderError` if it is open but the sandbox is paused."""
        try:
            await self.request("ping")
        except (SandboxLostError, ProviderError):
            if self.channel.is_open:
                raise
            return False
        return True

    def abandon(self) -> None:
        """Start closing the session without waiting for it. Any thread may call this."""
        if self in _open_sessions:
            self._loop.call_soon_threadsafe(self.end, _CLOSED)

    def when_ended(self, callback: Callable[[], object]) -> Callable[[], object]:
        """Call `callback` once the sandbox has been destroyed or disconnected, or soon if that has already happened.

        Return a function that unregisters the callback.
        """

        def call(_: object) -> None:
            callback()

        self._ended.add_done_callback(call)
        return lambda: self._ended.remove_done_callback(call)

    async def close(self, reason: str = _CLOSED) -> None:
        """End the session and wait for the clean-up. Raises the provider's error if the clean-up failed."""
        if self._loop is not background.loop():
            return  # This is a forked child, and the sandbox belongs to the parent process.
        self._closing_context = contextvars.copy_context()
        await asyncio.shield(self.end(reason))
        await asyncio.shield(self._ended)
        failure, self._failure_to_end = self._failure_to_end, None
        if failure:
            raise failure

    def end(self, reason: str) -> asyncio.Task[str]:
        """Start closing the session, after copying the last changes in synced mounts to the host."""
        last_pull = self.sync.last_pull() if self.channel.is_open else None
        if last_pull is None:
            return self.channel.end(reason)

        async def end_after_pull() -> str:
            await asyncio.wait([last_pull])
            return await self.channel.end(reason)

        return background.start_task(end_after_pull())

    async def _on_silence(self, liveness: Liveness) -> None:
        if not await self._is_gone(liveness):
            raise ProviderError(
                f"Sandbox {self.name} does not answer. It may be paused or unreachable, and it keeps its files. This "
                "call was cancelled, but part of it may have run. Try again later"
            )

    async def _on_break(self, reason: str | None) -> str:
        """Clean up after the channel closes, and return the error message for the calls that fail."""
        if (reason is None or (self._liveness and reason != _CLOSED)) and await self._has_expired():
            reason = _EXPIRED
        # Limit the wait, so that an unresponsive provider cannot delay the error. `close` waits for the full clean-up.
        clean_up = background.start_task(self._release_instance(reports_failure=reason not in (None, _EXPIRED)))
        await asyncio.wait([clean_up], timeout=None if reason == _CLOSED else _CLEAN_UP_SECONDS)
        if self._liveness:
            return await self._explain_disconnection(self._liveness, reason)
        reason = reason or self.instance.last_words() or _UNEXPLAINED
        self._closing_context.run(self.audit.record, "end", reason=reason)
        return f"Sandbox {self.name or self.id} is gone: {reason}"

    async def _release_instance(self, reports_failure: bool) -> None:
        try:
            await (self.instance.disconnect() if self._liveness else self.instance.destroy())
            for clean_up in self.clean_ups:
                await clean_up()
        except Exception as error:
            if reports_failure or not isinstance(error, SandyardError):
                self._failure_to_end = error
        finally:
            _open_sessions.discard(self)
            self._ended.set_result(None)
            self.sync.close()

    async def _explain_disconnection(self, liveness: Liveness, reason: str | None) -> str:
        """Log why the connection to a named sandbox ended, and return the message for its callers."""
        if reason == _CLOSED:
            return f"This connection to sandbox {self.name} was closed. Reconnect with Sandbox.attach()"
        is_gone = await self._is_gone(liveness, wait=0 if reason else _EXIT_SECONDS)
        if is_gone and reason != _EXPIRED and await liveness.was_destroyed():
            return f"Sandbox {self.name} is gone: it was destroyed"
        reason = reason or self.instance.last_words() or (_UNEXPLAINED if is_gone else "the connection was cut")
        self._closing_context.run(self.audit.record, "disconnect", reason=reason)
        if is_gone:
            return f"Sandbox {self.name} is gone: {reason}"
        self.channel.error_type = ProviderError
        return (
            f"Sandbox {self.name} may still be running, but this connection to it has ended: {reason}. A call that was "
            "in progress may have run in part. Reconnect with Sandbox.attach()"
        )

    async def _is_gone(self, liveness: Liveness, wait: float = 0) -> bool:
        return await self._has_expired() or await liveness.is_gone(wait)

    async def _has_expired(self) -> bool:
        if self._liveness:  # Another connection may have moved the end.
            return await self._liveness.has_expired()
        return bool(self.expires and time.time() >= self.expires)


class _Busy:
    def __init__(self, session: Session, path: str | None) -> None:
        self._session, self._path = session, path

    def __enter__(self) -> None:
        self._session._users += 1

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._session._users -= 1
        self._session.touch()
        if isinstance(error, OSError) and error.errno == USER_REFUSED and self._session.config.user == "root":
            raise ConfigError(f"user: {printable(str(error.strerror))}") from None
        if isinstance(error, OSError) and self._path and error.errno and not error.filename:
            error.filename = self._path


def _close_all() -> None:
    async def close() -> None:
        await asyncio.gather(*(session.close() for session in _open_sessions), return_exceptions=True)

    if _open_sessions:
        background.run(close())


exit_hooks.register(_close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_sessions.clear)
