"""Takes, stores and restores snapshots, which are archives of the files that a sandbox changed outside its mounts.

The guest writes and reads the archive with the same permissions as any command, so snapshots work on every provider.
The host stores the archive in the state folder and never unpacks it.
"""

from __future__ import annotations

import builtins
import errno
import functools
import hashlib
import os
import re
import secrets
import time
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, TypeVar

from pydantic import Field

from sandyard.sandboxes.cache import entries
from sandyard.sandboxes.channel.channel import NOTHING
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.concurrency.thread_streams import ThreadReader, ThreadWriter
from sandyard.sandboxes.environments.setup_inputs import Inputs
from sandyard.sandboxes.errors import ConfigError, ProviderError, SandyardWarning
from sandyard.sandboxes.session.session import Session
from sandyard.sandboxes.settings.config import Config
from sandyard.sandboxes.shared.frames import MAX_CHUNK
from sandyard.sandboxes.state import store
from sandyard.sandboxes.state.names import require_valid_name

T = TypeVar("T")

SETUP_PREFIX = "setup-"  # The id of every cached setup starts with this.
_ID = re.compile(r"[a-z0-9-]{1,64}")
_GENERATED_ID = re.compile(rf"[0-9a-f]{{16}}|{SETUP_PREFIX}[0-9a-f]{{24}}")
_HEADERS = 1 << 29  # An archive may be twice the disk limit, plus this many bytes for its tar headers.
_REPLACE_IT = "Take a new snapshot, and remove this one with `sandyard rm {id}`"
_ADVICE: dict[int | None, str] = {
    errno.ENOSPC: "Raise limits.disk, and limits.memory if the root is held in memory",
    **dict.fromkeys((errno.ENOENT, errno.EIO, errno.EINVAL), _REPLACE_IT),
}


class _Metadata(store.Stored):
    """The metadata in `snapshots/ID.json`. This file is written after `ID.tar`, so it marks a complete snapshot."""

    provider: str
    image: str | None
    created: float = Field(ge=0, lt=1e11)
    size: int
    expires: float | None  # Only the snapshots that Sandyard takes automatically expire.
    archive_sha256: str | None = None  # The first release did not store this.
    inputs: Inputs | None = None  # Set only for a cached setup that has mounts.
    cache_entries: tuple[str, ...] = ()
    needs_root: bool = False  # Root took it, so only root can restore its owners and its changes to the image.
    name: str | None = None
    mounts: tuple[str, ...] = ()  # The shared mounts' points, whose files are not in the archive.

    @classmethod
    def remedy(cls, path: Path) -> str:
        return f"Remove the snapshot with `sandyard rm {path.stem}`"


@dataclass(frozen=True)
class Snapshot:
    """A saved copy of a sandbox's files, excluding its shared mounts. Running processes are not saved.

    Take one with `Sandbox.snapshot`, and pass it to `Sandbox.start(snapshot=...)` to start a sandbox with those files.
    A snapshot stays in the state folder until it is deleted.
    """

    id: str
    """The identifier, which `Sandbox.start` accepts in place of this object."""

    provider: str
    """The provider on which the snapshot was taken. Sandboxes that start from it use the same one."""

    image: str | None
    """The image of the original sandbox, or `None` if it had none."""

    created: datetime
    """When the snapshot was taken, in UTC."""

    size: int
    """The size of the stored archive, in bytes."""

    name: str | None = None
    """The name that was passed to `Sandbox.snapshot`, if any. `Sandbox.start` accepts it as it does the id."""

    @classmethod
    def list(cls) -> builtins.list[Snapshot]:
        """Return the snapshots that the current user has taken, in any process, oldest first."""
        found = (_snapshot(id, metadata) for id, metadata in _stored() if metadata.expires is None)
        return sorted(found, key=lambda snapshot: snapshot.created)

    @classmethod
    async def alist(cls) -> builtins.list[Snapshot]:
        """Do the same as `list`, asynchronously."""
        return await background.arun(background.in_thread(cls.list))

    def delete(self) -> None:
        """Delete the snapshot, if it still exists. Sandboxes that were started from it are not affected."""
        delete(self.id)

    async def adelete(self) -> None:
        """Do the same as `delete`, asynchronously."""
        await background.arun(background.in_thread(self.delete))


def find(id: str) -> Snapshot | None:
    metadata = _Metadata.load(_path(id, ".json")) if _ID.fullmatch(id) else None
    return _snapshot(id, metadata) if metadata and not _has_expired(metadata) else None


def id_of_name(name: str) -> str | None:
    found = _Metadata.load_all(store.folder("snapshots"), warn=False)
    return next((id for id, metadata in found if metadata.name == name), None)


def find_setup(id: str, config: Config, copies: Sequence[str] = ()) -> Snapshot | None:
    """Return a cached setup, or `None` if it is missing or expired, or its inputs have changed or are unknown.

    `copies` are the ids of the sandbox's copied mounts in the cache, which change whenever the host's files do.
    """
    metadata = _Metadata.load(_path(id, ".json"))
    if not metadata or _has_expired(metadata) or entries.copies_among(metadata.cache_entries) != list(copies):
        return None
    if config._shared_mounts() and not (metadata.inputs and metadata.inputs.are_unchanged(config)):
        return None
    return _snapshot(id, metadata)


