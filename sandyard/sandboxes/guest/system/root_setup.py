"""Adds what programs expect to a minimal root file system: a user, a home, `/tmp`, `localhost` and `python`."""

from __future__ import annotations

import os
import time

from sandyard.sandboxes.guest.system import variables
from sandyard.sandboxes.guest.system.accounts import open_regular, read, refusal, require_chosen, table
from sandyard.sandboxes.guest.system.kernel import IS_INIT
from sandyard.sandboxes.guest.system.processes import end_sandbox
from sandyard.sandboxes.guest.system.variables import which
from sandyard.sandboxes.shared.fast_imports import suppress
from sandyard.sandboxes.shared.posix_paths import is_within
from sandyard.sandboxes.shared.protocol import PACKAGES_FOLDER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager

    from sandyard.sandboxes.guest.root.profile import RootProfile
    from sandyard.sandboxes.guest.system.accounts import Account
    from sandyard.sandboxes.shared.protocol import GuestSettings

_DEFAULT_ID = 1000
DEFAULT_HOME = "/home/sandbox"
_SYSTEM_FOLDERS = ("/bin", "/dev", "/etc", "/sbin", "/usr/bin", "/usr/games", "/usr/sbin")


class RootSetup:
    """Chooses the user and the environment for commands, and creates the default files and folders."""

    def __init__(self, settings: GuestSettings, root: RootProfile | None = None) -> None:
        self.root = root  # set only if commands run as root
        self.workdir: str = settings["workdir"]
        self._mounts: list[str] = settings["mounts"]
        self._links = {entry.path: os.readlink(entry) for entry in os.scandir("/") if entry.is_symlink()}
        chosen = require_chosen(settings["chosen_user"]) if "chosen_user" in settings else None
        wanted = "0:0" if root else chosen.name if chosen else settings["user"]
        self.uid, self.gid, self._name, self.home = _choose_user(wanted, settings.get("user_name", "sandbox"))
        self._second_user = settings.get("user_name") if root and not root.has_one_id else None
        if chosen and any(is_within(self.home, folder) for folder in _SYSTEM_FOLDERS):
            self.home = DEFAULT_HOME  # The user is given its home, and that of `daemon`, for example, is /usr/sbin.
        self.groups = chosen.groups if chosen else []
        self._bin = "/.local/bin" if self.is_mounted(self.home) else f"{self.home}/.local/bin"
        self.environment = variables.for_sandbox(settings, self._name, self.home, self._bin)
        self._has_packages = settings.get("has_packages", False)
        self._default_files: dict[str, str] = {}
        self.excluded_paths = {"/proc", "/sys", "/dev", *self._mounts, *_engine_mounts()}
        # Where the mode of `/` cannot be changed (a restricted pod), these are the folders that the user can write.
        self.volumes: list[str] = settings.get("volumes", [])
        opened, mode = (self.volumes[0], 0o755) if self.volumes else ("/", 0o755 if root else 0o1777)
        self.engine_files = self._prepare_for_root() if root else []  # descriptors of the files that the engine mounts
        os.chmod(opened, mode)
        self.started = os.stat(opened).st_ctime_ns  # the start time, by the file system's own clock
        layer = settings.get("layer", {})
        self.layer_parents = {folder: set(names) for folder, names in layer.get("parents", {}).items()}
        self.layer_space: int = layer.get("space", 0)
        self._writes_defaults = "new_layer" not in settings  # Each sandbox on the layer writes its own.
        self.fill_layer: Callable[..., object] | None = None  # set only in a sandbox that was started for that

    def _prepare_for_root(self) -> list[int]:
        """Set apart the files that root can write but did not make, and open those that the engine mounts."""
        if not IS_INIT:
            self.excluded_paths.add("/run")  # A cloud vendor's own programs keep their state here.
        # The guest has just replaced its libraries. Let the file system's clock advance, so that they are older than
        # the start and do not count as changed.
        os.chmod("/", 0o755)
        replaced = os.stat("/").st_ctime_ns
        while os.stat("/").st_ctime_ns == replaced:
            time.sleep(0.001)
            os.chmod("/", 0o755)
        return [os.open(path, os.O_PATH) for path in _engine_mounts() if os.path.isfile(path)]

    def account(self, user: str | None) -> Account | None:
        """Return the account that a call's `user` argument names, or `None` if the call has no such argument."""
        if user is None:
            return None
        if not self.root:
            raise refusal('only a sandbox that was started with user="root" can run a call as another user')
        return self.root.account(user)

    def acting_as(self, account: Account | None) -> AbstractContextManager[None]:
        """Return a context manager in which the calling thread acts as `account`. With `None`, it does nothing."""
        return self.root.acting_as(account) if self.root and account else suppress()

    def environment_of(self, account: Account | None) -> dict[str, str]:
        """Return the environment for a command that runs as `account`, or as the sandbox's own user."""
        if account is None or account.uid == self.uid:
            return self.environment
        name, home = account.name, account.home
        path = self.environment["PATH"].split(":")
        path = [f"{home}/.local/bin" if folder == self._bin else folder for folder in path]
        return {**self.environment, "PATH": ":".join(path), "HOME": home, "USER": name, "LOGNAME": name}

    def add_own_file(self, name: str, content: bytes) -> str:
        """Write a file that belongs to this start alone, and return its path. Snapshots leave the file out."""
        # `/` is writable in every sandbox except a restricted Kubernetes pod.
        path = f"{'/dev/shm' if self.volumes else ''}/.sandyard-{name}"
        with open(path, "wb") as file:
            file.write(content)
        self.excluded_paths.add(path)
        return path

    def add_options(self, variable: str, options: str) -> None:
        """Put `options` in a variable, before any that the image or the user gave, which therefore take precedence."""
        self.environment[variable] = f"{options} {self.environment.get(variable, '')}".rstrip()

    def add_default_file(self, path: str, text: str, mode: int) -> None:
        """Create a file unless the image has one at `path`. Snapshots leave the file out until it is changed."""
        if not os.path.lexists(path):
            self._append(path, text.rstrip("\n"))
            with suppress(OSError):
                os.chmod(path, mode)

    def ensure_defaults(self) -> None:
        """Create any missing default files and folders, as permissions allow. This also repairs `rm -rf /*`."""
        with suppress(OSError):
            if ~os.stat("/").st_mode & 0o700:
                os.chmod("/", 0o1777)
        for path, target in self._links.items():
            with suppress(OSError):
                os.symlink(target, path)
        for folder in ("/tmp", "/var/tmp"):
            with suppress(OSError):
                os.makedirs(folder, exist_ok=True)
                if not self.is_mounted(folder):
                    os.chmod(folder, 0o1777)
        for folder in (self.workdir, self.home, f"{self.home}/.local", self._bin, self.environment["HOME"]):
            self._provide_folder(folder)
        if not any(row[2] == str(self.uid) for row in table("/etc/passwd")):
            self._append("/etc/passwd", f"{self._name}:x:{self.uid}:{self.gid}::{self.home}:/bin/sh")
        if not any(row[2] == str(self.gid) for row in table("/etc/group")):
            self._append("/etc/group", f"{self._name}:x:{self.gid}:")
        if self._second_user:
            self._add_user(self._second_user)
        if "localhost" not in read("/etc/hosts"):
            self._append("/etc/hosts", f"127.0.0.1 localhost {os.uname().nodename}\n::1 ip6-localhost ip6-loopback")
        for name in () if self._has_packages else ("python", "pip"):  # The packages come with both.
            versioned = which(f"{name}3", self.environment)
            if versioned and not which(name, self.environment):
                with suppress(OSError):
                    # Other users cannot enter root's home folder.
                    os.symlink(versioned, f"{'/usr/local/bin' if self.root else self._bin}/{name}")

    def provide_mount_points(self, points: list[str]) -> None:
        """Create the folders of the synced mounts. Call this only when the sandbox starts.

        If a command deletes such a folder later, it must stay missing. The host then copies the files in again, whereas
        an empty folder would make the host delete its own copies.
        """
        for point in points:
            # A bind mount would hide the image's files, but a sync would copy them out to the host.
            if os.path.isdir(point) and os.listdir(point):
                end_sandbox(f"its image has files at {point}, where a mount is to be synced. Mount it elsewhere")
        for point in points:
            with suppress(OSError):
                os.makedirs(point, exist_ok=True)
                os.chown(point, self.uid, self.gid)

    def is_in_read_only_packages(self, path: str) -> bool:
        """Return whether `path` is in a copy of the packages that commands cannot write to."""
        is_inside = self._has_packages and is_within(path, PACKAGES_FOLDER)
        return is_inside and not os.access(f"{PACKAGES_FOLDER}/lib", os.W_OK)

    def is_unchanged_default(self, path: str) -> bool:
        """Return whether the guest wrote this file and no command has changed it since."""
        return path in self._default_files and self._default_files[path] == read(path)

    def write_default(self, path: str, text: str, mode: str = "w") -> bool:
        """Write a file if permissions allow, and return whether they did. Snapshots omit it until it is changed."""
        if not self._writes_defaults:
            return False
        with suppress(OSError):
            if not os.path.isdir(os.path.dirname(path)):
                os.makedirs(os.path.dirname(path))
            with open(path, f"{mode}b", buffering=0, opener=open_regular) as file:
                file.write(text.encode(errors="surrogateescape"))
            self._default_files[path] = text if mode == "w" else read(path)
            return True
        return False

    def _add_user(self, name: str) -> None:
        """Add an unprivileged user with a home folder, unless there is one of that name."""
        users, groups = table("/etc/passwd"), table("/etc/group")
        if any(row[0] == name for row in users):
            return
        taken = {row[2] for row in (*users, *groups)}
        number = next(each for each in range(_DEFAULT_ID, _DEFAULT_ID + len(taken) + 1) if str(each) not in taken)
        self._append("/etc/passwd", f"{name}:x:{number}:{number}::/home/{name}:/bin/sh")
        self._append("/etc/group", f"{name}:x:{number}:")
        with suppress(OSError):
            os.makedirs(f"/home/{name}", exist_ok=True)
            os.chown(f"/home/{name}", number, number)

    def _append(self, path: str, line: str) -> None:
        separator = "" if read(path)[-1:] in ("", "\n") else "\n"
        self.write_default(path, f"{separator}{line}\n", "a")

    def _provide_folder(self, folder: str) -> None:
        with suppress(OSError, RecursionError):  # `makedirs` recurses once for each missing folder.
            if folder.startswith("/") and not self.is_mounted(folder):
                os.makedirs(folder, exist_ok=True)
                if not self.root:  # Root can use any folder, and may have given this one to another user.
                    os.chown(folder, self.uid, self.gid)

    def is_mounted(self, path: str) -> bool:
        return any(is_within(path, mount) for mount in self._mounts)


