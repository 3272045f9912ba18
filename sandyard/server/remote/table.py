"""Holds the sandboxes and the links of all `remote` clients, and answers their requests."""

import asyncio
import dataclasses
from collections import defaultdict

from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.providers.registry import first_available
from sandyard.sandboxes.providers.remote import protocol
from sandyard.server import policy
from sandyard.server.context import Context
from sandyard.server.errors import Refusal
from sandyard.server.remote.client import Client
from sandyard.server.remote.records import RemoteRecord, name_for, seal
from sandyard.server.remote.sandbox import RemoteSandbox
from sandyard.server.remote.terms import terms_for

_KEY_CHECK_SECONDS = 5.0


class RemoteTable:
    """The sandboxes by their names on the server, and the clients by their tokens. A key finds only its own."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._sandboxes: dict[str, RemoteSandbox] = {}
        self._clients: dict[str, Client] = {}
        self._clients_of_key: defaultdict[str, set[Client]] = defaultdict(set)

    async def recover(self) -> None:
        """Find the named sandboxes that an earlier server left."""
        records = await asyncio.to_thread(RemoteRecord.stored)
        await asyncio.gather(*(self._add(record, is_new=False).recover() for record in records))

    async def close(self) -> None:
        await asyncio.gather(*(each.leave() for each in list(self._sandboxes.values())), return_exceptions=True)

    async def keep_checking_keys(self) -> None:
        """Stop serving the clients whose key has been removed. They make no further request that could be refused."""
        while await asyncio.sleep(_KEY_CHECK_SECONDS, True):
            removed = {
                key for key in {each.key for each in self._clients.values()} if not self._context.keys.named(key)
            }
            for client in self._clients.values():
                if client.key in removed:
                    client.finish("the server's operator has removed its key")

    async def answer(self, key: str, request: protocol.AnyRequest) -> tuple[Client | None, protocol.Reply]:
        """Return the client that the request's WebSocket is to carry, if any, and the reply."""
        match request:
            case protocol.Describe():
                return None, await self._describe(key, request.settings)
            case protocol.Start():
                return await self._start(key, request)
            case protocol.Attach():
                if not (sandbox := self._sandboxes.get(name_for(key, request.id))):
                    raise Refusal(404, "The server has no named sandbox with that id and key")
                await sandbox.admit(request.key)
                return await self._connect(sandbox, request.reconnect_timeout)
            case protocol.Resume():
                if not (client := self._clients.get(request.link)) or client.key != key:
                    raise Refusal(410, "The server had stopped waiting for it, or has been restarted")
                return client, protocol.Reply()
            case protocol.List():
                own = [each.entry() for each in self._sandboxes.values() if each.record.key == key]
                return None, protocol.Entries(sandboxes=own)
            case protocol.Destroy():
                if sandbox := self._sandboxes.get(name_for(key, request.id)):
                    await sandbox.destroy()
                return None, protocol.Reply()

    async def _describe(self, key: str, settings: protocol.Settings) -> protocol.Description:
        terms = await asyncio.to_thread(terms_for, self._context.config, settings, key)
        enforcement = await background.arun(first_available(terms.config, lambda provider: provider.enforcement()))
        return protocol.Description.model_validate({"enforcement": dict(enforcement)})

    async def _start(self, key: str, request: protocol.Start) -> tuple[Client, protocol.Connected]:
        server = self._context.config
        terms = await asyncio.to_thread(terms_for, server, request.settings, key)
        ttl: float | None = None
        lifetime: float | None = None
        if request.key:
            ttl = lifetime = min(request.ttl or server.server.max_ttl, server.server.max_ttl)
        elif request.ttl:
            ttl, lifetime = request.ttl, policy.checked_ttl(server, request.ttl) + request.extra_ttl
        terms = dataclasses.replace(terms, config=terms.config.model_copy(update={"ttl": lifetime}))
        record = RemoteRecord(
            id=request.id,
            key=key,
            owner=request.owner,
            template=request.settings.template or policy.BASE,
            ttl=ttl,
            sealed=request.key and await asyncio.to_thread(seal, request.settings, request.key),
        )
        if record.name in self._sandboxes:
            raise Refusal(409, f"This key already has a sandbox with the id {request.id}")
        sandbox = self._add(record, is_new=True)
        try:
            await sandbox.start(terms)
            return await self._connect(sandbox, request.reconnect_timeout)
        except BaseException:
            await sandbox.destroy(None)
            raise

    async def _connect(self, sandbox: RemoteSandbox, grace: float) -> tuple[Client, protocol.Connected]:
        # A client that has been cut off has no request in progress, but the server still holds its output.
        of_key, most = self._clients_of_key[sandbox.record.key], self._context.settings.requests_per_key
        if len(of_key) >= most:
            raise Refusal(429, f"This key has {most} clients that are connected or may reconnect, which is its limit")
        client, reply = await sandbox.connect(grace)
        self._clients[client.token], client.of_same_key = client, of_key
        of_key.add(client)
        self._context.start_task(self._forget_when_gone(client))
        return client, reply

    async def _forget_when_gone(self, client: Client) -> None:
        await client.wait_until_gone()
        del self._clients[client.token]
        self._clients_of_key[client.key].remove(client)

    def _add(self, record: RemoteRecord, *, is_new: bool) -> RemoteSandbox:
        sandbox = RemoteSandbox(self._context, record, lambda: self._sandboxes.pop(record.name, None), is_new=is_new)
        self._sandboxes[record.name] = sandbox
        return sandbox
