"""The sandbox of one conversation thread: found again by later processes, and replaced, with a notice, when lost."""

import asyncio
import re
import time
from pathlib import Path

from sandyard.sandboxes import named, portal, state
from sandyard.sandboxes.config import Config, Mount
from sandyard.sandboxes.launch import retried
from sandyard.sandboxes.mounts import THREAD_PLACEHOLDER
from sandyard.sandboxes.session import Session

_PLAIN_ID = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}")
_REMEMBERED_SECONDS = 90 * 86400

# A sandbox serves a thread only under the settings that decide what it holds and what it can reach.
_IDENTITY = {"provider", "image", "mounts", "network", "env", "setup", "workdir"}


class _Whereabouts(state.Stored):
    """`threads/DIGEST.json`: the sandboxes that a thread's model believes it has. It outlasts their records."""

    sandboxes: dict[str, str]  # id by name
    expires: float


class ThreadSandbox:
    """Lives on the background loop. Nothing starts until `session` is called."""

    def __init__(self, thread_id: str, template: Config) -> None:
        self.config = template.merge(mounts={point: _for_thread(m, thread_id) for point, m in template.mounts.items()})
        identity = template.model_dump(mode="json", include=_IDENTITY, exclude_defaults=True)
        self.name = f"thread-{state.digest(thread_id, identity)}"
        self.current: Session | None = None
        self._memory_key = state.digest(thread_id, identity.get("mounts"))
        self._is_news = False
        self._opening = asyncio.Lock()

    async def session(self) -> Session:
        async with self._opening:
            if not (self.current and await self.current.is_healthy()):
                session = await retried(lambda: named.attach_or_create(self.name, self.config))
                self.current, known = session, _Whereabouts.load(self._path())
                self._is_news = known is not None and known.sandboxes.get(self.name) != session.id
                if known is None:
                    await self._remember(session)
            self.current.touch()
            return self.current

    async def take_notice(self) -> str | None:
        """What the model must be told before it goes on, once. A notice that nobody took waits for a later process."""
        if not (self._is_news and self.current):
            return None
        self._is_news = False
        await self._remember(self.current)
        kept = f" Files under {', '.join(self.config.mounts)} are intact." if self.config.mounts else ""
        return (
            "The previous sandbox was lost (it expired, was removed or had its settings changed); this is a new one. "
            f"Its files, installed packages and background processes were lost with it.{kept} Recreate what you need."
        )

    async def _remember(self, session: Session) -> None:
        async with state.locked("thread", self._memory_key):
            known = _Whereabouts.load(self._path())
            sandboxes = {**(known.sandboxes if known else {}), self.name: session.id}
            now = _Whereabouts(sandboxes=sandboxes, expires=(session.expires or time.time()) + _REMEMBERED_SECONDS)
            await portal.in_thread(lambda: now.save(self._path()))

    def _path(self) -> Path:
        return state.folder("threads") / f"{self._memory_key}.json"


def folder_name(thread_id: str) -> str:
    """A plain id as it is. Any other gets one harmless name of its own, which no plain id can have."""
    return thread_id if _PLAIN_ID.fullmatch(thread_id) else f"id.{state.digest(thread_id)}"


def forget_old(now: float) -> None:
    folder = state.folder("threads")
    for key, known in _Whereabouts.load_all(folder):
        if known.expires < now:
            (folder / f"{key}.json").unlink(missing_ok=True)


def _for_thread(mount: Mount, thread_id: str) -> Mount:
    return Mount(str(mount.source).replace(THREAD_PLACEHOLDER, folder_name(thread_id)), mount.read_only)
