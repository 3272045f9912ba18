"""Builds bubblewrap's command line, which sets the host files that a sandbox sees and the user that it runs as."""

import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from sandyard.sandboxes.errors import ProviderError, ProviderUnavailableError
from sandyard.sandboxes.providers.base import Plan
from sandyard.sandboxes.providers.enforcement import root_size_in_memory
from sandyard.sandboxes.providers.local import host_etc, launcher
from sandyard.sandboxes.shared.protocol import LAYER_FOLDER, PACKAGES_FOLDER

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_ROOT_FOLDERS = ("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")

# An import uses the cached bytecode. Run as a script, the launcher would be compiled at every start.
_IMPORT_LAUNCHER = "import sys; sys.path.append(sys.argv[1]); import launcher; launcher.main(sys.argv[2:])"

_NAMESPACE_REFUSALS = ("uid map", "RTM_NEWADDR", "new namespace", "user namespace", "make / slave", "mount proc")
_APPARMOR_PROFILE = "/etc/apparmor.d/bwrap-userns-restrict"
_PYTHON_FAILURES = ("bwrap: execvp", "error while loading shared libraries")


class Bubblewrap(NamedTuple):
    path: str
    can_size: bool  # whether it has --size, added in 0.7
    can_disable_userns: bool  # added in 0.8; the seccomp filter blocks user namespaces in any case
    can_set_modes: bool = True  # whether it has --perms and --chmod, added in 0.5


class Bind(NamedTuple):
    """A file or folder of the host, and where the sandbox gets it."""

    source: str
    point: str
    read_only: bool
    is_public: bool = False  # whether it is read-only, and every user may read all of its files
    is_own: bool = False  # whether its files already belong to the ids that the sandbox has on the host

    @property
    def argument(self) -> str:
        """The launcher's argument for the source."""
        if self.is_own:
            return f"keep:{self.source}"
        return f"{'public' if self.is_public else 'ro' if self.read_only else 'rw'}:{self.source}"


def find() -> Bubblewrap:
    if sys.platform != "linux":
        raise ProviderUnavailableError('The local provider needs Linux. Use provider = "docker"')
    if (machine := os.uname().machine) not in ("x86_64", "aarch64"):
        raise ProviderUnavailableError(f"Sandboxes run on x86-64 and arm64, not on {machine}")
    return _inspect(_program_on(os.environ.get("PATH")))


@functools.lru_cache(maxsize=1)
def _program_on(search_path: str | None) -> str:
    if not (path := shutil.which("bwrap", path=search_path)):
        raise ProviderUnavailableError("bubblewrap is not installed. Install it: sudo apt install bubblewrap (or dnf)")
    return os.path.abspath(path)


def kernel_version() -> tuple[int, ...]:
    """Return the major and minor version of Linux."""
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def command(bwrap: Bubblewrap, plan: Plan, kernel_folders: list[str], program: Sequence[str] = ()) -> list[str]:
    """Return the command that starts the guest, or a template's `program`, on the host's system."""
    python, python_home = guest_python()
    binds = binds_of(plan, with_mounts=not plan.copy_mounts, is_template=bool(program))
    binds += [Bind(python_home, python_home, True)] if python_home else []
    if plan._layer and not plan._layer.is_new and not program:
        prefix, sources = _with_overlay(plan._layer.files, root_size_in_memory(plan.config), binds)
        root = ["--bind", launcher.ROOT, "/"]
    else:
        prefix, sources = _without_root(binds)
        root = [*sized(bwrap, root_size_in_memory(plan.config)), "--tmpfs", "/"]
    words = [*prefix, *isolation(bwrap, plan), *own_user_namespace(bwrap, 1000, 1000), *only_capabilities(())]
    words += ["--setenv", "PATH", f"{python_home}/bin:{SYSTEM_PATH}" if python_home else SYSTEM_PATH]
    # Set only `LC_CTYPE`. With `LANG`, each program would open twelve locale files instead of one.
    words += ["--setenv", "LC_CTYPE", "C.UTF-8"]
    words += [*root, *system_folders()]
    words += [*host_etc.arguments([*plan.config.mounts, *plan._copies]), *kernel_folders]
    if plan.config.network.direct:
        words += ["--ro-bind-try", "/etc/resolv.conf", "/etc/resolv.conf"]
    for source, bind in zip(sources, binds, strict=True):
        words += ["--ro-bind" if bind.read_only else "--bind", source, bind.point]
    return [*words, "--chdir", "/", "--", *(program or plan.guest_command(python))]


