"""Finds the files that have been made or changed since a sandbox started."""

from __future__ import annotations

import errno
import os
import stat

from sandyard.sandboxes.guest.system.kernel import IS_INIT
from sandyard.sandboxes.shared.fast_imports import Lock, suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Generator, Iterator

    from sandyard.sandboxes.guest.system.root_setup import RootSetup

# A walk makes unreadable paths readable for a while, and several walks can run at once. They share this record, so that
# none mistakes a temporary mode for the original, or restores a mode while another still needs access.
_modes = Lock()
_original_status: dict[str, list[os.stat_result]] = {}  # each path's original status, once per walk that uses it


def changed_files(
    root_setup: RootSetup,
    check: Callable[[], None] = lambda: None,
    unwritable: UnwritableFolders | None = None,
    with_moved: bool = False,
    with_mounts: Collection[str] = (),
) -> Generator[tuple[str, os.stat_result], None, None]:
    """Yield the path and status of everything outside the mounts that has changed, parents first.

    The files of a snapshot's layer count as changed, as they would if the snapshot had been restored. The mounts
    in `with_mounts` are walked too.

    A changed folder is made readable until the walk ends, whatever its mode. Folders in `unwritable` are skipped.
    Renaming a folder does not update the timestamps of its contents, so `with_moved` also yields the contents of every
    folder that may have been renamed. Raises `OSError` if a tree is too deep to walk.
    """
    changed = ["/"]  # Changed folders are walked first, since files being written are most likely there.
    unchanged: list[str] = []
    moved: set[str] = set()
    in_layer: set[str] = set()
    fixed_device = _device_without_renames() if with_moved else None
    with TemporarilyReadable(root_setup) as readable:
        while changed or unchanged:
            check()
            if not changed and unwritable and unwritable.holds(unchanged[-1]):
                unchanged.pop()
                continue
            folder = (changed or unchanged).pop()
            for path, info in _entries(folder):
                if path in root_setup.excluded_paths and path not in with_mounts:
                    continue
                # On a cloud machine, files of other users were changed by the vendor's own programs.
                # Root can give a file to anyone, so under that profile all files count.
                is_ours = IS_INIT or bool(root_setup.root) or info.st_uid == root_setup.uid
                is_changed = info.st_ctime_ns >= root_setup.started and is_ours
                if folder in moved:
                    is_changed = is_changed or _is_readable(path, info, root_setup)
                if root_setup.layer_parents and (folder in in_layer or starts_layer(path, info, root_setup)):
                    is_changed = True
                    if stat.S_ISDIR(info.st_mode):
                        in_layer.add(path)
                if stat.S_ISDIR(info.st_mode):
                    (changed if is_changed else unchanged).append(path)
                    if is_changed:
                        can_move = with_moved and info.st_dev != fixed_device and _is_writable(path, info, root_setup)
                        if can_move and (folder in moved or _may_have_received(folder, info, root_setup)):
                            moved.add(path)
                        try:
                            info = readable.make_readable(path)
                        except OSError:
                            continue
                if is_changed:
                    yield path, info


def starts_layer(path: str, info: os.stat_result, root_setup: RootSetup) -> bool:
    """Return whether `path` is one of the user's files in a parent folder of the layer, and is not from the image."""
    folder, _, name = path.rpartition("/")
    from_image = root_setup.layer_parents.get(folder or "/")
    is_ours = bool(root_setup.root) or info.st_uid == root_setup.uid  # Root may have given it to another user since.
    return from_image is not None and name not in from_image and is_ours


def _may_have_received(folder: str, entry: os.stat_result, root_setup: RootSetup) -> bool:
    """Return whether a command may have renamed `entry` into `folder`. A rename also updates the folder's ctime."""
    try:
        info = os.stat(folder)
    except OSError:
        return False
    is_owner = root_setup.root or root_setup.uid in (entry.st_uid, info.st_uid)
    is_protected = info.st_mode & stat.S_ISVTX and not is_owner
    return info.st_ctime_ns > root_setup.started and _is_writable(folder, info, root_setup) and not is_protected


def _is_readable(path: str, info: os.stat_result, root_setup: RootSetup) -> bool:
    return info.st_uid == root_setup.uid or stat.S_ISLNK(info.st_mode) or os.access(path, os.R_OK)


