"""Keeps this process's templates: starts one for the second sandbox of a kind, and stops those that are not used."""

import asyncio
import logging
import os

from sandyard.sandboxes.concurrency import background, exit_hooks
from sandyard.sandboxes.errors import ProviderError
from sandyard.sandboxes.providers.base import Plan
from sandyard.sandboxes.providers.local import bubblewrap, cgroups
from sandyard.sandboxes.providers.local.fork_server.instance import ForkInstance
from sandyard.sandboxes.providers.local.fork_server.kinds import Kind
from sandyard.sandboxes.providers.local.fork_server.template import Template

IDLE_SECONDS = 60.0
MOST_IDLE = 4

_MOST_REMEMBERED = 256

_log = logging.getLogger(__name__)


class _Server:
    """The template of one kind, with a count of the sandboxes that need it. They would end if it did."""

    def __init__(self, kind: Kind, plan: Plan, hierarchy: cgroups.Hierarchy) -> None:
        self.kind, self.users = kind, 0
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
        _remember(self.kind, can_fork=False)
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
            return await template.fork(plan, on_gone=self._release) if template else None
        except ProviderError as error:
            _log.info("A sandbox could not be forked: %s", error)
            if str(error):  # The kernel refused a step. A template that was killed says nothing, and is replaced.
                _remember(self.kind, can_fork=False)
        except OSError as error:
            _log.info("A sandbox could not be forked: %s", error)
        return None

    async def stop(self) -> None:
        self._forget()
        if not self.template.done():
            self.template.cancel()
            await asyncio.wait([self.template])
        if not self.template.cancelled() and (template := self.template.result()):
            await template.process.destroy()

    def _release(self) -> None:
        self.users -= 1
        if not self.users and _servers.get(self.kind) is self:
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
_seen: dict[Kind, bool] = {}  # whether each kind that has been started can be forked, as far as we know


async def fork(plan: Plan, bwrap: bubblewrap.Bubblewrap, hierarchy: cgroups.Hierarchy) -> ForkInstance | None:
    """Fork a sandbox. Return `None` if it is the first of its kind, or cannot be forked and must start by itself."""
    try:
        kind = await background.in_thread(lambda: Kind.of(plan, bwrap, hierarchy))
    except OSError:
        return None
    if kind not in _seen and kind not in _servers:
        _remember(kind, can_fork=True)
        return None
    if not _seen.get(kind, True):
        return None
    if kind not in _servers:
        _servers[kind] = _Server(kind, plan, hierarchy)
    return await _servers[kind].fork(plan)


async def stop_idle() -> None:
    """Stop the templates that have no sandboxes, and wait until they are gone."""
    await asyncio.gather(*(server.stop() for server in list(_servers.values()) if not server.users))


def _remember(kind: Kind, can_fork: bool) -> None:
    _seen[kind] = can_fork
    if len(_seen) > _MOST_REMEMBERED:
        del _seen[next(iter(_seen))]


def _stop_at_exit() -> None:
    if _servers:
        background.run(stop_idle())


exit_hooks.register(_stop_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_servers.clear)
