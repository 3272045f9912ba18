"""Saves a sandbox's changed files as a tar stream, and restores them in a new sandbox of the same image.

Users have stored snapshots in format 1, so it must stay readable:

The first member is named `header`, and holds the JSON `{"version": 1, "home": PATH}`. Then come the changed files,
folders, symbolic links and hard links, under their absolute paths, with parents first. FIFOs and sockets are left out.

Each readable folder is followed by a member named `names`, which lists the folder's entries, separated by NUL. The list
for `/` follows the header. A restore uses these lists to find out which of the image's files were deleted.

Only a sandbox whose commands run as root writes format 2, in which members also have their owners and set-id bits.
"""

from __future__ import annotations

import errno
import json
import os
import stat
from contextlib import ExitStack, closing, contextmanager, suppress

from sandyard.sandboxes.guest.system.changed_files import TemporarilyReadable, changed_files, chmod, starts_layer
from sandyard.sandboxes.shared.files import tar
from sandyard.sandboxes.shared.files.safe_path import failure
from sandyard.sandboxes.shared.frames import MAX_CHUNK
from sandyard.sandboxes.shared.posix_paths import is_within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator, Iterator, Sequence
    from typing import BinaryIO

    from sandyard.sandboxes.guest.system.root_setup import RootSetup
    from sandyard.sandboxes.shared.files.safe_path import SafePath
    from sandyard.sandboxes.shared.files.stream import Stream
    from sandyard.sandboxes.shared.files.tree import Tree

VERSION, _WITH_OWNERS = 1, 2
HEADER, NAMES = "header", "names"  # These cannot clash with a file, since every path starts with a slash.
_BLOCK = 4096
_GONE_OR_REPLACED = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.EINVAL)


def save(stream: Stream, tree: Tree, root_setup: RootSetup) -> None:
    """Write a snapshot to `stream`.

    Commands may run meanwhile. A file that disappears is left out, and one that shrinks is padded with NUL bytes.
    """
    with closing(_Saving(stream, tree, root_setup).pieces()) as pieces:
        for chunk in tar.in_chunks(pieces):
            stream.write(chunk)


def restore(stream: Stream, tree: Tree, root_setup: RootSetup, room: int | None, skip: Sequence[str] = ()) -> None:
    """Restore the snapshot in `stream`, except what it has in the folders `skip`.

    `room` is the disk limit, or `None` if the file system enforces that itself.
    """
    with ExitStack() as finish:
        _Restoring(stream, tree, root_setup, room, finish).replay({*root_setup.excluded_paths, *skip})


