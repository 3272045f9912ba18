"""A running sandbox, as the rest of the package sees it: an instance, and the channel to its guest."""

import asyncio
import atexit
import os
import posixpath
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from pydantic import TypeAdapter

from sandyard.sandboxes import portal
from sandyard.sandboxes.channel import Channel, OnData
from sandyard.sandboxes.config import Config
from sandyard.sandboxes.errors import SandyardError
from sandyard.sandboxes.guest.frames import FILE_WORKERS
from sandyard.sandboxes.providers.base import Enforcement, Instance

T = TypeVar("T")
RemotePath = str | os.PathLike[str]

FILE_PATIENCE_SECONDS = 60.0

_open_sessions: set["Session"] = set()


class Session:
    """Lives on the background loop. However it ends, the instance is destroyed, at the latest when Python exits."""

    def __init__(self, id: str, provider: str, config: Config, enforcement: Enforcement, instance: Instance) -> None:
        self.id, self.provider, self.config, self.enforcement = id, provider, config, enforcement
        self.channel = Channel(instance, self._on_break)
        self._instance = instance
        self._loop = portal.loop()
        # Calls wait for a worker here rather than in the guest, where their data would take its memory.
        self._file_workers = asyncio.Semaphore(FILE_WORKERS)
        self._failure_to_end: SandyardError | None = None
        _open_sessions.add(self)

    def absolute(self, path: RemotePath) -> str:
        return posixpath.join(self.config.workdir, os.fspath(path))

    async def file_call(
        self,
        operation: str,
        arguments: Mapping[str, Any],
        reply: TypeAdapter[T],
        *,
        send: AsyncIterator[bytes] | None = None,
        on_data: OnData | None = None,
    ) -> T:
        """Ask for one of the operations of `guest.files`."""
        async with self._file_workers:
            with self.naming(arguments.get("path")):
                return await self.channel.call(
                    operation,
                    arguments,
                    reply,
                    patience=FILE_PATIENCE_SECONDS,
                    is_transfer=True,
                    send=send,
                    on_data=on_data,
                )

    @contextmanager
    def naming(self, path: str | None) -> Iterator[None]:
        """Give an error from the guest the path that it is about."""
        try:
            yield
        except OSError as error:
            if path and error.errno and not error.filename:
                error.filename = path
            raise

    def abandon(self) -> None:
        """Begin to close, from any thread, without waiting."""
        if self in _open_sessions:
            self._loop.call_soon_threadsafe(self.channel.end, "it was closed")

    async def close(self) -> None:
        if self._loop is not portal.loop():
            return  # This is a forked child, and the sandbox is its parent's.
        await asyncio.shield(self.channel.end("it was closed"))
        failure, self._failure_to_end = self._failure_to_end, None
        if failure:
            raise failure

    async def _on_break(self, reason: str | None) -> str:
        try:
            await self._instance.destroy()
        except SandyardError as error:
            self._failure_to_end = None if reason is None else error
        finally:
            _open_sessions.discard(self)
        reason = reason or self._instance.last_words() or "it was removed from outside, or it ran out of memory"
        return f"Sandbox {self.id} is gone: {reason}"


async def once(data: bytes) -> AsyncIterator[bytes]:
    yield data


@atexit.register
def _close_all() -> None:
    async def close() -> None:
        await asyncio.gather(*(session.close() for session in _open_sessions), return_exceptions=True)

    if _open_sessions:
        portal.run(close())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_sessions.clear)
