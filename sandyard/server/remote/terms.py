"""Turns what a `remote` client asks for into the settings of a sandbox, within the operator's ceiling."""

from sandyard.sandboxes.hosting.hosted import Terms
from sandyard.sandboxes.network.secrets import ClientSecret
from sandyard.sandboxes.providers.base import ClientFolders
from sandyard.sandboxes.providers.remote.protocol import Settings
from sandyard.sandboxes.settings.config import Config
from sandyard.sandboxes.shared.posix_paths import is_within
from sandyard.server import policy
from sandyard.server.errors import Refusal

# The client applies these to each call itself. They must not change how the operator's setup runs.
_PER_CALL_LIMITS = ("timeout", "cpu_time", "output")


def terms_for(server: Config, asked: Settings, owner: str) -> Terms:
    """Return the terms for a sandbox of the key `owner`, or refuse. This blocks."""
    template = config = policy.for_template(server, asked.template or policy.BASE, owner)
    if asked.image:
        config = policy.with_image(config, asked.image)
    if asked.user and asked.user != config.user:
        config = policy.with_root(config).merge(user=asked.user)  # Only root could become any user of the image.
    if asked.workdir and asked.workdir != config.workdir:
        policy.require_outside_system("workdir", asked.workdir)
        config = config.merge(workdir=asked.workdir)
    _check_folders(template, asked)
    wanted = policy.with_limits(config, asked.limits).limits
    limits = wanted.model_dump(include=wanted.model_fields_set.difference(_PER_CALL_LIMITS))
    # The client's packages and mounts do not count against its own disk limit, but they do against the operator's.
    disk = min(wanted.disk + (asked.packages_size or 0), template.limits.disk)
    mount_room = template.limits.disk - disk if asked.mounts else 0
    if "disk" in limits:
        limits["disk"] = disk + mount_room
    return Terms(
        config=_with_network(config.merge(limits=limits), asked),
        operators=template,
        folders=ClientFolders(asked.mounts, asked.synced, asked.copied, asked.packages_size is not None, mount_room),
        env=asked.env,
        max_timeout=policy.time_ceiling(template, "timeout"),
        max_cpu_time=policy.time_ceiling(template, "cpu_time"),
    )


def _check_folders(template: Config, asked: Settings) -> None:
    for folder in (*asked.mounts, *asked.synced, *asked.copied):
        policy.require_outside_system("mounts", folder)
        if any(is_within(folder, point) or is_within(point, folder) for point in template.mounts):
            raise Refusal(400, f"mounts: {folder} overlaps one of this server's own mounts. Choose another path")
    if asked.packages_size is None:
        return
    if template.packages or template.requirements:
        raise Refusal(400, "packages: this template has its own packages. Choose another, or ask the operator for more")
    if asked.packages_size >= template.limits.disk:
        raise Refusal(400, "packages: they are larger than this server's limits.disk. Ask the operator for a template")


def _with_network(config: Config, asked: Settings) -> Config:
    if asked.direct and not config.network.direct:
        raise Refusal(400, "network.direct: this server does not give sandboxes a direct network")
    secrets = {name: ClientSecret.of(each.value, each.hosts) for name, each in asked.secrets.items()}
    policy.require_reachable(config, [host for secret in secrets.values() for host in secret.hosts])
    if not asked.direct:
        config = policy.with_only_hosts(config, asked.allow)
    return config.model_copy(update={"secrets": config.secrets | secrets})
