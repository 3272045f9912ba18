"""Finds which files changed in the writable mounts, by looking at their folders on the host."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice

from sandyard import Mount

MAX_ENTRIES = 100_000

_Stamp = tuple[int, int, int]


class MountWatch:
    """Remembers the mounts as they are now. No file is opened and no link is followed."""

    def __init__(self, mounts: Mapping[str, Mount]) -> None:
        self._folders = {target: str(mount.source) for target, mount in mounts.items() if not mount.read_only}
        self._before = self._survey()

    def changes(self) -> dict[str, str] | None:
        """Map paths in the sandbox to "added", "changed" or "removed". None if there are over `MAX_ENTRIES`."""
        before = self._before
        if before is None or (after := self._survey()) is None:
            return None
        return {
            path: "added" if path not in before else "changed" if path in after else "removed"
            for path in sorted(before.keys() | after.keys())
            if before.get(path) != after.get(path)
        }

    def _survey(self) -> dict[str, _Stamp] | None:
        entries = list(islice(self._entries(), MAX_ENTRIES + 1))
        return None if len(entries) > MAX_ENTRIES else {path: stamp for path, stamp in entries if stamp}

    def _entries(self) -> Iterator[tuple[str, _Stamp | None]]:
        """Folders have no stamp, but count towards the limit."""
        unvisited = list(self._folders.items())
        while unvisited:
            target, folder = unvisited.pop()
            # A background job may be removing files, and a folder may be unreadable or not yet made.
            with suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    path = f"{target}/{entry.name}"
                    if entry.is_dir(follow_symlinks=False):
                        unvisited.append((path, entry.path))
                        yield path, None
                        continue
                    with suppress(OSError):
                        status = entry.stat(follow_symlinks=False)
                        yield path, (status.st_size, status.st_mtime_ns, status.st_mode)
