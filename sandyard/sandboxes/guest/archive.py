"""Moves a file or a folder as a tar stream, in constant memory. The top is the member named `.`.

`tarfile` encodes and decodes the headers. Its own reader is not used, since it trusts the sizes of extended headers
and remembers every member.
"""

from __future__ import annotations

import errno
import os
import stat
import tarfile
from contextlib import ExitStack, suppress

from .frames import MAX_CHUNK, WIDE_CHUNK
from .tree import MAX_DEPTH, Place, failure, split, too_deep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

MAX_MEMBERS = 200_000
_MAX_NAME = 4096
_NOTED = 20
_TYPE_OFFSET = 156


class Tally:
    """Counts a transfer against its limits, and notes what it left out."""

    def __init__(self, max_size: float = float("inf")) -> None:
        self._max_size = max_size
        self._size = self._members = 0
        self.left_out: list[str] = []

    def add(self, size: int) -> None:
        self._size += size
        self._members += 1
        if self._size > self._max_size:
            raise failure(errno.EFBIG, f"The transfer is larger than its limit of {self._max_size} bytes (max_size=)")
        if self._members > MAX_MEMBERS:
            raise failure(errno.EFBIG, f"The transfer has more than the limit of {MAX_MEMBERS} files and folders")

    def leave_out(self, name: str) -> None:
        if len(self.left_out) < _NOTED:
            self.left_out.append(os.fsencode(os.path.normpath(name)).decode(errors="replace")[:200])


def pack(top: Place, tally: Tally) -> Iterator[bytes]:
    """Yield the stream for `top`. Links are packed as links; FIFOs, sockets and devices are left out."""
    if not stat.S_ISDIR(top.stat().st_mode):
        top.open().close()
    return in_chunks(_pack(top, ".", tally))


