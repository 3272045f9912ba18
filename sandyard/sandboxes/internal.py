"""Operations on a `Sandbox` that Sandyard's own packages need, but that are not part of the public interface.

Code outside `sandboxes/` calls these functions and never touches `Sandbox._session`, which a test checks. Each function
gives one operation, not the whole session. Await the async ones on the background loop, unless they have `on_loop`.
"""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

from sandyard.sandboxes.channel.file_calls import Remote
from sandyard.sandboxes.concurrency.background import on_loop
from sandyard.sandboxes.environments import snapshots
from sandyard.sandboxes.lifecycle import named
from sandyard.sandboxes.results import Chunk, Result, Usage
from sandyard.sandboxes.sandbox import Sandbox
from sandyard.sandboxes.session.commands import run_command
from sandyard.sandboxes.session.python.calls import run_python
from sandyard.sandboxes.session.usage import measure
from sandyard.sandboxes.settings.config import Config
from sandyard.sandboxes.state.audit import AuditLog

if TYPE_CHECKING:  # Only the server uses these, so the functions import them when they are called.
    from sandyard.sandboxes.session.details import Details
    from sandyard.sandboxes.session.pieces import FileReader
    from sandyard.sandboxes.session.watches import Watch


async def run_merged(
    box: Sandbox, command: str, timeout: float | None, on_output: Callable[[Chunk], object] | None = None
) -> Result:
    """Run a command like `Sandbox.run`, but send stderr down stdout's pipe, which keeps their exact order."""
    return await run_command(box._session, command, timeout=timeout, on_output=on_output, merge=True)


async def python_merged(box: Sandbox, code: str, timeout: float | None, session: str) -> Result:
    """Run code like `Sandbox.python`, but send stderr and the text of displays down stdout's pipe, in exact order."""
    return await run_python(box._session, code, timeout, name=session, merge=True)


def file_operations(box: Sandbox) -> Remote:
    """Return an object that runs the operations of `shared/file_operations.py` in the sandbox."""
    return box._session


def take_sync_notices(box: Sandbox) -> list[str]:
    """Return the warnings from syncing the mounts, such as conflicts, that no earlier call has returned."""
    return box._session.sync.take_notices()


async def is_healthy(box: Sandbox) -> bool:
    """Return whether the connection to the sandbox works. Raises `ProviderError` if the sandbox is paused."""
    return await box._session.is_healthy()


def end_of(box: Sandbox) -> float | None:
    """Return the Unix time at which the sandbox ends, or `None` if it has no ttl."""
    return box._session.expires


def audit_log(box: Sandbox) -> AuditLog:
    return box._session.audit


async def take_expiring_snapshot(box: Sandbox, expires: float) -> snapshots.Snapshot:
    """Take a snapshot that garbage collection may delete after the Unix time `expires`."""
    return await snapshots.take(box._session, expires=expires)


def binds_mounts(box: Sandbox) -> bool:
    """Return whether the sandbox's mounts are bind mounts. If they are not, Sandyard syncs them by copying."""
    return box._session.instance.binds_mounts


def with_inline_packages(config: Config, requirements: list[str]) -> Config:
    """Return a copy of `config` that also asks for a script's requirements, unless the image already satisfies them."""
    copy = config.model_copy()
    copy._inline_packages = tuple(requirements)
    return copy


def with_user_name(config: Config, name: str) -> Config:
    """Return a copy of `config` for a sandbox whose unprivileged user has this name, and a home folder to match."""
    copy = config.model_copy()
    copy._user_name = name
    return copy


@on_loop
async def attach(name: str, config: Config) -> Sandbox:
    """Do the same as `Sandbox.attach`, with the provider's credentials and the `env` values from `config`."""
    return Sandbox(await named.attach(name, config))


@on_loop
async def destroy(name: str, config: Config) -> None:
    """Destroy a named sandbox without attaching to it. Do nothing if there is none."""
    await named.destroy(name, None, config)


@on_loop
async def wait_until_ended(box: Sandbox) -> None:
    """Return once the sandbox has ended, or the connection to a named one has."""
    ended = asyncio.Event()
    stop_watching = box._session.when_ended(ended.set)
    try:
        await ended.wait()
    finally:
        stop_watching()


@on_loop
async def usage_without_disk(box: Sandbox) -> Usage:
    """Do the same as `Sandbox.usage`, but leave out the disk, which can take seconds to measure."""
    return await measure(box._session, disk=False)


def attach_address(box: Sandbox) -> object:
    """Return where a named sandbox's guest accepts connections: a socket's address, or an inherited descriptor."""
    return box._session.instance.guest_settings["listen"]


@on_loop
async def describe(box: Sandbox, path: str, depth: int, user: str | None, prefix: str) -> list["Details"]:
    """Describe an absolute path, or with a `depth` what is under it, with the extended attributes under `prefix`."""
    from sandyard.sandboxes.session import details

    return await details.describe(box._session, path, depth, user, prefix)


def file_reader(box: Sandbox, path: str, user: str | None) -> "FileReader":
    from sandyard.sandboxes.session import pieces

    return pieces.FileReader(box._session, path, user)


@on_loop
async def write_pieces(
    box: Sandbox,
    path: str,
    next_piece: Callable[[], Awaitable[bytes]],
    user: str | None,
    prefix: str,
    attributes: Mapping[str, str],
) -> None:
    """Write a file piece by piece, and replace those of its extended attributes that have `prefix`."""
    from sandyard.sandboxes.session import pieces

    await pieces.write_file(box._session, path, next_piece, user, prefix, attributes)


def watch(box: Sandbox, path: str, recursive: bool, user: str | None, prefix: str | None) -> "Watch":
    """Return a watch on a folder, which the caller must start and close."""
    from sandyard.sandboxes.session import watches

    return watches.Watch(box._session, path, recursive, user, prefix)


def connection(box: Sandbox, port: int) -> AbstractAsyncContextManager[socket.socket]:
    """Return a context manager, for any event loop, that gives a socket connected to a port in the sandbox."""
    from sandyard.sandboxes.session import ports

    return ports.connection(box._session, port)


def shares_host_network(box: Sandbox) -> bool:
    """Return whether the sandbox's ports are the host's own."""
    return box._session.instance.shares_host_network
