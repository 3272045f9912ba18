"""Defines the objects that the parts of one running server share."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

from sandyard.sandboxes.settings.config import Config
from sandyard.server.activity import Activity
from sandyard.server.keys import KeyRing

T = TypeVar("T")

log = logging.getLogger("sandyard.server")


class Context:
    """The operator's settings, the keys, the running sandboxes and the background tasks of one server."""

    def __init__(self, config: Config, domain: str) -> None:
        self.config, self.settings, self.domain = config, config.server, domain
        self.keys, self.activity = KeyRing(), Activity(config.server)
        self._tasks: set[asyncio.Task[Any]] = set()

    def start_task(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task that outlives its request. It is cancelled when the server stops, and a failure is logged."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    async def close(self) -> None:
        while tasks := [task for task in self._tasks if task.cancel()]:
            await asyncio.wait(tasks)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("A background task failed", exc_info=error)
