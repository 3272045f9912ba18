"""Keeps the folder watchers of one E2B sandbox, and turns their changes into envd's events."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NotRequired

from typing_extensions import TypedDict

from sandyard.sandboxes import internal
from sandyard.sandboxes.session.watches import Change, Watch
from sandyard.sandboxes.settings.values import Text
from sandyard.sandboxes.shared.protocol import WATCH_LIMIT
from sandyard.server.e2b.entries import METADATA_PREFIX, EntryInfo, entry_info
from sandyard.server.e2b.messages import Message
from sandyard.server.e2b.running import Running
from sandyard.server.errors import Refusal

MAX_WATCHERS = 32


class WatchRequest(Message):
    path: Text = ""
    recursive: bool = False
    include_entry: bool = False


class Event(TypedDict):
    name: str
    type: str
    entry: NotRequired[EntryInfo]


class Watchers:
    """The watchers of one sandbox, by id. Their unread events are kept in the sandbox."""

    def __init__(self, running: Running) -> None:
        self._running = running
        self._by_id: dict[str, Watch] = {}

    async def create(self, wanted: WatchRequest, user: str | None) -> str:
        running, prefix = self._running, METADATA_PREFIX if wanted.include_entry else None
        if len(self._by_id) >= MAX_WATCHERS:
            raise Refusal(429, f"This sandbox has {MAX_WATCHERS} watchers, which is its limit. Stop one")
        id, path = secrets.token_hex(8), running.path(wanted.path, user)
        self._by_id[id] = watch = internal.watch(running.box, path, wanted.recursive, running.user(user), prefix)
        try:
            with _refusing_past_limits():
                await watch.start()
        except BaseException:
            await self.remove(id)
            raise
        return id

    def find(self, id: str) -> Watch:
        if id not in self._by_id:
            raise Refusal(404, f"Watcher {id!r:.80} not found")
        return self._by_id[id]

    async def take_events(self, id: str) -> list[Event]:
        with _refusing_past_limits():
            changes = await self.find(id).take()
        return await asyncio.to_thread(lambda: [_event(change) for change in changes])

    async def remove(self, id: str) -> None:
        watch = self.find(id)
        del self._by_id[id]
        await asyncio.shield(watch.close())


def _event(change: Change) -> Event:
    event = Event(name=change.name, type=f"EVENT_TYPE_{change.kind.upper()}")
    if change.details:
        event["entry"] = entry_info(change.details)
    return event


@contextmanager
def _refusing_past_limits() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno != WATCH_LIMIT:
            raise
        raise Refusal(429, str(error.strerror)) from None
