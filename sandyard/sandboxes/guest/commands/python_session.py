"""Manages the sandbox's Python sessions. Each call runs like a command, but in a process that outlives the call."""

from __future__ import annotations

import binascii
import errno
import os
import struct
from contextlib import suppress

from sandyard.sandboxes.guest.commands.command import Command
from sandyard.sandboxes.guest.system import kernel, processes
from sandyard.sandboxes.guest.system.variables import which
from sandyard.sandboxes.shared import frames, protocol
from sandyard.sandboxes.shared.fast_imports import socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from sandyard.sandboxes.guest.channel.connection import Call
    from sandyard.sandboxes.guest.commands.context import CommandContext

_STEP_SECONDS = 0.5
_STEPS_OF_GRACE = 6
_START = (
    "import os, sys; sys.version_info < (3, 8) and sys.exit('sandyard: a session needs Python 3.8 or later');"
    "exec(compile(os.read(0, 1 << 16), '<sandyard>', 'exec'))"
)
_PRELOADED = b"go"
_NO_PYTHON = b"sandyard: there is no Python on this sandbox's PATH. Use an image that has Python 3.8 or later\n"
_LOST_EARLIER = b"sandyard: the Python session had ended, so this call starts a new one without the earlier variables\n"
_LOST_NOW = b"\nsandyard: the Python session %s, so its variables are lost. The next call starts a new one\n"


class Sessions:
    """Holds the sandbox's Python sessions by name. All attached hosts share them."""

    def __init__(self, context: CommandContext) -> None:
        self._context = context
        self._interpreters: dict[str, Interpreter] = {}
        self._program = ""

    def serve(self, call: Call) -> None:
        """Serve `python_call`, `python_reset`, or `python`, which the first release calls for its one session."""
        if call.operation == "python_reset":
            self._reset(**call.arguments)
            call.reply(None)
        else:
            self._start(call, **call.arguments)

    def _start(self, call: Call, session: str = "default", program: str = "", **options: Any) -> None:
        if call.operation == "python_call":  # A host sends the interpreter's source only until one call has ended.
            program = self._program = program or self._program
        self._interpreters = {name: each for name, each in self._interpreters.items() if each.socket or each.is_busy}
        if session not in self._interpreters and len(self._interpreters) >= protocol.MAX_PYTHON_SESSIONS:
            raise OSError(protocol.TOO_MANY_SESSIONS, "There are too many Python sessions")
        interpreter = self._interpreters.setdefault(session, Interpreter(self._context))
        if interpreter.is_busy:  # The host retries. Queueing the call here would use up the host's reply timeout.
            raise OSError(errno.EBUSY, "The Python session is busy")
        PythonCall(interpreter, self._context, call, program=program, **options).start()

    def _reset(self, session: str, others_than: list[str] | None = None) -> None:
        """End one session, or with `others_than`, every other session whose name starts with `session`."""
        for name in list(self._interpreters):
            if name == session if others_than is None else name.startswith(session) and name not in others_than:
                interpreter = self._interpreters.pop(name)
                interpreter.was_reset = True
                interpreter.end()


class Interpreter:
    """The Python process of one session, which runs one call at a time.

    The process starts at the first call. If it dies, the next call starts a new one.
    """

    def __init__(self, context: CommandContext) -> None:
        self._context = context
        self.socket: socket.socket | None = None
        self.pid = self.tag = 0
        self.is_busy = self.has_preloaded = self.was_reset = False

    @property
    def is_alive(self) -> bool:
        return self.socket is not None and processes.tag_of(self.pid) == self.tag

    def send(self, message: bytes, descriptors: list[int]) -> None:
        assert self.socket
        rights = struct.pack(f"{len(descriptors)}i", *descriptors)
        self.socket.sendmsg([message], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)], socket.MSG_DONTWAIT)

    def end(self) -> None:
        """Kill the interpreter and every process that it started."""
        if self.socket:
            self._context.loop.forget(self.socket.fileno())
            self.socket.close()
            self.socket = None
            self._context.reaper.kill_tagged({self.tag})


