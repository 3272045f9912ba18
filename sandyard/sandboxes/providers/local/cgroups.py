"""Puts a sandbox in its own cgroup, through a systemd scope or directly on cgroup v1 or v2. These calls may block."""

import errno
import functools
import os
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from sandyard.sandboxes.errors import ProviderError
from sandyard.sandboxes.providers.base import Plan
from sandyard.sandboxes.providers.owner import Owner
from sandyard.sandboxes.settings.config import Limits

_CONTROLLERS = ("memory", "pids", "cpu")
_PREFIX = "sandyard-"
_PERIOD = 100_000
_INSIDE = "/sys/fs/cgroup"

# A script that joins the given cgroups and then runs a command. Moving a process from outside would take a kernel lock
# that costs about 10 ms.
_JOIN = 'while [ "$1" != -- ]; do echo 0 > "$1" || exit; shift; done; shift; exec "$@"'
# A script that moves to a child of its cgroup, since only a cgroup without processes can give its children limits.
_DIVIDE_SCOPE = (
    'mkdir "$1/template" && echo 0 > "$1/template/cgroup.procs" && echo "$2" > "$1/cgroup.subtree_control" && '
    'shift 2 && exec "$@"'
)


@dataclass
class Cgroup:
    """The cgroup of one sandbox."""

    launcher: list[str] = field(default_factory=list)  # a command prefix that runs the command in the cgroup
    environment: dict[str, str] = field(default_factory=dict)  # the variables that `launcher` needs
    views: dict[str, str] = field(default_factory=dict)  # maps paths in the sandbox to the cgroup's folders
    folders: list[Path] = field(default_factory=list)  # the folders that `remove` deletes
    members: list[str] = field(default_factory=list)  # the files to which a process writes 0 in order to join

    def remove(self) -> None:
        if self._try_to_remove():
            return
        # A cgroup stays busy for a moment after its last process ends. If it stays longer, a later sweep removes it.
        from tenacity import Retrying, retry_if_result, stop_after_delay, wait_exponential

        Retrying(
            retry=retry_if_result(lambda removed: not removed),
            wait=wait_exponential(0.002, max=0.2),
            stop=stop_after_delay(5),
            retry_error_callback=lambda _: False,
        )(self._try_to_remove)

    def _try_to_remove(self) -> bool:
        is_removed = True
        for folder in self.folders:
            try:
                os.rmdir(folder)
            except OSError:
                is_removed &= not os.path.exists(folder)
        return is_removed


class Hierarchy(Protocol):
    """A way to create cgroups on this system."""

    @property
    def controllers(self) -> set[str]: ...
    def create(self, plan: Plan) -> Cgroup: ...
    def of(self, id: str) -> Cgroup: ...
    def for_template(self, id: str) -> "tuple[Cgroup, Direct]": ...
    def sweep(self) -> None: ...


@functools.cache
def find() -> Hierarchy:
    """Return the `Hierarchy` that this process can use. Its set of controllers may be empty."""
    return choose(*_tables())


@functools.cache
def _tables() -> tuple[str, str]:
    try:
        membership, mountinfo = (os.fsdecode(Path("/proc/self", name).read_bytes()) for name in ("cgroup", "mountinfo"))
    except FileNotFoundError:
        return "", ""
    return membership, mountinfo


@functools.cache
def _ours() -> dict[str, Path]:
    return dict(_own_cgroups(*_tables()))


def missing_from(views: Mapping[str, str], limits: Limits) -> tuple[dict[str, str], dict[str, object]]:
    """Return what a sandbox with these `Cgroup.views` lacks for programs to find its limits, by path in the sandbox.

    The first mapping has this process's own cgroup for each hierarchy in which the sandbox has none. The second has
    the files in which such a cgroup would state the limits.
    """
    ours = _ours()
    if _INSIDE in views:
        return {}, {}
    if ours.keys().isdisjoint(_CONTROLLERS):
        files = {name: value for group in _settings(limits, 2).values() for name, value in group.items()}
        files |= {"cgroup.controllers": "cpu memory pids", "memory.high": "max"}
        return {_INSIDE: str(ours[""])} if "" in ours else {}, {f"{_INSIDE}/{name}": files[name] for name in files}
    settings = _settings(limits, 1)
    settings["cpu"] |= {"cpu.cfs_period_us": _PERIOD, "cpu.shares": 1024}
    settings["memory"]["memory.soft_limit_in_bytes"] = limits.memory  # Node ignores the limit without this file.
    lacking = [name for name in _CONTROLLERS if f"{_INSIDE}/{name}" not in views]
    # Controllers may share a hierarchy, as `cpu` and `cpuacct` often do. List each hierarchy once.
    listed, seen = {}, {ours.get(name) for name in _CONTROLLERS if name not in lacking}
    for name in (*lacking, "cpuacct", "cpuset"):
        if name in ours and ours[name] not in seen:
            seen.add(ours[name])
            listed[f"{_INSIDE}/{name}"] = str(ours[name])
    return listed, {f"{_INSIDE}/{name}/{file}": value for name in lacking for file, value in settings[name].items()}


