"""Gives a fork a root file system of its own, which has the same folders and mounts as the template's."""

from __future__ import annotations

import os
import stat

from sandyard.sandboxes.guest.system import kernel
from sandyard.sandboxes.shared.fast_imports import suppress
from sandyard.sandboxes.shared.protocol import FORK_ROOT, LAYER_FOLDER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandyard.sandboxes.shared.protocol import ForkRequest

_READ_ONLY, _NO_SUID, _NO_DEV, _NO_EXEC, _REMOUNT, _BIND, _RECURSIVE = 1, 2, 4, 8, 32, 1 << 12, 1 << 14
_DATA = _NO_SUID | _NO_DEV
_KERNEL = _DATA | _NO_EXEC
_DETACH = 2
_CGROUPS = "/sys/fs/cgroup"


class Layout:
    """A record of the template's root, from which each fork builds its own. Make it once, in the template."""

    def __init__(self) -> None:
        self._folders: list[tuple[str, int]] = []
        self._links: list[tuple[str, str]] = []
        self._files: list[tuple[str, int, bytes]] = []
        self._mounts: list[str] = []
        self._has_message_queues = os.path.isdir("/dev/mqueue")
        self._record("/", os.stat("/").st_dev)

    def _record(self, folder: str, device: int) -> None:
        for entry in os.scandir(folder):
            path, info = entry.path, entry.stat(follow_symlinks=False)
            is_mounted, mode = info.st_dev != device, stat.S_IMODE(info.st_mode)
            if path == FORK_ROOT:
                continue
            if is_mounted and path != "/proc":
                self._mounts.append(path)
            if stat.S_ISLNK(info.st_mode):
                self._links.append((path, os.readlink(path)))
            elif stat.S_ISDIR(info.st_mode):
                self._folders.append((path, 0o755 if is_mounted else mode))
                if not is_mounted:
                    self._record(path, device)
            elif is_mounted:
                self._files.append((path, 0o444, b""))
            elif stat.S_ISREG(info.st_mode):  # A preloaded module wrote it, such as a cache of fonts.
                with open(path, "rb") as file:
                    self._files.append((path, mode, file.read()))

    def build_and_enter(self, request: ForkRequest) -> None:
        """Make the new root this process's `/`, and remove the template's from its mount namespace."""
        _mount_root(request)
        os.chdir(FORK_ROOT)
        left_out = LAYER_FOLDER if request["has_layer"] else None
        if left_out:
            for name in ("template", "upper", "work", "root"):
                os.mkdir(name, 0o755)
            os.chdir("template")
        for path, mode in self._folders:
            if path != left_out:
                os.mkdir(f".{path}", mode)
        for path, target in self._links:
            os.symlink(target, f".{path}")
        for path, mode, content in self._files:
            _create(path, content, mode)
        if left_out:
            _enter_overlay()
        for path in self._mounts:  # The kernel does not let a copy of a read-only mount become writable.
            if path != left_out:
                _mount(path, path, "", _BIND | _RECURSIVE)
        self._mount_kernel_folders(request)
        kernel.system_call("pivot_root", b".", b".")
        kernel.system_call("umount2", b".", _DETACH)
        os.chdir("/")

    def _mount_kernel_folders(self, request: ForkRequest) -> None:
        """Cover each of the template's mounts that holds state, and would otherwise be shared by all forks."""
        _mount("proc", "/proc", "proc", _KERNEL)
        _mount("tmpfs", "/dev/shm", "tmpfs", _DATA, f"mode=1777,size={request['shared_memory_size']}")
        _mount("devpts", "/dev/pts", "devpts", _NO_SUID | _NO_EXEC, "newinstance,ptmxmode=0666,mode=620")
        if self._has_message_queues:
            _mount("mqueue", "/dev/mqueue", "mqueue", _KERNEL)
        # As in `providers/local/kernel_folders.py`, some cgroups are mounted only for their rows in the mount table.
        if request["listed_cgroups"]:
            _mount("tmpfs", _CGROUPS, "tmpfs", _DATA)
        for path, controllers in request["listed_cgroups"].items():
            with suppress(OSError):
                _mount_cgroup(path, controllers)
        _mount("tmpfs", _CGROUPS, "tmpfs", _DATA, "mode=755")
        for path, text in request["cgroup_files"].items():
            os.makedirs(f".{os.path.dirname(path)}", exist_ok=True)
            _create(path, text.encode(), 0o644)
        for path in request["cgroups"]:
            os.makedirs(f".{path}", exist_ok=True)
        _mount("", _CGROUPS, "", _REMOUNT | _BIND | _DATA | _READ_ONLY)
        for path, controllers in request["cgroups"].items():
            _mount_cgroup(path, controllers)


def _mount_root(request: ForkRequest) -> None:
    options = f"mode=755,size={request['root_size']}".encode()
    kernel.system_call("mount", b"tmpfs", FORK_ROOT.encode(), b"tmpfs", _DATA, options)


def _enter_overlay() -> None:
    """Mount a snapshot's layer over the template's files, and make the result the current folder.

    Those files were created first, so that no link in the layer could redirect them.
    """
    os.chdir(FORK_ROOT)
    options = f"lowerdir={LAYER_FOLDER}:template,upperdir=upper,workdir=work,userxattr"
    _mount("overlay", "/root", "overlay", _DATA, options)
    os.chdir("root")


def _mount_cgroup(path: str, controllers: str) -> None:
    """Mount a hierarchy, read-only. The cgroup namespace makes it show only the sandbox's own cgroup."""
    os.makedirs(f".{path}", exist_ok=True)
    kind = "cgroup" if controllers else "cgroup2"
    _mount(kind, path, kind, _KERNEL | _READ_ONLY, controllers)


def _create(path: str, content: bytes, mode: int) -> None:
    with open(os.open(f".{path}", os.O_WRONLY | os.O_CREAT, mode), "wb", buffering=0) as file:
        file.write(content)


def _mount(source: str, point: str, kind: str, flags: int, options: str = "") -> None:
    """Mount at `point` in the new root, which must be the current folder."""
    try:
        kernel.system_call(
            "mount", os.fsencode(source), os.fsencode(f".{point}"), kind.encode(), flags, options.encode()
        )
    except OSError as error:
        raise OSError(error.errno, error.strerror, point) from None
