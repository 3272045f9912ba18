"""Builds bubblewrap's arguments for a sandbox's `/proc`, `/dev` and `/sys`."""

import os
from collections.abc import Mapping

from sandyard.sandboxes.providers import cpu_count
from sandyard.sandboxes.providers.local import cgroups, host_etc
from sandyard.sandboxes.providers.local.bubblewrap import Bubblewrap, sized
from sandyard.sandboxes.settings.config import Config, Limits

_CPUS = os.path.dirname(cpu_count.ONLINE_FILE)
_FIRST_OPEN_PORT = "/proc/sys/net/ipv4/ip_unprivileged_port_start"
_LOOPBACK = {"address": "00:00:00:00:00:00", "ifindex": "1", "mtu": "65536", "operstate": "unknown", "type": "772"}

_can_open_ports = True


class KernelFolders:
    """The arguments for one start. Bubblewrap must inherit `descriptors`, from which it reads the files' contents."""

    def __init__(self) -> None:
        self.descriptors: list[int] = []
        self.opens_low_ports = _can_open_ports

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())

    def arguments(self, bwrap: Bubblewrap, config: Config, cgroup_views: Mapping[str, str]) -> list[str]:
        """Return the arguments. `cgroup_views` maps paths in the sandbox to the folders of its own cgroups."""
        words = ["--proc", "/proc", "--dev", "/dev", *sized(bwrap, shared_memory_size(config.limits))]
        words += ["--tmpfs", "/dev/shm"]
        words += ["--chmod", "1777", "/dev/shm"] if bwrap.can_set_modes else []
        words += ["--mqueue", "/dev/mqueue"] if os.path.isdir("/proc/sys/fs/mqueue") else []
        words += ["--remount-ro", "/dev", *self._sys_with_cgroups(config.limits, cgroup_views)]
        words += self._cpus(bwrap, config.limits)
        if not config.network.direct:
            words += self._files({f"/sys/class/net/lo/{name}": value for name, value in _LOOPBACK.items()})
            words += self._files(network_settings()) if self.opens_low_ports else []
        return [*words, "--remount-ro", "/sys"]

    def _sys_with_cgroups(self, limits: Limits, views: Mapping[str, str]) -> list[str]:
        """Mount an empty `/sys`, and show each limit in it: in a real cgroup, or else in plain files of the same names.

        Java and Go read those files only if the mount table lists a cgroup there, and Java needs some controllers that
        set no limit. So the host's cgroups are mounted first, and `/sys` then covers them, which leaves only their rows
        in the table.
        """
        listed, files = cgroups.missing_from(views, limits)
        reachable = {inside: folder for inside, folder in listed.items() if host_etc.is_public(folder)}
        words = [word for inside, folder in reachable.items() for word in ("--ro-bind-try", folder, inside)]
        words += ["--tmpfs", "/sys", "--dir", "/sys/fs/cgroup", *self._files(files)]
        return words + [word for inside, folder in views.items() for word in ("--ro-bind", folder, inside)]

    def _cpus(self, bwrap: Bubblewrap, limits: Limits) -> list[str]:
        if not host_etc.is_public(cpu_count.ONLINE_FILE):
            return []
        words = ["--dir", _CPUS, "--ro-bind", _CPUS, _CPUS]  # A mount alone would create its parents with mode 0700.
        if online := cpu_count.online_text(limits, os.sysconf("SC_NPROCESSORS_ONLN")):
            words += ["--perms", "0444"] if bwrap.can_set_modes else []
            words += ["--ro-bind-data", self._holding(online), cpu_count.ONLINE_FILE]
        return words

    def _files(self, values: Mapping[str, object]) -> list[str]:
        return [word for path, value in values.items() for word in ("--file", self._holding(f"{value}\n"), path)]

    def _holding(self, text: str) -> str:
        """Return the number of a descriptor from which `text` can be read."""
        reader, writer = os.pipe()
        self.descriptors.append(reader)
        with open(writer, "w", encoding="ascii") as file:
            file.write(text)
        return str(reader)


def network_settings() -> dict[str, str]:
    """Return the sysctl files that a sandbox with its own network sets, with their values."""
    return {_FIRST_OPEN_PORT: "0"} if os.path.exists(_FIRST_OPEN_PORT) else {}


def shared_memory_size(limits: Limits) -> int:
    return limits.memory // 4


def give_up_on_low_ports(stderr: str) -> bool:
    """Return whether a start failed because the system forbids opening ports below 1024, and if so stop trying to."""
    global _can_open_ports
    if is_cause := os.path.basename(_FIRST_OPEN_PORT) in stderr:
        _can_open_ports = False
    return is_cause
