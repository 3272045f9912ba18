"""Combines the limits and the network that a Harbor task asks for with the user's configuration."""

import functools
import ipaddress
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from urllib.parse import urlsplit

from sandyard import Config, SandyardWarning

# Harbor has its own timeouts, and parses the whole output of some commands.
_COMMAND_LIMITS = {"timeout": math.inf, "output": 64 << 20}


@functools.cache
def warn_once(message: str) -> None:
    """Give a warning once in this process, and not for each of a job's trials."""
    warnings.warn(message, SandyardWarning, stacklevel=1)


def with_limits(config: Config, wanted: Mapping[str, float]) -> Config:
    """Apply a task's limits, except those that the user has set lower."""
    chosen = config.limits.model_fields_set
    limits = {name: value for name, value in _COMMAND_LIMITS.items() if name not in chosen}
    for name, value in wanted.items():
        if name in chosen and (own := getattr(config.limits, name)) < value:
            warn_once(f"A task asks for more than your limits.{name}, which is {own}, and gets only that much.")
        else:
            limits[name] = value
    return config.merge(limits=limits)


def with_network(config: Config, hosts: Sequence[str] | None) -> Config:
    """Allow only what both the user and the task allow. `hosts` is the task's allowlist, or `None` for any host."""
    if hosts is None:
        if not config.network.direct:
            warn_once(
                "A task asks for a public network, as Harbor's tasks do by default, but gets only the hosts in "
                f"network.allow: {', '.join(config.network.allow) or 'none'}. List those that it needs there, or set "
                "network.direct = true."
            )
        return config
    allow = _common(["*"] if config.network.direct else config.network.allow, hosts)
    # A secret's hosts are reachable too, so they are narrowed in the same way.
    secrets = {
        name: secret.model_copy(update={"hosts": common})
        for name, secret in config.secrets.items()
        if (common := _common(secret.hosts, hosts))
    }
    given = {_split(entry)[0] for entry in (*allow, *(host for secret in secrets.values() for host in secret.hosts))}
    if missing := [host for host in hosts if host not in given]:
        warn_once(f"A task asks for {', '.join(missing)}, but gets only what is also in network.allow.")
    return config.model_copy(update={"secrets": secrets}).merge(network={"allow": allow, "direct": False})


def _common(entries: Iterable[str], hosts: Sequence[str]) -> tuple[str, ...]:
    """Intersect the user's entries with a task's hosts. The ports are the user's, because a task names none."""
    common = []
    for entry in entries:
        pattern, port = _split(entry)
        for host in hosts:
            if _covers(host, pattern):
                common.append(entry)
            elif _covers(pattern, host):
                common.append(f"{host}:{port}" if port else host)
    return tuple(dict.fromkeys(common))


def _split(entry: str) -> tuple[str, int | None]:
    parts = urlsplit(f"//{entry}")
    return parts.hostname or "", parts.port


def _covers(pattern: str, host: str) -> bool:
    """Return whether `pattern` matches all that `host` does.

    No wildcard covers an address, because listing an address allows it even if it is private.
    """
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return pattern == host or (pattern.startswith("*") and host.endswith(pattern[1:]))
    return pattern == host