def require(snapshot: Snapshot | str) -> Snapshot:
    id = snapshot.id if isinstance(snapshot, Snapshot) else snapshot
    if isinstance(id, str) and (found := find(id) or find(id_of_name(id) or "")):
        return found
    raise ConfigError(
        f"snapshot: there is no snapshot {id!r:.80}. Snapshot.list() and `sandyard snapshot ls` show the existing ones"
    )


def cache_entries_of(snapshot: Snapshot) -> tuple[str, ...]:
    """Return the ids of the cached images and packages that the snapshot's sandbox used."""
    metadata = _Metadata.load(_path(snapshot.id, ".json"))
    return metadata.cache_entries if metadata else ()


def has_packages(snapshot: Snapshot) -> bool:
    return any(id.startswith("packages-") for id in cache_entries_of(snapshot))


def config_for(snapshot: Snapshot, config: Config) -> Config:
    """Return `config` with the snapshot's provider and image, since a snapshot stores only changes to that image."""
    if config.provider not in ("auto", snapshot.provider):
        raise ConfigError(f"snapshot: {snapshot.id} can only start on {snapshot.provider}, where it was taken")
    if config.user != "root" and (metadata := _Metadata.load(_path(snapshot.id, ".json"))) and metadata.needs_root:
        raise ConfigError(
            f"snapshot: {snapshot.id} was taken in a sandbox that ran as root, and only root can restore it. To allow "
            'that, start it with user="root" (--user root)'
        )
    return config.merge(provider=snapshot.provider, image=snapshot.image)


def warn_of_missing_mounts(snapshot: Snapshot, config: Config) -> None:
    metadata = _Metadata.load(_path(snapshot.id, ".json"))
    if metadata and (missing := [point for point in metadata.mounts if point not in config.mounts]):
        warnings.warn(
            f"Snapshot {snapshot.name or snapshot.id} was taken with a mount at {', '.join(missing)}, which this "
            "sandbox does not have. A snapshot holds no files of a shared mount, so set `mounts` (--mount) to see them",
            SandyardWarning,
            stacklevel=1,
        )


async def take_named(session: Session, name: str) -> Snapshot:
    """Take a snapshot with a name that no other snapshot has."""
    require_valid_name(name)
    if _GENERATED_ID.fullmatch(name):
        raise ConfigError(f"name: {name!r} looks like the id of a snapshot. Choose another name")
    async with store.locked("snapshot", name):
        if await background.in_thread(lambda: id_of_name(name)):
            raise ConfigError(f"name: a snapshot named {name!r} exists. Delete it, or choose another name")
        return await take(session, name=name)


async def take(
    session: Session,
    id: str | None = None,
    expires: float | None = None,
    inputs: Inputs | None = None,
    name: str | None = None,
) -> Snapshot:
    """Take a snapshot of a sandbox. If that fails or is cancelled, no files are left behind."""
    id = id or secrets.token_hex(8)

    def discard() -> None:
        with suppress(OSError, store.StateError):
            delete(id)

    try:
        save = functools.partial(session.file_call, "save", {}, NOTHING)
        _, size, sha256 = await store_archive(session, await background.in_thread(lambda: _path(id, ".tar")), save)
        layers = entries.layers_among(session.cache_entries)  # The archive has their files, so it does not need them.
        metadata = _Metadata(
            provider=session.provider,
            image=session.instance.base,
            created=time.time(),
            size=size,
            expires=expires,
            archive_sha256=sha256,
            inputs=inputs,
            cache_entries=tuple(entry for entry in session.cache_entries if entry not in layers),
            needs_root=session.config.user == "root",
            name=name,
            mounts=tuple(session.config._shared_mounts()),
        )
        await background.in_thread(lambda: metadata.save(_path(id, ".json")))
    except BaseException:
        await background.in_thread(discard)
        raise
    session.audit.record("snapshot", snapshot=id, size=size)
    return _snapshot(id, metadata)


async def store_archive(session: Session, path: Path, call: Callable[..., Awaitable[T]]) -> tuple[T, int, str]:
    """Stream the archive that `call` gets from the guest to `path`. Return the reply, and its size and SHA-256."""
    max_size = 2 * session.config.limits.disk + _HEADERS
    is_complete, size, digest = False, 0, hashlib.sha256()

    def write(chunks: Iterator[bytes]) -> None:
        nonlocal size
        with store.replacing(path) as file:
            for chunk in chunks:
                if size > max_size:
                    raise OSError(
                        errno.EFBIG, "The snapshot is over twice the disk limit. Sparse files count at their full size"
                    )
                size += file.write(chunk)
                digest.update(chunk)
            if not is_complete:
                raise OSError(errno.EIO, "The snapshot's archive is incomplete")

    async with ThreadWriter(write) as writing:
        reply = await call(on_data=writing.add)
        is_complete = True
    return reply, size, digest.hexdigest()


