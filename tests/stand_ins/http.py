"""Serves an ASGI application on loopback, and breaks the connection when it raises `Severed`."""

import asyncio
import socket

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from stand_ins.cloud import Severed

_transports = {}  # by the client's address
_servers = []


class _Protocol(H11Protocol):
    def connection_made(self, transport):
        super().connection_made(transport)
        _transports[self.client] = transport

    def connection_lost(self, error):
        _transports.pop(self.client, None)
        super().connection_lost(error)


async def listen(app):
    """Return the base URL."""

    async def severable(scope, receive, send):
        try:
            await app(scope, receive, send)
        except* Severed:
            if transport := _transports.get(tuple(scope["client"])):
                transport.abort()
            await asyncio.sleep(0)

    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        severable, http=_Protocol, ws="none", lifespan="off", log_level="error", timeout_keep_alive=600
    )
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    await server.startup([listener])
    _servers.append(server)
    return f"http://127.0.0.1:{listener.getsockname()[1]}"
