"""Puts together all that the operator's page shows. Times are ages in seconds, so the browser's clock may be wrong."""

import itertools

from pydantic import BaseModel

from sandyard import __version__
from sandyard.server.activity import SAMPLE_SECONDS, SAMPLES_KEPT, Total
from sandyard.server.e2b.table import SandboxTable
from sandyard.server.operator.key_use import KeyUse, quotas
from sandyard.server.operator.rows import Listing, shown

_MOST_EVENTS, _LONGEST_EVENT = 100, 200


class RecentEvent(BaseModel):
    age: float
    key: str
    sandbox: str
    text: str


class Overview(BaseModel):
    version: str = __version__
    quotas: dict[str, int]
    totals: list[tuple[float, int, float, int]]
    """Each has its age, the number of sandboxes, their cores and their bytes. The last is the present."""
    totals_seconds: float = SAMPLE_SECONDS * SAMPLES_KEPT
    sandboxes: Listing
    keys: list[KeyUse]
    events: list[RecentEvent]
    """The newest comes first."""

    @classmethod
    def of(cls, table: SandboxTable, keys: list[KeyUse], sandboxes: Listing) -> "Overview":
        activity = table.context.activity
        now = Total.of(activity.slots.values())
        totals = [
            (round(now.time - each.time, 1), each.sandboxes, round(each.cpus, 3), each.memory)
            for each in (*activity.totals, now)
        ]
        events = [
            RecentEvent(age=now.time - time, key=key, sandbox=shown(sandbox), text=shown(text, _LONGEST_EVENT))
            for time, key, sandbox, text in itertools.islice(reversed(activity.events), _MOST_EVENTS)
        ]
        return cls(quotas=quotas(table.context.settings), totals=totals, sandboxes=sandboxes, keys=keys, events=events)
