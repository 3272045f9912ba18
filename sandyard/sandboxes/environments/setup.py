"""Runs the `setup` commands of a new sandbox, or restores a cached snapshot of their result."""

import math
import time
import warnings
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress

from pydantic import TypeAdapter

from sandyard.sandboxes.cache.entries import copies_among, layers_among
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.environments import snapshots
from sandyard.sandboxes.environments.setup_inputs import Inputs, Recorder
from sandyard.sandboxes.errors import ProviderError, SandboxLostError, SandyardWarning, SetupError
from sandyard.sandboxes.providers.registry import without_keys
from sandyard.sandboxes.session.commands import run_command
from sandyard.sandboxes.session.limit_messages import explain_limit
from sandyard.sandboxes.session.session import Session
from sandyard.sandboxes.session.withheld import explain_withheld
from sandyard.sandboxes.settings.config import Config
from sandyard.sandboxes.settings.marks import Mark, dump_marked
from sandyard.sandboxes.state import store

CACHE_SECONDS = 7 * 86400
_OUTPUT_SHOWN = 8000
_BRIEF_WAIT_SECONDS = 1.0

_Step = Callable[[Session], Awaitable[None]]


class UnusableCacheError(ProviderError):
    """A cached setup could not be restored and has been deleted. No setup command has run in the sandbox."""


async def apply(session: Session, send_copies: _Step | None = None) -> None:
    """Run the sandbox's setup, or restore it from the cache. Raise `SetupError` if a command fails.

    `send_copies` fills the copied mounts. It is not called for a cached setup, which includes their files.
    """
    config = session.config
    if send_copies and not (config.setup and config.cache_setup):
        await send_copies(session)
    if not config.setup:
        return
    try:
        await (_apply_with_cache(session, send_copies) if config.cache_setup else _run(session))
    except SandboxLostError as error:
        raise SetupError(f"The sandbox stopped during its setup. {error}") from None


async def _apply_with_cache(session: Session, send_copies: _Step | None) -> None:
    id = await background.in_thread(
        lambda: _cache_id(session.config, session.provider, session.instance.base, session.cache_entries)
    )
    cached, asked, copies = None, time.monotonic(), copies_among(session.cache_entries)
    async with AsyncExitStack() as lock:
        with _warn_if_cache_fails():
            # When several sandboxes start together, one runs the setup and the others wait for its result.
            await lock.enter_async_context(store.locked("setup", id))
            cached = await background.in_thread(lambda: snapshots.find_setup(id, session.config, copies))
        if not cached:
            if time.monotonic() - asked > _BRIEF_WAIT_SECONDS:
                # The previous holder of the lock cached nothing, so let the remaining setups run in parallel.
                await lock.aclose()
            if send_copies:
                await send_copies(session)
            await _run_and_store(session, id)
            return
    try:
        await snapshots.restore(session, cached)
    except (ProviderError, store.DamagedError) as error:
        with _warn_if_cache_fails():
            await cached.adelete()
        raise UnusableCacheError(str(error)) from error


def find_cached(
    config: Config,
    provider: str,
    base: str | None,
    cache_entries: Sequence[str],
    is_wanted: Callable[[snapshots.Snapshot], bool],
) -> snapshots.Snapshot | None:
    """Return the cached setup for a sandbox that has not started yet and has no copied mounts, if `is_wanted`."""
    with suppress(OSError, store.StateError):  # `apply` warns of these.
        id = _cache_id(config, provider, base, cache_entries)
        if (found := snapshots.find(id)) and is_wanted(found):
            return snapshots.find_setup(id, config)
    return None


def _cache_id(config: Config, provider: str, base: str | None, cache_entries: Sequence[str]) -> str:
    settings = dump_marked(config, Mark.AFFECTS_CONTENTS)
    del settings["provider"]  # The setting may be "auto", so the digest uses the provider that was chosen.
    if not settings["secrets"]:
        del settings["secrets"]  # Released versions left this key out, and their cached setups must keep their ids.
    settings["providers"] = without_keys(settings["providers"])
    # The copied files are not part of the id, so that a setup for newer files replaces the old one.
    built = [id for id in cache_entries if id not in (*copies_among(cache_entries), *layers_among(cache_entries))]
    return snapshots.SETUP_PREFIX + store.digest(provider, base, settings, *built)


async def _run_and_store(session: Session, id: str) -> None:
    if not session.config._shared_mounts():
        await _run(session)
        await _store(session, id, None)
        return
    recorder = Recorder(session.config)
    try:
        if session.instance.binds_mounts:
            await background.in_thread(recorder.start)
        await _run(session)
        inputs = await background.in_thread(recorder.finish)
    finally:
        await background.in_thread(recorder.close)
    if inputs:
        await _store(session, id, inputs)


async def _store(session: Session, id: str, inputs: Inputs | None) -> None:
    # Do not cache a setup that left a process running, because restoring files would not restart it.
    if not await session.channel.call("has_processes", {}, TypeAdapter(bool), reply_timeout=1):
        with _warn_if_cache_fails():
            await snapshots.take(session, id, expires=time.time() + CACHE_SECONDS, inputs=inputs)
            await background.in_thread(snapshots.remove_expired)


@contextmanager
def _warn_if_cache_fails() -> Iterator[None]:
    try:
        yield
    except (OSError, store.StateError) as error:
        warnings.warn(f"The setup cache cannot be used: {error}", SandyardWarning, stacklevel=1)


async def _run(session: Session) -> None:
    for command in session.config.setup:
        result = await run_command(session, command, merge=True, cpu_time=math.inf)
        if result.exit_code != 0:
            why = explain_limit(result, session) or explain_withheld(result, session.config) or ""
            output = result.output[-_OUTPUT_SHOWN:]
            raise SetupError(f"The setup command {command!r} failed with exit code {result.exit_code}. {why}\n{output}")
