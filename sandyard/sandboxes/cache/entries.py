"""The files of the cache, and the locks that keep an entry from being removed while it is in use.

An entry is the folder `cache/ID`, and its description `cache/ID.json`. The description is written last and removed
first, so an entry that has one is complete. Its modification time is when the entry was last used.
"""

import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from sandyard.sandboxes.state import paths, store

ID = re.compile(r"[a-z]+-[0-9a-f]{24}")
COPY = "copy"  # the kind of entry that holds the files of a copied mount, as they were copied
LAYER = "layer"  # the kind of entry that holds the unpacked files of a snapshot
FOREIGN_FOLDER = "root"  # the folder of an entry whose files may belong to subordinate ids
_RECORD_FOLDERS = ("sandboxes", "snapshots")


class Description(store.Stored):
    """`cache/ID.json`."""

    label: str
    size: int
    created: float
    provider: str | None = None
    """The provider that keeps part of the entry elsewhere, as Docker does an image, and so must help to remove it."""

    @classmethod
    def remedy(cls, path: Path) -> str:
        return f"Remove it with `sandyard cache rm {path.stem}`"


@dataclass(frozen=True)
class Entry:
    """One built environment, as `sandyard cache ls` shows it. The times are in seconds since the epoch."""

    id: str
    label: str
    size: int
    created: float
    used: float


def entry_id(kind: str, *inputs: object) -> str:
    """Return the id of an entry. `kind` is a lower-case word, and `inputs` are JSON values that decide its content."""
    return f"{kind}-{store.digest(*inputs)}"


def folder(id: str) -> Path:
    return store.folder("cache") / id


def description_path(id: str) -> Path:
    return store.folder("cache") / f"{id}.json"


def listed() -> list[Entry]:
    """Return the complete entries, the least recently used first."""
    found = []
    for id, description in Description.load_all(store.folder("cache")):
        with suppress(FileNotFoundError):
            used = description_path(id).stat().st_mtime
            found.append(Entry(id, description.label, description.size, description.created, used))
    return sorted(found, key=lambda entry: entry.used)


def all_ids() -> set[str]:
    """Return the id of every entry that has any file, including those whose build or removal did not finish."""
    return {found[0] for name in os.listdir(store.folder("cache")) if (found := ID.match(name))}


def provider_of(id: str) -> str | None:
    """Return the provider that must help to remove an entry. The folder of a killed build has it in its name."""
    with suppress(store.DamagedError):
        if description := Description.load(description_path(id)):
            return description.provider
    named = (path.name.split("-", 3)[-1] for path in store.folder("cache").glob(f"{id}.unfinished-*-?*"))
    return next(named, None)


def recorded_users(id: str) -> list[str]:
    """Return the named sandboxes and snapshots that need an entry, each as a phrase such as "the snapshot 4f0a".

    Their records are searched as text, so that one which is damaged, or is from a later release, still counts.
    """
    users = []
    for name, noun in zip(_RECORD_FOLDERS, ("sandbox", "snapshot"), strict=True):
        for path in sorted(store.folder(name).glob("*.json")):
            with suppress(FileNotFoundError):
                if id.encode() in path.read_bytes():
                    users.append(f"the {noun} {path.stem}")
    return users


def copies_among(ids: Iterable[str]) -> list[str]:
    """Return the ids of the entries that belong to copied mounts."""
    return [id for id in ids if id.startswith(f"{COPY}-")]


def layers_among(ids: Iterable[str]) -> list[str]:
    """Return the ids of the entries that are layers of snapshots."""
    return [id for id in ids if id.startswith(f"{LAYER}-")]


def remove_unused_copies() -> None:
    """Remove the entries of copied mounts that no sandbox or snapshot needs. Unlike a build, they save no time."""
    with suppress(OSError, store.StateError):  # The next call tries again.
        for id in copies_among(all_ids()) if (paths.state_folder() / "cache").is_dir() else ():
            with closing(Lock(id, "use")) as lock:
                if lock.try_to_take() and not recorded_users(id):
                    delete_files(id)


def delete_files(id: str) -> None:
    """Delete all that the cache has of an entry. The caller must hold its build lock."""
    description_path(id).unlink(missing_ok=True)
    for path in store.folder("cache").glob(f"{id}*"):
        delete_tree(path)


def delete_tree(top: Path) -> None:
    """Delete a folder whatever the modes of the folders in it, without following links."""
    for _ in _walk(top, make_writable=True):
        pass
    shutil.rmtree(top)


def disk_usage(top: Path) -> int:
    """Return the bytes that a folder takes on disk. A file with several hard links counts once."""
    return sum({info.st_ino: info.st_blocks * 512 for info in _walk(top)}.values())


def _walk(top: Path, make_writable: bool = False) -> Iterator[os.stat_result]:
    pending = [os.fspath(top)]
    while pending:
        with suppress(FileNotFoundError, PermissionError):
            yield (info := os.lstat(path := pending.pop()))
            if stat.S_ISDIR(info.st_mode):
                if make_writable and ~info.st_mode & stat.S_IRWXU:
                    os.chmod(path, stat.S_IRWXU)
                pending += [os.path.join(path, name) for name in os.listdir(path)]


class Lock:
    """A lock on one entry, across processes. The kernel releases it when its process dies.

    The `use` lock is shared by the sandboxes that use the entry, and taken exclusively to remove it. The `build` lock
    is held by whoever writes the entry's files.
    """

    def __init__(self, id: str, purpose: str) -> None:
        self._path = f"{id}.{purpose}"
        self._descriptor: int | None = None

    def try_to_take(self, *, shared: bool = False) -> bool:
        import fcntl

        if self._descriptor is None:
            self._descriptor = os.open(store.folder("locks") / self._path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
