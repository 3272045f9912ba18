"""Chooses the settings and the timeouts of a request, within the operator's."""

import asyncio
import posixpath

from sandyard.sandboxes.batch.commands import program_path
from sandyard.sandboxes.batch.task_sandboxes import with_spare_python
from sandyard.sandboxes.settings.config import Config
from sandyard.server import policy
from sandyard.server.errors import Refusal
from sandyard.server.run_code.messages import RunCodeRequest

_TEMPLATE = "run_code"
_MOST_CACHED = 256


class SettingsCache:
    """Builds the settings for each kind of request once, since a trainer sends thousands that are alike."""

    def __init__(self, config: Config) -> None:
        self.template = _TEMPLATE if _TEMPLATE in config.server.templates else policy.BASE
        self._config = config
        self._cached: dict[tuple[str, int, bool], Config] = {}

    async def get(self, owner: str, megabytes: int, *, is_python: bool) -> Config:
        kind = (owner, max(megabytes, 0) << 20, is_python)
        if not (config := self._cached.get(kind)):
            config = self._cached[kind] = await asyncio.to_thread(self._build, *kind)
            if len(self._cached) > _MOST_CACHED:
                del self._cached[next(iter(self._cached))]
        return config

    def _build(self, owner: str, memory: int, is_python: bool) -> Config:
        config = policy.for_template(self._config, self.template, owner)
        if memory not in (0, config.limits.memory):
            config = policy.with_limits(config, {"memory": memory})
        if folder := posixpath.dirname(program_path(config)):  # The working folder is in a shared mount.
            config = config.merge(workdir=folder)
        return with_spare_python(config) if is_python else config


def timeout(config: Config, wanted: RunCodeRequest, name: str) -> float:
    """Return one of a request's timeouts. If it is above the operator's, refuse it, or lower it if it is a default."""
    seconds: float = getattr(wanted, name)
    most = min(policy.time_ceiling(config, "timeout"), config.server.max_ttl)
    if seconds > most and name in wanted.model_fields_set:
        raise Refusal(400, f"{name}: this server allows at most {most:g} seconds")
    return min(seconds, most)
