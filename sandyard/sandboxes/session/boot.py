"""Creates an instance with a provider, sends it the guest, and wraps the two in a `Session`."""

import asyncio
import dataclasses
import functools
import time
import warnings
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, cast

from sandyard.sandboxes.channel import bootstrap
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import (
    ConfigError,
    ProviderError,
    SandboxLostError,
    SandyardError,
    SandyardWarning,
)
from sandyard.sandboxes.mounts import checks, set_id
from sandyard.sandboxes.providers.base import ClientFolders, Enforcement, Instance, Plan, Provider
from sandyard.sandboxes.providers.cpu_count import cpu_count, most_cores
from sandyard.sandboxes.providers.enforcement import require_enforceable
from sandyard.sandboxes.session.session import Session
from sandyard.sandboxes.settings.config import Config

if TYPE_CHECKING:
    from sandyard.sandboxes.network.secrets import SecretInjector
    from sandyard.sandboxes.shared.protocol import GuestSettings

BOOT_SECONDS = 60

_swept: set[str] = set()


async def load_secrets(config: Config, authority: str | None = None) -> "SecretInjector | None":
    """Read the values of the secrets, if there are any, and import the proxy if the session will need it.

    Raises `ConfigError` for a secret that cannot be used.
    """
    if config._allowed_hosts():
        await background.load("sandyard.sandboxes.network.proxy_acceptor")
        await background.load("sandyard.sandboxes.network.proxy_events")

    def load() -> "SecretInjector":
        from sandyard.sandboxes.network.secrets import SecretInjector

        return SecretInjector(config, authority)

    return await background.in_thread(load) if config.secrets else None


@asynccontextmanager
async def closed_on_failure(session: Session) -> AsyncIterator[None]:
    """Close the session if the block fails. Losing the sandbox in the block is reported as a failed start."""
    try:
        yield
    except BaseException as error:
        with suppress(SandyardError):
            await session.close("it did not start")
        if isinstance(error, SandboxLostError):
            raise ProviderError(f"The sandbox did not start. {error}") from None
        raise


async def boot(
    provider: Provider,
    plan: Plan,
    name: str | None,
    key: str | None,
    injector: "SecretInjector | None",
    extra_ttl: float,
) -> Session:
    enforcement = await provider.enforcement()
    messages = require_enforceable(plan.config, provider, enforcement)
    if plan.config._allowed_hosts():
        from sandyard.sandboxes.network.proxy_acceptor import localhost_warnings

        messages += localhost_warnings(plan.config)
    for warning in messages:
        # Showing a warning blocks, because it reads a source file and writes to stderr.
        await background.in_thread(functools.partial(_warn, warning))
    if provider.name not in _swept:
        _swept.add(provider.name)
        with suppress(SandyardError):
            await provider.sweep()
    if name and not provider.supports_named:
        raise ConfigError(f"name: the {provider.name} provider does not support named sandboxes")
    # The ttl starts only now, since loading an SDK and sweeping can take seconds.
    asked = time.time()
    plan = dataclasses.replace(
        plan,
        expires=plan.config.ttl and asked + plan.config.ttl + extra_ttl,
        _synced_folders=tuple(checks.folders_to_make(plan.mounts)),
        _copied_folders=tuple(checks.folders_of_copies(plan._copies, plan.config)),
        # The provider must make room for a client's folders as it does for copies.
        _copies=(*plan._copies, *(plan._client_folders.all if plan._client_folders else ())),
        _key=key,
        _secrets=injector.by_name if injector else {},
    )
    latest_end = provider.latest_end(plan)
    instance = await provider.create(plan)
    if plan._client_folders and plan._client_folders.mount_room:
        enforcement = {**enforcement, "disk": "watched"}  # The engine's limit includes the room for the mounts.
    try:
        if plan.mounts and not instance.binds_mounts:
            await background.load("sandyard.sandboxes.mounts.sync.mirror")
        scan = await set_id.find(plan.mounts if instance.binds_mounts else {})
        if not instance._is_behind_server:
            settings = _guest_settings(plan, enforcement, instance, key, injector)
            settings["has_set_gid_folders"] = scan.has_set_gid_folders
            with suppress(OSError):  # If the guest is gone, the first call to it reports the reason.
                async with asyncio.timeout(BOOT_SECONDS):
                    await instance.send((bootstrap.message if instance._has_guest_code else bootstrap.bundle)(settings))
    except BaseException:
        await asyncio.shield(background.start_task(instance.destroy()))
        raise
    config, expires = instance._settings_in_force(plan.config), plan.expires
    if config.ttl and config.ttl != plan.config.ttl:
        expires = asked + config.ttl
    enforcement = instance._enforcement or enforcement
    session = Session(plan.id, provider.name, config, enforcement, instance, name, expires, plan.mounts, injector)
    session.latest_end = latest_end
    serve_proxy(session)
    async with closed_on_failure(session):
        await set_id.refuse_changeable(session, scan.files)
    return session


