"""Adds up what each key is using, for the operator's page and the metrics."""

import asyncio
from collections import Counter, defaultdict

from pydantic import BaseModel

from sandyard.sandboxes.settings.server import ServerSettings
from sandyard.server import keys
from sandyard.server.activity import Slot, Total
from sandyard.server.e2b.table import SandboxTable


class KeyUse(BaseModel):
    """What one key is using now, and its totals since the server started."""

    name: str
    is_admin: bool
    is_removed: bool
    running: int
    paused: int
    stored: int
    cpus: float
    memory: int
    requests_in_progress: int
    starts: int
    requests: int
    refusals: int
    cpu_time: float


def quotas(settings: ServerSettings) -> dict[str, int]:
    names = ("max_sandboxes", "sandboxes_per_key", "snapshots_per_key", "requests_per_key")
    return {name: getattr(settings, name) for name in names}


async def measure(table: SandboxTable) -> list[KeyUse]:
    """Return the use of every key, and of every removed key that still has a sandbox, in order of name."""
    existing = {key.name: key for key in await asyncio.to_thread(keys.listed)}
    activity = table.context.activity
    slots: defaultdict[str, list[Slot]] = defaultdict(list)
    for slot in activity.slots.values():
        slots[slot.key].append(slot)
    paused = Counter(each.record.owner for each in table.sandboxes.values() if each.record.is_paused and not each.slot)
    starts: Counter[str] = Counter()
    for (name, _), count in activity.starts.items():
        starts[name] += count

    def use_of(name: str) -> KeyUse:
        total = Total.of(slots[name])
        return KeyUse(
            name=name,
            is_admin=name in existing and existing[name].is_admin,
            is_removed=name not in existing,
            running=total.sandboxes,
            paused=paused[name],
            stored=table.stored(name),
            cpus=total.cpus,
            memory=total.memory,
            requests_in_progress=activity.requests_in_progress[name],
            starts=starts[name],
            requests=activity.requests[name],
            refusals=activity.refusals[name],
            cpu_time=activity.cpu_time.get(name, 0),
        )

    return [use_of(name) for name in sorted({*existing, *slots, *paused})]
