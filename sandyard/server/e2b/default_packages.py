"""Builds the packages of the default interpreter template, without making a client wait too long for them."""

import asyncio
import time

from sandyard.sandboxes import internal
from sandyard.sandboxes.errors import SandyardError
from sandyard.sandboxes.sandbox import Sandbox
from sandyard.sandboxes.settings.config import Config
from sandyard.server.context import Context, log
from sandyard.server.policy import INTERPRETER

WAIT_SECONDS = 40.0  # E2B's SDKs give up on a request after 60.
RECHECK_SECONDS = 600.0

_DATA = ["numpy", "pandas", "pillow"]
_BASIC = ["matplotlib", *_DATA]
# Programs that were written for E2B use arguments that matplotlib 3.11 removed, such as `labels` of `boxplot`.
_WITH_CHARTS = ["matplotlib<3.11", *_DATA, "e2b-charts"]


class DefaultPackages:
    """Finds out which packages can be had, by starting a temporary sandbox with them. That also puts them in the cache.

    The answer is checked again at intervals, because an index can come back and a cache entry can be deleted.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._found: list[str] = []
        self._build: asyncio.Task[None] | None = None
        self._wait_until = self._valid_until = 0.0

    async def available(self, config: Config) -> list[str]:
        """Return the packages with which a sandbox can start now. A build that takes too long goes on meanwhile."""
        if not self._build or (self._build.done() and time.monotonic() >= self._valid_until):
            self._build = self._context.start_task(self._find(config.model_copy(update={"setup": (), "labels": {}})))
            has_failed_before = self._valid_until and not self._found
            self._wait_until = time.monotonic() + (0 if has_failed_before else WAIT_SECONDS)
        if not self._build.done():
            await asyncio.wait([self._build], timeout=max(0, self._wait_until - time.monotonic()))
        if not self._build.done():
            log.warning("A sandbox of the template %s starts without its packages, which are not ready", INTERPRETER)
            return []
        return self._found

    async def _find(self, config: Config) -> None:
        failure = None
        # What was found before is in the cache, so it is tried first and needs no index.
        for packages in (_BASIC, []) if self._found == _BASIC else (_WITH_CHARTS, _BASIC, []):
            try:
                box = await Sandbox.astart(internal.with_inline_packages(config, packages))
            except SandyardError as error:
                failure = error
                continue
            await box.aclose()
            self._found, self._valid_until = packages, time.monotonic() + RECHECK_SECONDS
            if failure:
                missing = "e2b-charts" if packages else "its packages"
                log.warning("The template %s runs without %s. %s", INTERPRETER, missing, failure)
            return
        self._found = []  # No sandbox starts at all. The client's own start reports why.
