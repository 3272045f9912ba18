"""Identifies the process that owns a sandbox, so that another process can tell whether it has died."""

import functools
import hashlib
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self


class Owner(NamedTuple):
    """The process that started a sandbox.

    `pid` is its process id. `realm` is a hash of the machine, boot and pid namespace in which that id is valid.
    `started` is its start time in clock ticks since boot, which distinguishes it from a later process with the same id.
    """

    realm: str
    pid: int
    started: int

    @classmethod
    def current(cls) -> Self:
        """Return the `Owner` for this process."""
        return cls(_realm(), os.getpid(), _own_start_time(os.getpid()))

    @classmethod
    def parse(cls, label: str) -> Self | None:
        """Return the `Owner` that has this `label`, or `None` if the label is malformed."""
        try:
            realm, pid, started = label.split("_")
            return cls(realm, int(pid), int(started)) if 0 < int(pid) < 1 << 31 else None
        except ValueError:
            return None

    @property
    def label(self) -> str:
        """A string to store with a sandbox, from which `parse` can rebuild this object."""
        return f"{self.realm}_{self.pid}_{self.started}"

    def is_dead(self) -> bool:
        """Return `True` only if the process has certainly ended. A process in another `realm` cannot be checked."""
        if self.realm != _realm() or os.name != "posix":
            return False
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return True
        except PermissionError:
            pass
        return _start_time(self.pid) not in (self.started, None)


@functools.cache
def _realm() -> str:
    facts = [socket.gethostname()]
    with suppress(OSError):
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:10]


@functools.lru_cache(maxsize=1)
def _own_start_time(pid: int) -> int:
    return _start_time(pid) or 0


def _start_time(pid: int) -> int | None:
    """Return a process's start time: `None` if the system does not report it, or -1 for a zombie."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return -1 if fields[0] == b"Z" else int(fields[19])
