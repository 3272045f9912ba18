"""Starts a sandbox: picks the provider, boots the guest, checks the mounts, and applies the setup or a snapshot."""

import asyncio
import dataclasses
import functools
import random
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from pydantic import TypeAdapter

from sandyard.sandboxes.cache.entries import copies_among
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.environments import cache_cleanup, layers, setup, snapshots
from sandyard.sandboxes.errors import (
    ConfigError,
    MountNotVisibleError,
    PermanentError,
    ProviderError,
)
from sandyard.sandboxes.lifecycle import unnamed
from sandyard.sandboxes.mounts import checks, git_folders
from sandyard.sandboxes.providers.base import ClientFolders, Plan, Provider
from sandyard.sandboxes.providers.enforcement import require_supported
from sandyard.sandboxes.providers.owner import Owner
from sandyard.sandboxes.providers.registry import first_available, provider_class
from sandyard.sandboxes.session import mount_verification, users
from sandyard.sandboxes.session.boot import BOOT_SECONDS, boot, closed_on_failure, load_secrets
from sandyard.sandboxes.session.session import Session
from sandyard.sandboxes.settings.config import Config

if TYPE_CHECKING:
    from sandyard.sandboxes.session.copied_mounts import Copies

T = TypeVar("T")

_START_ATTEMPTS = 3
_RETRY_SECONDS = 0.2


async def launch(
    config: Config,
    snapshot: snapshots.Snapshot | None = None,
    name: str | None = None,
    key: str | None = None,
    *,
    extra_ttl: float = 0,
    client_folders: ClientFolders | None = None,
) -> Session:
    """Start a sandbox, and return its session. On failure or cancellation, the sandbox is removed.

    If `key` is given, other processes can attach by presenting it. `extra_ttl` is added to the configured `ttl`, for a
    sandbox that waits in a pool before it is used.
    """

    start = functools.partial(_start, config, snapshot, name, key, extra_ttl, client_folders)
    # A bad layer or cached setup is not used again, but it may have written files, so a new sandbox is needed.
    with suppress(layers.UnusableLayerError, setup.UnusableCacheError):
        return await start()
    with suppress(setup.UnusableCacheError):
        return await start()
    return await start()


async def _start(
    config: Config,
    snapshot: snapshots.Snapshot | None,
    name: str | None,
    key: str | None,
    extra_ttl: float,
    client_folders: ClientFolders | None,
) -> Session:
    started = time.monotonic()
    if snapshot:
        config = await background.in_thread(functools.partial(_config_of_fork, snapshot, config))
    injector = await load_secrets(config)
    plan = await background.in_thread(lambda: _plan(config, is_named=bool(name)))
    if client_folders:
        plan = dataclasses.replace(plan, _client_folders=client_folders)
    inherited = await background.in_thread(lambda: snapshots.cache_entries_of(snapshot)) if snapshot else ()
    copy_ids = copies_among(inherited)
    if copies := await _plan_copies(config, copy_ids):
        plan = dataclasses.replace(plan, _copies=copies.points)

    async def boot_with_mounts(provider: Provider, plan: Plan) -> Session:
        session = await boot(provider, plan, name, key, injector, extra_ttl)
        async with closed_on_failure(session):
            if not name:  # This runs while the guest boots, so the start does not take longer.
                await unnamed.publish(session)
            await users.confirm(session)
            if session.instance.binds_mounts:
                await mount_verification.verify(session, plan.mounts)
            else:
                await session.sync.fill()
            if plan._packages and not session.instance._binds_packages:
                from sandyard.sandboxes.environments.packages.provide import send_in

                await send_in(session, plan._packages)
        return session

    layered: layers.Layered | None = None

    async def boot_on_any_layer(provider: Provider, plan: Plan) -> Session:
        nonlocal layered
        layered = await _start_on_layer(provider, plan, snapshot, functools.partial(boot_with_mounts, provider))
        return layered.session if layered else await boot_with_mounts(provider, plan)

    async def attempt(provider: Provider) -> Session:
        require_supported(config, provider)
        for id in inherited:  # A fork names its image by digest, which does not say what entry keeps that image.
            if id not in copy_ids:
                await plan._cache.find(id)
        full = await _with_packages(provider, plan, inherited)
        try:
            return await boot_on_any_layer(provider, full)
        except MountNotVisibleError:
            if not provider.can_copy_mounts:
                raise
            return await boot_on_any_layer(provider, dataclasses.replace(full, id=_new_id(), copy_mounts=True))

    try:
        session = await first_available(config, attempt)
    except BaseException:
        plan._cache.release()
        raise
    session.cache_entries = plan._cache.ids
    session.when_ended(plan._cache.release)
    async with closed_on_failure(session):
        if plan._cache.has_built:
            await cache_cleanup.trim(config)
        is_chosen = "workdir" in config.model_fields_set
        if is_chosen and not await session.channel.call("can_work", {}, TypeAdapter(bool), reply_timeout=BOOT_SECONDS):
            raise ConfigError(f"workdir: {config.workdir} cannot be made or entered. Choose one such as /workspace")
        session.audit.record(
            "start",
            image=config.image if session.image else None,
            mounts=" ".join(plan.mounts),
            snapshot=snapshot.id if snapshot else None,
            expires=session.expires,
            **({"user": config.user} if config.user else {}),
            duration=time.monotonic() - started,
        )
        if copies:
            await copies.hold(session)
        skip = copies.new_points if copies else ()
        if layered:
            await layered.restore_rest(skip)
        elif snapshot:
            await snapshots.restore(session, snapshot, skip)
        else:
            await setup.apply(session, copies.send if copies else None)
        if snapshot and copies:
            await copies.send(session)
    return session


