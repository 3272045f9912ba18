"""Defines the instance of a sandbox that was forked from a template."""

import asyncio
import os
import socket
import struct
import time
from contextlib import suppress

from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.concurrency.socket_stream import SocketStream
from sandyard.sandboxes.providers.base import Plan
from sandyard.sandboxes.providers.local import cgroups, running
from sandyard.sandboxes.providers.local.instances import Connection

_FIRST_PAUSE = 0.0005


class ForkInstance(Connection):
    """A forked sandbox. It is not our child, so we learn its process id from the first byte on its stderr."""

    _has_guest_code = True

    def __init__(self, plan: Plan, channel: socket.socket, errors: socket.socket, cgroup: cgroups.Cgroup) -> None:
        super().__init__(channel, plan.config)
        self._cgroup, self._pid = cgroup, 0
        errors.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)  # The kernel then tells us the sender's pid.
        self._errors_socket, self._errors = errors, SocketStream(errors)
        self.gone = background.start_task(self._clear_up_after_exit())

    async def destroy(self) -> None:
        await self.disconnect()  # The guest exits when its stream closes.
        await asyncio.wait([self.gone], timeout=running.EXIT_SECONDS)
        if self._pid and not self.gone.done():
            await background.in_thread(lambda: running.kill_fork(self._pid))
        elif not self.gone.done():  # The template has not forked, and the fork will exit as soon as it does.
            with suppress(OSError):
                self._errors_socket.shutdown(socket.SHUT_RD)
        await asyncio.shield(self.gone)

    async def _clear_up_after_exit(self) -> None:
        await _readable(self._errors_socket.fileno())
        text, attached, _, _ = self._errors_socket.recvmsg(1, socket.CMSG_SPACE(12))
        self.note_stderr(text)
        # If an earlier step failed, the sender is not the guest, but it exits just the same.
        self._pid = struct.unpack_from("i", attached[0][2])[0] if text and attached else 0
        await self._read_errors(self._errors)
        # PID 1 disappears only after every other process of the sandbox.
        deadline, pause = time.monotonic() + 2 * running.EXIT_SECONDS, _FIRST_PAUSE
        while self._pid and _exists(self._pid) and time.monotonic() < deadline:
            await asyncio.sleep(pause)
            pause *= 1.2
        await background.in_thread(self._clear_up)

    def _clear_up(self) -> None:
        if self._pid and _exists(self._pid):  # It closed its stderr without exiting.
            running.kill_fork(self._pid)
        self._cgroup.remove()


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


async def _readable(fd: int) -> None:
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(fd, event.set)
    try:
        await event.wait()
    finally:
        loop.remove_reader(fd)
