"""Defines the instances of the local provider: a connection to a sandbox, and a bubblewrap process that we started."""

import asyncio
import socket
import subprocess

from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.concurrency.socket_stream import SocketStream
from sandyard.sandboxes.providers.base import Instance, Plan
from sandyard.sandboxes.providers.enforcement import root_size_in_memory
from sandyard.sandboxes.providers.local import cgroups, running
from sandyard.sandboxes.providers.local.attach_sockets import remove_socket
from sandyard.sandboxes.settings.config import Config


class Connection(Instance):
    is_near = True
    _binds_packages = True

    def __init__(self, channel: socket.socket, config: Config) -> None:
        self.stream = SocketStream(channel)
        self.root_size, self.shares_host_network = root_size_in_memory(config), config.network.direct

    def _name_of_image(self, config: Config) -> str | None:
        return self.base and super()._name_of_image(config)

    async def send(self, data: bytes) -> None:
        await self.stream.send(data)

    async def receive(self) -> bytes:
        return await self.stream.receive()

    async def disconnect(self) -> None:
        self.stream.close()

    async def destroy(self) -> None:
        await self.disconnect()

    async def _read_errors(self, errors: SocketStream) -> None:
        while data := await errors.receive():
            self.note_stderr(data)
        errors.close()


class BubblewrapInstance(Connection):
    def __init__(self, plan: Plan, command: list[str], cgroup: cgroups.Cgroup, inherited: list[int]) -> None:
        self._plan, self._cgroup = plan, cgroup
        (channel, guest_channel), (errors, guest_errors) = socket.socketpair(), socket.socketpair()
        with guest_channel, guest_errors:
            self._process = _spawn(command, cgroup.environment, guest_channel, guest_errors, inherited)
        super().__init__(channel, plan.config)
        self.gone = background.start_task(self._clear_up_after(SocketStream(errors)))

    async def destroy(self) -> None:
        await self.disconnect()
        # The guest exits when its stream closes. Bubblewrap exits once every process in the sandbox has ended.
        await asyncio.wait([self.gone], timeout=running.EXIT_SECONDS)
        if self._process.poll() is None:
            await background.in_thread(lambda: running.kill_bubblewrap(self._process.pid))
        await asyncio.shield(self.gone)

    async def _clear_up_after(self, errors: SocketStream) -> None:
        await self._read_errors(errors)
        await background.in_thread(self._clear_up)

    def _clear_up(self) -> None:
        self._process.wait()
        if self._plan.is_named:
            remove_socket(self._plan.id)
        self._cgroup.remove()


def _spawn(
    command: list[str],
    environment: dict[str, str],
    channel: socket.socket,
    errors: socket.socket,
    inherited: list[int],
) -> subprocess.Popen[bytes]:
    """Start bubblewrap.

    Call this on the event loop's thread. `--die-with-parent` kills bubblewrap when the thread that started it exits.
    """
    return subprocess.Popen(
        command,
        stdin=channel.fileno(),
        stdout=channel.fileno(),
        stderr=errors.fileno(),
        pass_fds=inherited,
        env=environment,
        cwd="/",
        start_new_session=True,  # so that Ctrl-C in the terminal does not reach the sandbox
    )
