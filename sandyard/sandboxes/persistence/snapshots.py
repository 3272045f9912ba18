"""Snapshots: the files that a sandbox has changed outside its mounts, as an archive in the state folder.

The guest writes and reads the archive, with no more rights than any command, so this works on every provider. The host
stores it and never unpacks it.
"""

from __future__ import annotations

import builtins
import errno
import functools
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from sandyard.sandboxes import portal, state
from sandyard.sandboxes.channel import NOTHING
from sandyard.sandboxes.errors import ConfigError, ProviderError
from sandyard.sandboxes.guest.frames import MAX_CHUNK
from sandyard.sandboxes.pumps import ReadAhead, WriteBehind
from sandyard.sandboxes.session import Session
from sandyard.sandboxes.settings.config import Config

_ID = re.compile(r"[a-z0-9-]{1,64}")
_HEADERS = 1 << 29  # allowed on top of twice the disk limit, for the archive's own headers
_ADVICE: dict[int | None, str] = {
    errno.ENOSPC: "Raise limits.disk, and limits.memory if the root is held in memory",
    **dict.fromkeys((errno.ENOENT, errno.EIO, errno.EINVAL), "Take a new snapshot"),
}


class _Description(state.Stored):
    """`snapshots/ID.json`, beside `ID.tar`. It is written last, so a snapshot that has one is whole."""

    provider: str
    image: str | None
    created: float
    size: int
    expires: float | None  # Only those that Sandyard takes for itself have one.


@dataclass(frozen=True)
class Snapshot:
    """A sandbox's files outside its mounts, and none of its processes. `Sandbox.start(snapshot=...)` forks it."""

    id: str
    provider: str
    image: str | None
    created: datetime
    size: int

    @classmethod
    def list(cls) -> builtins.list[Snapshot]:
        """The snapshots that this user has taken, from any process, oldest first."""
        found = (_snapshot(id, description) for id, description in _stored() if description.expires is None)
        return sorted(found, key=lambda snapshot: snapshot.created)

    @classmethod
    async def alist(cls) -> builtins.list[Snapshot]:
        return await portal.arun(portal.in_thread(cls.list))

    def delete(self) -> None:
        """Forks that have started are not affected. Calling it again does nothing."""
        _delete(self.id)

    async def adelete(self) -> None:
        await portal.arun(portal.in_thread(self.delete))


def find(id: str) -> Snapshot | None:
    description = _Description.load(_path(id, ".json")) if _ID.fullmatch(id) else None
    return _snapshot(id, description) if description and not _has_expired(description) else None


def require(snapshot: Snapshot | str) -> Snapshot:
    id = snapshot.id if isinstance(snapshot, Snapshot) else snapshot
    if isinstance(id, str) and (found := find(id)):
        return found
    raise ConfigError(f"snapshot: there is no snapshot {id!r}. Snapshot.list() gives those that exist")


def config_for(snapshot: Snapshot, config: Config) -> Config:
    """A snapshot holds only changes, so a fork runs on the very image that it was taken on."""
    if config.provider not in ("auto", snapshot.provider):
        raise ConfigError(f"snapshot: {snapshot.id} can only start on {snapshot.provider}, where it was taken")
    return config.merge(provider=snapshot.provider, image=snapshot.image)


async def take(session: Session, id: str | None = None, expires: float | None = None) -> Snapshot:
    """After a failure or a cancellation, no file of it is left."""
    id = id or secrets.token_hex(8)
    try:
        size = await _store_archive(session, _path(id, ".tar"))
        description = _Description(
            provider=session.provider, image=session.instance.base, created=time.time(), size=size, expires=expires
        )
        await portal.in_thread(lambda: description.save(_path(id, ".json")))
    except BaseException:
        with suppress(OSError):
            _delete(id)
        raise
    session.trail.record("snapshot", snapshot=id, size=size)
    return _snapshot(id, description)


async def _store_archive(session: Session, path: Path) -> int:
    max_size = 2 * session.config.limits.disk + _HEADERS
    is_whole = False

    def store(chunks: Iterator[bytes]) -> None:
        with state.replacing(path) as file:
            for chunk in chunks:
                if file.tell() > max_size:
                    raise OSError(errno.EFBIG, "The snapshot is far over the disk limit. Sparse files count in full")
                file.write(chunk)
            if not is_whole:
                raise OSError(errno.EIO, "The snapshot was cut short")

    async with WriteBehind(store) as writing:
        await session.file_call("save", {}, NOTHING, on_data=writing.add)
        is_whole = True
    return path.stat().st_size


async def restore(session: Session, snapshot: Snapshot) -> None:
    room = session.config.limits.disk if session.enforcement["disk"] == "watched" else None
    try:
        with _path(snapshot.id, ".tar").open("rb") as file:
            reading = ReadAhead(iter(functools.partial(file.read, MAX_CHUNK), b""))
            try:
                await session.file_call("restore", {"room": room}, NOTHING, send=reading.chunks())
            finally:
                await reading.stop()
    except OSError as error:
        advice = _ADVICE.get(error.errno, "Start it with the limits and the mounts of the sandbox it was taken from")
        raise ProviderError(f"Snapshot {snapshot.id} cannot be restored: {error.strerror}. {advice}") from error


def remove_expired() -> list[str]:
    expired = [_snapshot(id, description) for id, description in _stored() if _has_expired(description)]
    for snapshot in expired:
        snapshot.delete()
    return [snapshot.id for snapshot in expired]


def _delete(id: str) -> None:
    for suffix in (".json", ".tar"):
        _path(id, suffix).unlink(missing_ok=True)


def _stored() -> Iterator[tuple[str, _Description]]:
    return _Description.load_all(state.folder("snapshots"))


def _snapshot(id: str, description: _Description) -> Snapshot:
    created = datetime.fromtimestamp(description.created, UTC)
    return Snapshot(id, description.provider, description.image, created, description.size)


def _has_expired(description: _Description) -> bool:
    return description.expires is not None and description.expires < time.time()


def _path(id: str, suffix: str) -> Path:
    if not _ID.fullmatch(id):
        raise ConfigError(f"snapshot: {id!r} is not the id of a snapshot")
    return state.folder("snapshots") / f"{id}{suffix}"