def _engine_mounts() -> list[str]:
    """List the mounts that the container engine provides: read-only ones, and single files such as `/etc/hosts`."""
    rows = (line.split() for line in read("/proc/self/mountinfo").splitlines())
    return [row[4] for row in rows if "ro" in row[5].split(",") or os.path.isfile(row[4])]


def _choose_user(wanted: str, new_name: str) -> tuple[int, int, str, str]:
    """Return the uid, gid, name and home for a `user[:group]` in Docker's syntax. Only `0:0` selects root."""
    if os.getuid() != 0:
        wanted = f"{os.getuid()}:{os.getgid()}"
    user, _, group = wanted.partition(":")
    account = next((row for row in table("/etc/passwd", 6) if user in (row[0], row[2])), None)
    uid = int(account[2]) if account else int(user) if user.isdigit() else 0
    if uid == 0 and wanted != "0:0":
        return _choose_user(f"{_DEFAULT_ID}:{_DEFAULT_ID}", new_name)
    named_groups = {row[0]: row[2] for row in table("/etc/group")}
    gid = int(group if group.isdigit() else named_groups.get(group) or (account[3] if account else uid))
    if account and account[5] != "/" and os.path.isdir(account[5]):
        return uid, gid, account[0], account[5]
    return uid, gid, account[0] if account else new_name, f"/home/{new_name}"