async def _start_on_layer(
    provider: Provider, plan: Plan, snapshot: snapshots.Snapshot | None, boot_plan: Callable[[Plan], Awaitable[Session]]
) -> layers.Layered | None:
    """Start the sandbox on the layer of its snapshot or its cached setup, if it has one that is worth a layer."""
    config = plan.config
    would_pay = functools.partial(layers.would_pay, config=config)
    # Whether a cached setup suits the files of a copied mount is known only once the sandbox has started.
    is_candidate = would_pay(snapshot) if snapshot else config.setup and config.cache_setup and not plan._copies
    if not is_candidate or not (basis := await provider._layer_basis(plan)):
        return None
    source = snapshot or await background.in_thread(
        lambda: setup.find_cached(config, provider.name, basis["base"], plan._cache.ids, would_pay)
    )
    return await layers.start(provider, plan, source, basis, boot_plan) if source else None


async def _with_packages(provider: Provider, plan: Plan, inherited: tuple[str, ...]) -> Plan:
    kept = next((id for id in inherited if id.startswith("packages-")), None)
    if not (kept or plan.config.packages or plan.config.requirements or plan.config._inline_packages):
        return plan
    await background.load("sandyard.sandboxes.environments.packages.provide")
    from sandyard.sandboxes.environments.packages.provide import with_packages

    return await with_packages(provider, plan, kept)


async def _plan_copies(config: Config, inherited: list[str]) -> "Copies | None":
    if not inherited and not config._copied_mounts():
        return None
    await background.load("sandyard.sandboxes.session.copied_mounts")
    from sandyard.sandboxes.session.copied_mounts import Copies

    return await Copies.plan(config, inherited)


def _config_of_fork(snapshot: snapshots.Snapshot, config: Config) -> Config:
    fork = snapshots.config_for(snapshot, config).merge(dockerfile=None, system_packages=())
    snapshots.warn_of_missing_mounts(snapshot, config)
    return fork.merge(**provider_class(snapshot.provider)._fork_settings(snapshot.image, config))


def _plan(config: Config, *, is_named: bool) -> Plan:
    mounts = checks.prepare(config)
    git_folders.warn_if_missing(config)
    # In a bind mount, root could leave set-id files, and files that do not belong to the host's user.
    copy_mounts = config.user == "root" and any(not mount.read_only for mount in mounts.values())
    return Plan(_new_id(), Owner.current(), config, mounts, is_named=is_named, copy_mounts=copy_mounts)


def _new_id() -> str:
    return secrets.token_hex(8)


def is_retryable(error: BaseException) -> bool:
    """Return whether a failed start is worth retrying.

    That is so for a provider's error, unless the provider has already retried or a setup command has run.
    """
    return isinstance(error, ProviderError) and not isinstance(error, PermanentError)


async def retried(start: Callable[[], Awaitable[T]]) -> T:
    """Call `start`, and retry a few times with exponential backoff if it fails with a temporary error.

    This runs for every task of a batch, where setting up tenacity would take a noticeable share of the CPU time.
    """
    for attempt in range(_START_ATTEMPTS - 1):
        try:
            return await start()
        except ProviderError as error:
            if not is_retryable(error):
                raise
        await asyncio.sleep(_RETRY_SECONDS * (2**attempt + random.random()))
    return await start()
