"""Starts a sandbox: picks the provider, checks the promises, boots the guest and runs the setup."""

import asyncio
import secrets
from contextlib import suppress

from sandyard.sandboxes import bootstrap, limits, mounts, portal
from sandyard.sandboxes.commands import run_command
from sandyard.sandboxes.config import Config
from sandyard.sandboxes.errors import ProviderError, SandboxLostError, SandyardError
from sandyard.sandboxes.owner import Owner
from sandyard.sandboxes.providers.base import Plan, Provider
from sandyard.sandboxes.providers.registry import first_available
from sandyard.sandboxes.session import Session

_BOOT_SECONDS = 60
_SETUP_OUTPUT_SHOWN = 8000

_swept: set[str] = set()


async def launch(config: Config) -> Session:
    """Return a sandbox that is ready for use. After a failure or a cancellation, nothing of it is left."""
    plan = Plan(id=secrets.token_hex(8), owner=Owner.current(), config=config, mounts=mounts.prepare(config))
    session = await first_available(config, lambda provider: _boot(provider, plan))
    try:
        await mounts.verify(session, plan.mounts)
        for command in config.setup:
            await _run_setup(session, command)
    except BaseException as error:
        with suppress(SandyardError):
            await session.close()
        if isinstance(error, SandboxLostError):
            raise ProviderError(f"The sandbox did not start. {error}") from None
        raise
    return session


async def _boot(provider: Provider, plan: Plan) -> Session:
    enforcement = await provider.enforcement()
    limits.require_enforceable(plan.config, provider, enforcement)
    if provider.name not in _swept:
        _swept.add(provider.name)
        with suppress(SandyardError):
            await provider.sweep()
    instance = await provider.create(plan)
    settings = {
        "workdir": plan.config.workdir,
        "env": plan.config.env,
        "limits": plan.config.limits.model_dump(),
        "mounts": list(plan.mounts),
        "enforce": [name for name, how in enforcement.items() if how == "watched"],
        "user": "",
        "links": {},
        "in_memory": [],
        **instance.guest_settings,
    }
    try:
        with suppress(OSError):  # If the guest is gone, the first call finds out why.
            async with asyncio.timeout(_BOOT_SECONDS):
                await instance.send(bootstrap.bundle(settings))
    except BaseException:
        await asyncio.shield(portal.in_background(instance.destroy()))
        raise
    return Session(plan.id, provider.name, plan.config, enforcement, instance)


async def _run_setup(session: Session, command: str) -> None:
    result = await run_command(session, command, merge=True)
    if result.exit_code != 0:
        why = limits.explain_limit(result, session) or ""
        output = result.output[-_SETUP_OUTPUT_SHOWN:]
        raise ProviderError(f"The setup command {command!r} failed with exit code {result.exit_code}. {why}\n{output}")
