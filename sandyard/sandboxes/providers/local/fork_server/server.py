"""Keeps this process's templates: starts one for the second sandbox of a kind, and stops those that are not used."""

import asyncio
import logging
import os
import time

from sandyard.sandboxes.concurrency import background, exit_hooks
from sandyard.sandboxes.errors import ProviderError
from sandyard.sandboxes.providers.base import Plan
from sandyard.sandboxes.providers.local import bubblewrap, cgroups
from sandyard.sandboxes.providers.local.fork_server.instance import ForkInstance
from sandyard.sandboxes.providers.local.fork_server.kinds import Kind
from sandyard.sandboxes.providers.local.fork_server.template import Template

IDLE_SECONDS = 60.0
MOST_IDLE = 4
RETRY_SECONDS = 60.0  # after a failure, which may have been temporary

_MOST_REMEMBERED = 256

_log = logging.getLogger(__name__)


class _Server:
    """The template of one kind, with a count of the sandboxes that need it. They would end if it did."""

    def __init__(self, kind: Kind, plan: Plan, hierarchy: cgroups.Hierarchy) -> None:
        self.kind, self.users, self._has_forked = kind, 0, False
        self.template = background.start_task(self._start(plan, hierarchy))
        self._idle_timer: asyncio.TimerHandle | None = None

    async def _start(self, plan: Plan, hierarchy: cgroups.Hierarchy) -> Template | None:
        for kind in dict.fromkeys([self.kind, self.kind.without_preload()]):
            try:
                template = await Template.start(kind, plan, hierarchy)
            except (ProviderError, OSError) as error:
                _log.info("A template with preload = %s did not start: %s", list(kind.preload), error)
            else:
                template.process.gone.add_done_callback(lambda _: self._forget())
                return template
        _remember(self.kind, wait=RETRY_SECONDS)
        self._forget()
        return None

    async def fork(self, plan: Plan) -> ForkInstance | None:
        self.users += 1
        if self._idle_timer:
            self._idle_timer.cancel()
        template = None
        try:
            template = await asyncio.shield(self.template)
        finally:
            if not template:
                self._release()
        try:
            instance = await template.fork(plan, on_gone=self._release) if template else None
        except (ProviderError, OSError) as error:
            _log.info("A sandbox could not be forked: %s", error)
            # A template that has worked is out of date, as after `ldconfig` replaces a file, so start another at once.
            _remember(self.kind, wait=0 if self._has_forked else RETRY_SECONDS)
            self._forget()
            if not self.users:
                self._stop_soon()
            return None
        self._has_forked = True
        return instance

    async def stop(self) -> None:
        self._forget()
        if not self.template.done():
            self.template.cancel()
            await asyncio.wait([self.template])
        if not self.template.cancelled() and (template := self.template.result()):
            await template.process.destroy()

    def _release(self) -> None:
        self.users -= 1
        if not self.users and _servers.get(self.kind) is not self:
            self._stop_soon()
        elif not self.users:
            self._idle_timer = background.loop().call_later(IDLE_SECONDS, self._stop_soon)
            _servers[self.kind] = _servers.pop(self.kind)
            for server in [server for server in _servers.values() if not server.users][:-MOST_IDLE]:
                server._stop_soon()

    def _stop_soon(self) -> None:
        self._forget()
        background.start_task(self.stop())

    def _forget(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        if _servers.get(self.kind) is self:
            del _servers[self.kind]


_servers: dict[Kind, _Server] = {}  # The one that has been idle for longest comes first.
_seen: dict[Kind, float] = {}  # for each kind that has been started, the time from which to fork it


async def fork(plan: Plan, bwrap: bubblewrap.Bubblewrap, hierarchy: cgroups.Hierarchy) -> ForkInstance | None:
    """Fork a sandbox. Return `None` if it is the first of its kind, or cannot be forked and must start by itself."""
    try:
        kind = await background.in_thread(lambda: Kind.of(plan, bwrap, hierarchy))
    except OSError:
        return None
    if kind not in _seen and kind not in _servers:
        _remember(kind, wait=0)
        return None
    if time.monotonic() < _seen.get(kind, 0):
        return None
    if kind not in _servers:
        _servers[kind] = _Server(kind, plan, hierarchy)
    return await _servers[kind].fork(plan)


async def stop_idle() -> None:
    """Stop the templates that have no sandboxes, and wait until they are gone."""
    await asyncio.gather(*(server.stop() for server in list(_servers.values()) if not server.users))


def _remember(kind: Kind, wait: float) -> None:
    _seen[kind] = time.monotonic() + wait
    if len(_seen) > _MOST_REMEMBERED:
        del _seen[next(iter(_seen))]


def _stop_at_exit() -> None:
    if _servers:
        background.run(stop_idle())


exit_hooks.register(_stop_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_servers.clear)
