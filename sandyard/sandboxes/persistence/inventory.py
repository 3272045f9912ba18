"""What exists across all providers, and the removal of what has expired or lost its owner."""

import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sandyard.sandboxes import state
from sandyard.sandboxes.errors import ProviderUnavailableError, SandyardError, SandyardWarning
from sandyard.sandboxes.persistence import named, snapshots, threads
from sandyard.sandboxes.providers.base import Listing
from sandyard.sandboxes.providers.registry import load_provider
from sandyard.sandboxes.settings.config import Config
from sandyard.sandboxes.sync import ledger


@dataclass(frozen=True)
class Entry:
    id: str
    name: str | None
    provider: str
    created: float | None
    expires: float | None
    owner: int | None  # the process that an unnamed sandbox ends with


async def running(config: Config) -> list[Entry]:
    """Named sandboxes first. A provider that is absent has none, and one that fails gives a warning."""
    records = {record.id: record for record in named.records()}
    entries = {}
    for name in _provider_names(config, records.values()):
        expected = [record for record in records.values() if record.provider == name and not record.has_expired]
        with _passing_over_failure(name, may_be_absent=not expected):
            provider = load_provider(name, config)
            for listing in await provider.list():
                if listing.is_running:
                    entries[listing.id] = _entry(listing, name, records.get(listing.id))
            for record in expected:
                if record.location != await provider.location():
                    _warn(f"Passing over sandbox {record.name}: it is at {record.location}")
    return sorted(entries.values(), key=lambda entry: (entry.name is None, entry.name, entry.id))


async def collect_garbage(config: Config) -> list[str]:
    """Return a description of each thing that was removed. What cannot be reached gives a warning, and is left."""
    removed = []
    records = list(named.records())
    for record in records:
        with _passing_over_failure(f"sandbox {record.name}"):
            if await named.remove_if_ended(record.name):
                removed.append(f"sandbox {record.name}, which had ended")
    for name in _provider_names(config, records):
        with _passing_over_failure(name, may_be_absent=True):
            swept = await load_provider(name, config).sweep()
            removed += [f"sandbox {id}, which was expired or ownerless" for id in swept]
    removed += [f"snapshot {id}, which had expired" for id in snapshots.remove_expired()]
    threads.forget_old(time.time())
    ledger.remove_expired()
    state.remove_abandoned_drafts()
    return removed


def _entry(listing: Listing, provider: str, record: named.Record | None) -> Entry:
    if record:
        return Entry(record.id, record.name, provider, record.created, record.expires, None)
    owner = listing.owner.pid if listing.owner and not listing.expires else None
    return Entry(listing.id, None, provider, None, listing.expires, owner)


def _provider_names(config: Config, records: Iterable[named.Record]) -> list[str]:
    names = ["local", "docker", config.provider, *(record.provider for record in records)]
    return [name for name in dict.fromkeys(names) if name != "auto"]


@contextmanager
def _passing_over_failure(subject: str, may_be_absent: bool = False) -> Iterator[None]:
    """One provider that is down or uninstalled must not hide the sandboxes of the others."""
    try:
        yield
    except SandyardError as error:
        if not (may_be_absent and isinstance(error, ProviderUnavailableError)):
            _warn(f"Passing over {subject}: {error}")


def _warn(message: str) -> None:
    warnings.warn(message, SandyardWarning, stacklevel=1)