class _Saving:
    def __init__(self, stream: Stream, tree: Tree, root_setup: RootSetup) -> None:
        self._stream, self._tree, self._root_setup = stream, tree, root_setup
        self._first_names: dict[tuple[int, int, int], str] = {}  # the first path seen of each hard-linked file

    def pieces(self) -> Generator[bytes, None, None]:
        version = _WITH_OWNERS if self._root_setup.root else VERSION
        yield _metadata_member(HEADER, json.dumps({"version": version, "home": self._root_setup.home}).encode())
        yield _names_in("/")
        with closing(changed_files(self._root_setup, self._stream.check, with_moved=True)) as changes:
            for path, info in changes:
                with _with_path_in_errors(path), ExitStack() as opened:
                    try:
                        head, file, size = self._open(path, info, opened)
                    except OSError as error:
                        if error.errno in _GONE_OR_REPLACED:
                            continue
                        raise
                    yield head
                    if file:
                        yield from _content(file, size)

    def _open(self, path: str, info: os.stat_result, opened: ExitStack) -> tuple[bytes, BinaryIO | None, int]:
        """Return the tar header for `path`, the open file to read its content from (if any), and the content's size."""
        if self._came_with_sandbox(path, info):
            return b"", None, 0
        location = opened.enter_context(self._tree.locate(path, follow=False))
        if stat.S_ISDIR(info.st_mode):
            return self._head(path, info, tar.FOLDER) + (_names_in(path) if os.access(path, os.R_OK) else b""), None, 0
        if stat.S_ISLNK(info.st_mode):
            return self._head(path, info, tar.LINK, os.readlink(path)), None, 0
        if not stat.S_ISREG(info.st_mode):
            return b"", None, 0
        with TemporarilyReadable(self._root_setup) as readable:
            info = readable.make_readable(path)
            file = opened.enter_context(location.open())
        if info.st_nlink > 1:
            first = self._first_names.setdefault((info.st_dev, info.st_ino, info.st_mtime_ns), path)
            if first != path:
                return self._head(path, info, tar.HARD_LINK, first), None, 0
        return self._head(path, info, tar.FILE), file, info.st_size

    def _head(self, path: str, info: os.stat_result, kind: bytes, target: str = "") -> bytes:
        size = info.st_size if kind == tar.FILE else 0
        member = tar.Member(path, kind, size, info.st_mode & 0o1777, int(info.st_mtime), target)
        if self._root_setup.root:
            member.mode, member.owner = stat.S_IMODE(info.st_mode), (info.st_uid, info.st_gid)
        return member.header()

    def _came_with_sandbox(self, path: str, info: os.stat_result) -> bool:
        """Return whether the file was created as part of starting the sandbox, and so does not belong in a snapshot.

        That is so if no command could have written it or moved it here, or if the guest wrote it and it is unchanged.
        """
        if self._root_setup.is_in_read_only_packages(path):
            return True
        if stat.S_ISDIR(info.st_mode):
            return False
        is_ours = info.st_uid == self._root_setup.uid or os.access(path, os.W_OK) or _may_replace(path, info)
        return not is_ours or self._root_setup.is_unchanged_default(path)


class _Restoring:
    def __init__(self, stream: Stream, tree: Tree, root_setup: RootSetup, room: int | None, finish: ExitStack) -> None:
        self._stream, self._tree, self._root_setup, self._finish = stream, tree, root_setup, finish
        self._room = float("inf") if room is None else room
        self._old_home, self._has_owners = root_setup.home, False

    def replay(self, skipped: set[str]) -> None:
        reader = tar.Reader(iter(self._stream.read, b""), hard_links=True)
        folder = "/"
        for member in reader.members():
            content = reader.content(member.size)
            if member.name == HEADER:
                self._old_home, self._has_owners = read_header(b"".join(content))
            elif member.name == NAMES:
                if folder:
                    self._delete_others(folder, set(os.fsdecode(b"".join(content)).split("\0")), skipped)
            else:
                path = self._moved_home(member.name)
                is_ours = not any(is_within(path, other) for other in skipped)
                folder = path if is_ours and path == member.name else ""
                if is_ours:
                    with _with_path_in_errors(path), self._tree.locate(path, follow=False, create=True) as location:
                        self._write(location, path, member, content)
            for _ in content:
                pass
        if not reader.is_at_end():
            raise failure(errno.EIO, "Its archive is damaged, and ends early")

    def _moved_home(self, path: str) -> str:
        return moved_home(path, self._old_home, self._root_setup.home)

    def _write(self, location: SafePath, path: str, member: tar.Member, content: Iterator[bytes]) -> None:
        self._room -= space_for(member)
        if self._room < 0:
            raise failure(errno.ENOSPC)
        with suppress(FileNotFoundError):
            old = location.stat().st_mode
            if not (stat.S_ISDIR(old) if member.kind == tar.FOLDER else stat.S_ISREG(old) and member.kind == tar.FILE):
                self._delete(location, path)
        if member.kind == tar.FOLDER:
            os.close(location.enter(create=True))
            chmod(path, member.mode | 0o700)
            # Set the real mode last, because it may forbid writing into the folder.
            self._finish.callback(self._set_owner, path, member)
            self._finish.callback(_set_attributes, path, member)
        elif member.kind == tar.LINK:
            location.link(member.target)
        elif member.kind == tar.HARD_LINK:
            os.link(self._moved_home(member.target), path)
        elif not os.path.exists(path) or _may_replace(path, location.stat()):
            location.write(content, member.mode, member.modified)
        else:  # The file cannot be replaced, so overwrite it. An image's file may be writable when its folder is not.
            chmod(path, 0o600)
            with open(path, "wb") as file:
                file.writelines(content)
            _set_attributes(path, member)
        if member.kind in (tar.FILE, tar.LINK):
            self._set_owner(path, member)

    def _set_owner(self, path: str, member: tar.Member) -> None:
        """Restore the owner and then the whole mode, because a change of owner clears the set-id bits."""
        if self._has_owners:
            os.lchown(path, *member.owner)
            if member.kind != tar.LINK:
                os.chmod(path, member.mode)

    def _delete_others(self, folder: str, names: set[str], skipped: set[str]) -> None:
        needed = {self._root_setup.home, self._root_setup.environment["HOME"], self._root_setup.workdir, *skipped}
        for name in set(os.listdir(folder)) - names:
            path = os.path.join(folder, name)
            with _with_path_in_errors(path), self._tree.locate(path, follow=False) as location:
                info = location.stat()
                is_from_image = info.st_ctime_ns < self._root_setup.started and not starts_layer(
                    path, info, self._root_setup
                )
                if is_from_image and not any(is_within(other, path) for other in needed):
                    self._delete(location, path)

    def _delete(self, location: SafePath, path: str) -> None:
        if stat.S_ISDIR(location.stat().st_mode) and not location.is_pinned:
            _make_deletable(path)
        location.delete(self._stream.check)


