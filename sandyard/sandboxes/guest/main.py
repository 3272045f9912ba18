"""Sets up the sandbox, drops privileges, and serves calls until the owner disconnects or the `ttl` ends."""

from __future__ import annotations

import errno
import os
import resource
import sys
import time

from sandyard.sandboxes.guest.channel.connection import Connection
from sandyard.sandboxes.guest.commands.command import Command
from sandyard.sandboxes.guest.commands.context import CommandContext
from sandyard.sandboxes.guest.event_loop import EventLoop
from sandyard.sandboxes.guest.file_workers.pool import Workers
from sandyard.sandboxes.guest.limits.monitor import Limits
from sandyard.sandboxes.guest.system import cpus, kernel, npm, system_files
from sandyard.sandboxes.guest.system.processes import Reaper, end_sandbox, open_proc
from sandyard.sandboxes.guest.system.root_setup import RootSetup
from sandyard.sandboxes.shared import protocol
from sandyard.sandboxes.shared.fast_imports import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from sandyard.sandboxes.guest.channel.connection import Call
    from sandyard.sandboxes.guest.commands.python_session import Sessions
    from sandyard.sandboxes.guest.commands.spare_python import SparePython
    from sandyard.sandboxes.guest.root.profile import RootProfile
    from sandyard.sandboxes.shared.protocol import GuestSettings

_OPEN_FILES = 65536
_CLOCK_CHECK_SECONDS = 10


def main(settings: GuestSettings, spare_python: SparePython | None = None) -> None:
    open_proc()
    incoming, outgoing = _take_stdio()
    os.umask(0o022)
    # Processes in the sandbox can send PID 1 only the signals that it has a handler for, so remove the handler that
    # Python installs for SIGINT.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.setswitchinterval(0.001)
    _set_rlimits()
    if settings.get("cpu_count"):
        cpus.narrow_affinity(settings["most_cores"])
    root = _root_profile(settings) if settings.get("profile") == "root" else None
    if settings.get("single_id") and not root:  # Commands own the image's files, so they could change its modules.
        from sandyard.sandboxes.guest.root import protection

        protection.load_all_code()
    root_setup = RootSetup(settings, root)
    root_setup.provide_mount_points(settings.get("synced", []))
    if settings.get("copied"):
        from sandyard.sandboxes.guest.system import copied_folders

        copied_folders.provide(root_setup, settings["copied"], settings["mounts"])
    root_setup.ensure_defaults()
    if "new_layer" in settings:
        from sandyard.sandboxes.guest.layer import NewLayer

        root_setup.fill_layer = NewLayer(root_setup, **settings["new_layer"]).fill
    system_files.install(root_setup, settings.get("files", {}))
    if settings.get("trust"):
        from sandyard.sandboxes.guest.system import ca_bundle

        ca_bundle.install(root_setup, **settings["trust"])
    if settings.get("no_proxy"):
        from sandyard.sandboxes.guest.system import node_proxy

        node_proxy.install(root_setup, settings["host_servers"])
    if root:
        root.add_files(root_setup)
        root.limit_privileges()
    else:
        kernel.give_up_privileges(root_setup.uid, root_setup.gid, root_setup.groups)
        npm.use_home_folder(root_setup)
    guest = Guest(settings, root_setup)
    _install_filter(guest.loop, root, settings)
    if spare_python:
        # Its own filter has no listener, so it would refuse a `chmod` that the guest's passes on.
        guest.context.keep_spare_python(spare_python, is_usable=not settings.get("has_set_gid_folders"))
    Connection(guest.loop, incoming, outgoing, guest.serve, on_close=guest.on_owner_gone)
    guest.loop.run_forever()


