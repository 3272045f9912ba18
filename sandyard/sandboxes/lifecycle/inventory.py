"""Lists and removes sandboxes across all providers, for `Sandbox.list` and for `sandyard ls`, `rm` and `gc`."""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime

from sandyard.sandboxes.cache.entries import remove_unused_copies
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.environments import cache_cleanup, snapshots
from sandyard.sandboxes.errors import (
    ConfigError,
    ProviderError,
    ProviderUnavailableError,
    SandyardError,
    SandyardWarning,
)
from sandyard.sandboxes.lifecycle import conversation_sandbox, named, unnamed
from sandyard.sandboxes.lifecycle.info import SandboxInfo
from sandyard.sandboxes.lifecycle.sandbox_record import Record, record_path
from sandyard.sandboxes.mounts.sync import baselines
from sandyard.sandboxes.providers.base import Listing, Provider
from sandyard.sandboxes.providers.registry import load_provider
from sandyard.sandboxes.settings.config import Config
from sandyard.sandboxes.settings.provider_names import AUTO_PROVIDERS
from sandyard.sandboxes.state import store


async def running(config: Config, labels: Mapping[str, str] | None = None) -> list[SandboxInfo]:
    """List the running sandboxes that have all of `labels`, named ones first.

    A provider that fails is skipped with a warning. One that is not available here is skipped silently, unless a named
    sandbox should be running on it.
    """
    records = {record.id: record for record in await _records()}
    listings: dict[str, tuple[Listing, str]] = {}
    for name in await _provider_names(config, records.values()):
        expected = [record for record in records.values() if record.provider == name and not record.has_expired]
        with _warn_on_failure(name, may_be_absent=not expected):
            provider = await _provider(name, config)
            for listing in await provider.list():
                if listing.is_running:
                    listings[listing.id] = listing, name
            for record in expected:
                if record.location != await provider.location():
                    _warn(f"Skipping sandbox {record.name}: it is at {record.location}")
    described = await background.in_thread(unnamed.descriptions)
    found = [_info(listing, name, records.get(id), described.get(id)) for id, (listing, name) in listings.items()]
    wanted = [info for info in found if (labels or {}).items() <= info.labels.items()]
    return sorted(wanted, key=lambda info: (info.name is None, info.name, info.id))


async def collect_garbage(config: Config) -> list[str]:
    """Remove expired and ownerless sandboxes and old files, and describe each sandbox or snapshot that was removed.

    Anything that cannot be reached is skipped with a warning.
    """
    removed = []
    records = await _records()
    for record in records:
        with _warn_on_failure(f"sandbox {record.name}"):
            if await named.remove_if_ended(record.name):
                removed.append(f"sandbox {record.name}, which had ended")
    for name in await _provider_names(config, records):
        with _warn_on_failure(name, may_be_absent=True):
            swept = await (await _provider(name, config)).sweep()
            removed += [f"sandbox {id}, which was expired or ownerless" for id in swept]
    removed += await background.in_thread(_remove_old_files)
    return removed + [f"{id}, whose snapshot was deleted" for id in await cache_cleanup.remove_old_layers(config)]


async def remove(name: str, on_wait: Callable[[], object]) -> bool:
    """Remove the sandbox with this name, or else the snapshot or sandbox with this id. Return whether one existed.

    `on_wait` is called if another process has locked the name. This does not attach to the sandbox, so it works even if
    the sandbox has stopped responding.
    """
    if await _remove_named(name, on_wait):
        return True
    if await background.in_thread(lambda: snapshots.exists(name)):
        await background.in_thread(lambda: snapshots.delete(name))
        return True
    for record in await _records(warn=False):
        if record.id == name:
            return await _remove_named(record.name, on_wait, record.id)
    return await _remove_unrecorded(name)


async def _remove_named(name: str, on_wait: Callable[[], object], id: str | None = None) -> bool:
    async def end_sandbox(id: str | None, provider: str | None) -> None:
        if not (id and await _remove_unrecorded(id, provider)):
            _warn(
                f"The record of {name} was damaged, and its sandbox was not found. If `sandyard ls` shows the sandbox "
                "without a name, end it with `sandyard rm ID`"
            )

    path = await background.in_thread(lambda: record_path(name))
    try:
        return await named.destroy(name, id, on_wait=on_wait)
    except store.DamagedError:
        await named.remove_damaged(name, end_sandbox)
        return True
    except (ProviderError, ConfigError) as error:
        raise ProviderError(f"{error}. To free the name and leave the sandbox to its ttl, delete {path}") from error


async def _remove_unrecorded(id: str, likely_provider: str | None = None) -> bool:
    """Remove a sandbox that has no record in the state folder, and return whether it was found."""
    config, records = await background.in_thread(Config.load), await _records(warn=False)
    if any(record.id == id for record in records):
        return False
    for name in dict.fromkeys(filter(None, [likely_provider, *await _provider_names(config, records)])):
        listings = []
        with _warn_on_failure(name, may_be_absent=True):
            provider = await _provider(name, config)
            listings = await provider.list()
        if any(listing.id == id for listing in listings):
            await provider.destroy(id)
            await background.in_thread(lambda: baselines.forget(id))
            return True
    return False


async def _records(warn: bool = True) -> list[Record]:
    return await background.in_thread(lambda: list(named.records(warn)))


async def _provider(name: str, config: Config) -> Provider:
    return await background.in_thread(lambda: load_provider(name, config))


def _remove_old_files() -> list[str]:
    removed = [f"snapshot {id}, which was damaged" for id in snapshots.remove_unusable()]
    removed += [f"snapshot {id}, which had expired" for id in snapshots.remove_expired()]
    conversation_sandbox.forget_old(time.time())
    baselines.remove_expired()
    unnamed.forget_ownerless()
    remove_unused_copies()
    store.remove_abandoned_drafts()
    return removed


def _info(listing: Listing, provider: str, record: Record | None, about: unnamed.Description | None) -> SandboxInfo:
    if record:
        image = record.image if "image" in record.model_fields_set else record.base
        labels = record.settings.get("labels", {})
        return SandboxInfo(
            record.id, record.name, provider, image, labels, _date(record.created), _date(record.expires), None
        )
    owner = listing.owner.pid if listing.owner and not listing.expires else None
    if about:
        return SandboxInfo(
            listing.id, None, provider, about.image, about.labels, _date(about.created), _date(about.expires), owner
        )
    # If the first end has passed, the sandbox was probably extended from another state folder.
    expires = listing.expires if listing.expires and listing.expires > time.time() else None
    return SandboxInfo(listing.id, None, provider, None, {}, None, _date(expires), owner)


def _date(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


async def _provider_names(config: Config, records: Iterable[Record]) -> list[str]:
    described = await background.in_thread(unnamed.descriptions)
    names = [*AUTO_PROVIDERS, config.provider, *(record.provider for record in records)]
    names += [description.provider for description in described.values()]
    return [name for name in dict.fromkeys(names) if name != "auto"]


@contextmanager
def _warn_on_failure(subject: str, may_be_absent: bool = False) -> Iterator[None]:
    """Turn an error into a warning, so that one failing provider does not hide the sandboxes of the others."""
    try:
        yield
    except SandyardError as error:
        if not (may_be_absent and isinstance(error, ProviderUnavailableError)):
            _warn(f"Skipping {subject}: {error}")


def _warn(message: str) -> None:
    warnings.warn(message, SandyardWarning, stacklevel=1)
