"""The guest's handle on a Python interpreter that was forked from the template, and is waiting for a program."""

from __future__ import annotations

import marshal
import os
import resource
import struct
import sys

from sandyard.sandboxes.guest.system import kernel, processes
from sandyard.sandboxes.guest.system.variables import which
from sandyard.sandboxes.shared import frames
from sandyard.sandboxes.shared.fast_imports import signal, socket

GUEST_THREADS = range(1, 2 + frames.FILE_WORKERS)  # their ids, which the interpreter's filter must know in advance
MAX_PROGRAM = 128 << 10

# Python, the C library or the dynamic loader read the variables that start with these only when a process starts.
_READ_AT_START = ("PYTHON", "LC_", "LANG", "LD_", "MALLOC_", "GLIBC_", "TZ", "HOME")
_RLIMITS = (resource.RLIMIT_NOFILE, resource.RLIMIT_CORE, resource.RLIMIT_NPROC)


def startup_variables(environment: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name.startswith(_READ_AT_START)}


class SparePython:
    """A waiting interpreter, which can take the place of one new Python process."""

    def __init__(self, pid: int, connection: socket.socket, startup: dict[str, str]) -> None:
        self.pid, self._connection, self._startup = pid, connection, startup
        self.is_waiting = True

    def protects_guest(self) -> bool:
        """Return whether the guest's threads got the ids that the interpreter's filter protects."""
        return sorted(map(int, os.listdir("/proc/self/task"))) == list(GUEST_THREADS)

    def discard(self, *_: object) -> None:
        """Make the interpreter exit, if it is still waiting."""
        self.is_waiting = False
        self._connection.close()

    def run(self, command: list[str], environment: dict[str, str], stdio: tuple[int, ...], tag: int) -> bool:
        """Have the interpreter run `command`, and return `True`, unless a new one could behave differently."""
        if not (self.is_waiting and self._is_like_new(command[0], environment)):
            return False
        rlimits = {which: resource.getrlimit(which) for which in _RLIMITS}
        message = marshal.dumps((command, environment, os.getcwd(), os.sched_getaffinity(0), rlimits))
        if len(message) > MAX_PROGRAM:
            return False
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(stdio)}i", *stdio)
        try:
            kernel.set_tag(self.pid, tag)
            os.kill(self.pid, signal.SIGCONT)  # An earlier command may have stopped every process.
            self._connection.sendmsg([message], [rights], socket.MSG_DONTWAIT)
        except OSError:
            processes.kill(self.pid)
            return False
        finally:
            self.discard()
        return True

    def _is_like_new(self, program: str, environment: dict[str, str]) -> bool:
        if which(program, environment) != sys.executable or startup_variables(environment) != self._startup:
            return False
        # A new interpreter would find the packages that have been installed for the user since.
        return not os.path.exists("{}/.local/lib/python{}.{}".format(environment["HOME"], *sys.version_info))