@functools.cache
def controllers_at(path: str) -> str:
    """Return the mount options of the v1 hierarchy that a sandbox has at `path`, or nothing for cgroup v2."""
    name = path.removeprefix(_INSIDE).lstrip("/")
    return next((names for line in _tables()[0].splitlines() if name in (names := line.split(":")[1]).split(",")), "")


def choose(membership: str, mountinfo: str) -> Hierarchy:
    """Choose a `Hierarchy` from the contents of `/proc/self/cgroup` and `/proc/self/mountinfo`.

    On cgroup v2, systemd is preferred, because it turns off any controller that none of its own units needs.
    """
    ours = dict(_own_cgroups(membership, mountinfo))
    version_1 = {name: ours[name] for name in _CONTROLLERS if name in ours and os.access(ours[name], os.W_OK)}
    if version_1 or "" not in ours or "memory" in ours:
        return Direct(version_1, version=1)
    return SystemdScopes.probe() or Direct(_version_2_parents(ours[""]), version=2)


@dataclass(frozen=True)
class Direct:
    """Creates cgroups by writing to the cgroup file system."""

    parents: Mapping[str, Path]  # for each controller, the folder in which to create cgroups
    version: int

    @property
    def controllers(self) -> set[str]:
        return set(self.parents)

    def create(self, plan: Plan) -> Cgroup:
        folders = {name: parent / f"{_PREFIX}{plan.id}-{plan.owner.label}" for name, parent in self.parents.items()}
        cgroup = Cgroup(folders=sorted(set(folders.values())))
        try:
            for folder in cgroup.folders:
                folder.mkdir()
                folder.chmod(0o755)  # The guest must be able to read its counters, whatever the umask.
            for name, folder in folders.items():
                _set_limits(folder, _settings(plan.config.limits, self.version)[name])
                cgroup.views[_INSIDE if self.version == 2 else f"{_INSIDE}/{name}"] = str(folder)
        except OSError as error:
            cgroup._try_to_remove()
            raise ProviderError(f"Cannot set up the sandbox's cgroup: {error}") from error
        cgroup.members = [f"{folder}/{'cgroup.procs' if self.version == 2 else 'tasks'}" for folder in cgroup.folders]
        cgroup.launcher = ["/bin/sh", "-c", _JOIN, "sh", *cgroup.members, "--"] if cgroup.members else []
        return cgroup

    def for_template(self, id: str) -> "tuple[Cgroup, Direct]":
        """Return the cgroup in which to start a fork server's template, and the way to create those of its forks."""
        return Cgroup(), self

    def of(self, id: str) -> Cgroup:
        """Return the cgroup of a sandbox that another process may have started, so that it can be removed."""
        return Cgroup(folders=[folder for top in set(self.parents.values()) for folder in top.glob(f"{_PREFIX}{id}-*")])

    def sweep(self) -> None:
        for parent in set(self.parents.values()):
            for folder in parent.glob(f"{_PREFIX}*"):
                owner = Owner.parse(folder.name.rpartition("-")[2])
                if owner and owner.is_dead():
                    with suppress(OSError):
                        folder.rmdir()


@dataclass(frozen=True)
class SystemdScopes:
    """Creates cgroups as systemd scopes. Root uses the system manager, and other users their own user manager."""

    program: str
    parent: Path
    controllers: set[str]

    @classmethod
    def probe(cls) -> "SystemdScopes | None":
        """Return an instance if systemd can apply any limits here, and otherwise `None`.

        systemd accepts limits that it cannot apply, so this starts a scope and reads its limits back.
        """
        if not (program := shutil.which("systemd-run")):
            return None
        report = f'cd "{_INSIDE}`sed -n s/^0:://p /proc/self/cgroup`" && pwd && grep -l "^[0-9]" *.max'
        try:
            command = [*_scope_command(program, Limits()), "/bin/sh", "-c", report]
            answer = subprocess.run(
                command,
                capture_output=True,
                text=True,
                stdin=subprocess.DEVNULL,
                env=_systemd_environment(),
                timeout=10,
            )
        except (OSError, subprocess.TimeoutExpired):
            return None
        folder, *limited = answer.stdout.splitlines() or [""]
        controllers = {name for name in _CONTROLLERS if f"{name}.max" in limited}
        return cls(program, Path(folder).parent, controllers) if controllers else None

    def create(self, plan: Plan) -> Cgroup:
        unit = f"{_PREFIX}{plan.id}.scope"
        return Cgroup(
            launcher=[*_scope_command(self.program, plan.config.limits), f"--unit={unit}", "--"],
            environment=_systemd_environment(),
            views={_INSIDE: str(self.parent / unit)},
        )

    def for_template(self, id: str) -> tuple[Cgroup, Direct]:
        """Return a scope without limits, in which systemd lets us create the cgroups of the template's forks."""
        scope = self.parent / f"{_PREFIX}{id}.scope"
        enable = " ".join(f"+{name}" for name in sorted(self.controllers))
        launcher = [*_scope_command(self.program, None), f"--unit={scope.name}", "--"]
        launcher += ["/bin/sh", "-c", _DIVIDE_SCOPE, "sh", str(scope), enable]
        return Cgroup(launcher, _systemd_environment()), Direct(dict.fromkeys(self.controllers, scope), version=2)

    def of(self, id: str) -> Cgroup:
        return Cgroup()

    def sweep(self) -> None:
        """Do nothing, because systemd removes a scope when it is empty."""


