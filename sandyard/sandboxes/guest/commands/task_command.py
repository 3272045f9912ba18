"""Runs a command of a batch's task, with a timeout that does not depend on how busy the machine is."""

from __future__ import annotations

import errno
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
    """A command that measures how long it would have taken on an idle machine: its CPU time plus its time asleep.

    The host enforces the timeout on that figure, by calling `check_timeout`.

    With `python`, the command's first word is replaced by the sandbox's Python and those arguments. With `messages`,
    what the command writes to descriptor 3 is sent to the host apart from its output.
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
            self._command = [interpreter, *python, *self._command[1:]]
        self._timeout = self._timeout and self._timeout * protocol.MOST_SLOWDOWN
        self._has_messages, self._can_use_warm_shell = messages, False
        self._started = self._sampled = time.monotonic()
        self._asleep, self._heard_from_host = 0.0, False

    def start(self) -> None:
        super().start()
        if not self._exited:
            self._context.timeout_checks[self._handle] = self._check_timeout
            self._loop.later(_SAMPLE_SECONDS, self._sample)

    def _check_timeout(self, timeout: float, idle: float) -> float | None:
        """Stop the command if it has used up `timeout`, and otherwise return the seconds that are left.

        `idle` is how long the host has left the command without work, which does not count.
        """
        if self._exited:
            return None
        self._sample()
        used = self._limits.accounting.tally(self._tag).cpu_time + max(self._asleep - idle, 0)
        left = timeout - min(used, time.monotonic() - self._started)
        if left > 0:
            return left
        self._on_timeout()
        return None

    def _sample(self) -> None:
        """Count the time since the last sample as sleep, unless the command can run or is held up by the host."""
        before, self._sampled = self._sampled, time.monotonic()
        ours = (pid for pid in processes.pids() if processes.tag_of(pid) == self._tag)
        if not (self._heard_from_host or self._paused or any(map(processes.is_runnable, ours))):
            self._asleep += self._sampled - before
        self._heard_from_host = False
        self._loop.later(_SAMPLE_SECONDS, self._sample)

    def _feed(self) -> None:
        self._heard_from_host = True
        super()._feed()

    def _open_pipes(self) -> tuple[int, ...]:
        stdio = super()._open_pipes()
        return (*stdio, self._open_output(frames.MESSAGES)) if self._has_messages else stdio

    def _finish(self, code: int) -> None:
        self._loop.cancel(self._sample)
        self._context.timeout_checks.pop(self._handle, None)
        super()._finish(code)
