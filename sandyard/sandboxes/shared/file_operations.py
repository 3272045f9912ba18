"""Implements the file operations. The guest runs them in the sandbox and the host on mounts, so results match."""

from __future__ import annotations

import errno
import io
import os
import stat
import time
from itertools import islice

from sandyard.sandboxes.shared.fast_imports import Lock, partial, suppress
from sandyard.sandboxes.shared.files import text
from sandyard.sandboxes.shared.files.safe_path import SafePath, failure
from sandyard.sandboxes.shared.frames import MAX_CHUNK, WIDE_CHUNK

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any, BinaryIO

    from sandyard.sandboxes.shared.files.search import Search
    from sandyard.sandboxes.shared.files.stream import Stream
    from sandyard.sandboxes.shared.files.tree import Tree
    from sandyard.sandboxes.shared.sync.operations import Sync


_MAX_EDIT = 16 << 20
_SEEK_SECONDS = 20


class Files:
    """Serves file operations on one `Tree`. Each public method is the operation of the same name.

    `has_room` is called with the destination and the size before each chunk is written, and can refuse the write.
    """

    def __init__(self, tree: Tree, has_room: Callable[[SafePath, int], bool] = lambda location, size: True) -> None:
        self._tree, self._has_room = tree, has_room
        self._editing = Lock()
        self._digests: dict[str, dict[str, str]] = {}

    def get(self, stream: Stream, path: str, max_size: int) -> None:
        with self._tree.locate(path) as location, location.open() as file:
            size, sent = os.fstat(file.fileno()).st_size, 0
            for chunk in iter(partial(file.read, min(max(size, MAX_CHUNK), WIDE_CHUNK)), b""):
                sent += len(chunk)
                if max(size, sent) > max_size:
                    raise failure(errno.EFBIG, f"The file is larger than the limit of {max_size} bytes")
                stream.write(chunk)

    def put(self, stream: Stream, path: str) -> None:
        with self._tree.locate(path, create=True) as location:
            self._write(stream, location, iter(stream.read, b""))

    def get_piece(self, stream: Stream, file: str, offset: int, size: int, identity: str | None) -> tuple[str, int]:
        """Send a piece of a file, and return the file's identity and size."""
        from sandyard.sandboxes.shared.files import pieces

        with self._tree.locate(file) as location:
            data, identity, total = pieces.read(location, offset, size, identity)
        stream.write(data)
        return identity, total

    def put_piece(
        self, stream: Stream, file: str, offset: int, identity: str | None, prefix: str, attributes: dict[str, str]
    ) -> str:
        """Write a piece of a file, and return the file's identity. The first piece is the one that has none."""
        from sandyard.sandboxes.shared.files import pieces

        with self._tree.locate(file, create=identity is None) as location:
            content = self._admit(location, iter(stream.read, b""))
            if identity is None:
                identity = pieces.write_first(self._tree, location, content, stream.check, prefix, attributes)
            else:
                pieces.write_next(location, content, offset, identity)
            _drop_bytecode(location)
        return identity

    def read(self, stream: Stream, path: str, offset: int, limit: int, binary: bool) -> dict[str, Any]:
        """Send a page of a text file, or the whole of a small binary one."""
        deadline = time.monotonic() + _SEEK_SECONDS

        def check() -> None:
            stream.check()
            if time.monotonic() > deadline:
                raise failure(errno.EFBIG, f"The line was not reached in {_SEEK_SECONDS} seconds; use the shell")

        with self._tree.locate(path) as location, _open_to_page(location) as file:
            binary = b"\0" in file.read(8192) or binary
            file.seek(0)
            if binary:
                content = file.read(text.MAX_PAGE + 1)
                if len(content) > text.MAX_PAGE:
                    raise failure(errno.EFBIG, f"Binary file exceeds maximum preview size of {text.MAX_PAGE} bytes")
                page: dict[str, Any] = {"lines": 0, "total": None}
            else:
                content, page = text.read_page(file, offset, limit, check)
        stream.write(content)
        return {**page, "binary": binary}

    def edit(self, stream: Stream, path: str, old: str, new: str, everywhere: bool) -> int:
        with self._editing, self._tree.locate(path) as location:
            content = location.read(_MAX_EDIT)
            if content is None:
                raise failure(errno.EFBIG, f"The file is larger than the limit of {_MAX_EDIT} bytes; use the shell")
            content, count = text.replace(content, old.encode(), new.encode(), everywhere, _MAX_EDIT)
            self._write(stream, location, iter([content]))
        return count

    def delete(self, stream: Stream, path: str) -> None:
        with self._tree.locate(path, follow=False) as location:
            location.delete(stream.check)

    def remove(self, stream: Stream, path: str, recursive: bool) -> None:
        with self._tree.locate(path, follow=False) as location:
            location.delete(stream.check, recursive=recursive)

    def make_folder(self, stream: Stream, path: str) -> None:
        if not self._is_folder(path):
            with self._tree.locate(path, follow=False, create=True) as location:
                try:
                    os.close(location.enter(create=True))
                except NotADirectoryError:
                    raise failure(errno.EEXIST) from None

    def move(self, stream: Stream, path: str, destination: str) -> None:
        """Move `path` to `destination`, or into it if it is a folder or ends with a slash."""
        from sandyard.sandboxes.shared.files.moving import move

        with self._tree.locate(path, follow=False) as source:
            source.stat()  # A missing source must not leave new folders behind.
            if destination.endswith("/") or self._is_folder(destination):
                destination = os.path.join(destination, source.name)
            with self._tree.locate(destination, follow=False, create=True) as target:
                move(source, target, stream.check, partial(self._admit, target))
                _drop_bytecode(target)

    def stat(self, stream: Stream, path: str, follow: bool) -> None:
        from sandyard.sandboxes.shared.files import listing

        with self._tree.locate(path, follow=follow or path.endswith("/")) as location:
            info = location.stat()
        if path.endswith("/") and not stat.S_ISDIR(info.st_mode):
            raise failure(errno.ENOTDIR)
        stream.write(listing.describe("", info))

    def list_folder(self, stream: Stream, path: str) -> None:
        from sandyard.sandboxes.shared.files import listing

        with self._tree.locate(path) as location:
            listing.send(stream, listing.entries_of(location))

    def find_paths(self, stream: Stream, path: str, start: str, pattern: str) -> int:
        from sandyard.sandboxes.shared.files import listing

        finder = listing.Finder(self._tree, stream.check)
        listing.send(stream, finder.paths(path, start, pattern))
        return finder.unreadable

    def find_lines(self, stream: Stream, path: str, text: str, pattern: str | None, max_count: int | None) -> int:
        from sandyard.sandboxes.shared.files import listing

        finder = listing.Finder(self._tree, stream.check)
        listing.send(stream, islice(finder.lines(path, os.fsencode(text), pattern), max_count))
        return finder.unreadable

    def fingerprint(self, stream: Stream | None, path: str, prefix: str) -> int:
        """Return a checksum of a folder's entries that start with `prefix`: names, and files' sizes and times."""
        from binascii import crc32

        with self._tree.locate(path) as location, location.listing() as (_, everything):
            entries = [entry for entry in everything if entry.name.startswith(prefix)]
            files = [entry.stat(follow_symlinks=False) for entry in entries if entry.is_file(follow_symlinks=False)]
            facts = [entry.name for entry in entries], [(info.st_size, int(info.st_mtime)) for info in files]
        return crc32(ascii(facts).encode())

    def changeable(self, stream: Stream, paths: list[str]) -> list[bool]:
        """Return for each path whether the sandbox's user can write the file, or could `chmod` it to be able to."""
        return [_is_changeable(path) for path in paths]

    def ls(self, stream: Stream, path: str, skip: list[str]) -> dict[str, Any]:
        return self._search(stream, skip).ls(path)

    def glob(self, stream: Stream, path: str, pattern: str, skip: list[str], under: str) -> dict[str, Any]:
        return self._search(stream, skip, under).glob(path, pattern)

    def grep(
        self,
        stream: Stream,
        path: str,
        text: str,
        pattern: str | None,
        max_count: int | None,
        skip: list[str],
        under: str,
    ) -> dict[str, Any]:
        return self._search(stream, skip, under).grep(path, text, pattern, max_count)

    def pack(self, stream: Stream, path: str, max_size: int) -> list[str]:
        from sandyard.sandboxes.shared.files import archive

        budget = archive.TransferBudget(max_size)
        with self._tree.locate(path) as location:
            for chunk in archive.pack(location, budget):
                stream.write(chunk)
        return budget.left_out

    def unpack(self, stream: Stream, path: str, name: str | None) -> None:
        """Extract a tar stream to `path`.

        `name` is given when the stream is a single file. If `path` is a folder, the file goes inside it under that
        name.
        """
        from sandyard.sandboxes.shared.files import archive

        with self._tree.locate(self._tree.destination(path, name), create=True) as location:
            chunks = iter(stream.read, b"")
            archive.unpack(
                chunks, location, archive.TransferBudget(), trusted=True, admit=partial(self._admit, location)
            )

    def sync_list(self, stream: Stream, mounts: list[dict[str, Any]], cache: str | None) -> list[dict[str, Any]]:
        return self._sync(mounts, cache).list_changes(stream)

    def sync_pack(self, stream: Stream, mounts: list[dict[str, Any]], cache: str | None) -> None:
        self._sync(mounts, cache).pack(stream)

    def sync_apply(self, stream: Stream, mounts: list[dict[str, Any]], cache: str | None) -> list[str]:
        return self._sync(mounts, cache).apply(stream)

    def _sync(self, mounts: list[dict[str, Any]], cache: str | None) -> Sync:
        from sandyard.sandboxes.shared.sync.operations import Sync

        return Sync(self._tree, self._digests, mounts, cache)

    def _search(self, stream: Stream, skip: list[str], under: str = "") -> Search:
        from sandyard.sandboxes.shared.files.search import Search

        return Search(self._tree, stream.check, skip, under)

    def _is_folder(self, path: str) -> bool:
        with suppress(FileNotFoundError), self._tree.locate(path) as location:
            return stat.S_ISDIR(location.stat().st_mode)
        return False

    def _write(self, stream: Stream, location: SafePath, chunks: Iterator[bytes]) -> None:
        content, is_written = self._admit(location, chunks), False
        if location.should_be_written_in_place():
            from sandyard.sandboxes.shared.files import in_place

            is_written = in_place.write(self._tree, location, content, stream.check)
        if not is_written:
            location.write(content)
        _drop_bytecode(location)

    def _admit(self, location: SafePath, chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            if not self._has_room(location, len(chunk)):
                raise failure(errno.ENOSPC)
            yield chunk


def _is_changeable(path: str, is_file: bool = True) -> bool:
    try:
        if os.statvfs(path).f_flag & os.ST_RDONLY:
            return False
        return os.stat(path).st_uid == os.getuid() or (is_file and os.access(path, os.W_OK))
    except PermissionError:  # A parent folder denies access, but its owner could change that.
        return _is_changeable(os.path.dirname(path), is_file=False)
    except (FileNotFoundError, NotADirectoryError):  # Another mount hides the path.
        return False
    except OSError:
        return True


def _drop_bytecode(source: SafePath) -> None:
    """Delete a module's cached bytecode. Python would reuse it after an edit of the same size in the same second."""
    if source.name.endswith(".py"):
        with suppress(OSError), SafePath(source.folder, "__pycache__").listing() as (cache, entries):
            for entry in entries:
                if entry.name.startswith(source.name[: -len("py")]) and entry.name.endswith(".pyc"):
                    os.unlink(entry.name, dir_fd=cache)


def _open_to_page(location: SafePath) -> BinaryIO:
    """Open a file for `text.read_page`. A small file is read into memory first, because paging seeks back and forth."""
    content = location.read(MAX_CHUNK)
    return location.open() if content is None else io.BytesIO(content)
