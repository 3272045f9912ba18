"""Removes cache entries that nothing needs: on request, or when the cache is over its size cap."""

from contextlib import closing, suppress

from sandyard.sandboxes.cache import entries
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.environments import layers
from sandyard.sandboxes.errors import ConfigError, ProviderError, SandyardError
from sandyard.sandboxes.providers.registry import aload_provider
from sandyard.sandboxes.settings.config import Config
from sandyard.sandboxes.settings.provider_names import UNPACKS_IMAGES


class EntryInUseError(SandyardError):
    """A cache entry cannot be removed, because a sandbox, a snapshot or a build needs it."""


async def remove(id: str, config: Config) -> None:
    """Remove one entry. Raises `EntryInUseError` if something needs it, and `ConfigError` if there is none."""
    if id not in await background.in_thread(entries.all_ids):
        raise ConfigError(f"The cache has no entry {id!r:.80}. `sandyard cache ls` lists the entries")
    with closing(entries.Lock(id, "use")) as lock:  # A build holds this lock too.
        if not await background.in_thread(lock.try_to_take):
            raise EntryInUseError(f"{id} cannot be removed, because a running sandbox or a build is using it")
        if users := await background.in_thread(lambda: entries.recorded_users(id)):
            raise EntryInUseError(f"{id} cannot be removed, because it is needed by {', '.join(users)}")
        if name := await background.in_thread(lambda: _provider_of(id)):
            await (await aload_provider(name, config))._remove_cached(entries.folder(id))
        await background.in_thread(lambda: entries.delete_files(id))


async def prune(config: Config) -> list[str]:
    """Remove every entry that nothing needs, and what unfinished builds left. Return their ids.

    If a provider that keeps part of an entry is unavailable, remove the other entries and then raise its error.
    """
    removed, failure = [], None
    for id in sorted(await background.in_thread(entries.all_ids)):
        with suppress(EntryInUseError, ConfigError):  # Another process may have removed it meanwhile.
            try:
                await remove(id, config)
                removed.append(id)
            except ProviderError as error:
                failure = ProviderError(f"{id} cannot be removed. {error}")
    if failure:
        raise failure
    return removed


async def remove_old_layers(config: Config) -> list[str]:
    """Remove the layers of deleted snapshots that no sandbox uses any more, and return their ids."""
    removed = []
    with suppress(SandyardError, OSError):
        for id in await background.in_thread(layers.without_snapshot):
            with suppress(SandyardError, OSError):  # The next call tries again.
                await remove(id, config)
                removed.append(id)
    return removed


async def trim(config: Config) -> None:
    """Remove the least recently used entries that nothing needs, until the cache fits in `build.cache_size`."""
    await remove_old_layers(config)
    listed = await background.in_thread(entries.listed)
    excess = sum(entry.size for entry in listed) - config.build.cache_size
    for entry in listed:
        if excess > 0:
            with suppress(SandyardError, OSError):  # The start that called this must not fail because of it.
                await remove(entry.id, config)
                excess -= entry.size


def _provider_of(id: str) -> str | None:
    # What is left of an unpacked image may belong to subordinate ids, whose files only that provider can delete.
    return entries.provider_of(id) or (UNPACKS_IMAGES if id.startswith("rootfs-") else None)
