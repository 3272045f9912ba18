"""Stores the templates that clients have made, and finds the template that a client names."""

import asyncio
from typing import NamedTuple

from sandyard.sandboxes.state import store
from sandyard.server import policy
from sandyard.server.context import Context
from sandyard.server.e2b.records import Environment, TemplateRecord
from sandyard.server.e2b.sandbox import delete_files
from sandyard.server.errors import Refusal

DEFAULT_TAG = "default"


class Template(NamedTuple):
    id: str
    alias: str | None
    environment: Environment


def with_tag(name: str) -> str:
    return name.lower() if ":" in name else f"{name.lower()}:{DEFAULT_TAG}"


class TemplateStore:
    """The templates of all keys. Each key sees its own, and the operator's."""

    def __init__(self, context: Context) -> None:
        self._config = context.config
        self._records = dict(TemplateRecord.load_all(store.folder(TemplateRecord.FOLDER)))

    def of(self, owner: str) -> list[TemplateRecord]:
        return [record for record in self._records.values() if record.owner == owner]

    def find(self, owner: str, name: str) -> TemplateRecord | None:
        """Return the key's own template that has this id or name."""
        wanted = with_tag(name)
        return next((each for each in self.of(owner) if wanted in (with_tag(each.id), *each.names)), None)

    def resolve(self, owner: str, name: str) -> Template:
        if record := self.find(owner, name):
            return Template(record.id, record.names[0].partition(":")[0] if record.names else None, record.environment)
        base = name.lower().removesuffix(f":{DEFAULT_TAG}")
        if base not in policy.template_names(self._config):
            raise policy.no_such_template(self._config, name)
        return Template(base, base, Environment(base=base))

    async def add(self, record: TemplateRecord) -> None:
        """Store a template. It takes its names from any earlier ones, which can still be found by their ids."""
        await self._save(record)
        for other in self.of(record.owner):
            if other.id != record.id and not set(other.names).isdisjoint(record.names):
                kept = tuple(name for name in other.names if name not in record.names)
                await self._save(other.model_copy(update={"names": kept}))

    async def delete(self, owner: str, name: str) -> None:
        if not (record := self.find(owner, name)):
            raise Refusal(404, f"Template {name!r:.80} not found")
        del self._records[record.id]
        await asyncio.to_thread(lambda: record.path.unlink(missing_ok=True))
        await delete_files(record.environment)

    async def _save(self, record: TemplateRecord) -> None:
        await asyncio.to_thread(lambda: record.save(record.path))
        self._records[record.id] = record
