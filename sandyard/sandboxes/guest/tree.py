"""Finds files beneath a folder by directory descriptors, so that no link, however timed, leads out of it."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import contextmanager, suppress
from itertools import islice

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable, Iterator
    from typing import BinaryIO

    Identity = tuple[int, int]

MAX_DEPTH = 200
MAX_ENTRIES = 200_000
_MAX_LINKS = 40


class Elsewhere(PermissionError):
    """The path leads to a place that only the sandbox can see."""

    def __init__(self) -> None:
        super().__init__(errno.EACCES, "A link leads out of the folder")


def failure(code: int, message: str | None = None) -> OSError:
    return OSError(code, message or os.strerror(code))


def split(path: str) -> list[str]:
    return [name for name in path.split("/") if name not in ("", ".")]


class Tree:
    """A folder, as it looks from inside a sandbox where it stands at `mount_point`.

    Paths start at the folder. Links are followed as the sandbox's shell would follow them. `mounts` are all the
    sandbox's mount points: they cannot be deleted, and those that cover a part of a mounted folder lead `Elsewhere`.
    """

    def __init__(self, folder: str, mount_point: str = "/", mounts: Iterable[str] = (), read_only: bool = False):
        self._root = -1
        self._root = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        self._base = split(mount_point)
        self._mounts = [split(mount) for mount in mounts]
        self._read_only = read_only
        self._covered: frozenset[Identity] = frozenset()
        self._covered = frozenset(self._find_covered())

    @property
    def has_sandbox(self) -> bool:
        """Whether there is a sandbox to ask about what lies `Elsewhere`."""
        return bool(self._mounts)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self._root >= 0:
            close(self._root)

    @contextmanager
    def locate(self, path: str, *, follow: bool = True, create: bool = False) -> Iterator[Place]:
        """Yield the place of `path`, which need not exist. With `create`, missing parents are made."""
        if "\0" in path:
            raise failure(errno.EINVAL, "A path cannot hold a NUL character")
        base = self._base
        here = list(base)
        folders = [self._root]  # the root, then one for each name of `here` past `base`
        ahead = split(path)[::-1]
        name = "."
        links = 0
        try:
            while ahead:
                step = ahead.pop()
                if step == "..":
                    del here[-1:]
                    if len(folders) > 1:
                        os.close(folders.pop())
                    continue
                if len(here) < len(base):
                    if step != base[len(here)]:
                        raise Elsewhere
                    here.append(step)
                    continue
                target = _link_target(folders[-1], step) if ahead or follow else None
                if target is not None:
                    links += 1
                    if links > _MAX_LINKS:
                        raise failure(errno.ELOOP)
                    ahead += split(target)[::-1] + [".."] * (len(here) if target.startswith("/") else 0)
                elif ahead:
                    if len(folders) > MAX_DEPTH:
                        raise failure(errno.ENAMETOOLONG, f"Folders are nested more than {MAX_DEPTH} deep")
                    folders.append(self.place(folders[-1], step).enter(create=create))
                    here.append(step)
                else:
                    name = step
            if len(here) < len(base):
                raise Elsewhere
            full = here if name == "." else [*here, name]
            place = self.place(folders[-1], name)
            place.is_pinned = name == "." or any(mount[: len(full)] == full for mount in self._mounts)
            place.is_mounted = any(full[: len(mount)] == mount for mount in self._mounts)
            yield place
        finally:
            for fd in folders[1:]:
                os.close(fd)

    def destination(self, path: str, file_name: str | None) -> str:
        """Where a copy goes: a file that is copied onto a folder lands inside it, as with `cp`."""
        with suppress(FileNotFoundError), self.locate(path) as place:
            if file_name and stat.S_ISDIR(place.stat().st_mode):
                return os.path.join(path, file_name)
        return path

    def place(self, folder: int, name: str) -> Place:
        return Place(folder, name, self._read_only, self._covered)

    def _find_covered(self) -> Iterator[Identity]:
        """A covered folder is known by its identity, since a link or a renamed parent gives it another path."""
        depth = len(self._base)
        for mount in self._mounts:
            if 0 < depth < len(mount) and mount[:depth] == self._base:
                with suppress(OSError), self.locate("/".join(mount[depth:])) as place:
                    yield _identity(place.stat())


class Place:
    """A name in an open folder. Nothing here follows a link, or waits on a FIFO or a device."""

    def __init__(self, folder: int, name: str, read_only: bool = False, covered: Collection[Identity] = ()) -> None:
        self.folder, self.name = folder, name
        self.is_pinned = self.is_mounted = False
        self._read_only, self._covered = read_only, covered

    def stat(self) -> os.stat_result:
        return os.stat(self.name, dir_fd=self.folder, follow_symlinks=False)

    def enter(self, *, create: bool = False, listable: bool = False) -> int:
        """Open the folder that is here."""
        access = os.O_RDONLY if listable else getattr(os, "O_PATH", os.O_RDONLY)
        try:
            fd = os.open(self.name, access | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=self.folder)
        except FileNotFoundError:
            if not create:
                raise
            self._make_folder()
            return self.enter(listable=listable)
        if self._covered and _identity(os.fstat(fd)) in self._covered:
            os.close(fd)
            raise Elsewhere
        return fd

    def open(self) -> BinaryIO:
        """Open the regular file that is here, for reading."""
        _require_regular(self.stat())
        fd = os.open(self.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=self.folder)
        try:
            _require_regular(os.fstat(fd))
        except OSError:
            os.close(fd)
            raise
        return open(fd, "rb")

    def write(self, content: Iterable[bytes], mode: int | None = None, modified: float | None = None) -> None:
        """Replace the file in one step, keeping its permissions and owner. After a failure the old content stands."""
        self._require_writable()
        old = None
        with suppress(FileNotFoundError):
            old = self.stat()
        if old and stat.S_ISLNK(old.st_mode):
            old = None
        if old:
            _require_regular(old)
            if mode is None and not os.access(self.name, os.W_OK, dir_fd=self.folder):
                raise failure(errno.EROFS if os.statvfs(self.folder).f_flag & os.ST_RDONLY else errno.EACCES)
            mode = old.st_mode if mode is None else mode
        with self._draft() as draft:
            meanwhile = 0o666 if mode is None else 0o600  # The content may be private.
            fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, meanwhile, dir_fd=self.folder)
            with open(fd, "wb") as file:
                file.writelines(content)
                file.flush()
                if mode is not None:
                    os.fchmod(fd, mode & 0o777)
                if modified is not None:
                    os.utime(fd, (modified, modified))
                self._give_away(fd, old or os.fstat(self.folder))

    def link(self, target: str) -> None:
        self._require_writable()
        with self._draft() as draft:
            os.symlink(target, draft, dir_fd=self.folder)

    def delete(self, check: Callable[[], None], depth: int = 0) -> None:
        """Remove what is here, and all beneath it. A link is removed, never its target."""
        check()
        self._require_writable()
        if self.is_pinned:
            raise failure(errno.EBUSY, "It is, or holds, a mount point; delete the files in it instead")
        if not stat.S_ISDIR(self.stat().st_mode):
            os.unlink(self.name, dir_fd=self.folder)
            return
        if depth > MAX_DEPTH:
            raise failure(errno.ENAMETOOLONG, f"Folders are nested more than {MAX_DEPTH} deep")
        with self.listing() as (fd, entries):
            for entry in entries:
                Place(fd, entry.name, covered=self._covered).delete(check, depth + 1)
        os.rmdir(self.name, dir_fd=self.folder)

    @contextmanager
    def listing(self) -> Iterator[tuple[int, list[os.DirEntry[str]]]]:
        """Yield the open folder and its entries, by name."""
        fd = self.enter(listable=True)
        try:
            with os.scandir(fd) as entries:
                found = sorted(islice(entries, MAX_ENTRIES + 1), key=lambda entry: entry.name)
            if len(found) > MAX_ENTRIES:
                raise failure(errno.E2BIG, f"A folder has more than {MAX_ENTRIES} entries; use the shell on it")
            yield fd, found
        finally:
            os.close(fd)

    def _make_folder(self) -> None:
        self._require_writable()
        with suppress(FileExistsError):
            os.mkdir(self.name, 0o755, dir_fd=self.folder)
            self._give_away(self.name, os.fstat(self.folder))

    @contextmanager
    def _draft(self) -> Iterator[str]:
        draft = f".sandyard-{os.urandom(8).hex()}"
        try:
            yield draft
            os.rename(draft, self.name, src_dir_fd=self.folder, dst_dir_fd=self.folder)
        except BaseException:
            with suppress(OSError):
                os.unlink(draft, dir_fd=self.folder)
            raise

    def _give_away(self, new: int | str, like: os.stat_result) -> None:
        """What root makes in another user's folder is theirs, or their sandbox could not change it."""
        if os.geteuid() == 0 and like.st_uid != 0:
            with suppress(PermissionError):
                if isinstance(new, int):
                    os.fchown(new, like.st_uid, like.st_gid)
                else:
                    os.chown(new, like.st_uid, like.st_gid, dir_fd=self.folder, follow_symlinks=False)

    def _require_writable(self) -> None:
        if self._read_only:
            raise failure(errno.EROFS)


def _identity(info: os.stat_result) -> Identity:
    return info.st_dev, info.st_ino


def _link_target(folder: int, name: str) -> str | None:
    try:
        return os.readlink(name, dir_fd=folder)
    except OSError:
        return None


def _require_regular(info: os.stat_result) -> None:
    if stat.S_ISDIR(info.st_mode):
        raise failure(errno.EISDIR)
    if not stat.S_ISREG(info.st_mode):
        raise failure(errno.EINVAL, "Not a regular file, but a FIFO, a socket or a device")