def binds_of(plan: Plan, with_mounts: bool, is_template: bool = False) -> list[Bind]:
    """Return the host's folders that the plan gives the sandbox."""
    binds = [Bind(str(mount.source), point, mount.read_only) for point, mount in plan.mounts.items() if with_mounts]
    if plan._layer and (plan._layer.is_new or is_template):  # Any other sandbox has it in an overlay.
        binds.append(Bind(str(plan._layer.files), LAYER_FOLDER, read_only=is_template, is_own=True))
    return [*binds, Bind(str(plan._packages), PACKAGES_FOLDER, True, is_public=True)] if plan._packages else binds


def isolation(bwrap: Bubblewrap, plan: Plan) -> list[str]:
    """Return the start of bubblewrap's command line, with every namespace but the user namespace."""
    words = [bwrap.path, "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try", "--new-session"]
    words += [] if plan.config.network.direct else ["--unshare-net"]
    words += [] if plan.is_named else ["--die-with-parent"]
    return [*words, "--as-pid-1", "--hostname", "sandbox", "--clearenv"]


def own_user_namespace(bwrap: Bubblewrap, uid: int, gid: int) -> list[str]:
    words = ["--unshare-user", "--uid", str(uid), "--gid", str(gid)]
    return [*words, "--disable-userns"] if bwrap.can_disable_userns else words


def only_capabilities(names: Iterable[str]) -> list[str]:
    return ["--cap-drop", "ALL", *(word for name in names for word in ("--cap-add", f"CAP_{name}"))]


def launcher_command(arguments: Iterable[str]) -> list[str]:
    """Return a command prefix that runs the launcher with these arguments."""
    return [sys.executable, "-ISB", "-c", _IMPORT_LAUNCHER, os.path.dirname(launcher.__file__), *arguments, "--"]


def sized(bwrap: Bubblewrap, size: int) -> list[str]:
    return ["--size", str(size)] if bwrap.can_size else []


@functools.cache
def _root_links() -> dict[str, str]:
    return {folder: os.readlink(folder) for folder in _ROOT_FOLDERS if os.path.islink(folder)}


def require_capabilities() -> None:
    """Raise `ProviderUnavailableError` if AppArmor denies all capabilities to the programs that bubblewrap starts.

    Sandboxes on the host's system need none, but unpacking an image and switching to its user do.
    """
    if not os.path.exists(_APPARMOR_PROFILE):
        return
    show_profile = [find().path, "--ro-bind", "/", "/", "--", "/bin/cat", "/proc/self/attr/current"]
    trial = subprocess.run(show_profile, stdin=subprocess.DEVNULL, capture_output=True, env={}, check=False)
    if b"unpriv_bwrap" in trial.stdout:
        raise ProviderUnavailableError(
            "AppArmor's profile for bwrap denies the capabilities that images need on the local provider. Unload it "
            f"until the next boot with: sudo apparmor_parser -R {_APPARMOR_PROFILE}. On Ubuntu 24.04 and later, also "
            "run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0. To keep these protections, use "
            'provider = "docker"'
        )


