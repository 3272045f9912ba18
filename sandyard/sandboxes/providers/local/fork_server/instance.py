"""Defines the instance of a sandbox that was forked from a template."""

import asyncio
import os
import signal
import socket
import struct
from contextlib import suppress

from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.concurrency.socket_stream import SocketStream
from sandyard.sandboxes.providers.base import Plan
from sandyard.sandboxes.providers.local import cgroups, running
from sandyard.sandboxes.providers.local.instances import Connection


class ForkInstance(Connection):
    """A forked sandbox. It is not our child, so its guest sends a descriptor by which we can wait for its end."""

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
        if self._pid:
            with suppress(OSError):
                os.kill(self._pid, signal.SIGKILL)
        elif not self.gone.done():  # The template has not forked, and the fork will exit as soon as it does.
            with suppress(OSError):
                self._errors_socket.shutdown(socket.SHUT_RD)
        await asyncio.shield(self.gone)

    async def _clear_up_after_exit(self) -> None:
        await _readable(self._errors_socket.fileno())
        process = self._receive_introduction()
        await self._read_errors(self._errors)
        if process is not None:
            try:
                await _readable(process)  # PID 1 ends only after every other process of the sandbox.
            finally:
                self._pid = 0
                os.close(process)
        await background.in_thread(self._cgroup.remove)

    def _receive_introduction(self) -> int | None:
        """Read the first message, which comes before any command runs, and return the descriptor in it, if any."""
        room = socket.CMSG_SPACE(12) + socket.CMSG_SPACE(4)
        text, attached, _, _ = self._errors_socket.recvmsg(1, room, socket.MSG_CMSG_CLOEXEC)
        self.note_stderr(text)
        numbers = {kind: struct.unpack_from("i", data)[0] for _, kind, data in attached}
        if socket.SCM_RIGHTS in numbers:
            self._pid = numbers[socket.SCM_CREDENTIALS]
        return numbers.get(socket.SCM_RIGHTS)


async def _readable(fd: int) -> None:
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(fd, event.set)
    try:
        await event.wait()
    finally:
        loop.remove_reader(fd)
