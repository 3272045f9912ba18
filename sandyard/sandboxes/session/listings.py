"""Lists and searches a sandbox's files, and checks the records that `shared/files/listing.py` sends back."""

import errno
import posixpath
import re
import stat
import warnings
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath
from typing import Annotated, Any, TypeVar

from pydantic import Field, TypeAdapter

from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.entries import Entry, Kind, Match
from sandyard.sandboxes.errors import SandyardWarning
from sandyard.sandboxes.session.session import Session
from sandyard.sandboxes.session.transfer import Collector
from sandyard.sandboxes.shared.files.listing import MAX_SIZE, too_many
from sandyard.sandboxes.shared.files.safe_path import MAX_ENTRIES, failure

T = TypeVar("T")

_UNREADABLE: TypeAdapter[int | None] = TypeAdapter(Annotated[int, Field(ge=0, lt=1 << 63)] | None)
_ENTRY = re.compile(rb"(\d{1,6}) (\d{1,19}) (-?\d{1,28}) ([^\0/]{0,1024})\0")
_PATH = re.compile(rb"([^\0]{1,65536})\0")
_MATCH = re.compile(rb"([1-9]\d{0,18}) ([01]) ([^\0]{0,65536})\0([^\0]{0,8000})\0")
_BAD_SEGMENT = re.compile(rb"(\A|/)\.{0,2}(/|\Z)")
_WILDCARD = re.compile(r"[*?\[{\\]")
_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}


async def describe(session: Session, path: str, follow: bool, user: Mapping[str, str]) -> Entry:
    arguments = {"path": path, "follow": follow, **user}
    entries = await _fetch(session, "stat", arguments, _ENTRY, lambda record: _entry(_tidy(path), record))
    if len(entries) != 1:
        raise malformed()
    return entries[0]


async def list_folder(session: Session, path: str, user: Mapping[str, str]) -> list[Entry]:
    folder = _tidy(path)
    arguments = {"path": path, **user}
    return await _fetch(session, "list_folder", arguments, _ENTRY, lambda row: _entry(_join(folder, row[4]), row))


async def find_paths(session: Session, path: str, pattern: str, user: Mapping[str, str]) -> list[str]:
    # The folders before the first wildcard are opened like any path, so they may be absolute, links or "..".
    wildcard = _WILDCARD.search(pattern)
    cut = pattern.rfind("/", 0, wildcard.start() if wildcard else len(pattern.rstrip("/"))) + 1
    folder = _tidy(posixpath.join(path, pattern[:cut]))
    arguments = {"path": path, "start": pattern[:cut], "pattern": pattern[cut:], **user}
    return await _fetch(session, "find_paths", arguments, _PATH, lambda record: _join(folder, record[1]))


async def find_lines(
    session: Session, path: str, text: str, pattern: str | None, max_count: int | None, user: Mapping[str, str]
) -> list[Match]:
    top = _tidy(path)

    def build(record: re.Match[bytes]) -> Match:
        file = _join(top, record[3]) if record[3] else top
        return Match(file, int(record[1]), record[4].decode(errors="replace"), record[2] == b"1")

    arguments = {"path": path, "text": text, "pattern": pattern, "max_count": max_count, **user}
    return (await _fetch(session, "find_lines", arguments, _MATCH, build))[:max_count]


async def _fetch(
    session: Session,
    operation: str,
    arguments: Mapping[str, Any],
    shape: re.Pattern[bytes],
    build: Callable[[re.Match[bytes]], T],
) -> list[T]:
    """Run an operation whose output is records of the given `shape`, and return what `build` makes of each."""
    collector = Collector(MAX_SIZE)
    unreadable = await session.file_call(operation, arguments, _UNREADABLE, on_data=collector.add)

    def parse() -> list[T]:
        data, position, results = collector.content(), 0, list[T]()
        while position < len(data):
            if not (record := shape.match(data, position)):
                raise malformed()
            if len(results) == MAX_ENTRIES:
                raise too_many()
            results.append(build(record))
            position = record.end()
        if unreadable:
            message = f"The search of {arguments['path']!r} skipped files or folders that cannot be read: {unreadable}"
            warnings.warn(message, SandyardWarning, stacklevel=1)
        return results

    return await background.in_thread(parse)


def _entry(path: str, record: re.Match[bytes]) -> Entry:
    mode = int(record[1]) & 0xFFFF
    kind = _KINDS.get(stat.S_IFMT(mode), "other")
    size = 0 if kind == "folder" else int(record[2])
    return Entry(posixpath.basename(path), path, kind, size, stat.S_IMODE(mode), int(record[3]) / 10**9)


def _tidy(path: str) -> str:
    """Remove "." and repeated slashes. Keep "..", because it leads elsewhere after a link."""
    return str(PurePosixPath("/", path.lstrip("/")))


def _join(folder: str, relative: bytes) -> str:
    """Join a folder and a path from the guest, which must not lead out of that folder."""
    if _BAD_SEGMENT.search(relative):
        raise malformed()
    return posixpath.join(folder, relative.decode(errors="surrogateescape"))


def malformed() -> OSError:
    return failure(errno.EIO, "The sandbox sent a malformed listing")
