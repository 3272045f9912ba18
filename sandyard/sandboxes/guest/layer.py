"""Splits a snapshot into a layer, which later sandboxes get under their root, and the rest, which they restore.

A layer is in place before the guest starts, and the guest starts with privileges and without its filter. Untrusted code
wrote the snapshot, so the layer must hold nothing that a start reads or runs. It therefore holds only what is new in a
few *parent* folders, such as the working folder, and never changes or deletes a file of the image.

Set-id files, files of other users and hard links also stay in the rest. A write to a hard link in a lower layer would
separate it from its other names.
"""

from __future__ import annotations

import errno
import os
import stat
import sys
from contextlib import suppress

from sandyard.sandboxes.guest import snapshot
from sandyard.sandboxes.guest.system.accounts import table
from sandyard.sandboxes.shared.files import tar
from sandyard.sandboxes.shared.files.safe_path import failure
from sandyard.sandboxes.shared.posix_paths import is_within
from sandyard.sandboxes.shared.protocol import names_files_of_start

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from sandyard.sandboxes.guest.system.root_setup import RootSetup
    from sandyard.sandboxes.shared.files.stream import Stream

_SYSTEM_FOLDERS = ("/bin", "/etc", "/lib", "/lib32", "/lib64", "/libx32", "/sbin", "/usr")
_SET_ID = stat.S_ISUID | stat.S_ISGID
_WHITEOUT = ".wh."  # In an image's layer, a name that starts with this deletes a file.
_LATEST_TIME = 1 << 32


class NewLayer:
    """The layer that this sandbox was started to fill. Create it while the guest still has its privileges.

    The files go under `target`, which is empty if the provider saves the sandbox's own root. Nothing at the paths
    `left_out` goes into the layer.
    """

    def __init__(self, root_setup: RootSetup, target: str, left_out: list[str]) -> None:
        self._root_setup, self._target = root_setup, target
        self._guarded = _guarded_paths(root_setup, left_out)
        self._above_guarded = {folder for path in self._guarded for folder in _way_to(path)}
        self._python = "/", sys.executable, os.path.realpath(sys.executable), sys.base_prefix
        parents = (folder for folder in _usual_parents(root_setup) if self._may_be_parent(folder))
        self._parents = {folder: set(os.listdir(folder)) for folder in parents}
        if target:
            os.chmod(target, 0o1777)
            for folder in sorted({each for parent in self._parents for each in _way_to(parent)}):
                info = os.stat(folder)  # An overlay shows a folder with the attributes that its topmost layer has.
                os.mkdir(target + folder)
                os.chown(target + folder, info.st_uid, info.st_gid)
                os.chmod(target + folder, stat.S_IMODE(info.st_mode))
                os.utime(target + folder, ns=(info.st_atime_ns, info.st_mtime_ns))
        self._folders: dict[str, tar.Member] = {}  # the layer's folders, parents first
        self._files: set[str] = set()
        self._repeated: set[str] = set()  # the layer's folders that the rest has too
        self._old_home, self._has_owners, self._space = root_setup.home, False, 0

    def fill(self, stream: Stream, room: int) -> dict[str, Any]:
        """Read a snapshot from `stream`, and write the rest back to it. Return the guest's `layer` setting.

        Raises `OSError` if the layer would take more than `room` bytes.
        """
        for chunk in tar.in_chunks(self._split(stream, room)):
            stream.write(chunk)
        for path, member in reversed(self._folders.items()):
            os.utime(self._target + path, (member.modified, member.modified))
            os.chmod(self._target + path, member.mode)
        return {"parents": {folder: sorted(names) for folder, names in self._parents.items()}, "space": self._space}

    def _split(self, stream: Stream, room: int) -> Iterator[bytes]:
        reader, is_in_layer = tar.Reader(iter(stream.read, b""), hard_links=True), False
        for member in reader.members():
            content = reader.content(member.size)
            if member.name == snapshot.HEADER:
                content = iter([header := b"".join(content)])
                self._old_home, self._has_owners = snapshot.read_header(header)
            if member.name != snapshot.NAMES:  # A list of names goes where its folder went.
                is_in_layer = self._belongs(self._path_of(member.name), member)
            if not is_in_layer:
                if member.kind == tar.HARD_LINK:
                    yield from self._take_back(member.target)
                yield from self._in_rest(member, content)
            elif member.name != snapshot.NAMES:
                self._space += snapshot.space_for(member)
                if self._space > room:
                    raise failure(errno.ENOSPC)
                self._write(self._path_of(member.name), member, content)
            for _ in content:
                pass
        if not reader.is_at_end():
            raise failure(errno.EIO, "Its archive is damaged, and ends early")

    def _path_of(self, name: str) -> str:
        return snapshot.moved_home(name, self._old_home, self._root_setup.home)

    def _belongs(self, path: str, member: tar.Member) -> bool:
        folder, name = os.path.split(path)
        if folder not in self._folders:
            if folder not in self._parents or name in self._parents[folder]:
                return False
            # Python looks for its settings and its standard library in the folders above its own.
            if name.startswith(("pyvenv.cfg", "lib")) and any(is_within(each, folder) for each in self._python):
                return False
            if folder == "/" and (member.kind != tar.FOLDER or name.startswith(".")):
                return False
        if name in ("", ".", "..") or name.startswith(_WHITEOUT) or path != os.path.join(folder, name):
            return False
        if member.kind == tar.HARD_LINK or member.mode & ~(0o1777 if member.kind == tar.FOLDER else 0o777):
            return False
        if (self._has_owners and member.owner != (0, 0)) or not 0 <= member.modified < _LATEST_TIME:
            return False
        # What is inside a guarded folder has been refused already, because that folder is not in the layer.
        return path not in self._guarded and (member.kind == tar.FOLDER or path not in self._above_guarded)

    def _write(self, path: str, member: tar.Member, content: Iterator[bytes]) -> None:
        """Create a member. This follows no link, because its folder is a parent or was made here."""
        place = self._target + path
        if member.kind == tar.FOLDER:
            if os.path.islink(place) or not os.path.isdir(place):
                os.mkdir(place, 0o700)
            self._folders[path] = member
        elif member.kind == tar.LINK:
            os.symlink(member.target, place)
        else:
            with open(place, "xb") as file:
                file.writelines(content)
            os.utime(place, (member.modified, member.modified))
            os.chmod(place, member.mode)
            self._files.add(path)

    def _take_back(self, name: str) -> Iterator[bytes]:
        """Move a file from the layer to the rest, because it has turned out to have a hard link."""
        if (path := self._path_of(name)) in self._files:
            self._files.remove(path)
            info = os.lstat(place := self._target + path)
            member = tar.Member(name, tar.FILE, info.st_size, stat.S_IMODE(info.st_mode), int(info.st_mtime))
            self._space -= snapshot.space_for(member)
            os.chmod(place, 0o600)
            with open(place, "rb") as file:
                os.unlink(place)
                yield from self._in_rest(member, iter(lambda: file.read(1 << 16), b""))

    def _in_rest(self, member: tar.Member, content: Iterator[bytes]) -> Iterator[bytes]:
        """Yield a member, after those of the layer's folders whose mode and time its restore has to keep."""
        for folder in _way_to(os.path.dirname(self._path_of(member.name))):
            if folder in self._folders and folder not in self._repeated:
                self._repeated.add(folder)
                yield self._folders[folder].header()
        yield member.header()
        yield from content
        yield tar.padding(member.size)

    def _may_be_parent(self, folder: str) -> bool:
        if os.path.realpath(folder) != folder or not os.path.isdir(folder) or not os.access(folder, os.R_OK):
            return False
        if any(is_within(folder, guarded) for guarded in self._guarded):
            return False
        is_system = any(is_within(folder, each) for each in (*_SYSTEM_FOLDERS, os.path.realpath(sys.prefix)))
        if is_system and not (is_within(folder, "/usr/src") or folder in _package_folders()):
            return False
        device = os.stat("/").st_dev  # A layer cannot add files to a volume.
        return all(info.st_dev == device and not info.st_mode & _SET_ID for info in map(os.stat, _way_to(folder)))


