"""Starts the first process of a command."""

from __future__ import annotations

import errno
import os
import signal
from contextlib import ExitStack

from . import processes
from .layout import which

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LONGEST_ARGUMENT = 100_000  # Linux refuses an argument of 128 KiB.
_SCRIPT_FD = 9
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


def spawn(command: str | list[str], environment: dict[str, str], shell: str, stdio: tuple[int, int, int]) -> int:
    """Start `command` in the current folder and in a session of its own, and return its process id."""
    actions: list[tuple[Any, ...]] = [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(stdio)]
    with ExitStack() as cleanup:
        if isinstance(command, str):
            script = os.fsencode(command)
            if len(script) > _LONGEST_ARGUMENT:
                file = cleanup.enter_context(open(os.memfd_create("command"), "wb"))
                file.write(script)
                file.flush()
                actions.append((os.POSIX_SPAWN_DUP2, file.fileno(), _SCRIPT_FD))
                command = f". /proc/self/fd/{_SCRIPT_FD}"
            program: str | None = shell
            arguments = [os.path.basename(shell), "-c", "--", command]
        else:
            program = command[0] if "/" in command[0] else which(command[0], environment)
            arguments = command
        if program is None:
            raise OSError(errno.ENOENT, "command not found")
        pid = os.posix_spawn(
            program, arguments, environment, file_actions=actions, setsid=True, setsigdef=_IGNORED_BY_PYTHON
        )
    processes.offer_to_oom_killer(pid)
    return pid
