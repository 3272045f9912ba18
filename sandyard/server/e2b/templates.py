"""Stores the templates that clients have made, and finds the template that a client names."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated

from pydantic import Field

from sandyard.sandboxes.state import store
from sandyard.server import policy
from sandyard.server.context import Context
from sandyard.server.e2b.records import Environment, TemplateRecord
from sandyard.server.e2b.saved_files import delete_files
from sandyard.server.errors import Refusal

DEFAULT_TAG = "default"
MOST_TAGS = 100

_TAG = r"[A-Za-z0-9_.-]{1,128}"
Tag = Annotated[str, Field(pattern=f"^{_TAG}$")]
TemplateName = Annotated[str, Field(pattern=f"^[A-Za-z0-9][A-Za-z0-9_.-]{{0,127}}(:{_TAG})?$")]


def with_tag(name: str) -> str:
    return name.lower() if ":" in name else f"{name.lower()}:{DEFAULT_TAG}"


def tagged(name: str, tags: Iterable[str]) -> tuple[str, ...]:
    """Return `NAME:TAG` for each different tag."""
    return tuple(dict.fromkeys(f"{name}:{tag}".lower() for tag in tags))


def not_found(name: str) -> Refusal:
    return Refusal(404, f"Template {name!r:.80} not found")


def matches(record: TemplateRecord, reference: str) -> bool:
    """Return whether a name or a template's id refers to the record. A tag or a build's id may follow a colon."""
    name, has_tag, tag = reference.lower().partition(":")
    tags = (*record.tags, record.build_id, *([DEFAULT_TAG] if name == record.id else []))
    return name in (record.name, record.template_id) and (not has_tag or tag in tags)


class TemplateStore:
    """The templates of all keys. Each key sees its own, and the operator's."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._records = dict(TemplateRecord.load_all(store.folder(TemplateRecord.FOLDER)))
        self._changing = asyncio.Lock()
        self._starts: Counter[str | None] = Counter()
        self._deleted_in_use: set[str | None] = set()
        self._operators = [
            TemplateRecord(id=name, owner="", created=0, names=(with_tag(name),), environment=Environment(base=name))
            for name in policy.template_names(context.config)
        ]

    def of(self, owner: str) -> list[TemplateRecord]:
        return [record for record in self._records.values() if record.owner == owner]

    def own(self, owner: str, reference: str) -> list[TemplateRecord]:
        """Return the key's records that `reference` refers to, oldest first."""
        return sorted((each for each in self.of(owner) if matches(each, reference)), key=lambda each: each.created)

    def visible(self, owner: str, reference: str) -> list[TemplateRecord]:
        """Do the same as `own`, but return the operator's template if the key has none."""
        return self.own(owner, reference) or [each for each in self._operators if matches(each, reference)]

    def resolve(self, owner: str, reference: str) -> TemplateRecord:
        """Return the record to start from. Without a tag, that is the one with the default tag."""
        if found := self.visible(owner, with_tag(reference)):
            return found[-1]
        if tags := [tag for each in self.own(owner, reference.partition(":")[0]) for tag in each.tags]:
            raise Refusal(404, f"Template {with_tag(reference)!r:.300} not found. Its tags are: {', '.join(tags):.300}")
        raise policy.no_such_template(self._context.config, reference)

    @contextmanager
    def using(self, environment: Environment) -> Iterator[None]:
        """Keep a template's files until the block ends, so that a rebuild does not fail the starts in progress."""
        id = environment.snapshot
        self._starts[id] += 1
        try:
            yield
        finally:
            self._starts -= Counter([id])
            if id in self._deleted_in_use and not self._starts[id]:
                self._deleted_in_use.remove(id)
                self._context.start_task(delete_files(environment))

    async def add(self, record: TemplateRecord) -> None:
        """Store a template, which takes its names from any earlier ones. If that fails, its files are deleted."""
        async with self._changing:
            try:
                await self._save(record)
            except store.StateError:
                await delete_files(record.environment)
                raise
            await self._take_names(record.owner, record.names, but=record.id)

    async def assign_tags(self, owner: str, reference: str, tags: list[str]) -> TemplateRecord:
        async with self._changing:
            record = self.resolve(owner, reference)
            if not (record.owner and record.name):
                raise Refusal(400, "Only a template that this key has made, and that has a name, can be given tags")
            if len(names := tagged(record.name, [*record.tags, *tags])) > MOST_TAGS:
                raise Refusal(400, f"A build can have at most {MOST_TAGS} tags")
            await self._save(record := record.model_copy(update={"names": names}))
            await self._take_names(owner, names, but=record.id)
            return record

    async def remove_tags(self, owner: str, reference: str, tags: list[str]) -> None:
        async with self._changing:
            if not (found := self.own(owner, reference)):
                raise not_found(reference)
            await self._take_names(owner, tagged(found[0].name or "", tags))

    async def delete(self, owner: str, reference: str) -> bool:
        """Delete every record that `reference` refers to, and return whether there was one."""
        async with self._changing:
            for record in (found := self.own(owner, reference)):
                await self._delete(record)
            return bool(found)

    async def _take_names(self, owner: str, names: tuple[str, ...], but: str | None = None) -> None:
        """Take names from the records that have them. A build goes with its last name, but a snapshot keeps its id."""
        for other in self.of(owner):
            kept = tuple(name for name in other.names if name not in names)
            if other.id != but and kept != other.names:
                is_kept = kept or other.sandbox
                await (self._save(other.model_copy(update={"names": kept})) if is_kept else self._delete(other))

    async def _delete(self, record: TemplateRecord) -> None:
        del self._records[record.id]
        await asyncio.to_thread(lambda: record.path.unlink(missing_ok=True))
        if self._starts[record.environment.snapshot]:
            self._deleted_in_use.add(record.environment.snapshot)
        else:
            await delete_files(record.environment)

    async def _save(self, record: TemplateRecord) -> None:
        await asyncio.to_thread(lambda: record.save(record.path))
        self._records[record.id] = record
