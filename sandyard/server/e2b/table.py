"""Holds all of the server's E2B sandboxes and templates."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from sandyard.sandboxes.state import store
from sandyard.server import policy
from sandyard.server.context import Context
from sandyard.server.e2b import saved_files
from sandyard.server.e2b.records import SandboxRecord, TemplateRecord, new_id
from sandyard.server.e2b.sandbox import E2BSandbox
from sandyard.server.e2b.starting import Starter
from sandyard.server.e2b.templates import TemplateStore
from sandyard.server.errors import Refusal

_MAX_RECORD = 256 << 10


class SandboxTable:
    """The running and paused sandboxes of all keys, by id."""

    def __init__(self, context: Context) -> None:
        self.context, self.templates = context, TemplateStore(context)
        self.sandboxes: dict[str, E2BSandbox] = {}
        self.starter = Starter(context)
        self._being_stored: Counter[str] = Counter()

    async def recover(self) -> None:
        """Find the sandboxes that an earlier server left."""
        found = await asyncio.to_thread(lambda: list(SandboxRecord.load_all(store.folder(SandboxRecord.FOLDER))))
        await asyncio.to_thread(_delete_unrecorded_files)
        await asyncio.gather(*(self._add(record).recover() for _, record in found))

    async def disconnect(self) -> None:
        await asyncio.gather(*(each.disconnect() for each in self.sandboxes.values()), return_exceptions=True)

    def of(self, owner: str) -> list[E2BSandbox]:
        return [each for each in self.sandboxes.values() if each.record.owner == owner]

    def require(self, owner: str, id: str) -> E2BSandbox:
        """Return one of a key's sandboxes. Another key's is reported as missing."""
        if (found := self.sandboxes.get(id)) and found.record.owner == owner:
            return found
        raise Refusal(404, f"Sandbox {id:.80} not found")

    async def create(self, seconds: float, fields: dict[str, Any]) -> E2BSandbox:
        """Start a sandbox whose record has `fields`, and a new id and new tokens."""
        now, seconds = time.time(), policy.checked_ttl(self.context.config, seconds)
        tokens = {"access_token": secrets.token_hex(32), "traffic_token": secrets.token_hex(32)}
        record = SandboxRecord.model_validate(fields | tokens | {"id": new_id(), "created": now, "ends": now + seconds})
        if len(record.to_bytes()) > _MAX_RECORD:
            raise Refusal(413, f"A sandbox's metadata, variables and network can take {_MAX_RECORD >> 10} KiB together")
        if record.auto_pause:
            self._require_room_to_store(record.owner)
        sandbox = self._add(record)
        await sandbox.create(seconds)
        return sandbox

    @contextmanager
    def storing(self, owner: str) -> Iterator[None]:
        """Count a snapshot while it is being taken. Refuse it if its key already keeps as many as it may."""
        self._require_room_to_store(owner)
        self._being_stored[owner] += 1
        try:
            yield
        finally:
            self._being_stored[owner] -= 1

    def stored(self, owner: str) -> int:
        """Return how much of its `snapshots_per_key` a key is using."""
        kept = sum(each.record.is_paused or each.record.auto_pause for each in self.of(owner))
        return kept + len(self.templates.of(owner)) + self._being_stored[owner]

    def _require_room_to_store(self, owner: str) -> None:
        if self.stored(owner) >= self.context.settings.snapshots_per_key:
            raise Refusal(
                429,
                f"This key has {self.context.settings.snapshots_per_key} snapshots, templates and sandboxes that are "
                "paused or will be, which is its limit. Delete one",
            )

    def _add(self, record: SandboxRecord) -> E2BSandbox:
        sandbox = E2BSandbox(self.context, self.starter, record, on_gone=lambda id: self.sandboxes.pop(id, None))
        self.sandboxes[record.id] = sandbox
        return sandbox


def _delete_unrecorded_files() -> None:
    """Delete the snapshots that a killed server had taken but not recorded, or was about to delete."""
    with suppress(store.StateError):  # A record that cannot be read may be the one that names a snapshot.
        records = [
            *map(SandboxRecord.load, store.folder(SandboxRecord.FOLDER).glob("*.json")),
            *map(TemplateRecord.load, store.folder(TemplateRecord.FOLDER).glob("*.json")),
        ]
        saved_files.delete_all_but({record.environment.snapshot for record in records if record})
