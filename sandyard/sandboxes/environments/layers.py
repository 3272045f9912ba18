"""Unpacks a large snapshot once, as a layer in the cache, so that later starts need not copy its files.

A temporary sandbox unpacks the archive, and runs none of its code. `guest/layer.py` decides what the layer may hold.
The rest of the snapshot is kept beside it as a small archive, which each start restores in the usual way.
"""

import dataclasses
import functools
import hashlib
import secrets
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, TypeAdapter
from typing_extensions import TypedDict

from sandyard.sandboxes.cache import entries
from sandyard.sandboxes.cache.build import Build
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.environments import snapshots
from sandyard.sandboxes.environments.snapshots import Snapshot
from sandyard.sandboxes.errors import MountNotVisibleError, ProviderError, SandyardError
from sandyard.sandboxes.providers.base import Layer, Plan, Provider
from sandyard.sandboxes.providers.enforcement import root_size_in_memory
from sandyard.sandboxes.session.boot import boot, closed_on_failure
from sandyard.sandboxes.session.session import Session
from sandyard.sandboxes.settings.config import Config, Network
from sandyard.sandboxes.shared.protocol import names_files_of_start
from sandyard.sandboxes.state import paths, store

SMALLEST = 32 << 20
"""The size of the smallest archive that gets a layer. A smaller one is restored too quickly to repay the unpacking."""
LARGEST_REST = 0.5
"""A layer is kept only if the rest is at most this share of the archive."""

_FACTS, _REST = "layer.json", "rest.tar"
_failed: set[tuple[str, int]] = set()  # the id of each layer that this process could not use, with the room it had


class UnusableLayerError(ProviderError):
    """A sandbox that has a layer could not be completed. The next start restores the archive instead."""


class _Contents(TypedDict):
    parents: dict[str, list[str]]
    space: NonNegativeInt


_CONTENTS = TypeAdapter(_Contents)


class _Facts(store.Stored):
    """`layer.json` in the entry."""

    snapshot: str
    archive: str  # from `snapshots.identify_archive`
    contents: _Contents | None  # `None` records that too little of the snapshot can go into a layer.
    rest_size: int
    rest_sha256: str


@dataclasses.dataclass(frozen=True)
class Layered:
    """A sandbox that was started on a layer, and still lacks the rest of its snapshot."""

    session: Session
    layer: Layer
    room: int

    async def restore_rest(self, skip: tuple[str, ...]) -> None:
        try:
            with ExitStack() as opened:
                file = await background.in_thread(lambda: opened.enter_context((self.layer.folder / _REST).open("rb")))
                await snapshots.send_archive(self.session, file, skip, self.layer.settings["layer"]["space"])
        except OSError as error:
            _failed.add((self.layer.id, self.room))
            raise UnusableLayerError(f"A snapshot cannot be restored on its layer: {error.strerror}") from error


async def start(
    provider: Provider,
    plan: Plan,
    snapshot: Snapshot,
    basis: dict[str, Any],
    boot_plan: Callable[[Plan], Awaitable[Session]],
) -> Layered | None:
    """Start a sandbox on the snapshot's layer, which is made if it is missing. Return `None` if that cannot be done.

    No failure is reported here. If the snapshot is at fault, the restore that follows fails too, and says why.
    """
    config = plan.config
    room = root_size_in_memory(config) if provider.keeps_root_in_memory else config.limits.disk
    if snapshot.size > room or not (
        archive := await background.in_thread(lambda: snapshots.identify_archive(snapshot))
    ):
        return None
    left_out = sorted({*plan.mounts, *plan._copies})
    id = entries.entry_id(entries.LAYER, archive, provider.name, basis, _settings_that_matter(config), left_out)
    if (id, room) in _failed:
        return None
    facts: _Facts | None = None

    async def is_intact() -> bool:
        nonlocal facts
        facts = await background.in_thread(lambda: _load_checked(entries.folder(id)))
        if facts and (not facts.contents or await provider._has_layer(id)):
            return True
        if await background.in_thread(lambda: plan._cache.has_other_users(id)):
            raise UnusableLayerError  # Making it again would delete the files under those sandboxes.
        return False

    async def fill(build: Build) -> None:
        nonlocal facts
        if (id, room) in _failed:  # Another start has failed while this one waited for it.
            raise UnusableLayerError
        # With these two, the guest prepares the folders that every sandbox on the layer would, and nothing more.
        settings: dict[str, Any] = {"mounts": list(plan.mounts), "has_packages": True}
        settings["new_layer"] = {"target": basis["target"], "left_out": left_out}
        layer = Layer(id, build.folder, basis, settings, is_new=True)
        facts = await _fill(provider, plan, layer, build, snapshot, archive, room)

    try:
        label = f"unpacked snapshot: {snapshot.name or snapshot.id}"
        folder = await plan._cache.provide(id, label, fill, provider.name, is_intact, is_quiet=True)
        if facts and facts.contents and facts.contents["space"] + facts.rest_size <= room:
            layer = Layer(id, folder, basis, {"layer": facts.contents})
            return Layered(
                await boot_plan(dataclasses.replace(plan, id=secrets.token_hex(8), _layer=layer)), layer, room
            )
    except MountNotVisibleError:
        plan._cache.release_one(id)
        raise
    except (SandyardError, OSError):
        _failed.add((id, room))
    plan._cache.release_one(id)
    return None


