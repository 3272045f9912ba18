"""Starts the first process of a command."""

from __future__ import annotations

import ctypes
import errno
import os

from sandyard.sandboxes.guest.commands.final_exec import with_final_exec
from sandyard.sandboxes.guest.system import processes
from sandyard.sandboxes.guest.system.kernel import file_in_memory, libc
from sandyard.sandboxes.guest.system.variables import which
from sandyard.sandboxes.shared.fast_imports import signal

_LONGEST_VARIABLE = 100_000  # Linux refuses a variable of 128 KiB.
SCRIPT_FD = 9
# Every bash, warm or not, stores its command where `bash -c` would have put it, and then runs it with this.
EVALUATE = 'SECONDS=0; eval -- "$BASH_EXECUTION_STRING"'
_VARIABLE, _FILE = "SANDYARD_COMMAND", f"/proc/self/fd/{SCRIPT_FD}"
_BASH_FROM_VARIABLE = f"BASH_EXECUTION_STRING=${_VARIABLE}; unset {_VARIABLE}; {EVALUATE}"
_BASH_FROM_FILE = f"BASH_EXECUTION_STRING=$(<{_FILE}); exec {SCRIPT_FD}<&-; {EVALUATE}"
_SH_FROM_VARIABLE, _SH_FROM_FILE = f'eval "unset {_VARIABLE}; ${_VARIABLE}"', f". {_FILE}"
# Signals to reset to their default action. Python ignores the first two. The others may be ignored because the host
# process was started with `nohup` or a shell's `&`.
RESET_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM, signal.SIGTSTP)
_SETSIGDEF, _SETSID = 0x04, 0x80  # the same in glibc and musl
_Opaque = ctypes.c_long * 128  # large enough for any of libc's opaque structures


def spawn(command: str | list[str], environment: dict[str, str], shell: str, stdio: tuple[int, ...]) -> int:
    """Start `command` in the current folder and in a session of its own, and return its process id.

    A string is kept out of the shell's arguments, where `pkill -f` in that same command would match it.
    """
    if not isinstance(command, str):
        program = command[0] if "/" in command[0] else which(command[0], environment)
        if program is None:
            raise OSError(errno.ENOENT, "command not found")
        return _start(program, command, environment, stdio)
    is_bash = os.path.basename(shell) == "bash"
    command = with_final_exec(command, environment, is_bash)
    if len(script := os.fsencode(command)) <= _LONGEST_VARIABLE:
        environment = {**environment, _VARIABLE: command}
        return spawn_shell(shell, _BASH_FROM_VARIABLE if is_bash else _SH_FROM_VARIABLE, environment, stdio)
    with open(file_in_memory(), "wb") as file:
        file.write(script)
        file.flush()
        return spawn_shell(shell, _BASH_FROM_FILE if is_bash else _SH_FROM_FILE, environment, stdio, file.fileno())


def spawn_shell(
    shell: str, script: str, environment: dict[str, str], stdio: tuple[int, ...], script_fd: int | None = None
) -> int:
    """Start a shell that runs `script`, with `script_fd` as its descriptor `SCRIPT_FD`."""
    return _start(shell, [os.path.basename(shell), "-c", "--", script], environment, stdio, script_fd)


def _start(
    program: str,
    arguments: list[str],
    environment: dict[str, str],
    stdio: tuple[int, ...],
    script_fd: int | None = None,
) -> int:
    descriptors = dict(enumerate(stdio))
    if script_fd is not None:
        descriptors[SCRIPT_FD] = script_fd
    pid = _posix_spawn(program, arguments, [f"{name}={value}" for name, value in environment.items()], descriptors)
    processes.offer_to_oom_killer(pid)
    return pid


def _posix_spawn(program: str, arguments: list[str], variables: list[str], descriptors: dict[int, int]) -> int:
    """Call libc's `posix_spawn`. In a Python built for old systems, `os.posix_spawn` cannot start a new session."""
    actions, pid = _Opaque(), ctypes.c_int()
    _check(libc.posix_spawn_file_actions_init(actions))
    try:
        for number, fd in descriptors.items():
            # Reopening the terminal makes it the new session's controlling terminal, so Ctrl-C and resizing work.
            if number == 0 and os.isatty(fd):
                _check(libc.posix_spawn_file_actions_addopen(actions, 0, os.fsencode(os.ttyname(fd)), os.O_RDWR, 0))
            else:
                _check(libc.posix_spawn_file_actions_adddup2(actions, fd, number))
        words = _strings(arguments), _strings(variables)
        _check(libc.posix_spawn(ctypes.byref(pid), os.fsencode(program), actions, _NEW_SESSION, *words))
    finally:
        libc.posix_spawn_file_actions_destroy(actions)
    return pid.value


def _strings(words: list[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * (len(words) + 1))(*map(os.fsencode, words))


def _new_session() -> ctypes.Array[ctypes.c_long]:
    attributes, signals = _Opaque(), _Opaque()
    for number in RESET_SIGNALS:
        libc.sigaddset(signals, number)
    _check(libc.posix_spawnattr_init(attributes))
    _check(libc.posix_spawnattr_setsigdefault(attributes, signals))
    _check(libc.posix_spawnattr_setflags(attributes, _SETSIGDEF | _SETSID))
    return attributes


def _check(code: int) -> None:
    if code:
        raise OSError(code, os.strerror(code))


_NEW_SESSION = _new_session()
