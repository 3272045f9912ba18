"""Passes a WebSocket on to a port of a sandbox, message by message."""

import asyncio
from contextlib import suppress

import h11
from starlette.responses import Response
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketState
from websockets.frames import DATA_OPCODES, EXTERNAL_CLOSE_CODES, CloseCode, Frame, Opcode
from websockets.protocol import Protocol, Side, State

from sandyard.server.e2b import port_headers
from sandyard.server.e2b.port_connection import PortConnection, until_one_ends
from sandyard.server.e2b.port_headers import RawHeaders

_UPGRADE = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
_MAX_REFUSAL = 64 << 10
_PARSED_AT_ONCE = 16 << 10
_CLOSE_SECONDS = 5.0  # how long the sandbox has to finish the closing handshake


class WebSocketRelay:
    """Relays one WebSocket. A message from the sandbox can have at most `max_size` bytes."""

    def __init__(self, client: WebSocket, port: PortConnection, max_size: int) -> None:
        self._client, self._port = client, port
        self._protocol = Protocol(Side.CLIENT, state=State.CONNECTING, max_size=max_size)
        self._message, self._is_text = bytearray(), False

    async def run(self, headers: RawHeaders) -> None:
        await self._client.receive()
        await until_one_ends(self._to_sandbox(), self._to_client(headers))

    async def _open(self, headers: RawHeaders) -> bool:
        """Pass the handshake on, and return whether the sandbox accepted it. If not, pass its refusal on."""
        await self._port.send_head(self._client, [each for each in headers if each[0] != b"content-length"] + _UPGRADE)
        await self._port.send(h11.EndOfMessage())
        head = await self._port.receive_head()
        found = [each for each in port_headers.for_client(self._client, head.headers) if _is_printable(each[1])]
        kept = [each for each in found if not each[0].startswith((b"sec-websocket-", b"content-length"))]
        if head.status_code == 101:
            self._protocol.state = State.OPEN
            await self._client.accept(dict(found).get(b"sec-websocket-protocol", b"").decode() or None, kept)
            return True
        body = b""
        async for chunk in self._port.receive_body():
            if len(body := body + chunk) >= _MAX_REFUSAL:
                break
        refusal = Response(body[:_MAX_REFUSAL], head.status_code)
        refusal.raw_headers += kept
        await self._client.send_denial_response(refusal)
        return False

    async def _to_sandbox(self) -> None:
        """Pass the client's messages on until it closes, which it may do while the sandbox has yet to answer."""
        while (message := await self._client.receive())["type"] == "websocket.receive":
            if self._protocol.state is State.OPEN:
                if message.get("text") is None:
                    self._protocol.send_binary(message["bytes"])
                else:
                    self._protocol.send_text(message["text"].encode())
                await self._flush()
        if self._protocol.state is State.OPEN:
            self._protocol.send_close(_sendable(message["code"], CloseCode.GOING_AWAY), message.get("reason") or "")
            await self._flush()
        if self._protocol.state is not State.CONNECTING:
            await asyncio.sleep(_CLOSE_SECONDS)

    async def _to_client(self, headers: RawHeaders) -> None:
        """Pass the sandbox's messages on until it closes, and then close the client's connection in the same way."""
        if not await self._open(headers):
            return
        protocol, data = self._protocol, self._port.http.trailing_data[0]
        with suppress(UnicodeDecodeError, WebSocketDisconnect):
            while protocol.state is State.OPEN and (data := data or await self._port.stream.receive()):
                protocol.receive_data(data[:_PARSED_AT_ONCE])
                data = data[_PARSED_AT_ONCE:]
                for frame in protocol.events_received():
                    if isinstance(frame, Frame) and frame.opcode in DATA_OPCODES:
                        await self._pass_on(frame)
                await self._flush()
                await asyncio.sleep(0)
        close = protocol.close_rcvd or protocol.close_sent
        code, reason = (close.code, close.reason) if close else (CloseCode.INTERNAL_ERROR, "")
        with suppress(WebSocketDisconnect):
            if self._client.client_state is self._client.application_state is WebSocketState.CONNECTED:
                await self._client.close(_sendable(code, CloseCode.INTERNAL_ERROR), reason)
        while await self._port.stream.receive():  # Cutting the connection now could drop the last frame that was sent.
            pass

    async def _pass_on(self, frame: Frame) -> None:
        if frame.opcode is not Opcode.CONT:
            self._is_text = frame.opcode is Opcode.TEXT
        self._message += frame.data
        if frame.fin:
            message, self._message = bytes(self._message), bytearray()
            await (self._client.send_text(message.decode()) if self._is_text else self._client.send_bytes(message))

    async def _flush(self) -> None:
        if data := b"".join(self._protocol.data_to_send()):
            with suppress(ConnectionError):  # What the sandbox sent before it closed must still be read.
                await self._port.write(data)


def _sendable(code: int, fallback: int) -> int:
    """Return a close code that may be sent. Some codes only describe how a connection ended."""
    if code == CloseCode.NO_STATUS_RCVD:
        return CloseCode.NORMAL_CLOSURE
    return code if code in EXTERNAL_CLOSE_CODES or 3000 <= code < 5000 else fallback


def _is_printable(value: bytes) -> bool:
    return value.isascii() and value.decode().isprintable()
