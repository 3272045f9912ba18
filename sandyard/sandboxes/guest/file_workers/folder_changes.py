"""Records the changes in a folder, and if asked in all the folders under it, with inotify."""

from __future__ import annotations

import errno
import os
import struct

from sandyard.sandboxes.guest.system import kernel
from sandyard.sandboxes.shared.fast_imports import suppress
from sandyard.sandboxes.shared.files.safe_path import failure
from sandyard.sandboxes.shared.protocol import MAX_UNREAD_CHANGES, MAX_WATCHED_FOLDERS, WATCH_LIMIT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_MODIFY, _ATTRIB, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x2, 0x4, 0x40, 0x80, 0x100, 0x200
_DELETE_SELF, _MOVE_SELF, _OVERFLOW, _IGNORED = 0x400, 0x800, 0x4000, 0x8000
_ONLY_FOLDER, _DONT_FOLLOW, _SKIP_UNLINKED, _IS_FOLDER = 0x100_0000, 0x200_0000, 0x400_0000, 0x4000_0000
_KINDS = {
    _CREATE | _MOVED_TO: "create",
    _MODIFY: "write",
    _DELETE | _DELETE_SELF: "remove",
    _MOVED_FROM | _MOVE_SELF: "rename",
    _ATTRIB: "chmod",
}
_MASK = sum(_KINDS) | _ONLY_FOLDER | _SKIP_UNLINKED
_EVENT = struct.Struct("iIII")  # watch, mask, cookie, length of the name
_READ_SIZE, _MOST_READS = 64 << 10, 80  # enough for the kernel's whole queue, but a busy folder may never be drained
_UNREACHABLE = (FileNotFoundError, NotADirectoryError, PermissionError)


class FolderChanges:
    """One inotify instance, and the changes that it has seen. Only one thread may use it at a time.

    `unread` has each change's kind, and its path relative to the folder. A method raises `OSError` with the number
    `WATCH_LIMIT` if changes have been or would be missed.
    """

    def __init__(self, path: str, recursive: bool, check: Callable[[], None]) -> None:
        self.path, self._recursive, self._check = path, recursive, check
        self.unread: list[tuple[str, str]] = []
        self._folders: dict[int, str] = {}  # the relative path of each watch's folder, which is empty for the top
        self._moved: set[int] = set()  # the watches of folders that were renamed, perhaps to a place outside
        try:
            self.fd = kernel.call(kernel.libc.inotify_init1, os.O_NONBLOCK | os.O_CLOEXEC)
        except OSError as error:
            raise _over_system_limit("max_user_instances") if error.errno == errno.EMFILE else error from None

    def start(self) -> None:
        self._add_watch("")
        if self._recursive:
            self._add_tree("", report=False)

    def collect(self) -> None:
        """Move the kernel's queued events to `unread`."""
        with suppress(BlockingIOError):
            for _ in range(_MOST_READS):
                data, position = os.read(self.fd, _READ_SIZE), 0
                while position < len(data):
                    watch, mask, _, length = _EVENT.unpack_from(data, position)
                    position += _EVENT.size + length
                    self._handle(watch, mask, os.fsdecode(data[position - length : position].rstrip(b"\0")))
        self._remove_moved()

    def stop(self) -> None:
        self._forget("")
        self._remove_moved()

    def _handle(self, watch: int, mask: int, name: str) -> None:
        if mask & _OVERFLOW:
            raise failure(WATCH_LIMIT, "Files changed faster than the watcher could follow, so events were lost")
        folder = self._folders.pop(watch, None) if mask & _IGNORED else self._folders.get(watch)
        if folder is None or (folder and not name):  # The watch of its parent reports what happens to a subfolder.
            return
        path = os.path.join(folder, name)
        for bits, kind in _KINDS.items():
            if mask & bits:
                self._record(kind, path or ".")
        if mask & _MOVE_SELF or (mask & _IS_FOLDER and mask & _MOVED_FROM):
            self._forget(path)
        elif self._recursive and mask & _IS_FOLDER and mask & (_CREATE | _MOVED_TO):
            self._add_tree(path, report=True)

    def _record(self, kind: str, path: str) -> None:
        if self.unread[-1:] != [(kind, path)]:
            if len(self.unread) >= MAX_UNREAD_CHANGES:
                raise failure(WATCH_LIMIT, f"The watcher had over {MAX_UNREAD_CHANGES} unread events, which were lost")
            self.unread.append((kind, path))

    def _add_tree(self, top: str, report: bool) -> None:
        """Watch a folder and all those under it. With `report`, record what they got before they were watched."""
        waiting = [top]
        while waiting:
            self._check()
            folder = waiting.pop()
            with suppress(*_UNREACHABLE):
                is_new = self._add_watch(folder)
                with os.scandir(os.path.join(self.path, folder)) as entries:
                    for entry in entries:
                        path = os.path.join(folder, entry.name)
                        if entry.is_dir(follow_symlinks=False):
                            waiting.append(path)
                            self._require_room(len(waiting))
                        if report and is_new:
                            self._record_found(path, entry)

    def _record_found(self, path: str, entry: os.DirEntry[str]) -> None:
        self._record("create", path)
        with suppress(*_UNREACHABLE):
            if entry.is_file(follow_symlinks=False) and entry.stat(follow_symlinks=False).st_size:
                self._record("write", path)

    def _add_watch(self, folder: str) -> bool:
        """Watch one folder, and return whether it was not watched yet, under any name."""
        path, mask = os.fsencode(os.path.join(self.path, folder)), _MASK | (_DONT_FOLLOW if folder else 0)
        try:
            watch = kernel.call(kernel.libc.inotify_add_watch, self.fd, path, mask)
        except OSError as error:
            raise _over_system_limit("max_user_watches") if error.errno == errno.ENOSPC else error from None
        is_new = watch not in self._folders and watch not in self._moved
        self._moved.discard(watch)
        self._folders[watch] = folder
        self._require_room(len(self._folders))
        return is_new

    def _require_room(self, folders: int) -> None:
        if folders > MAX_WATCHED_FOLDERS:
            raise failure(WATCH_LIMIT, f"A watcher can follow at most {MAX_WATCHED_FOLDERS} folders")

    def _forget(self, top: str) -> None:
        for watch, folder in list(self._folders.items()):
            if not top or f"{folder}/".startswith(f"{top}/"):
                del self._folders[watch]
                self._moved.add(watch)

    def _remove_moved(self) -> None:
        while self._moved:
            kernel.libc.inotify_rm_watch(self.fd, self._moved.pop())


def _over_system_limit(name: str) -> OSError:
    return failure(WATCH_LIMIT, f"The machine has reached its limit fs.inotify.{name}")
