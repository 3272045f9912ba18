"""Watches a folder in a sandbox. `guest/file_workers/watches.py` describes the calls."""

import asyncio
import errno
import math
import secrets
from dataclasses import dataclass
from typing import Literal

from pydantic import TypeAdapter

from sandyard.sandboxes.channel.channel import NOTHING
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.concurrency.background import on_loop
from sandyard.sandboxes.session import users
from sandyard.sandboxes.session.details import Details, fetch_records
from sandyard.sandboxes.session.session import FILE_REPLY_SECONDS, Session


@dataclass(frozen=True, slots=True)
class Change:
    """Something that happened in a watched folder. A rename is a `rename` of the old name and a `create` of the new."""

    kind: Literal["create", "write", "remove", "rename", "chmod"]
    name: str
    """The path relative to the watched folder."""
    details: Details | None
    """The file as it was when the change was fetched, if that was asked for and it still existed."""


_CHANGE = TypeAdapter(Change)


class Watch:
    """A watch on a folder, from `start` until `close` or the end of the session. Any event loop can use it.

    With a `prefix`, each change has its file's details, and in them the extended attributes that start with it.
    """

    def __init__(self, session: Session, path: str, recursive: bool, user: str | None, prefix: str | None) -> None:
        self._session, self._path, self._recursive, self._prefix = session, path, recursive, prefix
        self._identity = {"handle": secrets.token_hex(8), **users.argument(session, user)}
        self._announced = asyncio.Event()
        self._call: asyncio.Task[None] | None = None
        self._error: Exception | None = None

    @on_loop
    async def start(self) -> None:
        """Return once the folder is being watched. Call `close` even if this fails."""
        self._call = background.start_task(self._hold())
        with self._session.busy(self._path):
            if not await self.wait(FILE_REPLY_SECONDS):
                raise OSError(errno.ETIMEDOUT, "The watcher took too long to start")

    @on_loop
    async def wait(self, seconds: float) -> bool:
        """Wait at most `seconds`, and return whether `take` may have something new."""
        try:
            async with asyncio.timeout(seconds):
                await self._announced.wait()
        except TimeoutError:
            return False
        if self._error:
            raise self._error
        self._announced.clear()
        return True

    @on_loop
    async def take(self) -> list[Change]:
        """Return all the changes since the last call. Once some were lost, raise `OSError` with `WATCH_LIMIT`."""
        return await fetch_records(self._session, "take_changes", {**self._identity, "prefix": self._prefix}, _CHANGE)

    @on_loop
    async def close(self) -> None:
        if self._call and self._call.cancel():
            await asyncio.wait([self._call])

    async def _hold(self) -> None:
        async def on_data(kind: int, data: bytes) -> None:
            self._announced.set()

        arguments = {"path": self._path, "recursive": self._recursive, **self._identity}
        try:
            await self._session.sync.push()
            await self._session.channel.call("watch", arguments, NOTHING, reply_timeout=math.inf, on_data=on_data)
            raise OSError(errno.EIO, "The sandbox stopped the watcher")
        except Exception as error:
            self._error = error
            self._announced.set()