class PythonCall(Command):
    """One call to the Python session.

    The interpreter is sent new pipes for stdout and stderr, and an in-memory file. It reads the request from that file,
    and then writes its answer there. If it must first import the `preload` modules, it has `preload_timeout` for that,
    and `timeout` starts afterwards, as does the count of CPU time. The interpreter keeps the `user` and `env` of the
    call that started it.
    """

    _shares_processes = True

    def __init__(
        self,
        interpreter: Interpreter,
        context: CommandContext,
        call: Call,
        *,
        program: str,
        request: str,
        interrupt: int,
        max_answer: int,
        preload_timeout: float | None = None,
        **options: Any,
    ) -> None:
        python = "python3" if which("python3", context.root_setup.environment) else "python"
        super().__init__(context, call, command=[python, "-u", "-c", _START], **options)
        self._is_python = not self._account  # A spare interpreter cannot change its user.
        self._interpreter, self._program = interpreter, program
        self._interrupt, self._max_answer = interrupt, max_answer
        self._preload_timeout, self._code_timeout = preload_timeout, self._timeout
        self._code_cpu_limit = self._cpu_limit
        self._earlier: set[int] = set()
        self._steps = 0
        self._restarted = self._has_answered = False
        self._file = open(kernel.file_in_memory(), "w+b", buffering=0)  # noqa: SIM115
        self._file.write(request.encode())

    def _spawn(self, stdio: tuple[int, ...]) -> int:
        interpreter, descriptors = self._interpreter, [self._file.fileno(), *stdio[1:]]
        self._earlier = set(processes.pids())
        if interpreter.socket:
            if self._account:  # Only their owner can reopen the pipes, as `> /dev/stderr` does.
                for fd in stdio[1:]:
                    with suppress(OSError):
                        os.fchown(fd, self._account.uid, -1)
            self._start_measuring(interpreter.tag)  # A short call can be over as soon as it is sent.
            try:
                interpreter.send(b"r", descriptors)
            except OSError:
                interpreter.end()
                self._restarted = True
                self._report(_LOST_EARLIER)
        if not interpreter.socket:
            ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            try:
                ours.send(self._program.encode())
                interpreter.pid = super()._spawn((theirs.fileno(), stdio[1], stdio[2]))
                interpreter.socket, interpreter.tag, interpreter.has_preloaded = ours, self._tag, False
                interpreter.send(b"r", descriptors)
            finally:
                theirs.close()
        assert interpreter.socket
        self._loop.on_readable(interpreter.socket.fileno(), self._on_answer)
        self._tag, interpreter.is_busy = interpreter.tag, True
        if self._preload_timeout and not interpreter.has_preloaded:
            self._timeout, self._cpu_limit = self._preload_timeout, None
        return interpreter.pid

    def _report_failed_start(self, error: OSError) -> None:
        if error.errno == errno.ENOENT:
            self._report(_NO_PYTHON)
        super()._report_failed_start(error)

    def _on_host(self) -> None:
        if self._call.cancelled and not (self._steps or self._exited):
            self._interrupt_then_kill()
        self._pause(self._call.is_congested and not self._exited)

    def _on_timeout(self) -> None:
        self._timed_out = True
        if not self._steps:
            self._interrupt_then_kill()

    def _interrupt_then_kill(self) -> None:
        """Take the next step in stopping a call that timed out or was cancelled.

        Steps alternate between interrupting the interpreter and killing the processes that the call started. An
        interrupt comes first, so that the code can shut down its own workers. After `_STEPS_OF_GRACE` steps, the
        interpreter is killed too.
        """
        if self._steps >= _STEPS_OF_GRACE:
            self._context.reaper.kill_tagged({self._tag})
            return
        if self._steps % 2:
            self._kill_descendants()
        else:
            with suppress(OSError):
                os.kill(self._pid, self._interrupt)
        self._steps += 1
        self._loop.later(_STEP_SECONDS, self._interrupt_then_kill)

    def _kill_descendants(self) -> None:
        processes.kill_all(self._is_descendant)

    def _is_descendant(self, pid: int) -> bool:
        """Return whether this call started `pid`. Descendants of an earlier call's processes do not count."""
        if pid == self._pid or processes.tag_of(pid) != self._tag:
            return False
        while pid and pid != self._pid and pid not in self._earlier:
            pid = processes.read_number(f"{pid}/status", b"PPid:") or 0
            pid = 0 if pid == os.getpid() else pid
        return pid in (0, self._pid)

    def _on_answer(self) -> None:
        connection = self._interpreter.socket
        assert connection
        code = b""
        with suppress(OSError):
            code = connection.recv(len(_PRELOADED), socket.MSG_DONTWAIT)
        if code == _PRELOADED and not self._interpreter.has_preloaded:
            self._interpreter.has_preloaded = True
            if self._preload_timeout and not self._timed_out:
                self._cpu_limit = self._code_cpu_limit
                self._start_measuring(self._tag)
                self._loop.cancel(self._on_timeout)
                if self._code_timeout:
                    self._loop.later(self._code_timeout, self._on_timeout)
            return
        self._loop.forget(connection.fileno())
        if code:  # No byte means that the process is exiting, which `Reaper` will report.
            self._has_answered = True
            if self._steps:
                self._kill_descendants()
            self._on_exit(code[0], 0)

    def _on_exit(self, code: int, peak_memory: int) -> None:
        if self._exited:  # The interpreter died between calls. The next call reports that.
            self._context.reaper.kill_tagged({self._tag})
            return
        self._loop.cancel(self._interrupt_then_kill)
        if not self._has_answered:
            self._context.reaper.kill_tagged({self._tag})
        super()._on_exit(code, peak_memory)

    def _reply(self, ending: dict[str, Any]) -> None:
        interpreter = self._interpreter
        # Nobody reads the reply to a cancelled call, so the next call reports the lost session instead.
        if self._pid and not interpreter.is_alive and not self._call.cancelled:
            interpreter.end()
            self._restarted = True
            self._report(_LOST_NOW % self._cause_of_loss(ending["limit"]))
        with self._file:
            answer = os.pread(self._file.fileno(), self._max_answer, 0) if self._has_answered else b""
        interpreter.is_busy = False
        encoded = binascii.b2a_base64(answer, newline=False).decode()
        super()._reply({**ending, "restarted": self._restarted, "answer": encoded})

    def _cause_of_loss(self, limit: str | None) -> bytes:
        if self._interpreter.was_reset:
            return b"was reset"
        if limit == "timeout":
            return b"did not stop when interrupted and was killed"
        return b"was killed at the %s limit" % limit.encode() if limit else b"exited or crashed"

    def _report(self, words: bytes) -> None:
        self._emit(frames.STDERR, words)
