"""Passes requests on to the ports of sandboxes, through each sandbox's own channel."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import h11
from starlette.requests import HTTPConnection, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect

from sandyard.sandboxes import internal
from sandyard.sandboxes.concurrency.socket_stream import SocketStream
from sandyard.sandboxes.shared.frames import MAX_TUNNELS
from sandyard.server import disconnects, errors
from sandyard.server.bodies import LimitedBody
from sandyard.server.e2b import port_headers, targets
from sandyard.server.e2b.port_connection import PortConnection, until_one_ends
from sandyard.server.e2b.port_headers import RawHeaders
from sandyard.server.e2b.port_websockets import WebSocketRelay
from sandyard.server.e2b.running import Running
from sandyard.server.e2b.targets import ENVD_PORT, INTERPRETER_PORT, Target
from sandyard.server.errors import Refusal

_NOT_OPEN = "The sandbox is running but port is not open"  # E2B's SDKs and their users compare this text.


class PortProxy:
    """ASGI middleware that answers every request for one of a sandbox's own ports. It runs after `Authentication`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        target: Target | None = scope.get("state", {}).get("target")
        if not target or target.port in (ENVD_PORT, INTERPRETER_PORT):
            await self._app(scope, receive, send)
            return
        has_answered = False

        async def answer(message: Message) -> None:
            nonlocal has_answered
            has_answered = True
            await send(message)

        request = Request(scope, receive) if scope["type"] == "http" else WebSocket(scope, receive, answer)
        try:
            await _relay(request, target, answer)
        except (*errors.EXPECTED, WebSocketDisconnect) as error:
            if has_answered:  # Returning cuts the connection, which tells the client that the reply is incomplete.
                return
            if isinstance(error, ConnectionRefusedError):
                facts = {"sandboxId": target.sandbox.record.id, "port": target.port}
                reply = JSONResponse({"code": 502, "message": _NOT_OPEN} | facts, 502)
            else:
                reply = await errors.error_reply(request, error)
            with suppress(OSError):  # The client of a WebSocket has gone.
                await reply(scope, receive, send)


class _Connections:
    """Counts the open connections to the ports of one sandbox."""

    def __init__(self, running: Running) -> None:
        self._count = 0

    @contextmanager
    def counting(self) -> Iterator[None]:
        if self._count >= MAX_TUNNELS:
            raise Refusal(429, f"This sandbox's ports have {MAX_TUNNELS} connections, which is their limit")
        self._count += 1
        try:
            yield
        finally:
            self._count -= 1


async def _relay(request: Request | WebSocket, target: Target, send: Send) -> None:
    running = await target.sandbox.running()
    _check(request, target, running)
    headers = port_headers.for_sandbox(request, target)
    with running.part(_Connections).counting():
        async with internal.connection(running.box, target.port) as socket:
            with closing(SocketStream(socket)) as stream:
                port = PortConnection(stream)
                if isinstance(request, Request):
                    await until_one_ends(_send_request(request, headers, port), _send_reply(request, port, send))
                else:
                    await WebSocketRelay(request, port, running.context.settings.max_body).run(headers)


def _check(request: HTTPConnection, target: Target, running: Running) -> None:
    # The proxy that adds the sandbox's secrets to its requests listens on one of its ports.
    if not request.scope["raw_path"].startswith(b"/") or request.scope.get("method") == "CONNECT":
        raise errors.unsupported("using a sandbox's port as a proxy")
    if internal.shares_host_network(running.box) and not targets.has_port_token(request, target.sandbox.record):
        raise Refusal(401, "This sandbox shares the server's network, so its ports always need its token")


async def _send_request(request: Request, headers: RawHeaders, port: PortConnection) -> None:
    """Pass the request on, and return when the client has gone."""
    LimitedBody.of(request).max_size = math.inf
    framing = [(b"Transfer-Encoding", b"chunked")] if "transfer-encoding" in request.headers else []
    try:
        await port.send_head(request, [*headers, *framing, (b"Connection", b"close")])
        async for chunk in request.stream():
            if chunk:
                await port.send(h11.Data(chunk))
        await port.send(h11.EndOfMessage())
    except TimeoutError:
        raise Refusal(504, "The program on the sandbox's port stopped reading the request") from None
    except OSError:  # A program may answer, and close, before it has read the whole body.
        pass
    await disconnects.disconnection(request)


async def _send_reply(request: Request, port: PortConnection, send: Send) -> None:
    head = await port.receive_head()
    headers = port_headers.for_client(request, head.headers)
    await send({"type": "http.response.start", "status": head.status_code, "headers": headers})
    async for chunk in port.receive_body():
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
    await send({"type": "http.response.body"})
