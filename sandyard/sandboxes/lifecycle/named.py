"""Creates, attaches to and destroys named sandboxes, which outlive the process that started them.

Each has a record in the state folder that tells other processes how to reach it.
"""

import re
import secrets
import time
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Unpack

from sandyard.sandboxes.cache import entries
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.environments.snapshots import Snapshot
from sandyard.sandboxes.errors import ConfigError, ProviderError, SandboxLostError, SandyardWarning
from sandyard.sandboxes.lifecycle.launch import launch
from sandyard.sandboxes.lifecycle.liveness import LivenessCheck
from sandyard.sandboxes.lifecycle.sandbox_record import (
    Record,
    authenticate,
    is_alive,
    provider_of,
    record_path,
)
from sandyard.sandboxes.mounts.sync import baselines
from sandyard.sandboxes.providers.base import ClientFolders
from sandyard.sandboxes.providers.registry import load_provider, without_keys
from sandyard.sandboxes.session.boot import closed_on_failure, load_secrets, serve_proxy
from sandyard.sandboxes.session.session import Session
from sandyard.sandboxes.settings.config import Config
from sandyard.sandboxes.settings.fields import ConfigFields
from sandyard.sandboxes.settings.marks import Mark, dump_marked
from sandyard.sandboxes.state import store
from sandyard.sandboxes.state.audit import AuditLog
from sandyard.sandboxes.state.names import require_valid_name

DEFAULT_TTL = 86400.0
_PLAIN_FIELD = re.compile(rb'"(id|provider)": ?"([\w.-]+)"')


def records(warn: bool = True) -> Iterator[Record]:
    return (record for _, record in Record.load_all(store.folder("sandboxes"), warn))


async def create(
    name: str, config: Config, snapshot: Snapshot | None = None, client_folders: ClientFolders | None = None
) -> Session:
    async with locked_record(name, config) as record:
        if record and await is_alive(record):
            raise ConfigError(f"name: a sandbox named {name!r} exists. Attach to it, remove it, or choose another name")
        return await _create(name, config, snapshot, record, client_folders)


async def attach(name: str, config: Config | None = None) -> Session:
    """Connect to an existing named sandbox.

    `config` supplies what the record does not store: the provider's credentials, and the `env` values that the audit
    log must hide. Raises `SandboxLostError` only if the sandbox is certainly gone, and `ProviderError` if it cannot be
    reached at the moment.
    """
    async with locked_record(name, config) as record:
        pass  # Wait for any start in progress, then release the lock so that a slow attach does not block others.
    return await (_attach(name, record, env=config.env) if config else _attach(name, record))


async def attach_without_proxy(name: str, config: Config) -> tuple[Session, str | None]:
    """Do the same as `attach`, but read no secret and start no proxy. Also return the record's `authority`."""
    async with locked_record(name, config) as record:
        if record:
            settings = {key: value for key, value in record.settings.items() if key not in ("network", "secrets")}
            record = record.model_copy(update={"settings": settings})
    return await _attach(name, record, env=config.env), record.authority if record else None


async def attach_or_create(name: str, config: Config) -> Session:
    """Attach to a named sandbox, or create it if it is gone.

    Only one sandbox is created when several processes call this at once. A temporary error never causes an existing
    sandbox to be replaced.
    """
    async with locked_record(name, config) as record:
        with suppress(SandboxLostError):
            # Use the caller's per-command limits. Also pass its `env`, which the audit log hides and the record lacks.
            limits = config.limits.model_dump(include={"timeout", "output", "cpu_time"})
            return await _attach(name, record, env=config.env, limits=limits)
        return await _create(name, config, None, record)


async def destroy(
    name: str, id: str | None = None, config: Config | None = None, on_wait: Callable[[], object] | None = None
) -> bool:
    """Destroy a named sandbox, and return whether it existed. If `id` is given, do so only if its id matches."""
    async with locked_record(name, config, on_wait) as record:
        if record is None or id not in (None, record.id):
            return False
        await _remove(record, "it was destroyed")
        return True


async def remove_damaged(name: str, end_sandbox: Callable[[str | None, str | None], Awaitable[object]]) -> None:
    """Remove a record if it is damaged.

    `end_sandbox` is called first, with the sandbox's id and provider. Either is `None` if it can no longer be read.
    """

    def salvage() -> tuple[str | None, str | None]:
        # Reversed so that the first occurrence of each key wins.
        found = reversed(_PLAIN_FIELD.findall(record_path(name).read_bytes()))
        fields = {key.decode(): value.decode() for key, value in found}
        return fields.get("id"), fields.get("provider")

    async with store.locked("name", name):
        try:
            await background.in_thread(lambda: Record.load(record_path(name)))
        except store.DamagedError:
            await end_sandbox(*await background.in_thread(salvage))
            await background.in_thread(lambda: record_path(name).unlink())


async def exchange(name: str, spare: str) -> None:
    """Swap the records of two names. If one name has no record, the other is left with none.

    `spare` is not locked, so the caller must be its only user.
    """

    def swap(present: Record | None) -> None:
        moves = {name: Record.load(record_path(spare)), spare: present}
        # Write both files before replacing either, so that a full disk changes neither.
        with ExitStack() as replacements:
            for target, record in reversed(moves.items()):
                if record:
                    file = replacements.enter_context(store.replacing(record_path(target)))
                    file.write(record.model_copy(update={"name": target}).to_bytes())
                    file.flush()
        for target, record in moves.items():
            if not record:
                record_path(target).unlink(missing_ok=True)

    async with locked_record(name) as present:
        await background.in_thread(lambda: swap(present))


