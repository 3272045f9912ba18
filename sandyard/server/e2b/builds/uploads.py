"""Keeps the archives that clients upload for `COPY` steps, until their builds end. The host never unpacks one."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass
from typing import IO

from sandyard.sandboxes.settings.units import format_size
from sandyard.sandboxes.state import store
from sandyard.server.context import Context
from sandyard.server.errors import Refusal

ARCHIVES_PER_KEY = 512
DISKS_PER_KEY = 4  # A key's archives may take this many times a sandbox's disk limit.
_FOLDER = "server-uploads"
_CHUNK = 1 << 18


@dataclass(eq=False)
class Archive:
    """One upload. Its file has no name, so nothing is left of it if the server is killed."""

    owner: str
    template_id: str
    hash: str
    size: int = 0
    file: IO[bytes] | None = None  # set once all of it has arrived

    async def read(self, offset: int, size: int) -> bytes:
        file = self.file
        return await asyncio.to_thread(lambda: os.pread(file.fileno(), size, offset)) if file else b""

    async def chunks(self) -> AsyncIterator[bytes]:
        for offset in range(0, self.size, _CHUNK):
            yield await self.read(offset, _CHUNK)


class Uploads:
    """The archives of all keys, including those that are still arriving."""

    def __init__(self, context: Context) -> None:
        self._context = context
        disks = (each.limits for each in context.settings.templates.values() if "disk" in each.limits.model_fields_set)
        self.max_size = max(limits.disk for limits in (context.config.limits, *disks))
        self._archives: set[Archive] = set()

    def find(self, template_id: str, hash: str) -> Archive | None:
        complete = (each for each in self._archives if each.file)
        return next((each for each in complete if (each.template_id, each.hash) == (template_id, hash)), None)

    async def receive(self, archive: Archive, body: AsyncIterable[bytes]) -> None:
        """Store an archive, unless the same one has arrived first. Refuse it if its key has too much stored."""
        self._archives.add(archive)
        file = None
        try:
            self._require_room(archive.owner)
            file = await asyncio.to_thread(lambda: tempfile.TemporaryFile(dir=store.folder(_FOLDER)))  # noqa: SIM115
            async for chunk in body:
                archive.size += len(chunk)
                if archive not in self._archives:
                    raise Refusal(404, "The build that this upload is for has ended")
                self._require_room(archive.owner)
                await asyncio.to_thread(file.write, chunk)
            await asyncio.to_thread(file.flush)
            if archive in self._archives and not self.find(archive.template_id, archive.hash):
                archive.file = file
        finally:
            if not archive.file:
                self._archives.discard(archive)
                self._close(file)

    def discard(self, template_id: str) -> None:
        for archive in [each for each in self._archives if each.template_id == template_id]:
            self._archives.remove(archive)
            self._close(archive.file)

    def _close(self, file: IO[bytes] | None) -> None:
        if file:
            self._context.start_task(asyncio.to_thread(file.close))

    def _require_room(self, owner: str) -> None:
        sizes, most = [each.size for each in self._archives if each.owner == owner], DISKS_PER_KEY * self.max_size
        if len(sizes) > ARCHIVES_PER_KEY or sum(sizes) > most:
            raise Refusal(
                429,
                f"A key's unfinished builds may have {ARCHIVES_PER_KEY} uploads, of {format_size(most)} together. Try "
                "again when one has ended",
            )
