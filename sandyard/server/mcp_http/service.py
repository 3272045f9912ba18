"""Passes each request to the MCP SDK, with the sandbox that its tool calls are for.

Versions of the protocol from 2026-07-28 on have no sessions, so nothing tells one of a key's clients from another. A
client that asks which versions there are is therefore offered only those with sessions, unless its URL names a sandbox.
"""

import asyncio
from typing import Any

from mcp.server import ServerRequestContext
from mcp.server.streamable_http import MCP_SESSION_ID_HEADER
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.types import UNSUPPORTED_PROTOCOL_VERSION, CallToolResult, JSONRPCRequest
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message

from sandyard.mcp_server.server import build_server
from sandyard.mcp_server.tools import Call, failure
from sandyard.server import disconnects, policy
from sandyard.server.context import Context
from sandyard.server.mcp_http.sandbox import SessionSandbox, idle_seconds
from sandyard.server.mcp_http.sessions import Sessions

_DEFAULT_NAME = "default"


class Service:
    """The MCP sessions of all keys. Creating it blocks."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._sessions: dict[str, Sessions] = {}
        ending = f"this session ends, or you make no call for {idle_seconds(context.settings):g} s"
        self._server = build_server(policy.for_template(context.config, policy.BASE, "any"), _carry_out, ending)
        self._sessionless = StreamableHTTPSessionManager(
            self._server, json_response=True, stateless=True, max_request_body_size=context.settings.max_body
        )

    async def start(self) -> None:
        is_running = asyncio.Event()

        async def run() -> None:
            async with self._sessionless.run():
                is_running.set()
                await asyncio.Future()

        self._context.start_task(run())
        await is_running.wait()

    async def answer(self, request: Request, owner: str, name: str | None) -> Response:
        body = await request.body()  # The SDK would turn the refusal of a large or stalled body into a 500.
        sessions, version = await self._sessions_of(owner), request.headers.get("mcp-protocol-version")
        if version is not None and version not in HANDSHAKE_PROTOCOL_VERSIONS:
            if request.headers.get("mcp-method") == "server/discover" and not name:
                return _offer_sessions(JSONRPCRequest.model_validate_json(body), version)
            return await _reply(
                self._sessionless.handle_request, request, sessions.named(name or _DEFAULT_NAME).sandbox
            )
        id = request.headers.get(MCP_SESSION_ID_HEADER)
        session = sessions.require(id) if id else await sessions.open(self._server)
        is_open = bool(id)
        try:
            sandbox = (sessions.named(name) if name else session).sandbox
            reply = await _reply(session.transport.handle_request, request, sandbox)
            is_open |= reply.status_code == 200
            return reply
        finally:
            if not is_open:
                await session.end()

    async def end_session(self, request: Request, owner: str) -> None:
        await (await self._sessions_of(owner)).require(request.headers.get(MCP_SESSION_ID_HEADER, "")).end()

    async def _sessions_of(self, owner: str) -> Sessions:
        if owner not in self._sessions:
            config = await asyncio.to_thread(policy.for_template, self._context.config, policy.BASE, owner)
            self._sessions.setdefault(owner, Sessions(self._context, config, owner))
        return self._sessions[owner]


async def _reply(handle: ASGIApp, request: Request, sandbox: SessionSandbox) -> Response:
    """Return the SDK's reply to a request whose body has been read. A disconnection stops the request's tool call."""
    unread = [{"type": "http.request", "body": await request.body()}]
    sent: list[Message] = []
    request.state.sandbox, request.state.is_over = sandbox, asyncio.Event()

    async def receive() -> Message:
        return unread.pop() if unread else await request.receive()

    async def send(message: Message) -> None:
        sent.append(message)

    async def run() -> None:
        await handle(request.scope, receive, send)

    try:
        await disconnects.unless(disconnects.disconnection(request), run())
    finally:
        request.state.is_over.set()
    headers = {name.decode(): value.decode() for name, value in sent[0]["headers"]}
    return Response(b"".join(message.get("body", b"") for message in sent), sent[0]["status"], headers)


async def _carry_out(context: ServerRequestContext[Any], call: Call) -> CallToolResult:
    assert context.request
    sandbox: SessionSandbox = context.request.state.sandbox
    try:
        return await disconnects.unless(context.request.state.is_over.wait(), sandbox.carry_out(call))
    except ClientDisconnect:
        return failure("The client disconnected")


def _offer_sessions(message: JSONRPCRequest, version: str) -> Response:
    error = {
        "code": UNSUPPORTED_PROTOCOL_VERSION,
        "message": "Use a version that has sessions, or add ?sandbox=NAME to the URL",
        "data": {"supported": list(HANDSHAKE_PROTOCOL_VERSIONS), "requested": version},
    }
    return JSONResponse({"jsonrpc": "2.0", "id": message.id, "error": error}, 400)
