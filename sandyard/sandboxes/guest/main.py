"""Sets the sandbox up, locks the guest down, and serves calls until its owner goes away or its time is up."""

from __future__ import annotations

import os
import resource
import sys
import time

from . import kernel
from .commands import Command
from .layout import Layout
from .lean import signal
from .limits import Limits
from .link import Link
from .processes import Reaper, end_sandbox
from .reactor import Reactor
from .runner import Runner
from .workers import Workers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .link import Call
    from .python import Interpreter

_OPEN_FILES = 65536
_CLOCK_CHECK_SECONDS = 10


def main(settings: dict[str, Any]) -> None:
    incoming, outgoing = _take_stdio()
    os.umask(0o022)
    # The kernel delivers no signal from inside to PID 1 unless it has a handler, and Python gives SIGINT one.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.setswitchinterval(0.001)
    _set_rlimits()
    layout = Layout(settings)
    layout.provide_mount_points(settings.get("synced", []))
    layout.furnish()
    if settings.get("trust"):
        from . import trust

        trust.install(layout, **settings["trust"])
    kernel.give_up_privileges(layout.uid, layout.gid)
    guest = Guest(settings, layout)
    kernel.install_filter()
    Link(guest.reactor, incoming, outgoing, guest.serve, on_close=guest.on_owner_gone)
    guest.reactor.run_forever()


class Guest:
    """Serves commands, and whatever takes no time, on the main thread. Files are left to the workers."""

    def __init__(self, settings: dict[str, Any], layout: Layout) -> None:
        self.reactor = Reactor()
        self._mounts: list[str] = settings["mounts"]
        reaper = Reaper(self.reactor)
        self._limits = Limits(self.reactor, reaper, layout, settings)
        self._runner = Runner(self.reactor, reaper, self._limits, layout)
        self._stays = False
        self._python: Interpreter | None = None
        self._prompt: dict[str, Callable[..., object]] = {
            "ping": lambda: None,
            "hello": lambda: {mount: _describe_mount(mount) for mount in self._mounts},
            "can_work": lambda: self._runner.enter(None),
            "has_processes": self._runner.has_processes,
            "stay": self._stay,
            "kill": self._runner.kill,
            "resize": self._runner.resize,
        }
        self._workers = Workers(layout, self._mounts, self._limits)
        self._limits.seal()
        if settings["ttl"] is not None:
            self._expire_at(time.time() + settings["ttl"])
        if settings.get("no_proxy"):
            from .tunnels import ProxyPort

            self._proxy_port = ProxyPort(self.reactor)
            layout.environment.update(self._proxy_port.variables(settings["no_proxy"], settings["env"]))
        if settings["key"]:
            from .doorway import Doorway

            Doorway(self.reactor, settings["listen"], settings["key"], self._admit)

    def serve(self, call: Call) -> None:
        try:
            if call.operation == "run":
                Command(self._runner, call, **call.arguments).start()
            elif call.operation == "accept":
                self._proxy_port.offer(call)
            elif call.operation == "connect":
                from .tunnels import connect

                connect(self.reactor, call)
            elif call.operation == "python":
                from .python import Interpreter

                self._python = self._python or Interpreter(self._runner)
                self._python.serve(call)
            elif call.operation in self._prompt:
                call.reply(self._prompt[call.operation](**call.arguments))
            else:
                self._workers.take(call)
        except Exception as error:
            call.fail(error)

    def on_owner_gone(self) -> None:
        if not self._stays:
            end_sandbox()

    def _stay(self) -> None:
        self._stays = True

    def _admit(self, incoming: int, outgoing: int) -> None:
        Link(self.reactor, incoming, outgoing, self.serve, on_close=lambda: None)

    def _expire_at(self, deadline: float) -> None:
        """The wall clock is read again and again, since a timer stands still while the machine sleeps."""
        if time.time() >= deadline:
            end_sandbox("its ttl ended")
        self.reactor.later(min(deadline - time.time(), _CLOCK_CHECK_SECONDS), lambda: self._expire_at(deadline))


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
