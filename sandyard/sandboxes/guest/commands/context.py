"""Holds what all commands in a sandbox share: the shell, the working folder, and the handles of spawned commands."""

from __future__ import annotations

import os

from sandyard.sandboxes.guest.commands.warm_shells import WarmShellPool
from sandyard.sandboxes.guest.system import processes
from sandyard.sandboxes.guest.system.variables import which
from sandyard.sandboxes.shared.fast_imports import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandyard.sandboxes.guest.channel.connection import Call
    from sandyard.sandboxes.guest.commands.spare_python import SparePython
    from sandyard.sandboxes.guest.event_loop import EventLoop
    from sandyard.sandboxes.guest.limits.monitor import Limits
    from sandyard.sandboxes.guest.system.processes import Reaper
    from sandyard.sandboxes.guest.system.root_setup import RootSetup


class CommandContext:
    """Holds the state that all commands in a sandbox share."""

    def __init__(self, loop: EventLoop, reaper: Reaper, limits: Limits, root_setup: RootSetup) -> None:
        self.loop, self.reaper, self.limits, self.root_setup = loop, reaper, limits, root_setup
        self.shell = which("bash", root_setup.environment) or which("bash", {}) or "/bin/sh"
        root_setup.environment.setdefault("SHELL", self.shell)  # Otherwise bash looks it up at every start.
        self.no_input = os.open(os.devnull, os.O_RDONLY)
        self.warm_shells = WarmShellPool(self.shell, root_setup, reaper, self.no_input, limits.pids)
        self.spare_python: SparePython | None = None
        self.tags: dict[str, int] = {}  # the tag of each spawned command by its handle, kept after it ends
        self.first_pids: dict[str, int] = {}  # the id of its first process, kept in the same way
        self.terminals: dict[str, int] = {}

    def keep_spare_python(self, spare: SparePython, is_usable: bool) -> None:
        self.spare_python = spare
        self.reaper.expect(spare.pid, spare.discard)
        if not (is_usable and spare.protects_guest()):
            spare.discard()

    def has_processes(self) -> bool:
        return not all(map(self._is_waiting_for_command, processes.pids()))

    def _is_waiting_for_command(self, pid: int) -> bool:
        spare = self.spare_python
        return self.warm_shells.holds(pid) or bool(spare and spare.is_waiting and spare.pid == pid)

    def kill(self, handle: str) -> None:
        self.reaper.kill_tagged({self.tags.pop(handle, None)})

    def signal(self, handle: str, number: int) -> None:
        """Send a signal to the first process of a spawned command, unless it has ended."""
        if handle in self.tags and processes.tag_of(self.first_pids[handle]) == self.tags[handle]:
            with suppress(ProcessLookupError):
                os.kill(self.first_pids[handle], number)

    def report_usage(self, call: Call) -> None:
        def reply(disk: int) -> None:
            call.reply({**self.limits.accounting.totals(self._is_waiting_for_command), "disk": disk})

        if call.arguments.get("disk", True):
            self.limits.measure_disk(reply)
        else:
            reply(0)

    def resize(self, handle: str, size: list[int]) -> None:
        if handle in self.terminals:
            from sandyard.sandboxes.guest.commands.terminal import resize

            resize(self.terminals[handle], size)

    def enter(self, folder: str | None) -> bool:
        """Change the guest's current folder to `folder`, so that the next process starts there.

        This does not affect the guest, which uses only absolute paths. If `folder` is `None`, use the sandbox's working
        folder, and recreate it if it is missing. If even that fails, change to `/` and return `False`, so that the user
        can still run a command to fix the problem.
        """
        try:
            os.chdir(folder or self.root_setup.workdir)
        except OSError:
            self.root_setup.ensure_defaults()
            try:
                if not folder:
                    os.makedirs(self.root_setup.workdir, exist_ok=True)
                os.chdir(folder or self.root_setup.workdir)
            except OSError:
                if folder:
                    raise
                os.chdir("/")
                return False
        return True
