"""Runs a command of a batch's task, with a timeout that does not depend on how busy the machine is."""

from __future__ import annotations

import errno
import fcntl
import termios
import time

from sandyard.sandboxes.guest.commands.command import Command
from sandyard.sandboxes.guest.system import processes
from sandyard.sandboxes.guest.system.variables import which
from sandyard.sandboxes.shared import frames, protocol

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from sandyard.sandboxes.guest.channel.connection import Call
    from sandyard.sandboxes.guest.commands.context import CommandContext

_SAMPLE_SECONDS = 0.05
_NO_PYTHON = "There is no Python on this sandbox's PATH. Use an image that has Python 3.8 or later"


class TaskCommand(Command):
    """A command whose timeout counts only what it would take on an idle machine: its CPU time and its time asleep.

    With `python`, the command's first word is replaced by the sandbox's Python and those arguments. With `messages`,
    what the command writes to descriptor 3 is sent to the host apart from its output, and a line there means that it
    is waiting for the host's answer.
    """

    def __init__(
        self,
        context: CommandContext,
        call: Call,
        *,
        python: list[str] | None = None,
        messages: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(context, call, **options)
        if python is not None:
            interpreter = which("python3", self._environment) or which("python", self._environment)
            if not interpreter:
                raise OSError(errno.ENOENT, _NO_PYTHON)
            self._command, self._is_python = [interpreter, *python, *self._command[1:]], True
        self._own_timeout, self._timeout = self._timeout, self._timeout and self._timeout * protocol.MOST_SLOWDOWN
        self._has_messages, self._can_use_warm_shell = messages, False
        self._started = self._sampled = time.monotonic()
        self._asleep, self._has_answered = 0.0, False

    def start(self) -> None:
        super().start()
        if self._own_timeout and not self._exited:
            self._loop.later(_SAMPLE_SECONDS, self._sample)

    def _sample(self) -> None:
        """Count the time since the last sample if the command is asleep, and stop it if its timeout is used up."""
        if self._exited or not self._own_timeout:
            return
        before, self._sampled = self._sampled, time.monotonic()
        ours = (pid for pid in processes.pids() if processes.tag_of(pid) == self._tag)
        if not (self._is_waiting_for_host() or any(map(processes.is_runnable, ours))):
            self._asleep += self._sampled - before
        used = self._limits.accounting.tally(self._tag).cpu_time + self._asleep
        if min(used, self._sampled - self._started) >= self._own_timeout:
            self._on_timeout()
        else:
            self._loop.later(_SAMPLE_SECONDS, self._sample)

    def _is_waiting_for_host(self) -> bool:
        if self._input is None or (self._has_messages and not self._has_answered):
            return self._paused
        return self._paused or not any(fcntl.ioctl(self._input, termios.FIONREAD, bytes(4)))

    def _emit(self, kind: int, data: bytes) -> None:
        self._has_answered |= kind == frames.MESSAGES and b"\n" in data
        super()._emit(kind, data)

    def _write_input(self, fd: int, chunk: bytes) -> int:
        self._has_answered = False
        return super()._write_input(fd, chunk)

    def _open_pipes(self) -> tuple[int, ...]:
        stdio = super()._open_pipes()
        return (*stdio, self._open_output(frames.MESSAGES)) if self._has_messages else stdio