async def restore(session: Session, snapshot: Snapshot, skip: Sequence[str] = ()) -> None:
    """Restore a snapshot, except the folders in `skip`. The whole archive is verified before any of it is sent."""
    try:
        with ExitStack() as opened:
            file = await background.in_thread(lambda: open_checked(snapshot, opened))
            await send_archive(session, file, skip)
    except OSError as error:
        advice = _ADVICE.get(error.errno, "Start it with the limits and the mounts of the sandbox it was taken from")
        raise ProviderError(
            f"Snapshot {snapshot.id} cannot be restored: {error.strerror}. {advice.format(id=snapshot.id)}"
        ) from error


async def send_archive(session: Session, file: IO[bytes], skip: Sequence[str], used: int = 0) -> None:
    """Have the guest restore an archive. `used` bytes of the disk limit are taken already."""
    room = session.config.limits.disk - used if session.enforcement["disk"] == "watched" else None
    async with sending(file) as chunks:
        await session.file_call("restore", {"room": room, "skip": skip}, NOTHING, send=chunks)


@asynccontextmanager
async def sending(file: IO[bytes]) -> AsyncIterator[AsyncIterator[bytes]]:
    """Yield the chunks of an archive, which a thread reads until the block ends."""
    reading = ThreadReader(iter(functools.partial(file.read, MAX_CHUNK), b""))
    try:
        yield reading.chunks()
    finally:
        await reading.stop()


def identify_archive(snapshot: Snapshot) -> str | None:
    """Return text that changes whenever a snapshot's archive does.

    Return `None` if it is gone, or if Sandyard took it for a fork or a task and will soon delete it.
    """
    with suppress(OSError, store.StateError):
        metadata, info = _Metadata.load(_path(snapshot.id, ".json")), _path(snapshot.id, ".tar").stat()
        is_current = metadata and _snapshot(snapshot.id, metadata) == snapshot
        if metadata and is_current and (metadata.expires is None or snapshot.id.startswith(SETUP_PREFIX)):
            return store.digest(snapshot.id, metadata.created, metadata.archive_sha256, info.st_size, info.st_ctime_ns)
    return None


def open_checked(snapshot: Snapshot, opened: ExitStack) -> IO[bytes]:
    """Open a snapshot's archive until `opened` closes. Raise `OSError` if it is missing or damaged."""
    metadata = _Metadata.load(_path(id := snapshot.id, ".json"))
    if metadata is None or _snapshot(id, metadata) != snapshot:  # A cached setup can be replaced under the same id.
        raise OSError(errno.ENOENT, "It has been deleted")
    file = opened.enter_context(_path(id, ".tar").open("rb"))
    if os.fstat(file.fileno()).st_size < metadata.size:
        raise OSError(errno.EIO, "Its archive is damaged, and ends early")
    if metadata.archive_sha256 and metadata.archive_sha256 != hashlib.file_digest(file, "sha256").hexdigest():
        raise OSError(errno.EIO, "Its archive is damaged, and does not match its checksum")
    file.seek(0)
    return file


def remove_expired() -> list[str]:
    expired = [id for id, metadata in _stored() if _has_expired(metadata)]
    for id in expired:
        delete(id)
    return expired


def remove_unusable() -> list[str]:
    """Remove cached setups with damaged metadata, and return their ids. Also remove old archives with no metadata."""
    damaged = []
    for archive in store.folder("snapshots").glob("*.tar"):
        if not archive.with_suffix(".json").exists():
            store.remove_if_abandoned(archive)
    for path in store.folder("snapshots").glob(f"{SETUP_PREFIX}*.json"):
        with suppress(store.StateError):  # Keep a file that a newer version of Sandyard wrote.
            try:
                _Metadata.load(path)
            except store.DamagedError:
                delete(path.stem)
                damaged.append(path.stem)
    return damaged


def exists(id: str) -> bool:
    """Return whether either of the snapshot's files exists, even if it is damaged."""
    return bool(_ID.fullmatch(id)) and any(_path(id, suffix).exists() for suffix in (".json", ".tar"))


def delete(id: str) -> None:
    for suffix in (".json", ".tar"):
        _path(id, suffix).unlink(missing_ok=True)
    entries.remove_unused_copies()


def _stored() -> Iterator[tuple[str, _Metadata]]:
    return _Metadata.load_all(store.folder("snapshots"))


def _snapshot(id: str, metadata: _Metadata) -> Snapshot:
    created = datetime.fromtimestamp(metadata.created, UTC)
    return Snapshot(id, metadata.provider, metadata.image, created, metadata.size, metadata.name)


def _has_expired(metadata: _Metadata) -> bool:
    return metadata.expires is not None and metadata.expires < time.time()


def _path(id: str, suffix: str) -> Path:
    if not _ID.fullmatch(id):
        raise ConfigError(f"snapshot: {id!r} is not the id of a snapshot")
    return store.folder("snapshots") / f"{id}{suffix}"
