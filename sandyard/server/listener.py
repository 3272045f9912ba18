"""Opens the server's socket, and limits its connections."""

import asyncio
import ipaddress
import socket

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from sandyard.sandboxes.errors import ConfigError
from sandyard.server.bodies import STALL_SECONDS

HEADER_SECONDS = 10.0
IDLE_SECONDS = 120  # longer than E2B's SDKs keep an unused connection

_FULL = b'{"code": 429, "message": "This server has as many connections as it allows"}'
_FULL_REPLY = b"HTTP/1.1 429 Too Many Requests\r\nContent-Type: application/json\r\nConnection: close\r\n"


def listen(host: str, port: int, *, may_be_public: bool) -> socket.socket:
    """Return a listening socket, whose connections the kernel ends if their client vanishes or stops reading."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (may_be_public or ipaddress.ip_address(address[0]).is_loopback):
            raise ConfigError(
                f"--host {host}: other machines would send their keys in the clear. Give --tls-cert and --tls-key, or "
                "--behind-tls-proxy if a proxy in front of this server provides TLS"
            )
        listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot listen on {host} at port {port}: {error}") from None
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, int(STALL_SECONDS))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(STALL_SECONDS * 1000))
    return listener


def limited_protocol(max_connections: int) -> type[asyncio.Protocol]:
    """Return uvicorn's HTTP protocol with a limit on connections, and on the time that a request's headers may take."""

    class LimitedProtocol(H11Protocol):
        _deadline: asyncio.TimerHandle | None = None
        _is_refused = False

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._is_refused = len(self.connections) > max_connections
            self._await_headers(1 if self._is_refused else HEADER_SECONDS)
            if self._is_refused:  # Closing now could reset the connection before the client has read this.
                transport.write(b"%sContent-Length: %d\r\n\r\n%s" % (_FULL_REPLY, len(_FULL), _FULL))

        def data_received(self, data: bytes) -> None:
            if self._is_refused:
                return
            super().data_received(data)
            # After an early refusal, uvicorn reads and discards the rest of the body, which may never end.
            is_discarding = self.cycle and self.cycle.response_complete and self.conn.their_state is h11.SEND_BODY
            if self.transport.get_protocol() is not self:  # It has become a WebSocket.
                self._stop_waiting()
            elif is_discarding or (self.conn.their_state is h11.IDLE and self.conn.trailing_data[0]):
                self._await_headers(HEADER_SECONDS)
            else:
                self._stop_waiting()
                if self.conn.their_state is h11.IDLE:
                    self.timeout_keep_alive_task = self.loop.call_later(IDLE_SECONDS, self.transport.close)

        def connection_lost(self, exc: Exception | None) -> None:
            self._stop_waiting()
            super().connection_lost(exc)

        def _await_headers(self, seconds: float) -> None:
            self._deadline = self._deadline or self.loop.call_later(seconds, self.transport.abort)

        def _stop_waiting(self) -> None:
            if self._deadline:
                self._deadline.cancel()
                self._deadline = None

    return LimitedProtocol
