"""Keeps another language's interpreter running beside the Python session, and passes its output on."""

from __future__ import annotations

import fcntl
import json
import os
import select
import signal
import socket
import subprocess
import sys
import termios
import threading
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_POLL_SECONDS = 0.1


class Child:
    """A process whose standard input is a socket. It answers each request there with a line of JSON that has its `id`.

    The session gets a new stdout and stderr for each call, so the process writes to pipes, which a thread copies.
    """

    def __init__(self, command: list[str]) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
            )
        self._pipes: dict[Any, int] = {self.process.stdout: 1, self.process.stderr: 2}
        self._copying, self._unread = threading.Lock(), b""
        self.was_interrupted = False
        threading.Thread(target=self._keep_copying, daemon=True).start()

    def ask(self, id: int, request: bytes) -> dict[str, Any] | None:
        """Send a request and return its answer, or `None` if the process has exited. Interrupts are passed on."""
        self.was_interrupted = False
        try:
            self._socket.sendall(request)
        except (OSError, KeyboardInterrupt):  # After half a request, the process could not understand another.
            self.kill()
        answer = None
        while True:
            try:
                answer = answer or self._await_answer(id)
                self._copy_output()
                return answer
            except KeyboardInterrupt:
                self.was_interrupted = True
                self._signal(signal.SIGINT)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)
        self.process.wait()
        self._socket.close()

    def _signal(self, number: int) -> None:
        if self.process.returncode is None:
            with suppress(OSError):
                os.killpg(self.process.pid, number)

    def _await_answer(self, id: int) -> dict[str, Any] | None:
        while True:
            while b"\n" in self._unread:
                line, _, self._unread = self._unread.partition(b"\n")
                with suppress(ValueError):
                    answer: dict[str, Any] = json.loads(line)
                    if answer["id"] == id:
                        return answer
            if self.process.poll() is not None:  # A process that it started may still hold the socket.
                self._socket.close()
                return None
            if _readable([self._socket], _POLL_SECONDS):
                data = b""
                with suppress(OSError):
                    data = self._socket.recv(1 << 16)
                self._unread += data
                if not data:
                    self.process.wait()

    def _keep_copying(self) -> None:
        while self._pipes:
            for pipe in _readable(list(self._pipes), None):
                with self._copying:
                    if _readable([pipe], 0) and not self._copy(pipe):
                        del self._pipes[pipe]
                        pipe.close()

    def _copy_output(self) -> None:
        with self._copying:
            for pipe in self._pipes:
                self._copy(pipe)

    def _copy(self, pipe: Any) -> int:
        """Copy what is in a pipe now, and return its size."""
        size = int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)
        data = os.read(pipe.fileno(), size) if size else b""
        with suppress(OSError):
            while data:
                data = data[os.write(self._pipes[pipe], data) :]
        return size


def _readable(files: list[Any], timeout: float | None) -> list[Any]:
    return select.select(files, [], [], timeout)[0]