async def remove_if_ended(name: str) -> bool:
    async with locked_record(name) as record:
        if record is None or await is_alive(record):
            return False
        await _remove(record)
        return True


@asynccontextmanager
async def locked_record(
    name: str, config: Config | None = None, on_wait: Callable[[], object] | None = None
) -> AsyncIterator[Record | None]:
    """Lock a name and yield its record, or `None`. No other task or process can change it until the block ends."""
    require_valid_name(name)
    async with store.locked("name", name, on_wait):
        if record := await background.in_thread(lambda: Record.load(record_path(name))):
            record._callers_config = config
        yield record


async def _create(
    name: str,
    config: Config,
    snapshot: Snapshot | None,
    ended: Record | None,
    client_folders: ClientFolders | None = None,
) -> Session:
    if ended:
        await _remove(ended)
    key = secrets.token_hex(16)
    with_ttl = await background.in_thread(lambda: config.merge(ttl=config.ttl or DEFAULT_TTL))
    session = await launch(with_ttl, snapshot, name, key, client_folders=client_folders)
    try:
        async with closed_on_failure(session):
            provider = await background.in_thread(lambda: load_provider(session.provider, config))
            location = await provider.location()

            def save_record() -> None:
                _record_of(session, name, key, location, config).save(record_path(name))

            await background.in_thread(save_record)
            # Do this after saving the record, which cleanup needs in order to find the sync baselines.
            await session.sync.share()
            # Until this request, the sandbox ends when this process does, so it can never survive without a record.
            await session.request("stay")
            if sooner := await session.instance.keep_until(session.expires or 0):
                session.expires = session.latest_end = sooner
                await background.in_thread(save_record)
            if config.ttl and (sooner or session.config.ttl != config.ttl):
                message = (
                    f"ttl: {provider.name} will end this sandbox in {(session.expires or 0) - time.time():.0f} s, "
                    f"which is sooner than you asked. {provider.lifetime_advice}"
                )
                await background.in_thread(lambda: warnings.warn(message, SandyardWarning, stacklevel=1))
    except BaseException:
        # Delete these only after the session has closed, because its last sync may write the baselines.
        await background.in_thread(lambda: _forget(name, session.id))
        raise
    session.outlive_connection(LivenessCheck(name, session.id, session.config))
    return session


def _record_of(session: Session, name: str, key: str, location: str, config: Config) -> Record:
    settings = dump_marked(session.config, Mark.SAVED_WITH_SANDBOX)
    settings["providers"] = without_keys({session.provider: config.providers.get(session.provider, {})})
    return Record(
        name=name,
        id=session.id,
        provider=session.provider,
        location=location,
        address=dict(session.instance.address),
        base=session.instance.base,
        binds_mounts=session.instance.binds_mounts,
        cache_entries=session.cache_entries,
        key=key,
        created=time.time(),
        expires=session.expires or 0,
        latest_end=session.latest_end,
        image=session.image,
        enforcement=dict(session.enforcement),
        settings=settings,
        authority=session.injector.authority.dump() if session.injector else None,
    )


async def _attach(name: str, record: Record | None, **fields: Unpack[ConfigFields]) -> Session:
    if record is None:
        raise SandboxLostError(f"There is no sandbox named {name!r}. Run `sandyard ls` to see the existing ones")
    if record.has_expired:
        raise SandboxLostError(f"Sandbox {name} is gone: its ttl ended")
    config = await background.in_thread(lambda: record.config().merge(**fields))
    injector = await load_secrets(config, record.authority)
    try:
        instance = await (await provider_of(record)).attach(record.id, record.address)
        await authenticate(instance, record)
    except ProviderError:
        if await is_alive(record):
            raise
        raise SandboxLostError(f"Sandbox {name} is gone: it was removed, or its machine was restarted") from None
    instance.base, instance.binds_mounts, instance.address = record.base, record.binds_mounts, record.address
    config = instance._settings_in_force(config)
    session = Session(
        record.id, record.provider, config, record.enforcement, instance, name, record.expires, injector=injector
    )
    session.cache_entries, session.latest_end, session.is_attached = record.cache_entries, record.latest_end, True
    session.outlive_connection(LivenessCheck(name, session.id, config))
    serve_proxy(session)
    return session


async def _remove(record: Record, reason: str = "it was found gone") -> None:
    try:
        await (await provider_of(record)).destroy_at(record.id, record.address)
    except (ProviderError, ConfigError):
        # An expired sandbox has stopped by itself, so free its name even if the provider fails.
        if not record.has_expired:
            raise
    await background.in_thread(lambda: _forget(record.name, record.id))
    audit, why = AuditLog(record.id, record.name, record.provider), "its ttl ended" if record.has_expired else reason
    await background.in_thread(lambda: audit.record("end", reason=why))


def _forget(name: str, id: str) -> None:
    record_path(name).unlink(missing_ok=True)
    baselines.forget(id)
    entries.remove_unused_copies()
