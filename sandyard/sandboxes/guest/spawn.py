"""Starts the first process of a command."""

from __future__ import annotations

import errno
import os

from . import processes
from .layout import which
from .lean import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LONGEST_ARGUMENT = 100_000  # Linux refuses an argument of 128 KiB.
SCRIPT_FD = 9
# Python ignores the first two, and `nohup` or a shell's `&` on the host may have had the others ignored.
_RESET_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM, signal.SIGTSTP)


def spawn(
    command: str | list[str],
    environment: dict[str, str],
    shell: str,
    stdio: tuple[int, int, int],
    script_fd: int | None = None,
) -> int:
    """Start `command` in the current folder and in a session of its own, and return its process id."""
    if isinstance(command, str) and len(script := os.fsencode(command)) > _LONGEST_ARGUMENT:
        with open(os.memfd_create("command"), "wb") as file:
            file.write(script)
            file.flush()
            return spawn(f". /proc/self/fd/{SCRIPT_FD}", environment, shell, stdio, file.fileno())
    actions: list[tuple[Any, ...]] = [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(stdio)]
    if os.isatty(stdio[0]):  # Opening it anew is what makes it the session's own, so that Ctrl-C and resizing work.
        actions[0] = (os.POSIX_SPAWN_OPEN, 0, os.ttyname(stdio[0]), os.O_RDWR, 0)
    if script_fd is not None:
        actions.append((os.POSIX_SPAWN_DUP2, script_fd, SCRIPT_FD))
    if isinstance(command, str):
        program: str | None = shell
        arguments = [os.path.basename(shell), "-c", "--", command]
    else:
        program = command[0] if "/" in command[0] else which(command[0], environment)
        arguments = command
    if program is None:
        raise OSError(errno.ENOENT, "command not found")
    pid = os.posix_spawn(program, arguments, environment, file_actions=actions, setsid=True, setsigdef=_RESET_SIGNALS)
    processes.offer_to_oom_killer(pid)
    return pid
