"""Lists the sandboxes of all keys for the operator's page. Only one page of them is sent, however many there are."""

import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from pydantic import BaseModel

from sandyard.server.activity import Kind, Sample, Slot
from sandyard.server.e2b.records import SandboxRecord
from sandyard.server.e2b.table import SandboxTable

PAGE_SIZE = 50
HISTORY_SECONDS = 300
_MOST_LABELS, _LONGEST_TEXT = 6, 80

State = Literal["starting", "running", "paused"]
Order = Literal["id", "key", "kind", "template", "age", "cpus", "memory"]


def shown(text: str, most: int = _LONGEST_TEXT) -> str:
    """Shorten a client's text, and replace what is not printable, such as the marks that reverse a line's direction."""
    start = text[:most]
    if not start.isprintable():
        start = "".join(each if each.isprintable() else " " if each.isspace() else "\ufffd" for each in start)
    return start + "…" * (len(text) > most)


class Row(BaseModel):
    id: str
    key: str
    kind: Kind
    template: str
    state: State
    age: float
    labels: list[str]
    """The first few entries of an E2B sandbox's metadata."""
    cpus: float | None
    memory: int | None
    history: list[tuple[float, float, int]]
    """Recent samples, each with its age in seconds, its cores and its bytes."""


class _Entry(NamedTuple):
    """The part of a row that searching and sorting need, which is cheap to make for every sandbox."""

    id: str
    key: str
    kind: Kind
    template: str
    state: State
    age: float
    labels: list[str]
    cpus: float | None = None
    memory: int | None = None
    samples: Sequence[Sample] = ()

    def matches(self, words: list[str]) -> bool:
        text = " ".join([self.id, self.key, self.kind, self.template, self.state, *self.labels]).casefold()
        return all(word in text for word in words)

    def as_row(self, now: float) -> Row:
        recent = (each for each in self.samples if now - each.time <= HISTORY_SECONDS)
        history = [(round(now - each.time, 1), round(each.cpus, 3), each.memory) for each in recent]
        return Row(**self._asdict(), history=history)


class Listing(BaseModel):
    """One page of the sandboxes that match a search."""

    rows: list[Row]
    matching: int
    page: int
    page_size: int = PAGE_SIZE
    history_seconds: int = HISTORY_SECONDS

    @classmethod
    def of(cls, table: SandboxTable, search: str, order: Order, descending: bool, page: int) -> "Listing":
        """Paused sandboxes come last in every order. A page past the end gives the last one."""
        now, words = time.time(), search.casefold().split()
        found = [entry for entry in _entries(table, now) if entry.matches(words)]
        found.sort(key=lambda entry: -1 if (value := getattr(entry, order)) is None else value, reverse=descending)
        found.sort(key=lambda entry: entry.state == "paused")
        page = min(page, max(len(found) - 1, 0) // PAGE_SIZE)
        rows = [entry.as_row(now) for entry in found[page * PAGE_SIZE :][:PAGE_SIZE]]
        return cls(rows=rows, matching=len(found), page=page)


def _entries(table: SandboxTable, now: float) -> Iterator[_Entry]:
    records = {id: sandbox.record for id, sandbox in table.sandboxes.items()}
    for slot in table.context.activity.slots.values():
        yield _running(slot, records.pop(slot.id, None), now)
    for each in records.values():
        if each.is_paused:
            template = shown(each.alias or each.template)
            yield _Entry(each.id, each.owner, "e2b", template, "paused", now - each.created, _labels(each))


def _running(slot: Slot, record: SandboxRecord | None, now: float) -> _Entry:
    age, labels = (now - record.created, _labels(record)) if record else (now - slot.started, [])
    state: State = "running" if slot.box else "starting"
    cpus, memory = (slot.samples[-1].cpus, slot.samples[-1].memory) if slot.samples else (None, None)
    return _Entry(slot.id, slot.key, slot.kind, shown(slot.template), state, age, labels, cpus, memory, slot.samples)


def _labels(record: SandboxRecord) -> list[str]:
    first = itertools.islice(record.metadata.items(), _MOST_LABELS)
    return [f"{shown(name)}={shown(value)}" for name, value in first]
