"""Gets cache entries for one sandbox, building those that are missing, and keeps them from being removed."""

import asyncio
import os
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from pathlib import Path

from sandyard.sandboxes.cache import entries
from sandyard.sandboxes.cache.build import Build, Progress
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.state import store

_POLL_SECONDS = 0.05


class CacheHolder:
    """The cache entries that one sandbox uses. None of them can be removed until `release` is called.

    A named sandbox or a snapshot outlives this process, so its record stores `ids`, which also prevents a removal.
    """

    def __init__(self) -> None:
        self._locks: dict[str, entries.Lock] = {}
        self.has_built = False

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(self._locks)

    async def find(self, id: str) -> Path | None:
        """Hold an entry and return its folder, or return `None` if the cache does not have it."""
        if found := await self._hold(id):
            return found
        self._locks.pop(id).close()
        return None

    async def provide(
        self,
        id: str,
        label: str,
        fill: Callable[[Build], Awaitable[object]],
        provider: str | None = None,
        is_intact: Callable[[], Awaitable[bool]] | None = None,
        *,
        is_quiet: bool = False,
    ) -> Path:
        """Hold an entry and return its folder. If it is missing, call `fill` to build it first.

        Of the tasks and processes that want one entry, one builds it and the rest wait. A failed or cancelled build
        leaves nothing. `label` describes the entry to the user, as in "packages: pandas". If `provider` is given, its
        `_remove_cached` is called before the folder is deleted. If `is_intact` says that the provider's part of the
        entry is gone, the entry is built again. `is_quiet` hides the progress display.
        """
        try:
            if (found := await self._hold(id)) and (not is_intact or await is_intact()):
                return found
            with closing(entries.Lock(id, "build")) as lock:
                if not await background.in_thread(lock.try_to_take):
                    title = f"Waiting for the build of {label}"
                    with closing(await background.in_thread(lambda: Progress(title, is_quiet))):
                        await _take(lock)
                if (found := await background.in_thread(lambda: _find(id))) and (not is_intact or await is_intact()):
                    return found
                await _build(id, label, fill, provider, is_quiet)
                self.has_built = True
                return entries.folder(id)
        except BaseException:
            self._locks.pop(id).close()
            raise

    def has_other_users(self, id: str) -> bool:
        """Return whether another sandbox uses an entry that this one holds. This blocks."""
        is_alone = self._locks[id].try_to_take()
        is_held = self._locks[id].try_to_take(shared=True)
        return not (is_alone and is_held) or bool(entries.recorded_users(id))

    def release(self) -> None:
        """Stop holding every entry. This only closes descriptors, so it may be called on the event loop."""
        while self._locks:
            self._locks.popitem()[1].close()

    def release_one(self, id: str) -> None:
        """Stop holding one entry, if it is held."""
        if lock := self._locks.pop(id, None):
            lock.close()

    async def _hold(self, id: str) -> Path | None:
        lock = self._locks.setdefault(id, entries.Lock(id, "use"))

        def look() -> tuple[bool, Path | None]:
            is_held = lock.try_to_take(shared=True)
            return is_held, _find(id) if is_held else None

        while not (seen := await background.in_thread(look))[0]:  # The entry is being removed.
            await asyncio.sleep(_POLL_SECONDS)
        return seen[1]


async def _take(lock: entries.Lock) -> None:
    while not await background.in_thread(lock.try_to_take):
        await asyncio.sleep(_POLL_SECONDS)


def _find(id: str) -> Path | None:
    """Return the folder of a complete entry, and record that it was used now."""
    try:
        os.utime(entries.description_path(id))
    except FileNotFoundError:
        return None
    return entries.folder(id) if entries.folder(id).is_dir() else None


async def _build(
    id: str, label: str, fill: Callable[[Build], Awaitable[object]], provider: str | None, is_quiet: bool
) -> None:
    # The name is new each time, because a program that a killed build started may still be writing to the last one.
    unfinished = f"{id}.unfinished-{secrets.token_hex(4)}-{provider or ''}"

    def begin() -> Build:
        with suppress(PermissionError):  # A killed build left files that only `sandyard cache prune` can delete.
            entries.delete_files(id)
        entries.folder(unfinished).mkdir()
        return Build(entries.folder(unfinished), progress)

    def finish() -> None:
        size = entries.disk_usage(build.folder) + build.size_elsewhere
        build.folder.rename(entries.folder(id))
        description = entries.Description(label=label, size=size, created=time.time(), provider=provider)
        description.save(entries.description_path(id))

    def discard() -> None:
        with suppress(OSError, store.StateError):  # `sandyard cache prune` removes what is left.
            entries.delete_files(id)

    with closing(await background.in_thread(lambda: Progress(f"Preparing {label}", is_quiet))) as progress:
        try:
            build = await background.in_thread(begin)
            await fill(build)
            await background.in_thread(finish)
        except BaseException:
            await background.in_thread(discard)
            raise