def in_chunks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Join the pieces of a stream into chunks worth a frame, and end it."""
    pending = b""
    for piece in pieces:
        pending += piece
        if len(pending) >= MAX_CHUNK // 2:
            yield pending
            pending = b""
    yield pending + bytes(2 * tarfile.BLOCKSIZE)


def _pack(place: Place, name: str, tally: Tally) -> Iterator[bytes]:
    if name.count("/") > MAX_DEPTH:
        raise too_deep()
    info = place.stat()
    yield from _pack_member(place, name, info, tally)
    if stat.S_ISDIR(info.st_mode):
        with place.listing() as (fd, entries):
            for entry in entries:
                yield from _pack(Place(fd, entry.name), f"{name}/{entry.name}", tally)


def _pack_member(place: Place, name: str, info: os.stat_result, tally: Tally) -> Iterator[bytes]:
    member = tarfile.TarInfo(name)
    member.mode, member.mtime = info.st_mode & 0o777, int(info.st_mtime)
    if stat.S_ISDIR(info.st_mode):
        member.type = tarfile.DIRTYPE
    elif stat.S_ISLNK(info.st_mode):
        member.type, member.linkname = tarfile.SYMTYPE, os.readlink(place.name, dir_fd=place.folder)
    elif stat.S_ISREG(info.st_mode):
        member.size = info.st_size
    else:
        tally.leave_out(name)
        return
    tally.add(member.size)
    yield member.tobuf(tarfile.GNU_FORMAT, "utf-8")
    if member.size:
        with place.open() as file:
            yield from _exactly(member.size, file.read, f"{name!r:.200} shrank while it was read")
        yield bytes(-member.size % tarfile.BLOCKSIZE)


def unpack(
    stream: Iterable[bytes],
    top: Place,
    tally: Tally,
    *,
    trusted: bool,
    admit: Callable[[Iterator[bytes]], Iterator[bytes]] = iter,
) -> None:
    """Write the stream to `top`, merging into a folder that is there.

    Nothing is written outside `top` or through a link, and no file gets a set-id bit. Unless the stream is `trusted`,
    links that could lead out are left out as well. `admit` passes on each file's content, and may refuse it.
    """
    reader = Reader(stream)
    for member in reader.members():
        tally.add(member.size)
        names = split(member.name)
        if member.name.startswith("/") or ".." in names or len(names) > MAX_DEPTH:
            raise _malformed(f"a member is named {member.name!r:.200}")
        if member.issym() and not trusted and not _stays_inside(member.linkname, len(names) - 1):
            tally.leave_out(member.name)
            continue
        with ExitStack() as opened:
            place = top
            for name in names:
                place = Place(place.enter(), name)
                opened.callback(os.close, place.folder)
            if member.isdir():
                _make_folder(place, member.mode)
            elif member.issym():
                place.link(member.linkname)
            else:
                mode = member.mode if trusted else member.mode & 0o755 | 0o600
                place.write(admit(reader.content(member.size)), mode, min(max(member.mtime, 0), 1 << 33))


def starts_with_folder(first_chunk: bytes) -> bool:
    return first_chunk[_TYPE_OFFSET : _TYPE_OFFSET + 1] == tarfile.DIRTYPE


def _make_folder(place: Place, mode: int) -> None:
    with suppress(FileNotFoundError):
        os.close(place.enter())
        return  # One that is there keeps its mode.
    fd = place.enter(create=True, listable=True)
    try:
        os.fchmod(fd, mode & 0o755 | 0o700)
    finally:
        os.close(fd)


def _stays_inside(target: str, depth: int) -> bool:
    """`..` is allowed at the start only, where it passes real folders. After a name, it could undo another link."""
    names = split(target)
    ups = names.count("..")
    return bool(target) and not target.startswith("/") and ups <= depth and names[:ups] == [".."] * ups


class Reader:
    def __init__(self, stream: Iterable[bytes], hard_links: bool = False) -> None:
        self._empty_types = {tarfile.DIRTYPE, tarfile.SYMTYPE, *([tarfile.LNKTYPE] if hard_links else [])}
        self._chunks = filter(None, stream)
        self._chunk = b""
        self._position = 0

    def members(self) -> Iterator[tarfile.TarInfo]:
        long_names: dict[bytes, str] = {}
        while True:
            header = b"".join(self.content(tarfile.BLOCKSIZE))
            if not header.strip(b"\0"):
                b"".join(self.content(tarfile.BLOCKSIZE))  # The end is two empty blocks.
                return
            try:
                member = tarfile.TarInfo.frombuf(header, "utf-8", "surrogateescape")
            except (tarfile.TarError, ValueError) as error:
                raise _malformed(str(error)) from None
            if member.type in (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK):
                if member.type in long_names or not 0 < member.size <= _MAX_NAME:
                    raise _malformed("a name is too long")
                long_names[member.type] = os.fsdecode(b"".join(self.content(member.size)).partition(b"\0")[0])
                continue
            has_content = member.type == tarfile.REGTYPE and member.size >= 0
            if not has_content and (member.size or member.type not in self._empty_types):
                raise _malformed(f"{member.name!r:.200} is not a file, a folder or a link")
            member.name = long_names.pop(tarfile.GNUTYPE_LONGNAME, member.name)
            member.linkname = long_names.pop(tarfile.GNUTYPE_LONGLINK, member.linkname)
            yield member

    def content(self, size: int) -> Iterator[bytes]:
        yield from _exactly(size, self._read, "The archive ends early")
        for _ in _exactly(-size % tarfile.BLOCKSIZE, self._read, "The archive ends early"):
            pass

    def _read(self, size: int) -> bytes:
        if self._position >= len(self._chunk):
            self._chunk, self._position = next(self._chunks, b""), 0
        self._position += size
        return self._chunk[self._position - size : self._position]


def _exactly(size: int, read: Callable[[int], bytes], complaint: str) -> Iterator[bytes]:
    while size:
        piece = read(min(size, WIDE_CHUNK))
        if not piece:
            raise failure(errno.EIO, complaint)
        size -= len(piece)
        yield piece


def _malformed(why: str) -> OSError:
    return failure(errno.EINVAL, f"The archive is malformed: {why}")