def _usual_parents(root_setup: RootSetup) -> set[str]:
    folders = {"/", "/tmp", "/var/tmp", root_setup.workdir, root_setup.home, f"{root_setup.home}/.local"}
    return {*folders, "/opt", "/srv", *_package_folders()} if root_setup.root else folders


def _package_folders() -> list[str]:
    """Return the folders in which root installs Python packages. The guest's Python does not look in them."""
    version = "python{}.{}".format(*sys.version_info)
    return [f"{sys.prefix}/lib/{version}/site-packages", f"/usr/local/lib/{version}/dist-packages"]


def _guarded_paths(root_setup: RootSetup, left_out: list[str]) -> set[str]:
    """Return the paths outside the system's folders that a start reads, runs, mounts on or gives to the user."""
    paths = [*left_out, *root_setup.excluded_paths, f"{root_setup.home}/.local/etc"]
    homes = [row[5] for row in table("/etc/passwd", 6) if row[2] == str(root_setup.uid) and row[5] != "/"]
    for name, value in (*os.environ.items(), *root_setup.environment.items()):
        if name == "HOME":
            homes.append(value)
        elif names_files_of_start(name):
            named = [os.path.join("/", each) for each in value.replace(" ", ":").split(":") + value.split(":") if each]
            paths += [*named, *(f"{each}/python3" for each in named)]
    paths += [home for home in homes if home.startswith("/") and not os.path.isdir(home)]
    with suppress(OSError):
        paths += [entry.path for entry in os.scandir("/") if entry.is_symlink()]
    return {form(path) for path in paths for form in (os.path.normpath, os.path.realpath)}


def _way_to(folder: str) -> list[str]:
    """Return the folders from the top down to `folder`, without `/`."""
    names = folder.split("/")
    return ["/".join(names[:depth]) for depth in range(2, len(names) + 1) if names[depth - 1]]
