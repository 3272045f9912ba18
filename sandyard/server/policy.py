"""Builds the settings of a client's sandbox from the operator's, which a client can narrow but never exceed."""

import fnmatch
import math
from collections.abc import Iterable, Mapping
from typing import Any

from sandyard.sandboxes.errors import ConfigError
from sandyard.sandboxes.network.addresses import is_public
from sandyard.sandboxes.network.upstream import Upstream
from sandyard.sandboxes.settings.config import Config
from sandyard.sandboxes.settings.host_patterns import HostPattern, Hosts, Target, as_address
from sandyard.sandboxes.settings.provider_names import IMAGE_FILE_PREFIXES, UNPACKS_IMAGES, USES_SERVER
from sandyard.sandboxes.settings.server import ServerTemplate
from sandyard.sandboxes.settings.tables import Limits, Network
from sandyard.sandboxes.settings.units import format_size
from sandyard.sandboxes.shared.posix_paths import is_within
from sandyard.server.errors import Refusal

BASE, INTERPRETER = "base", "code-interpreter-v1"
KEY_LABEL = "server-key"  # Every client's sandbox has this label, whose value is the name of its key.

_TIME_LIMITS = ("timeout", "cpu_time")
_SIZES = ("memory", "disk", "output")
_SYSTEM_FOLDERS = "/bin /dev /etc /lib /lib32 /lib64 /libx32 /nix /opt /proc /run /sbin /sys /usr".split()  # noqa: SIM905


def template_names(config: Config) -> list[str]:
    return list(dict.fromkeys([BASE, INTERPRETER, *config.server.templates]))


def no_such_template(config: Config, name: str) -> Refusal:
    return Refusal(404, f"Template {name!r:.80} not found. This server has: {', '.join(template_names(config))}")


def for_template(config: Config, name: str, owner: str) -> Config:
    """Return the settings of one of the operator's templates, for a sandbox that belongs to the key `owner`."""
    if name not in template_names(config):
        raise no_such_template(config, name)
    template = config.server.templates.get(name, ServerTemplate())
    fields: dict[str, Any] = template.model_dump(exclude_unset=True, exclude_none=True)
    return config.merge(**fields, labels={KEY_LABEL: owner})


def with_limits(config: Config, limits: Mapping[str, Any]) -> Config:
    """Return `config` with a client's limits. Refuse any that is above the operator's."""
    wanted = Limits(**limits)
    for name in wanted.model_fields_set:
        value = getattr(wanted, name)
        most = time_ceiling(config, name) if name in _TIME_LIMITS else getattr(config.limits, name)
        if (math.inf if value is None else value) > most:
            shown = format_size(int(most)) if name in _SIZES else f"{most:g}"
            raise Refusal(400, f"limits.{name}: this server allows at most {shown}")
    return config.merge(limits=wanted) if limits else config


def time_ceiling(config: Config, name: str) -> float:
    """Return the most that a client may give one command. The default timeout is no ceiling, but one that is set is."""
    return (name in config.limits.model_fields_set and getattr(config.limits, name)) or math.inf


def checked_ttl(config: Config, seconds: float) -> float:
    if seconds > config.server.max_ttl:
        raise Refusal(400, f"This server lets a sandbox run for at most {config.server.max_ttl:g} seconds at a time")
    return seconds


def with_only_hosts(config: Config, hosts: Iterable[str]) -> Config:
    """Return `config` with a network that reaches only `hosts`, and without the secrets that are for other hosts."""
    network = Network(allow=tuple(hosts))
    require_reachable(config, network.allow)
    secrets = {name: each for name, each in config.secrets.items() if set(each.hosts) <= set(network.allow)}
    if not (network.allow or config.network.allow or config.network.direct):
        network = config.network  # Setting it would make a provider that cannot enforce it refuse the start.
    return config.model_copy(update={"secrets": secrets} | ({} if network is config.network else {"network": network}))


def require_reachable(config: Config, hosts: Iterable[str]) -> None:
    """Refuse any of a client's host patterns that reaches more than the operator's network does."""
    for host in Network(allow=tuple(hosts)).allow:
        pattern = HostPattern.parse(host)
        if not all(_reaches(config, pattern.host, port) for port in pattern.ports):
            raise Refusal(400, f"network: this server does not let sandboxes reach {host}")


def _reaches(config: Config, host: str, port: int) -> bool:
    allowed = [HostPattern.parse(each) for each in config._allowed_hosts()]
    if Hosts(allowed).lists(host, port):
        return True
    # The proxy trusts an exact entry more than a wildcard: it may be private, or be resolved by the host's own proxy.
    if address := as_address(host):
        is_privileged = not is_public(address)
    else:
        is_local = host.rpartition(".")[2] == "localhost"
        is_privileged = is_local or ("*" not in host and Upstream.for_target(Target(host, port), "https") is not None)
    return not is_privileged and (config.network.direct or any(each.admits(host, port) for each in allowed))


def require_outside_system(setting: str, folder: str) -> None:
    """Refuse a client's folder if the guest's own Python may be in it. The guest gives that folder to the user."""
    is_system = folder == "/" or folder.startswith("/.") or f"/{folder.split('/')[1]}" in _SYSTEM_FOLDERS
    if (is_system and not is_within(folder, "/usr/src")) or is_within(folder, "/var/run"):
        raise Refusal(400, f"{setting}: this server keeps {folder} for the system. Choose a path such as /data")


def require_own_provider(config: Config) -> None:
    """Refuse to serve on the `remote` provider, which could be this same server, and boots no guest itself."""
    if config.provider == USES_SERVER:
        raise ConfigError(
            'provider: a server cannot use "remote", which would pass each sandbox to itself or to another server. '
            "Give `sandyard serve` a provider that runs sandboxes, as with SANDYARD_PROVIDER=local"
        )


def with_root(config: Config) -> Config:
    if config.user != "root" and not config.server.allow_root:
        raise Refusal(400, "This server does not allow root. Its operator can set server.allow_root")
    return config.merge(user="root")


def with_image(config: Config, image: str) -> Config:
    """Return `config` with a client's image in place of the operator's. It must really be the one that runs."""
    is_allowed = any(fnmatch.fnmatchcase(image, pattern) for pattern in config.server.allow_images)
    if image.strip().lower().startswith(IMAGE_FILE_PREFIXES) or not (is_allowed or image == config.image):
        raise Refusal(
            400, f"This server does not allow the image {image!r:.200}. Its operator sets server.allow_images"
        )
    return config.merge(image=image, providers={UNPACKS_IMAGES: {"images": "require"}})
