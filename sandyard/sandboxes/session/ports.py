"""Connects to ports in a sandbox, and forwards ports on the host's loopback interface to them."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from sandyard.sandboxes.concurrency import background, socket_stream
from sandyard.sandboxes.errors import ConfigError, SandyardError
from sandyard.sandboxes.network.tunnels import Tunnel
from sandyard.sandboxes.session.session import Session
from sandyard.sandboxes.shared.frames import MAX_TUNNELS

LOOPBACK = "127.0.0.1"
_RETRY_SECONDS = 0.1


def checked_port(name: str, port: object) -> int:
    if isinstance(port, bool) or not isinstance(port, int) or not 0 < port < 1 << 16:
        raise ConfigError(f"{name}: {port!r:.80} must be a whole number from 1 to 65535")
    return port


@asynccontextmanager
async def connection(session: Session, port: int) -> AsyncIterator[socket.socket]:
    """Yield a socket that is connected to a port in the sandbox, with no listener on the host. Use it on any loop.

    Raises `ConnectionRefusedError` if nothing listens on that port. The connection is cut when the block ends.
    """
    loop, connected = asyncio.get_running_loop(), asyncio.Event()
    ours, theirs = socket.socketpair()

    def take_socket() -> socket.socket:
        loop.call_soon_threadsafe(connected.set)
        return theirs.dup()

    async def carry() -> None:
        with theirs:
            await Tunnel(session.channel, take_socket).carry("connect", {"port": port})

    with ours:
        carrying = asyncio.create_task(background.arun(carry()))
        carrying.add_done_callback(lambda _: connected.set())
        try:
            await connected.wait()
            if carrying.done():
                try:
                    carrying.result()
                except OSError as error:  # The guest's error numbers are Linux's, which the host's may not be.
                    raise ConnectionRefusedError(*error.args) from None
            yield ours
        finally:
            carrying.cancel()
            await asyncio.gather(carrying, return_exceptions=True)
            theirs.close()


class Forwarder:
    """Holds one session's forwarded ports, and closes them when the session ends.

    Use it only on the background event loop. Forwarded connections do not reset the sandbox's idle time.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._listeners: dict[int, socket.socket] = {}  # keyed by the port in the sandbox
        self._connections: dict[asyncio.Task[None], int] = {}
        session.when_ended(self._close)

    async def forward(self, port: int, host_port: int | None) -> int:
        checked_port("port", port)
        if host_port is not None:
            checked_port("host_port", host_port)
        await self._session.request("ping")
        # The sandbox may have ended just after it replied. Ping again to raise that error, since a listener opened now
        # would never be closed.
        if not self._session.channel.is_open:
            await self._session.request("ping")
        if host_port == port and self._session.instance.shares_host_network:
            # The port is already reachable. A listener would take it from the server, and forward to itself.
            return port
        if port not in self._listeners:
            self._listeners[port] = _listen(host_port or 0)
            self._watch(port)
        actual: int = self._listeners[port].getsockname()[1]
        if host_port not in (None, actual):
            raise ConfigError(f"Port {port} is already forwarded from {actual}, and can have only one port on the host")
        return actual

    async def unforward(self, port: int) -> None:
        if connections := self._stop(checked_port("port", port)):
            await asyncio.wait(connections)

    def _close(self) -> None:
        for port in list(self._listeners):
            self._stop(port)

    def _stop(self, port: int) -> list[asyncio.Task[None]]:
        if listener := self._listeners.pop(port, None):
            background.loop().remove_reader(listener)
            listener.close()
        return [task for task, its_port in self._connections.items() if its_port == port and task.cancel()]

    def _watch(self, port: int) -> None:
        if port in self._listeners:
            background.loop().add_reader(self._listeners[port], self._accept, port)

    def _accept(self, port: int) -> None:
        try:
            client, _ = self._listeners[port].accept()
        # Pause before retrying. If we are out of file descriptors, the listener stays readable and the event loop would
        # spin.
        except OSError:
            background.loop().remove_reader(self._listeners[port])
            background.loop().call_later(_RETRY_SECONDS, self._watch, port)
            return
        if len(self._connections) >= MAX_TUNNELS:
            client.close()
            return
        task = background.start_task(self._carry(client, port))
        self._connections[task] = port
        task.add_done_callback(self._connections.pop)
        task.add_done_callback(lambda _: client.close())

    async def _carry(self, client: socket.socket, port: int) -> None:
        # Closing the connection is the only way to tell the client about an error.
        with suppress(OSError, SandyardError):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await Tunnel(self._session.channel, lambda: client).carry("connect", {"port": port})


def _listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server((LOOPBACK, port), backlog=MAX_TUNNELS)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {LOOPBACK}:{port}: {os.strerror(error.errno or 0)}. Choose another port"
        ) from None
    listener.setblocking(False)
    socket_stream.close_in_forks(listener)
    return listener