def explain_failure(stderr: str, has_image: bool = True) -> ProviderError:
    if not has_image and any(words in stderr for words in _PYTHON_FAILURES):
        return ProviderUnavailableError(
            f"A local sandbox cannot run this machine's Python, {guest_python()[0]} ({stderr}). The sandbox sees only "
            "/usr and that Python's own folder, which is not enough on systems such as NixOS. Set `image`, install "
            'Python 3.8 or later as /usr/bin/python3, or use provider = "docker"'
        )
    if launcher.FAILURE in stderr:
        return ProviderUnavailableError(
            f"The local provider {stderr}. Images need Linux 5.12 or later, and user namespaces that any program may "
            "use. On Ubuntu 24.04 and later, allow those with: sudo sysctl "
            'kernel.apparmor_restrict_unprivileged_userns=0. Otherwise, use provider = "docker"'
        )
    is_refusal = "bwrap" in stderr and any(words in stderr for words in ("Permission denied", "not permitted"))
    if any(refusal in stderr for refusal in _NAMESPACE_REFUSALS) or (is_refusal and "Can't" not in stderr):
        return ProviderUnavailableError(
            f"This system restricts the unprivileged user namespaces that bubblewrap needs ({stderr}). "
            "On Ubuntu 24.04 and later, allow them for bwrap with: sudo apt install apparmor-profiles && "
            "sudo cp /usr/share/apparmor/extra-profiles/bwrap-userns-restrict /etc/apparmor.d/ && "
            f"sudo apparmor_parser -r {_APPARMOR_PROFILE}. That is not enough to run an image. For images, allow them "
            "for all programs until the next boot with: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0. "
            "On Debian, run: sudo sysctl kernel.unprivileged_userns_clone=1. "
            "Elsewhere, check that the sysctl user.max_user_namespaces is above 0. "
            'Inside a container, or to leave these settings alone, use provider = "docker"'
        )
    if "Can't" in stderr and "Read-only file system" in stderr:
        return ProviderError(f"A mount point is inside a read-only system folder. Use a path such as /data ({stderr})")
    return ProviderError(f"The local sandbox did not start: {stderr or 'it was killed, perhaps for lack of memory'}")


@functools.cache
def _inspect(path: str) -> Bubblewrap:
    usage = subprocess.run([path, "--help"], capture_output=True, stdin=subprocess.DEVNULL, check=False).stdout
    return Bubblewrap(path, b"--size" in usage, b"--disable-userns" in usage, b"--perms" in usage)


@functools.cache
def system_folders() -> list[str]:
    folders = ["/usr", *(folder for folder in _ROOT_FOLDERS if os.path.isdir(folder) and folder not in _root_links())]
    words = [word for folder in folders for word in ("--ro-bind", folder, folder)]
    return words + [word for link, target in _root_links().items() for word in ("--symlink", target, link)]


@functools.cache
def guest_python() -> tuple[str, str | None]:
    """Return the Python that runs the guest, and the folder to mount for it, if any.

    Use the system's Python if it is 3.8 or later, and otherwise the one that is running Sandyard.
    """
    for folder in ("/usr/bin", "/usr/local/bin"):
        real = Path(folder, "python3").resolve()
        minor = real.name.removeprefix("python3.")
        if real.is_file() and real.is_relative_to("/usr") and minor.isdigit() and int(minor) >= 8:
            return str(real), None
    home = os.path.realpath(sys.base_prefix)
    return f"{home}/bin/python3.{sys.version_info.minor}", None if home.startswith("/usr") else home


@functools.cache
def _setpriv() -> str | None:
    return shutil.which("setpriv", path=SYSTEM_PATH)


def _with_overlay(layer: Path, size: int, binds: list[Bind]) -> tuple[list[str], list[str]]:
    """Do the same as `_without_root`, and also mount an overlay of `layer` at `launcher.ROOT`."""
    uid, gid = launcher.own_ids()
    arguments = [f"uids:0 {uid} 1", f"gids:0 {gid} 1", f"keep:{layer}", f"overlay:{size}"]
    sources = [launcher.staged(index + 1) for index in range(len(binds))]
    return launcher_command([*arguments, *(bind.argument for bind in binds)]), sources


def _without_root(binds: list[Bind]) -> tuple[list[str], list[str]]:
    """Return a command prefix that drops root, if we have it, and the paths at which bubblewrap then finds `binds`.

    Bubblewrap must not run as root. The sandbox's user would be the host's uid 0 under another number, and could write
    to the files in `/proc/sys`.
    """
    if os.geteuid() != 0:
        return [], [bind.source for bind in binds]
    user = str(launcher.USER)
    if not binds and (setpriv := _setpriv()):  # `setpriv` starts faster than the Python script.
        return [setpriv, "--reuid", user, "--regid", user, "--clear-groups"], []
    return launcher_command(bind.argument for bind in binds), [launcher.staged(index) for index in range(len(binds))]