def _is_writable(path: str, info: os.stat_result, root_setup: RootSetup) -> bool:
    return info.st_uid == root_setup.uid or os.access(path, os.W_OK)


def _device_without_renames() -> int | None:
    """Return the device of `/` if it is an overlay on which the image's folders cannot be renamed, or else `None`.

    On such an overlay `mv` copies the folder instead, so its contents get new timestamps.
    """
    with suppress(OSError):
        with open("/proc/self/mounts", "rb") as file:
            rows = [row for row in map(bytes.split, file) if row[1] == b"/"]
        for _, _, kind, options, *_ in rows[-1:]:
            if kind == b"fuse.fuse-overlayfs" or (kind == b"overlay" and not _redirects_folders(options)):
                return os.stat("/").st_dev
    return None


def _redirects_folders(options: bytes) -> bool:
    if b"lowerdir" not in options:  # This is gVisor's own overlay, which copies a folder's contents to rename it.
        return False
    if b"redirect_dir=" in options or b"userxattr" in options:  # An unprivileged overlay never redirects.
        return b"redirect_dir=on" in options
    with open("/sys/module/overlay/parameters/redirect_dir", "rb") as default:
        return default.read(1) != b"N"


class UnwritableFolders:
    """The outermost folders that commands can neither move nor change anything inside, at any depth.

    These make up most of an image. They are found by one walk on first use, and later walks skip them.
    """

    def __init__(self, root_setup: RootSetup) -> None:
        self._root_setup = root_setup
        self._found: set[str] | None = None

    def holds(self, folder: str) -> bool:
        if self._found is None:
            root = os.stat("/")
            is_sticky = root.st_uid != self._root_setup.uid and root.st_mode & stat.S_ISVTX
            # Skip nothing on a cloud machine, where other programs could make a folder writable later.
            self._found = set(self._within("/")[1] if IS_INIT and is_sticky and not self._root_setup.root else ())
        return folder in self._found

    def _within(self, folder: str) -> tuple[bool, list[str]]:
        """Return whether everything in `folder` is unwritable, and the outermost unwritable folders inside it."""
        is_whole, outermost = True, []
        for path, info in _entries(folder):
            if path in self._root_setup.excluded_paths or stat.S_ISLNK(info.st_mode):
                is_whole = is_whole and not self._root_setup.is_mounted(path)  # A walk may have to reach a mount.
                continue
            if info.st_uid == self._root_setup.uid or info.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                is_whole = False
            elif stat.S_ISDIR(info.st_mode):
                is_unwritable, inner = self._within(path)
                outermost += [path] if is_unwritable else inner
                is_whole = is_whole and is_unwritable
        return is_whole, outermost


class TemporarilyReadable:
    """A context manager that makes files and folders readable by their owner, and restores their modes on exit."""

    def __init__(self, root_setup: RootSetup) -> None:
        self._can_read_all = bool(root_setup.root)

    def __enter__(self) -> TemporarilyReadable:
        self._paths: list[str] = []
        return self

    def __exit__(self, *exception: object) -> None:
        for path in reversed(self._paths):
            _restore_mode(path)

    def make_readable(self, path: str) -> os.stat_result:
        """Make `path` readable, and return its status with the original mode."""
        with _modes:
            info = _original_status[path][0] if path in _original_status else os.lstat(path)
            if _readable(info) != info.st_mode and not self._can_read_all:
                chmod(path, _readable(info))
                _original_status.setdefault(path, []).append(info)
                self._paths.append(path)
        return info


def chmod(path: str, mode: int) -> None:
    with suppress(OSError):
        os.chmod(path, mode & 0o1777)


def _readable(info: os.stat_result) -> int:
    return info.st_mode | (0o500 if stat.S_ISDIR(info.st_mode) else 0o400)


def _restore_mode(path: str) -> None:
    with _modes, suppress(OSError):
        info = _original_status[path].pop()
        if not _original_status[path]:
            del _original_status[path]
            if os.lstat(path).st_mode == _readable(info):  # Otherwise a command has changed the mode since.
                chmod(path, info.st_mode)


def _entries(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError), os.scandir(folder) as entries:
        for entry in entries:
            try:
                yield entry.path, entry.stat(follow_symlinks=False)
            except OSError as error:
                if error.errno == errno.ENAMETOOLONG:
                    raise