def _scope_command(program: str, limits: Limits | None) -> list[str]:
    # Delegate keeps systemd from stopping the whole scope when one process in it runs out of memory.
    properties = ["Delegate=yes", f"TasksMax={limits.pids if limits else 'infinity'}"]
    if limits:
        properties += [f"MemoryMax={limits.memory}", "MemorySwapMax=0", f"CPUQuota={round(limits.cpus * 100)}%"]
    manager = "--system" if os.geteuid() == 0 else "--user"
    return [program, manager, "--scope", "--quiet", "--collect", *(f"--property={value}" for value in properties)]


def _systemd_environment() -> dict[str, str]:
    """Return the variables that `systemd-run` needs to reach the user's systemd manager.

    They are often unset in a program that cron or an editor started, so `XDG_RUNTIME_DIR` has a default.
    """
    given = {name: os.environ[name] for name in ("XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS") if name in os.environ}
    return {"XDG_RUNTIME_DIR": f"/run/user/{os.geteuid()}", **given}


def _settings(limits: Limits, version: int) -> dict[str, dict[str, object]]:
    quota = round(limits.cpus * _PERIOD)
    if version == 2:
        memory: dict[str, object] = {"memory.max": limits.memory, "memory.swap.max": 0}
        return {"memory": memory, "pids": {"pids.max": limits.pids}, "cpu": {"cpu.max": f"{quota} {_PERIOD}"}}
    memory = {"memory.limit_in_bytes": limits.memory, "memory.memsw.limit_in_bytes": limits.memory}
    return {"memory": memory, "pids": {"pids.max": limits.pids}, "cpu": {"cpu.cfs_quota_us": quota}}


def _set_limits(folder: Path, settings: Mapping[str, object]) -> None:
    for name, value in settings.items():
        if "sw" in name and not os.path.exists(f"{folder}/{name}"):
            continue  # Swap accounting is turned off in this kernel.
        try:
            with open(f"{folder}/{name}", "wb", buffering=0) as file:
                file.write(str(value).encode())
        except OSError as error:
            # cgroup v1 refuses a quota above the parent's. The parent's stricter quota then applies anyway.
            if (name, error.errno) != ("cpu.cfs_quota_us", errno.EINVAL):
                raise


def _own_cgroups(membership: str, mountinfo: str) -> Iterator[tuple[str, Path]]:
    """Yield the name of each v1 controller with this process's cgroup folder. The v2 folder has an empty name."""
    rows = (line.split(":", 2) for line in membership.splitlines())
    paths = {name: path for _, names, path in rows for name in names.split(",")}
    for line in mountinfo.splitlines():
        (_, _, _, root, mount_point, *_), (kind, *_, options) = (half.split() for half in line.split(" - ", 1))
        for name in {"cgroup": options.split(","), "cgroup2": [""]}.get(kind, []):
            if name in paths and Path(paths[name]).is_relative_to(root):
                yield name, Path(mount_point, Path(paths[name]).relative_to(root))


def _version_2_parents(own: Path) -> dict[str, Path]:
    """Return, for each usable controller, the v2 cgroup under which to create sandboxes.

    A v2 cgroup that has processes cannot apply limits to child cgroups, so use the nearest ancestor that can.
    """
    for folder in (own, *own.parents):
        if not (os.access(folder, os.W_OK) and os.access(folder / "cgroup.procs", os.W_OK)):
            break
        control = folder / "cgroup.subtree_control"
        # Only the root cgroup has no `cgroup.type`, and it may have both processes and controllers.
        if "memory" in control.read_text().split() or not (folder / "cgroup.type").exists():
            # Skip `cpu` in a slice. systemd would turn it off at its next reload, and silently remove the limit.
            persistent = ("memory", "pids") if folder.suffix == ".slice" else _CONTROLLERS
            for name in persistent:
                with suppress(OSError):
                    control.write_text(f"+{name}")
            return {name: folder for name in control.read_text().split() if name in persistent}
    return {}
