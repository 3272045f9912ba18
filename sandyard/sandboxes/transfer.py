"""Copies files and folders between the host and a sandbox, as tar streams."""

import errno
import itertools
import os
import stat
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter

from sandyard.sandboxes.channel import NOTHING
from sandyard.sandboxes.errors import SandyardWarning
from sandyard.sandboxes.guest.tree import Tree
from sandyard.sandboxes.pumps import ReadAhead, WriteBehind
from sandyard.sandboxes.session import Session

MAX_READ = 1 << 30
_LEFT_OUT = TypeAdapter(Annotated[list[str], Field(max_length=100)])


class Collector:
    """Gathers what the guest sends, up to a limit that the guest is not trusted to keep."""

    def __init__(self, max_size: int) -> None:
        self._data = bytearray()
        self._max_size = max_size

    async def add(self, stream: int, data: bytes) -> None:
        if len(self._data) + len(data) > self._max_size:
            raise OSError(errno.EFBIG, f"The file is larger than the limit of {self._max_size} bytes")
        self._data += data

    def content(self) -> bytes:
        return bytes(self._data)


async def read_file(session: Session, path: str) -> bytes:
    collector = Collector(MAX_READ)
    await session.file_call("get", {"path": path, "max_size": MAX_READ}, NOTHING, on_data=collector.add)
    return collector.content()


async def upload(session: Session, local: Path, remote: str) -> None:
    from sandyard.sandboxes.guest import archive

    tally = archive.Tally()
    tree, path = _on_host(session, local)
    with session.naming(str(local)), tree.locate(path) as place:
        name = None if stat.S_ISDIR(local.stat().st_mode) else local.name
        reading = ReadAhead(archive.pack(place, tally))
        try:
            await session.file_call("unpack", {"path": remote, "name": name}, NOTHING, send=reading.chunks())
        finally:
            await reading.stop()
    _warn_of(tally.left_out)


async def download(session: Session, remote: str, local: Path, max_size: int) -> None:
    from sandyard.sandboxes.guest import archive

    tally = archive.Tally(max_size)
    tree, path = _on_host(session, local)

    def extract(chunks: Iterator[bytes]) -> None:
        first = next(chunks, None)  # Nothing is made on the host for a path that the sandbox does not have.
        if first is not None:
            name = None if archive.starts_with_folder(first) else os.path.basename(remote)
            with tree.locate(tree.destination(path, name), create=True) as place:
                archive.unpack(itertools.chain([first], chunks), place, tally, trusted=False)

    async with WriteBehind(extract) as writing:
        left_out = await session.file_call(
            "pack", {"path": remote, "max_size": max_size}, _LEFT_OUT, on_data=writing.add
        )
    _warn_of(left_out + tally.left_out)


def _on_host(session: Session, local: Path) -> tuple[Tree, str]:
    """The user's own links are followed. Those in a writable mount are the sandbox's, and cannot lead out of it."""
    sources = {
        os.path.realpath(mount.source): point for point, mount in session.config.mounts.items() if not mount.read_only
    }
    local = local.expanduser().absolute()
    for folder in reversed(local.parents):
        if point := sources.get(os.path.realpath(folder)):
            return Tree(str(folder), point), str(local.relative_to(folder))
    real = Path(os.path.realpath(local))
    start = next(folder for folder in (*real.parents, real) if folder.is_dir())
    return Tree(str(start)), str(real.relative_to(start))


def _warn_of(left_out: list[str]) -> None:
    if left_out:
        names = ", ".join(f"{name!r:.200}" for name in left_out)
        warnings.warn(f"Left out, as special files or links that lead outside: {names}", SandyardWarning, stacklevel=1)
