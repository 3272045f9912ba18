"""Sets the sandbox up, locks the guest down, and serves calls until the host goes away."""

from __future__ import annotations

import os
import resource
import signal
import sys
import threading
from queue import SimpleQueue

from . import frames, kernel
from .commands import Command, Runner
from .layout import Layout
from .limits import Limits
from .link import Link
from .processes import Reaper
from .reactor import Reactor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .files import Files
    from .link import Call

_OPEN_FILES = 65536


def main(settings: dict[str, Any]) -> None:
    incoming, outgoing = _take_stdio()
    os.umask(0o022)
    # The kernel delivers no signal from inside to PID 1 unless it has a handler, and Python gives SIGINT one.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.setswitchinterval(0.001)
    _set_rlimits()
    layout = Layout(settings)
    layout.furnish()
    kernel.give_up_privileges(layout.uid, layout.gid)
    guest = Guest(settings, layout)
    kernel.install_filter()
    Link(guest.reactor, incoming, outgoing, guest.serve, on_close=lambda: os._exit(0))
    guest.reactor.run_forever()


class Guest:
    """Commands are served on the main thread, and files by workers that start now: none can at the pids limit."""

    def __init__(self, settings: dict[str, Any], layout: Layout) -> None:
        self.reactor = Reactor()
        self._mounts: list[str] = settings["mounts"]
        reaper = Reaper(self.reactor)
        self._limits = Limits(self.reactor, reaper, settings)
        self._runner = Runner(self.reactor, reaper, self._limits, layout)
        self._files: Files | None = None
        self._file_calls: SimpleQueue[Call] = SimpleQueue()
        for _ in range(frames.FILE_WORKERS):
            threading.Thread(target=self._serve_files, daemon=True).start()
        self._limits.seal()

    def serve(self, call: Call) -> None:
        try:
            if call.operation == "run":
                Command(self._runner, call, **call.arguments).start()
            elif call.operation == "ping":
                call.reply(None)
            elif call.operation == "hello":
                call.reply({mount: _describe_mount(mount) for mount in self._mounts})
            else:
                self._files = self._files or self._open_files()
                self._file_calls.put(call)
        except Exception as error:
            call.fail(error)

    def _open_files(self) -> Files:
        from .files import Files
        from .tree import Tree

        return Files(Tree("/", mounts=self._mounts), lambda place, size: place.is_mounted or self._limits.admit(size))

    def _serve_files(self) -> None:
        while True:
            call = self._file_calls.get()
            try:
                call.check()
                call.reply(getattr(self._files, call.operation)(call, **call.arguments))
            except Exception as error:
                call.fail(error)


def _describe_mount(path: str) -> dict[str, Any]:
    info = os.stat(path)
    return {"identity": [info.st_dev, info.st_ino], "readable": os.access(path, os.R_OK | os.X_OK)}


def _take_stdio() -> tuple[int, int]:
    """Move the channel to descriptors that no command inherits and no stray `print` reaches."""
    channel = os.dup(0), os.dup(1)
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
    os.close(nothing)
    return channel


def _set_rlimits() -> None:
    most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], _OPEN_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
