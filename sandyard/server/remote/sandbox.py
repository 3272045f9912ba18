"""Starts, watches and ends the sandbox of a `remote` client."""

import asyncio
import functools
import time
from collections.abc import Callable
from contextlib import suppress

from sandyard.sandboxes import internal
from sandyard.sandboxes.errors import SandboxLostError, SandyardError
from sandyard.sandboxes.hosting.hosted import Hosted, Terms
from sandyard.sandboxes.providers.remote import protocol
from sandyard.sandboxes.settings.units import finite_or_none
from sandyard.server.activity import Slot
from sandyard.server.context import Context, log
from sandyard.server.errors import Refusal
from sandyard.server.remote.client import Client
from sandyard.server.remote.records import RemoteRecord
from sandyard.server.remote.terms import terms_for

MAX_CLIENTS = 64
_RETRY_SECONDS = 5.0
_EXIT_SECONDS = 0.1  # A provider notices this much later than its stream that a sandbox has exited.


class RemoteSandbox:
    """One sandbox and its clients. It holds a place in its key's quota until `on_gone` is called."""

    def __init__(self, context: Context, record: RemoteRecord, on_gone: Callable[[], object], *, is_new: bool) -> None:
        self.record = record
        self.clients: set[Client] = set()
        self._context, self._on_gone = context, on_gone
        end = functools.partial(self.destroy, "was ended by the server's operator")
        self._slot = context.activity.take(Slot(record.name, record.key, "remote", record.template, end), is_new=is_new)
        self._hosted: Hosted | None = None
        self._lock = asyncio.Lock()  # held while the sandbox is being started or attached to
        self._starting: asyncio.Task[Hosted] | None = None
        self._removal: asyncio.Task[None] | None = None
        self._system = ""

    def entry(self) -> protocol.Entry:
        expires = (self._hosted.expires if self._hosted else None) or time.time() + (self.record.ttl or 0)
        seconds_left = expires - time.time() if self.record.sealed else None
        return protocol.Entry(id=self.record.id, owner=self.record.owner, seconds_left=seconds_left)

    async def start(self, terms: Terms) -> None:
        """Start the sandbox. If that fails or is cancelled, nothing is left."""
        try:
            async with self._lock:
                if self.record.sealed:
                    await asyncio.to_thread(self._save)
                if self._removal:
                    raise SandboxLostError
                self._starting = asyncio.create_task(Hosted.start(terms, self.record.sealed and self.record.name))
                self._adopt(await self._starting)
        except BaseException:
            self._remove_soon(None)
            raise
        self._note("started")

    async def recover(self) -> None:
        """Take over a sandbox that an earlier server left."""
        if not self.record.is_kept:
            self._remove_soon(None)
        elif not await self._reattach():
            self._context.start_task(self._keep_reattaching())

    async def admit(self, key: str) -> None:
        """Check the key of a client that wants to attach. After a restart, it also gives the server the settings."""
        if not (self.record.is_kept and (settings := await asyncio.to_thread(self.record.unseal, key))):
            raise Refusal(404, "The server has no named sandbox with that id and key")
        await self._reattach()
        async with self._lock:
            if self._hosted and not self._hosted.terms:
                await self._hosted.apply(
                    await asyncio.to_thread(terms_for, self._context.config, settings, self.record.key)
                )

    async def connect(self, grace: float) -> tuple[Client, protocol.Connected]:
        """Add a client. When the last one has gone, the sandbox ends, unless it is named and its start was finished."""
        if not (hosted := self._hosted) or not (terms := hosted.terms):
            raise Refusal(503, "The sandbox has ended, or the server cannot reach it")
        self._system = self._system or await hosted.identify_system(terms.config)
        if self._removal or self._hosted is not hosted:
            raise Refusal(503, "The sandbox has ended")
        if len(self.clients) >= MAX_CLIENTS:
            raise Refusal(429, f"The sandbox has {MAX_CLIENTS} connections, which is the limit")
        client = Client(self.record.key, hosted, terms, self._keep if self.record.sealed else None, grace)
        self.clients.add(client)
        self._context.start_task(client.serve()).add_done_callback(lambda _: self._on_client_end(client))
        config = terms.config
        return client, protocol.Connected.model_validate(
            {
                "link": client.token,
                "enforcement": dict(hosted.box.enforcement),
                "system": self._system,
                "image": hosted.box.image,
                "image_config": hosted.box.image_config,
                "user": config.user,
                "workdir": config.workdir,
                "limits": config.limits,
                "max_timeout": finite_or_none(terms.max_timeout),
                "ttl": self.record.ttl,
                "root_size": hosted.root_size,
            }
        )

    async def destroy(self, event: str | None = "was destroyed") -> None:
        await asyncio.shield(self._remove_soon(event))

    async def leave(self) -> None:
        """End the sandbox because the server is stopping, or leave a named one for the next server."""
        hosted = self._hosted
        if self._removal or not self.record.is_kept:
            await self.destroy("ended with the server")
        elif hosted:
            self._hosted = None
            await hosted.box.aclose()

    def _keep(self) -> None:
        self.record = self.record.model_copy(update={"is_kept": True})
        self._save()

    def _save(self) -> None:
        self.record.save(self.record.path)

    def _on_client_end(self, client: Client) -> None:
        self.clients.discard(client)
        if not self.record.is_kept:
            self._remove_soon("ended with its client")

    def _adopt(self, hosted: Hosted) -> None:
        self._hosted, self._slot.box = hosted, hosted.box
        self._context.start_task(self._watch(hosted))

    async def _watch(self, hosted: Hosted) -> None:
        await internal.wait_until_ended(hosted.box)
        reason = await hosted.reason_for_end()
        if self._removal or self._hosted is not hosted:
            return
        if not self.record.is_kept:
            self._remove_soon(f"ended: {reason}", reason)
            return
        self._hosted = self._slot.box = None
        clients = list(self.clients)
        await asyncio.sleep(_EXIT_SECONDS)
        is_settled = await self._reattach(reason)
        for client in () if self._removal else clients:
            client.finish(reason)
        if not is_settled:
            await self._keep_reattaching()

    async def _keep_reattaching(self) -> None:
        while await asyncio.sleep(_RETRY_SECONDS, True) and not await self._reattach():
            pass

    async def _reattach(self, reason: str | None = None) -> bool:
        """Attach to the named sandbox, or remove it if it is gone. Return `False` if it cannot be reached now."""
        async with self._lock:
            try:
                if not (self._hosted or self._removal):
                    self._adopt(await Hosted.find(self.record.name, self._context.config))
            except SandboxLostError:
                self._remove_soon("was found gone", reason)
            except SandyardError:
                return False
        return True

    def _remove_soon(self, event: str | None, reason: str | None = None) -> asyncio.Task[None]:
        self._removal = self._removal or self._context.start_task(self._remove(event, reason))
        return self._removal

    async def _remove(self, event: str | None, reason: str | None = None) -> None:
        if self._starting:
            self._starting.cancel()
        async with self._lock:
            try:
                if self._hosted:
                    await self._hosted.box.aclose()
                if self.record.sealed:
                    await internal.destroy(self.record.name, self._context.config)
            except SandyardError as error:
                log.warning("Sandbox %s could not be destroyed: %s", self.record.name, error)
            if self.record.sealed:
                with suppress(OSError):
                    await asyncio.to_thread(lambda: self.record.path.unlink())
        self._context.activity.release(self._slot)
        self._on_gone()
        for client in list(self.clients):
            client.finish(reason or f"it {event or 'was destroyed'}")
        if event:
            self._note(event)

    def _note(self, text: str) -> None:
        self._context.activity.record(self.record.key, self.record.name, text)