def serve_proxy(session: Session) -> None:
    """Run the proxy for the session's sandbox until the session ends, if any host is allowed."""
    if not session.config._allowed_hosts():
        return
    from sandyard.sandboxes.network.proxy_acceptor import start_proxy
    from sandyard.sandboxes.network.proxy_events import copy_events

    if session.instance._is_behind_server:
        session.stop_proxy = background.start_task(copy_events(session.channel, session.audit)).cancel
    else:
        session.stop_proxy = start_proxy(session.channel, session.config, session.audit, session.injector).close
    session.when_ended(session.stop_proxy)


def _warn(message: str) -> None:
    warnings.warn(message, SandyardWarning, stacklevel=1)


def _guest_settings(
    plan: Plan, enforcement: Enforcement, instance: Instance, key: str | None, injector: "SecretInjector | None"
) -> "GuestSettings":
    """Return the settings to send to the guest. Those from the provider take precedence."""
    settings: GuestSettings = {
        "workdir": plan.config.workdir,
        "env": plan.config.env | (injector.placeholders if injector else {}),
        "trust": injector.trust if injector else {},
        "limits": plan.config.limits.model_dump(),
        "cpu_count": cpu_count(plan.config.limits),
        "most_cores": most_cores(plan.config.limits),
        "mounts": list(plan.mounts),
        "synced": [] if instance.binds_mounts else list(plan._synced_folders),
        "copied": list(plan._copied_folders),
        "enforce": [limit for limit, how in enforcement.items() if how == "watched"],
        "ttl": plan.expires and plan.expires - time.time(),
        "key": key,
        "user": "",
        "in_memory": [],
        "has_packages": bool(plan._packages),
        **cast("GuestSettings", plan._layer.settings if plan._layer else {}),
        **cast("GuestSettings", instance.guest_settings),
    }
    if not instance._binds_packages:
        settings["limits"]["disk"] += plan._packages_size
    if plan._client_folders:
        _add_client_folders(settings, plan._client_folders, plan.config)
    if plan.config.user == "root":
        settings["profile"] = "root"
    elif plan.config.user:
        settings["chosen_user"] = plan.config.user
    if plan.config._user_name:
        settings["user_name"] = plan.config._user_name
    if plan.config._allowed_hosts():
        from sandyard.sandboxes.network.proxy_acceptor import bypassed_hosts, host_servers

        settings["no_proxy"], settings["host_servers"] = bypassed_hosts(plan.config), host_servers(plan.config)
    return settings


def _add_client_folders(settings: "GuestSettings", folders: ClientFolders, config: Config) -> None:
    settings["mounts"] = sorted({*settings["mounts"], *folders.mounts})
    settings["synced"] = sorted({*settings["synced"], *folders.synced, *folders.mounts})
    settings["copied"] = sorted({*settings["copied"], *folders.copied})
    settings["has_packages"] |= folders.has_packages
    if folders.mounts:  # These mounts use the server's disk, so they need a limit too.
        disk = min(settings["limits"]["disk"], config.limits.disk - folders.mount_room)
        counted = {"counted_mounts": list(folders.mounts), "mount_room": folders.mount_room}
        settings["limits"] = {**settings["limits"], "disk": disk, **counted}
    if folders.mount_room:
        settings["enforce"] = sorted({*settings["enforce"], "disk"})
