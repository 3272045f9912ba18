"""Keeps the link to one sandbox on a server, and makes a new connection for it when one is cut."""

import asyncio
import math
import time
from typing import TYPE_CHECKING

from sandyard.sandboxes.channel import bootstrap
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import PermanentError, ProviderError, SandyardError
from sandyard.sandboxes.providers.base import Instance
from sandyard.sandboxes.providers.remote import protocol
from sandyard.sandboxes.providers.remote.link import Link
from sandyard.sandboxes.settings.config import Config, Limits

if TYPE_CHECKING:
    from sandyard.sandboxes.providers.remote.connection import Connection, Server

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_ATTEMPT_SECONDS = 10.0


class RemoteInstance(Instance):
    binds_mounts = False
    _is_behind_server = True

    facts: protocol.Connected

    def __init__(self, server: "Server", id: str, reconnect_timeout: float) -> None:
        self._server, self._id, self._reconnect_timeout = server, id, reconnect_timeout
        self._link = Link()
        self._connection: Connection | None = None
        self._keeping: asyncio.Task[None] | None = None
        self._is_settled = asyncio.Event()  # set while there is a connection, and once the link has ended
        self._resumed = -math.inf
        self._greeting = b""

    async def connect(self, request: protocol.Start | protocol.Attach) -> None:
        # A start has no time limit, because the server may have to fetch an image and run the operator's setup.
        self._connection, self.facts = await self._server.open(request, protocol.Connected, seconds=None)
        self.root_size, self._image_config = self.facts.root_size, self.facts.image_config
        self._enforcement = {str(limit): how for limit, how in self.facts.enforcement.items()}
        self._keeping = background.start_task(self._keep_connected())

    async def send(self, data: bytes) -> None:
        if self._keeping:
            await self._link.send(data)
            return
        # The first bytes to a named sandbox are its key, which the server checks in place of the guest.
        key, seconds = data.decode(errors="replace"), self._reconnect_timeout
        try:
            await self.connect(protocol.Attach(action="attach", id=self._id, key=key, reconnect_timeout=seconds))
            self._greeting = bootstrap.READY
        except SandyardError as error:
            self.note_stderr(str(error).encode())
            self._link.end()

    async def receive(self) -> bytes:
        greeting, self._greeting = self._greeting, b""
        return greeting or await self._link.receive()

    async def destroy(self) -> None:
        try:
            if self._link.stream.closing_message is None:
                await self._server.ask(protocol.Destroy(action="destroy", id=self._id), protocol.Reply)
        finally:
            await self.disconnect()

    async def disconnect(self) -> None:
        self._link.end()
        if self._keeping:
            self._keeping.cancel()
            await asyncio.wait([self._keeping])
        connection, self._connection = self._connection, None
        if connection:
            await connection.leave()

    def _name_of_image(self, config: Config) -> str | None:
        return self.facts.image

    def _settings_in_force(self, config: Config) -> Config:
        facts, asked = self.facts, config.limits
        limits = dict(facts.limits) | {name: getattr(asked, name) for name in asked.model_fields_set}
        if asked.timeout != Limits().timeout:  # Sandyard's own temporary sandboxes have other defaults.
            limits["timeout"] = asked.timeout
        limits["timeout"] = min(limits["timeout"], facts.max_timeout or math.inf)
        limits["output"] = min(limits["output"], asked.output)  # It bounds this process's memory.
        chosen = {"user": facts.user, "workdir": facts.workdir, "ttl": facts.ttl}
        changes = {key: value for key, value in chosen.items() if value != getattr(config, key)}
        return config.model_copy(update={**changes, "limits": Limits.model_construct(asked.model_fields_set, **limits)})

    async def _was_cut_since(self, moment: float) -> bool:
        if (connection := self._connection) and self._resumed < moment and not await connection.answers():
            if connection is self._connection:
                self._is_settled.clear()
            connection.abort()
        if not self._link.has_ended:
            await self._is_settled.wait()
        return self._link.has_ended or self._resumed >= moment

    async def _keep_connected(self) -> None:
        try:
            while self._connection:
                self._is_settled.set()
                try:
                    await self._link.carry(self._connection.read, self._connection.write)
                    self.note_stderr(self._link.stream.closing_message or b"")
                    return
                except ConnectionError:
                    self._is_settled.clear()
                    self._connection.abort()
                    self._connection = None
                self._connection = await self._resume()
                self._resumed = time.monotonic()
        except SandyardError as error:
            self.note_stderr(f"its connection was cut, and could not be made again. {error}".encode())
        finally:
            self._link.end()
            self._is_settled.set()

    async def _resume(self) -> "Connection":
        deadline, pause = time.monotonic() + self._reconnect_timeout, _FIRST_PAUSE
        request = protocol.Resume(action="resume", link=self.facts.link)
        while True:
            try:
                async with asyncio.timeout(_ATTEMPT_SECONDS):
                    return (await self._server.open(request, protocol.Reply))[0]
            except TimeoutError:
                failure = ProviderError(f"The server at {self._server.url} does not answer")
            except PermanentError:
                raise
            except ProviderError as error:
                failure = error
            if time.monotonic() >= deadline:
                raise failure
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