def would_pay(snapshot: Snapshot, config: Config) -> bool:
    """Return whether a snapshot is large enough for a layer, and small enough for the cache."""
    return SMALLEST <= snapshot.size <= config.build.cache_size


def without_snapshot() -> list[str]:
    """Return the ids of the layers whose snapshot has been deleted or replaced."""
    orphans = []
    for id in entries.layers_among(entries.all_ids()) if (paths.state_folder() / "cache").is_dir() else ():
        with suppress(store.StateError):
            if facts := _Facts.load(entries.folder(id) / _FACTS):
                snapshot = snapshots.find(facts.snapshot)
                if not snapshot or snapshots.identify_archive(snapshot) != facts.archive:
                    orphans.append(id)
    return sorted(orphans)


def _settings_that_matter(config: Config) -> list[object]:
    """Return the settings that decide which files go into a layer, and where."""
    variables = {name: value for name, value in config.env.items() if name == "HOME" or names_files_of_start(name)}
    return [config.workdir, config.user, variables]


def _load_checked(folder: Path) -> _Facts | None:
    """Return an entry's facts, or `None` if they or its archive are damaged."""
    with suppress(store.DamagedError, FileNotFoundError):
        if (facts := _Facts.load(folder / _FACTS)) and facts.contents:
            with (folder / _REST).open("rb") as file:
                return facts if hashlib.file_digest(file, "sha256").hexdigest() == facts.rest_sha256 else None
        return facts
    return None


async def _fill(
    provider: Provider, plan: Plan, layer: Layer, build: Build, snapshot: Snapshot, archive: str, room: int
) -> _Facts:
    config = plan.config.model_copy(update={"mounts": {}, "network": Network(), "secrets": {}, "ttl": None})
    alone = Plan(secrets.token_hex(8), plan.owner, config, {}, _cache=plan._cache, _layer=layer)
    remove_files = functools.partial(provider._remove_cached, entries.folder(layer.id))
    try:
        with ExitStack() as opened:
            await background.in_thread(lambda: build.folder.chmod(0o700))
            file = await background.in_thread(lambda: snapshots.open_checked(snapshot, opened))
            session = await boot(provider, alone, None, None, None, 0)
            async with closed_on_failure(session):
                async with snapshots.sending(file) as chunks:
                    call = functools.partial(session.file_call, "fill_layer", {"room": room}, _CONTENTS, send=chunks)
                    contents, size, sha256 = await snapshots.store_archive(session, build.folder / _REST, call)
                if is_kept := size <= LARGEST_REST * snapshot.size:
                    build.size_elsewhere = await session.instance._save_layer(layer, contents["space"])
            await session.close()
        facts = _Facts(
            snapshot=snapshot.id,
            archive=archive,
            contents=contents if is_kept else None,
            rest_size=size,
            rest_sha256=sha256,
        )
        if not is_kept:
            await remove_files()
            await background.in_thread(lambda: _empty(build.folder))
        await background.in_thread(lambda: facts.save(build.folder / _FACTS))
    except BaseException:
        with suppress(ProviderError):  # `sandyard cache prune` removes what is left.
            await remove_files()
        raise
    return facts


def _empty(folder: Path) -> None:
    entries.delete_tree(folder)
    folder.mkdir(0o700)
