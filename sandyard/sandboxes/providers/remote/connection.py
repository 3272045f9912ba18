"""Opens WebSockets to the server, and sends it requests."""

import asyncio
import functools
import json
import socket
import ssl
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar, cast
from urllib.parse import urlsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException

from sandyard.sandboxes.concurrency import background, socket_stream
from sandyard.sandboxes.errors import ConfigError, PermanentError, ProviderError, SandyardError, printable
from sandyard.sandboxes.providers.remote import protocol
from sandyard.sandboxes.providers.remote.options import KEY_VARIABLE, RemoteOptions
from sandyard.sandboxes.settings.host_patterns import as_address
from sandyard.sandboxes.settings.sources import read_variable

R = TypeVar("R", bound=protocol.Reply)

_OPEN_SECONDS = 30.0
_REPLY_SECONDS = 120.0
_PING_SECONDS = 10.0
_CLOSE_SECONDS = 2.0
_MAX_MESSAGE = 4 << 20
_MAX_TEXT = 10_000
_ERRORS = {"config": ConfigError, "temporary": ProviderError, "permanent": PermanentError}


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        """Follow no redirect, which could take the key to another machine."""
        return exc


class Connection:
    """One WebSocket. Its methods raise `ConnectionError` when it has closed."""

    def __init__(self, websocket: ClientConnection) -> None:
        self._websocket = websocket
        self.fileno = websocket.transport.get_extra_info("socket").fileno
        socket_stream.close_in_forks(cast(socket.socket, self))

    async def read(self) -> bytes:
        try:
            return await self._websocket.recv(decode=False)
        except WebSocketException as error:
            raise ConnectionError(str(error)) from None

    async def write(self, data: bytes | str) -> None:
        try:
            await self._websocket.send(data)
        except WebSocketException as error:
            raise ConnectionError(str(error)) from None

    async def answers(self) -> bool:
        with suppress(WebSocketException, OSError):
            async with asyncio.timeout(_PING_SECONDS):
                await (await self._websocket.ping())
                return True
        return False

    async def leave(self) -> None:
        """Close the WebSocket, and tell the server not to wait for another."""
        try:
            with suppress(OSError):
                async with asyncio.timeout(_CLOSE_SECONDS):
                    await self._websocket.close(protocol.LEAVING)
        finally:
            self.abort()

    def abort(self) -> None:
        self._websocket.transport.abort()


