"""Runs one command: handles its input, output and timeout, and reports which limit it hit, if any."""

from __future__ import annotations

import errno
import fcntl
import os

from sandyard.sandboxes.guest.commands.spawn import spawn
from sandyard.sandboxes.guest.limits.accounting import Meter
from sandyard.sandboxes.guest.system import kernel, processes, variables
from sandyard.sandboxes.shared import frames
from sandyard.sandboxes.shared.fast_imports import partial, suppress
from sandyard.sandboxes.shared.output_buffer import OutputBuffer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from sandyard.sandboxes.guest.channel.connection import Call
    from sandyard.sandboxes.guest.commands.context import CommandContext
    from sandyard.sandboxes.guest.commands.warm_shells import WarmShell

_F_GETPIPE_SZ = 1032
_TIMED_OUT, _CANNOT_RUN, _NOT_FOUND, _KILLED = 124, 126, 127, 137
_TERMINAL_BUFFER = 128 << 10
_CTRL_D = b"\x04"
_NO_WORKDIR = b"sandyard: %s cannot be entered, so this command starts in /\n"
_LEFTOVERS_KILLED = b"sandyard: an earlier command's background processes used up the pids limit, and were stopped\n"


class Command:
    """One running command, which ends when its first process exits.

    Background processes that it started keep running, unless the command is cancelled, times out or uses up its
    CPU time.

    If `keep` is set, at most that many bytes of output are buffered, and they are sent when the command ends. Otherwise
    all output is sent as it is produced, and a host that reads slowly slows the command down.
    """

    _shares_processes = False  # whether its processes serve other calls too
    _is_python = False  # whether it is Python with a script or `-c`, which a spare interpreter can run

    def __init__(
        self,
        context: CommandContext,
        call: Call,
        *,
        command: str | list[str],
        timeout: float | None,
        keep: int | None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        stdin: bool = False,
        merge: bool = False,
        handle: str = "",
        terminal: list[int] | None = None,
        user: str | None = None,
        cpu_time: float | None = None,
    ) -> None:
        self._context, self._call = context, call
        self._loop, self._limits = context.loop, context.limits
        self._command, self._timeout, self._cwd = command, timeout, cwd
        self._handle, self._terminal_size = handle, terminal
        self._account = context.root_setup.account(user)
        environment = context.root_setup.environment_of(self._account)
        environment = variables.overridden(environment, env) if env else environment
        self._environment = variables.for_terminal(environment) if terminal else environment
        self._wants_input, self._merge = stdin, merge
        self._can_use_warm_shell = not (cwd or env or stdin or terminal or user) and context.warm_shells.suits(command)
        self._buffer = OutputBuffer(keep) if keep else None
        self._outputs: dict[int, int] = {}  # the kind of frame for each pipe
        self._input: int | None = None
        self._unwritten = self._last_output = b""
        self._paused = self._timed_out = self._exited = False
        self._tag = self._pid = self._newest_pid_before = 0
        self._cpu_limit, self._is_out_of_cpu_time = cpu_time, False
        self._meter: Meter | None = None
        self._hits_before: dict[str, int] = {}

    def start(self) -> None:
        if not self._context.enter(self._cwd):
            self._emit(frames.STDERR, _NO_WORKDIR % os.fsencode(self._context.root_setup.workdir))
        if self._account and self._cwd:
            with self._context.root_setup.acting_as(self._account):
                os.chdir(self._cwd)  # Root has entered the folder, but the user may not be allowed to.
        self._hits_before, self._newest_pid_before = self._limits.hits(), processes.newest_pid()
        shell = self._context.warm_shells.take() if self._can_use_warm_shell else None
        if shell:
            self._adopt(shell, str(self._command))
        else:
            self._launch()
        if self._timeout and not self._exited:
            self._loop.later(self._timeout, self._on_timeout)

    def _launch(self) -> None:
        self._tag = kernel.next_tag()
        stdio = self._open_terminal(self._terminal_size) if self._terminal_size else self._open_pipes()
        try:
            self._pid = self._spawn(stdio)
        except OSError as error:
            self._report_failed_start(error)
        else:
            self._follow(self._on_exit)
        finally:
            for fd in set(stdio) - {self._context.no_input}:
                os.close(fd)

    def _adopt(self, shell: WarmShell, command: str) -> None:
        """Run the command in a warm shell. If that shell dies before reading the command, start a new process."""

        def on_exit(code: int, peak_memory: int) -> None:
            if shell.has_read_command() or self._timed_out or self._call.cancelled:
                self._on_exit(code, peak_memory)
                return
            self._limits.running.discard(self._tag)
            with suppress(OSError):
                self._context.enter(None)
            self._launch()

        shell.give(command, self._merge)
        self._pid, self._tag = shell.pid, shell.tag
        for fd, kind in shell.outputs.items():
            self._listen_to(fd, kind)
        self._follow(on_exit)

    def _follow(self, on_exit: Callable[[int, int], None]) -> None:
        """Start tracking the command's process: its exit, its use of the limits, and the host's frames for it."""
        self._context.reaper.expect(self._pid, on_exit)
        self._limits.running.add(self._tag)
        if not (self._meter and self._meter.tag == self._tag):
            self._start_measuring(self._tag)
        self._limits.watch(self._context.has_processes)
        self._call.on_change = self._on_host
        if self._handle:
            self._context.tags[self._handle], self._context.first_pids[self._handle] = self._tag, self._pid

    def _open_pipes(self) -> tuple[int, ...]:
        stdin = self._context.no_input
        if self._wants_input:
            stdin, self._input = os.pipe()
            os.set_blocking(self._input, False)
        stdout = self._open_output(frames.DATA)
        return stdin, stdout, stdout if self._merge else self._open_output(frames.STDERR)

    def _open_output(self, kind: int) -> int:
        ours, theirs = os.pipe()
        self._listen_to(ours, kind)
        return theirs

    def _open_terminal(self, size: list[int]) -> tuple[int, int, int]:
        from sandyard.sandboxes.guest.commands.terminal import open_terminal

        ours, theirs = open_terminal(size)
        self._input = self._context.terminals[self._handle] = os.dup(ours)
        self._listen_to(ours, frames.DATA)
        return theirs, theirs, theirs

    def _listen_to(self, fd: int, kind: int) -> None:
        os.set_blocking(fd, False)
        self._outputs[fd] = kind
        self._loop.on_readable(fd, partial(self._on_output, fd))

    def _spawn(self, stdio: tuple[int, ...]) -> int:
        """Start the process, retrying once after restoring missing defaults or making room under the pids limit."""

        def attempt() -> int:
            with self._context.root_setup.acting_as(self._account):
                return spawn(self._command, self._environment, self._context.shell, stdio)

        spare = self._context.spare_python
        if spare and self._is_python and spare.run(list(self._command), self._environment, stdio, self._tag):
            return spare.pid
        if self._account:  # Only their owner can reopen the pipes or the terminal, as `> /dev/stderr` does.
            for fd in set(stdio) - {self._context.no_input}:
                with suppress(OSError):
                    os.fchown(fd, self._account.uid, -1)
        try:
            return attempt()
        except FileNotFoundError:
            self._context.root_setup.ensure_defaults()
        except BlockingIOError:
            if not self._limits.kill_largest_leftover():
                raise
            self._emit(frames.STDERR, _LEFTOVERS_KILLED)
            self._hits_before = self._limits.hits()
        return attempt()

    def _report_failed_start(self, error: OSError) -> None:
        """Report that the program could not be started, with the message and exit code that a shell would give."""
        if error.errno == errno.EAGAIN:
            self._limits.record("pids")
        program = self._context.shell if isinstance(self._command, str) else self._command[0]
        self._emit(frames.STDERR, os.fsencode(f"{program}: {error.strerror}\n"))
        self._loop.cancel(self._on_timeout)
        self._close_input()
        self._exited = True
        self._finish(_NOT_FOUND if error.errno == errno.ENOENT else _CANNOT_RUN)

    def _on_host(self) -> None:
        if self._call.cancelled:
            self._context.reaper.kill_tagged({self._tag})
        self._feed()
        self._pause(self._call.is_congested and not self._exited)

    def _on_timeout(self) -> None:
        self._timed_out = True
        self._context.reaper.kill_tagged({self._tag})

    def _on_cpu_limit(self) -> None:
        self._is_out_of_cpu_time = True
        self._context.reaper.kill_tagged({self._tag})

    def _feed(self) -> None:
        while self._input is not None:
            chunk = self._unwritten or (self._call.take() if self._wants_input else None)
            if chunk is None:
                self._loop.forget(self._input)
                return
            if not chunk and self._terminal_size:  # Send Ctrl-D, and keep the terminal open for resizing.
                chunk, self._wants_input = _CTRL_D, False
            try:
                self._unwritten = chunk[self._write_input(self._input, chunk) :]
            except BlockingIOError:
                self._unwritten = chunk
                self._loop.on_writable(self._input, self._feed)
                return
            except OSError:
                chunk = b""
            if not chunk:
                self._close_input()
        # The command's stdin is closed. Discard further input so that the host does not block.
        while self._call.take():
            pass

    def _write_input(self, fd: int, chunk: bytes) -> int:
        return os.write(fd, chunk)

    def _close_input(self) -> None:
        self._context.terminals.pop(self._handle, None)
        if self._input is not None:
            self._loop.forget(self._input)
            os.close(self._input)
            self._input = None

    def _on_output(self, fd: int) -> None:
        # Keep draining the pipes after the command ends, so that background processes do not block on output.
        data = self._read(fd, 64 << 10)
        if data and not self._exited:
            self._emit(self._outputs[fd], data)
            self._pause(self._call.is_congested)

    def _read(self, fd: int, size: int) -> bytes:
        try:
            data = os.read(fd, size)
        except BlockingIOError:
            return b""
        except OSError:  # A terminal raises EIO when its other end has closed.
            data = b""
        if not data:
            self._loop.forget(fd)
            os.close(fd)
            del self._outputs[fd]
        return data

    def _emit(self, kind: int, data: bytes) -> None:
        self._last_output = (self._last_output + data[-256:])[-256:]
        if self._buffer:
            self._buffer.add(kind, data)
        else:
            self._call.push(kind, data)

    def _pause(self, paused: bool) -> None:
        if paused != self._paused:
            self._paused = paused
            for fd in self._outputs:
                if paused:
                    self._loop.forget(fd)
                else:
                    self._loop.on_readable(fd, partial(self._on_output, fd))

    def _on_exit(self, code: int, peak_memory: int) -> None:
        self._loop.cancel(self._on_timeout)
        self._close_input()
        for fd, kind in list(self._outputs.items()):
            # Read at most one buffer's worth, because a background process may keep writing forever.
            room = _TERMINAL_BUFFER if self._terminal_size else fcntl.fcntl(fd, _F_GETPIPE_SZ)
            while room > 0:
                data = self._read(fd, room)
                self._emit(kind, data)
                room = room - len(data) if data else 0
        self._exited = True
        self._pause(False)
        finish = partial(self._finish, _TIMED_OUT if self._timed_out else _KILLED if self._is_out_of_cpu_time else code)
        self._limits.settle(self._pid, code != 0, peak_memory, self._last_output, finish)

    def _start_measuring(self, tag: int) -> None:
        if self._meter:
            self._stop_measuring()
        self._meter = Meter(self._limits.accounting, tag, self._cpu_limit, self._on_cpu_limit, self._shares_processes)

    def _stop_measuring(self) -> tuple[float, int]:
        meter, self._meter = self._meter, None
        newest = processes.newest_pid()
        return meter.finish(not newest or newest not in (self._newest_pid_before, self._pid)) if meter else (0.0, 0)

    def _finish(self, code: int) -> None:
        cpu_time, peak_memory = self._stop_measuring()
        hit = [name for name, count in self._limits.hits().items() if count > self._hits_before[name]]
        if "memory" in hit:
            self._limits.free_memory()
        if "pids" in hit:
            self._limits.make_room(self._tag)
        if self._is_out_of_cpu_time or (self._cpu_limit and cpu_time > self._cpu_limit):
            hit.append("cpu_time")
        if self._timed_out:
            hit.append("timeout")
        self._limits.running.discard(self._tag)
        figures = {"cpu_time": round(cpu_time, 6), "peak_memory": peak_memory}
        self._reply({"exit_code": code, "limit": hit[0] if hit else None, **figures})
        if self._can_use_warm_shell and not self._limits.running:
            self._context.warm_shells.refill()

    def _reply(self, ending: dict[str, Any]) -> None:
        omitted = [0, 0]
        if self._buffer:
            for part in (self._buffer.head, self._buffer.tail):
                for kind, data in part.runs():
                    self._call.push(kind, data)
            omitted, self._buffer = list(self._buffer.omitted.values()), None
        self._call.reply({**ending, "omitted": omitted})
