"""What exists across all providers, and the removal of what has expired or lost its owner."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sandyard.sandboxes import named, snapshots, state, threads
from sandyard.sandboxes.config import Config
from sandyard.sandboxes.errors import ProviderError, ProviderUnavailableError, SandyardWarning
from sandyard.sandboxes.providers.base import Provider
from sandyard.sandboxes.providers.registry import load_provider


@dataclass(frozen=True)
class Entry:
    id: str
    name: str | None
    provider: str
    created: float | None
    expires: float | None
    owner: int | None  # the process that an unnamed sandbox ends with


async def running(config: Config) -> list[Entry]:
    """Named sandboxes first. A provider that is absent has none."""
    records = {record.id: record for record in named.records()}
    entries = []
    for provider in _providers(config):
        with _tolerating_absence(provider, is_expected=any(r.provider == provider.name for r in records.values())):
            for listing in await provider.list():
                if not listing.is_running:
                    continue
                if record := records.get(listing.id):
                    entries.append(Entry(record.id, record.name, provider.name, record.created, record.expires, None))
                else:
                    owner = listing.owner.pid if listing.owner and not listing.expires else None
                    entries.append(Entry(listing.id, None, provider.name, None, listing.expires, owner))
    return sorted(entries, key=lambda entry: (entry.name is None, entry.name, entry.id))


async def collect_garbage(config: Config) -> list[str]:
    """Return a description of each thing that was removed."""
    removed = []
    for record in list(named.records()):
        with _tolerating_absence(load_provider(record.provider, config), is_expected=True):
            if await named.remove_if_ended(record.name):
                removed.append(f"sandbox {record.name}, which had ended")
    for provider in _providers(config):
        with _tolerating_absence(provider, is_expected=False):
            removed += [f"sandbox {id}, which was expired or ownerless" for id in await provider.sweep()]
    removed += [f"snapshot {id}, a cached setup that had expired" for id in snapshots.remove_expired()]
    threads.forget_old(time.time())
    state.remove_abandoned_drafts()
    return removed


def _providers(config: Config) -> list[Provider]:
    names = ["local", "docker", config.provider, *(record.provider for record in named.records())]
    return [load_provider(name, config) for name in dict.fromkeys(names) if name != "auto"]


@contextmanager
def _tolerating_absence(provider: Provider, is_expected: bool) -> Iterator[None]:
    try:
        yield
    except ProviderError as error:
        if is_expected or not isinstance(error, ProviderUnavailableError):
            warnings.warn(f"Passing over {provider.name}: {error}", SandyardWarning, stacklevel=1)
