"""Finds the files that have been made or changed since a sandbox started."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import ExitStack, suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from .layout import Layout


def changed_files(layout: Layout, check: Callable[[], None] = lambda: None) -> Iterator[tuple[str, os.stat_result]]:
    """Yield each path outside the mounts, parents first. Raises `OSError` for a tree too deep to walk.

    A changed folder is readable for as long as the walk lasts, whatever its mode.
    """
    changed = ["/"]  # These folders go first: whatever is being written is most likely there.
    unchanged: list[str] = []
    with ExitStack() as restore:
        while changed or unchanged:
            check()
            for path, info in _entries((changed or unchanged).pop()):
                if path in layout.not_ours:
                    continue
                is_changed = info.st_ctime_ns >= layout.started
                if stat.S_ISDIR(info.st_mode):
                    (changed if is_changed else unchanged).append(path)
                    if is_changed and ~info.st_mode & 0o500:
                        chmod(path, info.st_mode | 0o500)
                        restore.callback(chmod, path, info.st_mode)
                if is_changed:
                    yield path, info


def chmod(path: str, mode: int) -> None:
    with suppress(OSError):
        os.chmod(path, mode & 0o1777)


def _entries(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError), os.scandir(folder) as entries:
        for entry in entries:
            try:
                yield entry.path, entry.stat(follow_symlinks=False)
            except OSError as error:
                if error.errno == errno.ENAMETOOLONG:
                    raise