def moved_home(path: str, old_home: str, home: str) -> str:
    """Map a path in the original home folder to this sandbox's home folder.

    The two can differ, because the user that runs commands depends on the sandbox's mounts.
    """
    return home + path[len(old_home) :] if is_within(path, old_home) else path


def space_for(member: tar.Member) -> int:
    """Return the bytes that a member counts for against the disk limit."""
    return 0 if member.kind == tar.HARD_LINK else max(member.size + -member.size % _BLOCK, _BLOCK)


def read_header(header: bytes) -> tuple[str, bool]:
    """Return the home folder of the original sandbox, and whether the members have owners."""
    try:
        fields = json.loads(header)
        if fields["version"] > _WITH_OWNERS:
            raise failure(errno.EINVAL, "It was taken by a newer Sandyard")
        return str(fields["home"]), fields["version"] == _WITH_OWNERS
    except (ValueError, LookupError, TypeError):
        raise tar.malformed("its header is damaged") from None


def _content(file: BinaryIO, size: int) -> Iterator[bytes]:
    for start in range(0, size, MAX_CHUNK):
        wanted = min(MAX_CHUNK, size - start)
        yield file.read(wanted).ljust(wanted, b"\0")
    yield tar.padding(size)


def _names_in(folder: str) -> bytes:
    return _metadata_member(NAMES, os.fsencode("\0".join(os.listdir(folder))))


def _metadata_member(name: str, content: bytes) -> bytes:
    return tar.Member(name, size=len(content)).header() + content + tar.padding(len(content))


def _may_replace(path: str, info: os.stat_result) -> bool:
    """Return whether the current user may rename the file, or rename another file over it."""
    folder = os.path.dirname(path)
    parent = os.stat(folder)
    is_protected = parent.st_mode & stat.S_ISVTX and os.getuid() not in (info.st_uid, parent.st_uid)
    return os.access(folder, os.W_OK) and not is_protected


def _make_deletable(folder: str) -> None:
    """Give the owner full access to a folder and its subfolders, so that they can be deleted.

    Whoever deleted the folder in the original sandbox had to do the same.
    """
    chmod(folder, 0o700)
    with suppress(OSError):
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                _make_deletable(entry.path)


def _set_attributes(path: str, member: tar.Member) -> None:
    with suppress(OSError):  # Only the file's owner may set its times.
        os.utime(path, (member.modified, member.modified))
    chmod(path, member.mode)


@contextmanager
def _with_path_in_errors(path: str) -> Iterator[None]:
    """Add `path` to the message of any `OSError`, because the host cannot otherwise tell which file failed."""
    try:
        yield
    except OSError as error:
        raise failure(error.errno or errno.EIO, f"{path!r:.300}: {error.strerror}") from None
