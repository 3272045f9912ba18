"""Keeps track of the clients' sandboxes, for the quotas, the operator's page and the metrics."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sandyard.sandboxes import internal
from sandyard.sandboxes.errors import SandyardError
from sandyard.sandboxes.sandbox import Sandbox
from sandyard.sandboxes.settings.server import ServerSettings
from sandyard.server.errors import Refusal

SAMPLE_SECONDS = 5.0
SAMPLES_KEPT = 180
_EVENTS_KEPT = 200

Kind = Literal["e2b", "remote", "run_code", "mcp", "build"]


class Sample(NamedTuple):
    time: float
    cpus: float  # how many cores were in use, on average, since the sample before
    memory: int


class Total(NamedTuple):
    """How many sandboxes were running at one time, and what they used together."""

    time: float
    sandboxes: int
    cpus: float
    memory: int

    @classmethod
    def of(cls, slots: Collection["Slot"]) -> "Total":
        latest = [slot.samples[-1] for slot in slots if slot.samples]
        return cls(time.time(), len(slots), sum(each.cpus for each in latest), sum(each.memory for each in latest))


class Event(NamedTuple):
    time: float
    key: str
    sandbox: str
    text: str


@dataclass(eq=False)
class Slot:
    """One sandbox's place in its key's quota, from before its start until it is gone."""

    id: str
    key: str
    kind: Kind
    template: str
    end: Callable[[], Awaitable[object]] | None = None
    """Ends it for the operator and records that event, if destroying `box` is not enough."""
    box: Sandbox | None = None
    started: float = field(default_factory=time.time)
    samples: deque[Sample] = field(default_factory=lambda: deque(maxlen=SAMPLES_KEPT))
    _cpu_time: float | None = 0  # at the last sample; unknown if an earlier server started the sandbox


class Activity:
    """The sandboxes that are running, the recent events, and each key's totals since the server started."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self.slots: dict[str, Slot] = {}
        self.events: deque[Event] = deque(maxlen=_EVENTS_KEPT)
        self.totals: deque[Total] = deque(maxlen=SAMPLES_KEPT)
        self.starts: Counter[tuple[str, Kind]] = Counter()
        self.requests: Counter[str] = Counter()
        self.refusals: Counter[str] = Counter()
        self.requests_in_progress: Counter[str] = Counter()
        self.cpu_time: dict[str, float] = {}
        self._running: Counter[str] = Counter()

    def take(self, slot: Slot, *, is_new: bool = True) -> Slot:
        """Count a sandbox until `release` is called. Refuse a new one if its key or the server has too many."""
        if is_new and self._running[slot.key] >= self._settings.sandboxes_per_key:
            raise self._too_many(slot.key, f"This key has {self._settings.sandboxes_per_key} sandboxes running")
        if is_new and len(self.slots) >= self._settings.max_sandboxes:
            raise self._too_many(slot.key, f"This server has {self._settings.max_sandboxes} sandboxes running")
        if not is_new:
            slot._cpu_time = None
        self.slots[slot.id] = slot
        self._running[slot.key] += 1
        self.starts[slot.key, slot.kind] += is_new
        return slot

    def release(self, slot: Slot) -> None:
        if self.slots.get(slot.id) is slot:
            del self.slots[slot.id]
            self._running[slot.key] -= 1

    @contextmanager
    def holding(self, slot: Slot) -> Iterator[Slot]:
        self.take(slot)
        try:
            yield slot
        finally:
            self.release(slot)

    @contextmanager
    def request(self, key: str) -> Iterator[None]:
        """Count a request until the block ends. Refuse it if its key has too many in progress."""
        if self.requests_in_progress[key] >= self._settings.requests_per_key:
            raise self._too_many(key, f"This key has {self._settings.requests_per_key} requests in progress")
        self.requests[key] += 1
        self.requests_in_progress[key] += 1
        try:
            yield
        finally:
            self.requests_in_progress[key] -= 1

    def record(self, key: str, sandbox: str, text: str) -> None:
        self.events.append(Event(time.time(), key, sandbox, text))

    async def sample(self, slot: Slot) -> None:
        """Add the present use of CPU and memory to the slot's samples, if its sandbox answers."""
        with suppress(SandyardError, OSError):
            if not slot.box:
                return
            usage, now = await internal.usage_without_disk(slot.box), time.time()
            since = slot.samples[-1].time if slot.samples else slot.started
            used = 0 if slot._cpu_time is None else max(usage.cpu_time - slot._cpu_time, 0)
            slot.samples.append(Sample(now, used / max(now - since, 0.1), usage.memory))
            slot._cpu_time = usage.cpu_time
            self.cpu_time[slot.key] = self.cpu_time.get(slot.key, 0) + used

    async def keep_sampling(self) -> None:
        """Sample every sandbox at intervals. One that is slow to answer delays no other."""
        asking: dict[Slot, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                await asyncio.sleep(SAMPLE_SECONDS)
                self.totals.append(Total.of(self.slots.values()))
                asking = {slot: task for slot, task in asking.items() if not task.done()}
                asking |= {
                    each: tasks.create_task(self.sample(each)) for each in self.slots.values() if each not in asking
                }

    def _too_many(self, key: str, message: str) -> Refusal:
        self.refusals[key] += 1
        return Refusal(429, f"{message}, which is its limit. Try again when one has ended")