class Guest:
    """Dispatches the host's calls. File operations run on worker threads, and all others on the main thread."""

    def __init__(self, settings: GuestSettings, root_setup: RootSetup) -> None:
        self.loop = EventLoop()
        self._mounts: list[str] = settings["mounts"]
        reaper = Reaper(self.loop)
        self._limits = Limits(self.loop, reaper, root_setup, settings)
        self.context = CommandContext(self.loop, reaper, self._limits, root_setup)
        self._root_setup, self._workers = root_setup, Workers(root_setup, self._mounts, self._limits)
        self._stays = False
        self._python: Sessions | None = None
        self._immediate: dict[str, Callable[..., object]] = {
            "ping": lambda: None,
            "version": lambda: protocol.VERSION,
            "expire": self._expire,
            "env": lambda: settings["env"],
            "hello": lambda: {mount: _describe_mount(mount) for mount in self._mounts},
            "can_work": lambda: self.context.enter(None),
            "has_processes": self.context.has_processes,
            "stay": self._stay,
            "kill": self.context.kill,
            "pid": lambda handle: self.context.first_pids.get(handle),
            "signal": self.context.signal,
            "resize": self.context.resize,
        }
        self._handlers: dict[str, Callable[[Call], object]] = {
            "run": lambda call: Command(self.context, call, **call.arguments).start(),
            "run_task": self._run_task,
            "accept": lambda call: self._proxy_port.offer(call),
            "connect": self._connect,
            "watch": self._watch,
            "usage": self.context.report_usage,
            **dict.fromkeys(("python", "python_call", "python_reset"), self._run_python),
            **dict.fromkeys(self._immediate, self._reply_now),
            **dict.fromkeys((*protocol.FILE_OPERATIONS, "describe", "take_changes"), self._workers.take),
        }
        self._limits.finish_setup()
        if settings["ttl"] is not None:
            self._expire(settings["ttl"])
        if settings.get("no_proxy"):
            from sandyard.sandboxes.guest.channel.tunnels import ProxyPort

            self._proxy_port = ProxyPort(self.loop)
            root_setup.environment.update(self._proxy_port.variables(settings["no_proxy"], settings["env"]))
            root_setup.add_options("JAVA_TOOL_OPTIONS", self._proxy_port.java_options())
        if settings["key"]:
            from sandyard.sandboxes.guest.channel.attach_listener import AttachListener

            AttachListener(self.loop, settings["listen"], settings["key"], self._on_attach)

    def serve(self, call: Call) -> None:
        try:
            if call.operation not in self._handlers:
                raise OSError(errno.ENOSYS, f"The sandbox has no operation {call.operation!r:.80}")
            self._handlers[call.operation](call)
        except Exception as error:
            call.fail(error)

    def on_owner_gone(self) -> None:
        if not self._stays:
            end_sandbox()

    def _reply_now(self, call: Call) -> None:
        call.reply(self._immediate[call.operation](**call.arguments))

    def _connect(self, call: Call) -> None:
        from sandyard.sandboxes.guest.channel.tunnels import connect

        connect(self.loop, call)

    def _watch(self, call: Call) -> None:
        from sandyard.sandboxes.guest.file_workers.watches import Watch

        Watch(self.loop, self._root_setup, self._workers.submit, call).start()

    def _run_task(self, call: Call) -> None:
        from sandyard.sandboxes.guest.commands.task_command import TaskCommand

        TaskCommand(self.context, call, **call.arguments).start()

    def _run_python(self, call: Call) -> None:
        from sandyard.sandboxes.guest.commands.python_session import Sessions

        self._python = self._python or Sessions(self.context)
        self._python.serve(call)

    def _expire(self, seconds: float) -> None:
        """End the sandbox after `seconds`, in place of any deadline that is already set."""
        self._deadline = time.time() + seconds
        self.loop.cancel(self._check_deadline)
        self.loop.later(0, self._check_deadline)

    def _stay(self) -> None:
        """Keep the sandbox running after its owner disconnects, as a named sandbox needs."""
        self._stays = True

    def _on_attach(self, incoming: int, outgoing: int) -> None:
        Connection(self.loop, incoming, outgoing, self.serve, on_close=lambda: None)

    def _check_deadline(self) -> None:
        """End the sandbox at its deadline. Poll the wall clock, because timers stop while the machine is asleep."""
        if time.time() >= self._deadline:
            end_sandbox("its ttl ended")
        self.loop.later(min(self._deadline - time.time(), _CLOCK_CHECK_SECONDS), self._check_deadline)


def _root_profile(settings: GuestSettings) -> RootProfile:
    from sandyard.sandboxes.guest.root.profile import RootProfile

    return RootProfile(settings)


def _install_filter(loop: EventLoop, root: RootProfile | None, settings: GuestSettings) -> None:
    has_one_id, wants_listener = bool(root and root.has_one_id), settings.get("has_set_gid_folders", False)
    listener = kernel.install_filter(is_root=bool(root), has_one_id=has_one_id, wants_listener=wants_listener)
    if listener is not None:
        from sandyard.sandboxes.guest.system import set_gid_folders

        loop.on_readable(listener, lambda: set_gid_folders.answer(listener))


def _describe_mount(path: str) -> dict[str, Any]:
    info = os.stat(path)
    readable, writable = os.access(path, os.R_OK | os.X_OK), os.access(path, os.W_OK)
    return {"identity": [info.st_dev, info.st_ino], "readable": readable, "writable": writable}


def _take_stdio() -> tuple[int, int]:
    """Move the channel off stdin and stdout, so that commands cannot inherit it and `print` cannot corrupt it."""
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
