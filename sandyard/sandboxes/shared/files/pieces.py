"""Reads or writes one piece of a file, so that a slow transfer holds no worker and no descriptor between its pieces.

The first piece gives the file's *identity*. Each later one passes it back, and fails if the path now has another file.
"""

from __future__ import annotations

import errno
import os
import stat

from sandyard.sandboxes.shared.fast_imports import suppress
from sandyard.sandboxes.shared.files import in_place
from sandyard.sandboxes.shared.files.safe_path import failure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from sandyard.sandboxes.shared.files.safe_path import SafePath
    from sandyard.sandboxes.shared.files.tree import Tree


def read(location: SafePath, offset: int, size: int, identity: str | None) -> tuple[bytes, str, int]:
    """Return up to `size` bytes, the file's identity and the file's size."""
    with location.open() as file:
        identity = _identify(file.fileno(), identity)
        if offset:
            file.seek(offset)
        return file.read(size), identity, os.fstat(file.fileno()).st_size


def write_first(
    tree: Tree,
    location: SafePath,
    content: Iterator[bytes],
    check: Callable[[], None],
    prefix: str,
    attributes: dict[str, str],
) -> str:
    """Create or overwrite a file, in place where that is safe, and return its identity.

    Its extended attributes that start with `prefix` are replaced by `attributes`, whose names get that prefix.
    """
    try:
        fd, is_new = os.open(location.name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=location.folder), True
    except FileExistsError:
        if not in_place.write(tree, location, content, check):
            location.write(content)
        fd, is_new = location.open_to_write(), False
    try:
        if is_new:
            with suppress(OSError):  # This changes nothing, but E2B's clients expect a watcher to report it.
                os.fchmod(fd, stat.S_IMODE(os.fstat(fd).st_mode))
            _write(fd, 0, content)
        _replace_attributes(fd, prefix, attributes)
        return _identify(fd, None)
    finally:
        os.close(fd)


def write_next(location: SafePath, content: Iterator[bytes], offset: int, identity: str) -> None:
    fd = location.open_to_write()
    try:
        _identify(fd, identity)
        _write(fd, offset, content)
    finally:
        os.close(fd)


def _identify(fd: int, expected: str | None) -> str:
    info = os.fstat(fd)
    identity = f"{info.st_dev}:{info.st_ino}"
    if expected not in (None, identity) or not stat.S_ISREG(info.st_mode):
        raise failure(errno.ESTALE, "The file was replaced during the transfer")
    return identity


def _write(fd: int, offset: int, content: Iterator[bytes]) -> None:
    for chunk in content:
        while chunk:
            written = os.pwrite(fd, chunk, offset)
            offset, chunk = offset + written, chunk[written:]


def _replace_attributes(fd: int, prefix: str, attributes: dict[str, str]) -> None:
    try:
        for name in os.listxattr(fd):
            if name.startswith(prefix):
                os.removexattr(fd, name)
        for name, value in attributes.items():
            os.setxattr(fd, prefix + name, value.encode())
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        if attributes:
            raise failure(
                errno.ENOTSUP, "The file was written, but its file system has no extended attributes"
            ) from None
