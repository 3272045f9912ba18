"""Saves what a sandbox has changed as a tar stream, and replays that in a new sandbox of the same image.

Format 1, which users have stored: the first member is JSON, `{"version": 1, "home": PATH}`, named `/header`. Each other
member is a changed file, folder or link under its absolute path, parents first. After a folder comes a member named
`/names`, the names in it separated by NUL, from which a fork learns what of the image was deleted.
"""

from __future__ import annotations

import errno
import json
import os
import stat
import tarfile
from contextlib import ExitStack, suppress

from . import archive
from .changes import changed_files, chmod
from .tree import failure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from .files import Stream
    from .layout import Layout
    from .tree import Place, Tree

VERSION = 1
_HEADER, _NAMES = "header", "names"  # No file has these names, since every path starts with a slash.


def save(stream: Stream, tree: Tree, layout: Layout, max_size: int) -> None:
    for chunk in archive.in_chunks(_members(stream, tree, layout, archive.Tally(max_size))):
        stream.write(chunk)


def restore(stream: Stream, tree: Tree, layout: Layout) -> None:
    reader = archive.Reader(iter(stream.read, b""))
    old_home, folder = layout.home, "/"
    with ExitStack() as finish:  # A folder gets its mode last, since that may not allow writing.
        for member in reader.members():
            if member.name == _HEADER:
                header = json.loads(b"".join(reader.content(member.size)))
                if header["version"] > VERSION:
                    raise failure(errno.EINVAL, "It was taken by a newer Sandyard")
                old_home = header["home"]
            elif member.name == _NAMES:
                names = os.fsdecode(b"".join(reader.content(member.size))).split("\0")
                _delete_others(stream, tree, layout, folder, set(names))
            else:
                # Mounts decide who runs the commands, so a fork may have another home.
                at_home = f"{member.name}/".startswith(f"{old_home}/")
                path = layout.home + member.name[len(old_home) :] if at_home else member.name
                folder = "" if at_home and old_home != layout.home else path
                content = reader.content(member.size)
                with _Naming(path):
                    if not layout.is_mounted(path):
                        _write(stream, tree, path, member, content, finish)
                for _ in content:
                    pass


def _members(stream: Stream, tree: Tree, layout: Layout, tally: archive.Tally) -> Iterator[bytes]:
    yield _note(_HEADER, json.dumps({"version": VERSION, "home": layout.home}).encode())
    yield _names_in("/")
    for path, info in changed_files(layout, stream.check):
        is_the_engines = not stat.S_ISDIR(info.st_mode) and info.st_uid != layout.uid and not os.access(path, os.W_OK)
        if is_the_engines or layout.is_as_furnished(path, info):
            continue
        with _Naming(path), ExitStack() as cleanup:
            if stat.S_ISREG(info.st_mode) and not info.st_mode & stat.S_IRUSR:
                chmod(path, info.st_mode | stat.S_IRUSR)
                cleanup.callback(chmod, path, info.st_mode)
            yield from archive.pack_member(cleanup.enter_context(tree.locate(path, follow=False)), path, info, tally)
            if stat.S_ISDIR(info.st_mode) and os.access(path, os.R_OK):
                yield _names_in(path)


def _names_in(folder: str) -> bytes:
    return _note(_NAMES, os.fsencode("\0".join(os.listdir(folder))))


def _note(name: str, content: bytes) -> bytes:
    member = tarfile.TarInfo(name)
    member.size = len(content)
    return member.tobuf(tarfile.GNU_FORMAT) + content + bytes(-len(content) % tarfile.BLOCKSIZE)


def _write(
    stream: Stream, tree: Tree, path: str, member: tarfile.TarInfo, content: Iterator[bytes], finish: ExitStack
) -> None:
    with tree.locate(path, follow=False, create=True) as place:
        with suppress(FileNotFoundError):
            if stat.S_ISDIR(place.stat().st_mode) != member.isdir():
                place.delete(stream.check)
        if member.issym():
            place.link(member.linkname)
        elif not member.isdir():
            _write_file(place, path, member, content)
        else:
            os.close(place.enter(create=True))
            finish.callback(chmod, path, member.mode | place.stat().st_mode & stat.S_ISVTX)


def _write_file(place: Place, path: str, member: tarfile.TarInfo, content: Iterator[bytes]) -> None:
    if os.access(os.path.dirname(path), os.W_OK):
        place.write(content, member.mode, member.mtime)
    else:  # A file of the image may be writable where its folder is not.
        with open(path, "wb") as file:
            file.writelines(content)


def _delete_others(stream: Stream, tree: Tree, layout: Layout, folder: str, names: set[str]) -> None:
    if not folder or layout.is_mounted(folder):
        return
    for name in set(os.listdir(folder)) - names:
        path = os.path.join(folder, name)
        with _Naming(path), tree.locate(path, follow=False) as place:
            is_the_images = place.stat().st_ctime_ns < layout.started and path not in layout.not_ours
            if is_the_images and not place.is_pinned and not f"{layout.home}/".startswith(f"{path}/"):
                place.delete(stream.check)


class _Naming:
    """Puts the path into the message of an error, since the host does not know which file it was."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError) and error.errno:
            raise failure(error.errno, f"{self._path!r:.300}: {error.strerror}") from None
