"""Runs the `setup` commands of a new sandbox, or restores the snapshot that they left last time."""

import time
from contextlib import suppress

from pydantic import TypeAdapter

from sandyard.sandboxes import snapshots, state
from sandyard.sandboxes.commands import run_command
from sandyard.sandboxes.errors import ProviderError, SandboxLostError, SetupError
from sandyard.sandboxes.limits import explain_limit
from sandyard.sandboxes.session import Session

CACHE_SECONDS = 7 * 86400
_OUTPUT_SHOWN = 8000
_CACHE_KEY = {"setup", "env", "workdir", "mounts", "network"}


async def apply(session: Session) -> None:
    config = session.config
    if not config.setup:
        return
    try:
        await (_apply_with_cache(session) if config.cache_setup else _run(session))
    except SandboxLostError as error:
        raise SetupError(f"The sandbox did not survive its setup. {error}") from None


async def _apply_with_cache(session: Session) -> None:
    settings = session.config.model_dump(mode="json", include=_CACHE_KEY)
    id = f"setup-{state.digest(session.provider, session.instance.base, settings)}"
    async with state.locked("setup", id):  # Of sandboxes that start together, one runs it.
        cached = snapshots.find(id)
        if not cached:
            await _run(session)
            # Files cannot bring back a server that the setup started.
            if not await session.channel.call("has_processes", {}, TypeAdapter(bool), patience=1):
                with suppress(OSError):  # What cannot be saved is simply run again.
                    await snapshots.take(session, id, expires=time.time() + CACHE_SECONDS)
            return
    try:
        await snapshots.restore(session, cached)
    except ProviderError:
        await cached.adelete()
        raise


async def _run(session: Session) -> None:
    for command in session.config.setup:
        result = await run_command(session, command, merge=True)
        if result.exit_code != 0:
            why = explain_limit(result, session) or ""
            output = result.output[-_OUTPUT_SHOWN:]
            raise SetupError(f"The setup command {command!r} failed with exit code {result.exit_code}. {why}\n{output}")
