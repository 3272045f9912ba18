"""Serves the MCP server over streamable HTTP."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response

from sandyard.server.context import Context
from sandyard.server.dependencies import AnyKey, ServerContext, require_key
from sandyard.server.errors import Refusal

if TYPE_CHECKING:
    from sandyard.server.mcp_http.service import Service

_JSON = {"content": {"application/json": {"schema": {"type": "object"}}}}
_REPLIES: dict[int | str, dict[str, Any]] = {
    202: {"description": "The message needs no answer."},
    "4XX": {"description": "An error of JSON-RPC, or the server's own.", **_JSON},
}


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.mcp, app.state.mcp_lock = None, asyncio.Lock()
    yield


router = APIRouter(tags=["MCP"], lifespan=_lifespan, dependencies=[Depends(require_key)])


def _build_service(context: Context) -> "Service":
    from sandyard.server.mcp_http.service import Service

    return Service(context)


async def _service(request: Request, context: ServerContext) -> "Service":
    """Return the service. It starts at the first request, because importing the SDK would slow the server's start."""
    state = request.app.state
    async with state.mcp_lock:
        if not state.mcp:
            built = await asyncio.to_thread(_build_service, context)
            await built.start()
            state.mcp = built
    service: Service = state.mcp
    return service


@router.post("/mcp", openapi_extra={"requestBody": {"required": True, **_JSON}}, responses=_REPLIES)
async def send_mcp_message(
    request: Request,
    key: AnyKey,
    context: ServerContext,
    sandbox: Annotated[str | None, Query(pattern=r"^[A-Za-z0-9_.-]{1,64}$")] = None,
) -> Response:
    """Answer one MCP message. A key's clients that give the same `sandbox` share one, in place of their sessions'."""
    return await (await _service(request, context)).answer(request, key.name, sandbox)


@router.delete("/mcp", status_code=204)
async def end_mcp_session(request: Request, key: AnyKey, context: ServerContext) -> None:
    """End the session that `Mcp-Session-Id` names, and destroy its sandbox."""
    await (await _service(request, context)).end_session(request, key.name)


@router.get("/mcp", include_in_schema=False)
async def refuse_mcp_stream() -> None:
    """Tell a client, in the way that the protocol prescribes, that the server sends no messages of its own."""
    raise Refusal(405, "This is an MCP server. It takes POST requests, and offers no stream", {"Allow": "POST, DELETE"})