class Server:
    """The address of a server, and the key for it."""

    def __init__(self, url: str, key: str, tls: ssl.SSLContext | None, is_loopback: bool) -> None:
        self.url, self._key, self._tls, self._is_loopback = url, key, tls, is_loopback

    @classmethod
    def of(cls, options: RemoteOptions) -> Self:
        """Check the options, and read the key and the certificates. This blocks."""
        if not options.url:
            raise ConfigError("providers.remote.url: set it to the address that `sandyard serve` prints")
        key = (options.api_key.get_secret_value() if options.api_key else read_variable(KEY_VARIABLE)).strip()
        if not (key and key.isascii() and key.isprintable()):
            raise ConfigError(
                f"The remote provider needs a key. Set {KEY_VARIABLE}, or providers.remote.api_key, to one that the "
                "server's operator has made with `sandyard keys create`"
            )
        parts = urlsplit(options.url)
        address = as_address(parts.hostname or "")
        is_loopback = address.is_loopback if address else parts.hostname == "localhost"
        has_tls = parts.scheme in ("https", "wss")
        if not (has_tls or is_loopback or options.allow_insecure):
            raise ConfigError(
                f"providers.remote.url: {options.url} has no TLS, so others on the network could read the key. Use "
                "https, or set providers.remote.allow_insecure = true if you trust the network"
            )
        return cls(options.url, key, _tls(options.ca_file) if has_tls else None, is_loopback)

    async def ask(self, request: protocol.Request, reply: type[R]) -> R:
        connection, answer = await self.open(request, reply)
        await connection.leave()
        return answer

    async def open(
        self, request: protocol.Request, reply: type[R], seconds: float | None = _REPLY_SECONDS
    ) -> tuple[Connection, R]:
        """Send a request on a new connection, and return the connection and the reply."""
        connection = await self._connect()
        try:
            try:
                async with asyncio.timeout(seconds):
                    await connection.write(protocol.encode(request))
                    text = await connection.read()
            except OSError as error:
                raise ProviderError(f"The server at {self.url} did not reply: {_describe(error)}") from None
            return connection, self._parse(text, reply)
        except BaseException:
            if isinstance(request, protocol.Resume):
                connection.abort()
            else:
                await asyncio.shield(background.start_task(connection.leave()))
            raise

    async def _connect(self) -> Connection:
        try:
            return Connection(
                await _Connect(
                    f"{'wss' if self._tls else 'ws'}://{self.url.partition('://')[2]}{protocol.PATH}",
                    additional_headers={"Authorization": f"Bearer {self._key}"},
                    ssl=self._tls,
                    proxy=None if self._is_loopback else True,
                    compression=None,
                    open_timeout=_OPEN_SECONDS,
                    ping_interval=_PING_SECONDS,
                    ping_timeout=_PING_SECONDS,
                    close_timeout=_CLOSE_SECONDS,
                    max_size=_MAX_MESSAGE,
                    max_queue=4,
                )
            )
        except InvalidStatus as error:
            raise self._refusal(error.response.status_code, bytes(error.response.body)) from None
        except ssl.SSLCertVerificationError as error:
            raise PermanentError(
                f"The certificate of {self.url} is not trusted: {error.verify_message}. If a private authority issued "
                "it, set providers.remote.ca_file"
            ) from None
        except (OSError, WebSocketException, ValueError, ImportError) as error:
            raise ProviderError(
                f"Cannot reach the server at {self.url}: {_describe(error)}. Check providers.remote.url, and that "
                "`sandyard serve` is running there"
            ) from None

    def _refusal(self, status: int, body: bytes) -> SandyardError:
        if status == 401:
            return PermanentError(
                f"The server at {self.url} does not accept this key. Check {KEY_VARIABLE} and providers.remote.api_key"
            )
        if status != 429 and status < 500:
            return PermanentError(
                f"{self.url} answered with HTTP {status}. Check that it is the address of `sandyard serve`, and that "
                "any proxy in front of that passes WebSockets on"
            )
        reason = ""
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            reason = f" {printable(json.loads(body)['message'][:_MAX_TEXT])}"
        return ProviderError(f"The server at {self.url} answered with HTTP {status}.{reason}")

    def _parse(self, text: bytes, reply: type[R]) -> R:
        try:
            envelope = protocol.Envelope.decode(text)
            if envelope.version != protocol.VERSION:
                raise PermanentError(
                    f"The server at {self.url} runs Sandyard {envelope.release}, with version {envelope.version} of "
                    f"the remote protocol. This is Sandyard {protocol.release()}, with version {protocol.VERSION}. "
                    f"Upgrade {'this machine' if envelope.version > protocol.VERSION else 'the server'}"
                )
            if "error" not in envelope.body:
                return reply.model_validate(envelope.body)
            failure = protocol.Failure.model_validate(envelope.body)
        except ValueError:
            raise PermanentError(f"The server at {self.url} sent a reply that is not valid") from None
        raise _ERRORS[failure.error]("\n".join(map(printable, failure.message[:_MAX_TEXT].split("\n"))))


def _describe(error: Exception) -> str:
    return printable(str(error)[:500]) or "it took too long"


def _tls(ca_file: Path | None) -> ssl.SSLContext:
    try:
        return _context(ca_file, ca_file.stat().st_mtime_ns if ca_file else 0)
    except OSError as error:
        raise ConfigError(f"providers.remote.ca_file: {ca_file} must hold certificates, as PEM: {error}") from None


@functools.lru_cache(maxsize=8)
def _context(ca_file: Path | None, modified: int) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=ca_file)
