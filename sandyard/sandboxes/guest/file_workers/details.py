"""Describes files in full: with the names of their owners, the targets of links, and extended attributes.

Each description is a line of JSON, which `session/details.py` reads. Bytes that are not UTF-8 become U+FFFD.
"""

from __future__ import annotations

import errno
import os
import stat
import time

from sandyard.sandboxes.guest.system import accounts
from sandyard.sandboxes.shared.fast_imports import suppress, to_json
from sandyard.sandboxes.shared.files.safe_path import MAX_DEPTH, SafePath, failure
from sandyard.sandboxes.shared.frames import MAX_CHUNK
from sandyard.sandboxes.shared.protocol import MAX_DETAILS, MAX_DETAILS_SIZE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from sandyard.sandboxes.guest.channel.connection import Call
    from sandyard.sandboxes.shared.files.tree import Tree

_MAX_SECONDS = 30
_MAX_ATTRIBUTES = 16 << 10  # bytes of names and values for one file; any more are left out


def describe(call: Call, tree: Tree, path: str, depth: int, prefix: str) -> None:
    """Send the details of `path` if `depth` is 0, and otherwise of what is in that folder, down to that depth."""
    describer, deadline = Describer(prefix), time.monotonic() + _MAX_SECONDS

    def check() -> None:
        call.check()
        if time.monotonic() > deadline:
            raise failure(errno.ETIMEDOUT, f"The listing took more than {_MAX_SECONDS} seconds; list a smaller folder")

    if not depth:
        send(call, [describer.describe(path)])
        return
    with tree.locate(path) as location:
        send(call, _walk(describer, path, location, min(depth, MAX_DEPTH), check))


def send(call: Call, records: Iterable[object]) -> None:
    pending, size = bytearray(), 0
    for count, line in enumerate(map(to_json, records), 1):
        size += len(line) + 1
        if count > MAX_DETAILS or size > MAX_DETAILS_SIZE:
            raise failure(errno.E2BIG, f"There are over {MAX_DETAILS} entries, or over {MAX_DETAILS_SIZE >> 20} MiB")
        pending += line + b"\n"
        if len(pending) >= MAX_CHUNK:
            call.write(bytes(pending))
            pending.clear()
    if pending:
        call.write(bytes(pending))


def as_text(name: str | bytes) -> str:
    return os.fsencode(name).decode(errors="replace")


class Describer:
    """Describes paths, with those of their extended attributes that start with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._users, self._groups = _names("/etc/passwd"), _names("/etc/group")

    def describe(self, path: str) -> dict[str, object]:
        info = os.lstat(path)
        target = target_mode = None
        if stat.S_ISLNK(info.st_mode):
            with suppress(OSError, RecursionError):
                target = as_text(os.path.realpath(path))
                target_mode = os.stat(path).st_mode
        return {
            "path": as_text(path),
            "mode": info.st_mode,
            "size": info.st_size,
            "modified": info.st_mtime,
            "owner": self._users.get(str(info.st_uid), str(info.st_uid)),
            "group": self._groups.get(str(info.st_gid), str(info.st_gid)),
            "target": target,
            "target_mode": target_mode,
            "attributes": dict(self._attributes(path)),
        }

    def _attributes(self, path: str) -> Iterator[tuple[str, str]]:
        size = 0
        with suppress(OSError):
            for name in os.listxattr(path):
                if name.startswith(self._prefix):
                    value = os.getxattr(path, name)
                    size += len(name) + len(value)
                    if size > _MAX_ATTRIBUTES:
                        return
                    yield as_text(name[len(self._prefix) :]), as_text(value)


def _names(table: str) -> dict[str, str]:
    """Return the first name of each id in `/etc/passwd` or `/etc/group`."""
    return {row[2]: row[0][:256] for row in reversed(accounts.table(table))}


def _walk(describer: Describer, path: str, folder: SafePath, depth: int, check: Callable[[], None]) -> Iterator[object]:
    """Yield the details in order of path. Links, and folders that cannot be read, are listed but not entered."""
    with folder.listing() as (fd, entries):
        for entry in entries:
            check()
            inner = os.path.join(path, entry.name)
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                yield describer.describe(inner)
                if depth > 1 and entry.is_dir(follow_symlinks=False):
                    yield from _walk(describer, inner, SafePath(fd, entry.name), depth - 1, check)
