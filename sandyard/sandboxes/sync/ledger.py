"""What a sandbox was last known to hold. That of a named sandbox is a file, which all its processes share."""

import asyncio
import json
import math
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel

from sandyard.sandboxes import paths, portal, state
from sandyard.sandboxes.guest.sync_entries import checksums, listings

_FOLDER = "sync"


class Baseline(BaseModel, frozen=True, defer_build=True):
    source: str
    """The real folder on the host, as it was checked at the start."""
    entries: dict[str, str] | None = None
    """`None` until the mount has been made in the sandbox."""
    sent: dict[str, str] = {}
    """Entries that were on their way in when a sync was cut off. They may or may not have arrived."""

    @cached_property
    def checksums(self) -> list[str]:
        return checksums(listings(self.entries or {}))


class _Baselines(state.Stored):
    """`sync/ID-EXPIRY.json`."""

    mounts: dict[str, Baseline]


class Ledger:
    """Baselines by mount point. Given the `id` of a sandbox, they are stored until it `expires` or is forgotten."""

    def __init__(self, id: str | None = None, expires: float = 0) -> None:
        self.baselines: dict[str, Baseline] = {}
        self._file_name = id and _file_name(id, expires)
        self._stored = b""
        self._turn = asyncio.Lock()

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Keep every other sync of this sandbox waiting, in any process, and bring `baselines` up to date."""
        async with self._turn, AsyncExitStack() as locks:
            if self._file_name:
                await locks.enter_async_context(state.locked("sync", self._file_name))
                await portal.in_thread(self._load)
            yield

    async def share(self, id: str, expires: float) -> None:
        """Store the baselines from now on. No other process may have this sandbox yet."""
        async with self._turn:
            self._file_name = _file_name(id, expires)
            await portal.in_thread(remove_expired)
            await portal.in_thread(self._save)

    def update(self, baselines: dict[str, Baseline]) -> None:
        """This blocks, so call it in a thread."""
        merged = self.baselines | baselines
        if merged == self.baselines:
            return
        self.baselines = merged
        if self._file_name:
            self._save()

    def _save(self) -> None:
        # Pydantic's own JSON refuses the names of files that are not UTF-8.
        content = json.dumps(_Baselines(mounts=self.baselines).model_dump()).encode()
        with state.replacing(self._path()) as file:
            file.write(content)
        self._stored = content

    def _load(self) -> None:
        path = self._path()
        if not path.exists():
            remove_expired()
        elif (content := path.read_bytes()) != self._stored and (stored := _Baselines.load(path)):
            self.baselines, self._stored = stored.mounts, content

    def _path(self) -> Path:
        return state.folder(_FOLDER) / str(self._file_name)


def _file_name(id: str, expires: float) -> str:
    return f"{id}-{math.ceil(expires)}.json"


def forget(id: str) -> None:
    for path in (paths.state_folder() / _FOLDER).glob(f"{id}-*.json"):
        path.unlink(missing_ok=True)


def remove_expired() -> None:
    for path in (paths.state_folder() / _FOLDER).glob("*-*.json"):
        expiry = path.stem.rpartition("-")[2]
        if expiry.isdecimal() and int(expiry) < time.time():
            path.unlink(missing_ok=True)
