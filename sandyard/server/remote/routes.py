"""The WebSocket route that the `remote` provider uses. `providers/remote/protocol.py` describes its messages."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from fastapi import APIRouter, FastAPI, WebSocket, WebSocketDisconnect
from pydantic import ValidationError

from sandyard.sandboxes.errors import ConfigError, PermanentError
from sandyard.sandboxes.providers.remote import protocol
from sandyard.server import errors, policy
from sandyard.server.bodies import check_json
from sandyard.server.context import Context
from sandyard.server.dependencies import AnyKey
from sandyard.server.remote.client import Client
from sandyard.server.remote.table import RemoteTable

_REQUEST_SECONDS = 30.0
_MAX_REQUEST = 1 << 20
_DESTROYED = protocol.Failure(error="permanent", message="The sandbox was destroyed before it had started")


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    context: Context = app.state.context
    policy.require_own_provider(context.config)
    table = app.state.remote_table = RemoteTable(context)
    await table.recover()
    context.start_task(table.keep_checking_keys())
    try:
        yield
    finally:
        await table.close()


router = APIRouter(tags=["The remote provider"], lifespan=_lifespan)


@router.websocket(protocol.PATH)
async def remote(websocket: WebSocket, key: AnyKey) -> None:
    """Answer one request, and then carry the link that it opened, if any."""
    # Starlette and uvicorn raise `RuntimeError` for a write to a WebSocket that has closed.
    with suppress(WebSocketDisconnect, TimeoutError, RuntimeError):
        await websocket.accept()
        async with asyncio.timeout(_REQUEST_SECONDS):
            message = await websocket.receive()
        if message["type"] != "websocket.receive":
            return
        answering = asyncio.create_task(_answer(websocket.app.state.remote_table, key.name, message.get("text") or ""))
        # A client sends nothing more before the reply, so the next event means that it has gone.
        listening = asyncio.create_task(websocket.receive())
        try:
            await asyncio.wait([answering, listening], return_when=asyncio.FIRST_COMPLETED)
        finally:
            has_gone = not listening.cancel()
            if answering.cancel():
                await asyncio.wait([answering])
        if has_gone:
            return
        client, reply = (None, _DESTROYED) if answering.cancelled() else answering.result()
        await websocket.send_text(protocol.encode(reply))
        if client:
            await client.carry(websocket)
        await websocket.close()


async def _answer(table: RemoteTable, key: str, text: str) -> tuple[Client | None, protocol.Reply]:
    try:
        return await table.answer(key, await asyncio.to_thread(_parse, text))
    except errors.EXPECTED as error:
        return None, _failure(error)


def _parse(text: str) -> protocol.AnyRequest:
    if len(text) > _MAX_REQUEST:
        raise ConfigError(f"The settings are over this server's limit of {_MAX_REQUEST >> 20} MiB")
    check_json(text.encode())
    try:
        envelope = protocol.Envelope.decode(text)
    except ValueError:
        raise PermanentError("The request is not one of the remote provider's") from None
    versions = f"The server runs Sandyard {protocol.release()}, and the client {envelope.release}"
    if envelope.version != protocol.VERSION:
        raise PermanentError(f"{versions}. Their remote protocols differ, so upgrade the older one")
    try:
        return protocol.ANY_REQUEST.validate_python(envelope.body)
    except ValidationError as error:
        raise ConfigError(f"The server does not accept {errors.as_refusal(error).detail}. {versions}") from None


def _failure(error: Exception) -> protocol.Failure:
    refusal = errors.as_refusal(error)
    if refusal.status_code in (400, 404, 413) and not isinstance(error, OSError):
        return protocol.Failure(error="config", message=refusal.detail)
    is_permanent = isinstance(error, PermanentError) or refusal.status_code == 410
    return protocol.Failure(error="permanent" if is_permanent else "temporary", message=refusal.detail)
