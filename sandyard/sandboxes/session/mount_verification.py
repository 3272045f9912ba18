"""Checks, after a start, that the sandbox really sees its bind mounts."""

import os
import stat
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack

from pydantic import TypeAdapter
from typing_extensions import TypedDict

from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import MountNotVisibleError, ProviderError
from sandyard.sandboxes.mounts.checks import identity
from sandyard.sandboxes.session.session import FILE_REPLY_SECONDS, Session
from sandyard.sandboxes.settings.config import Mount
from sandyard.sandboxes.shared.file_operations import Files
from sandyard.sandboxes.shared.files.tree import Tree


class _Seen(TypedDict):
    identity: tuple[int, int]
    readable: bool
    writable: bool


_SEEN = TypeAdapter(dict[str, _Seen])


async def verify(session: Session, mounts: Mapping[str, Mount]) -> None:
    """Raise unless each bind mount is the host's folder, and the sandbox's user has the access that it should."""

    def identify() -> dict[str, tuple[int, int] | None]:
        return {point: identity(mount.source) for point, mount in mounts.items()}

    identities = await background.in_thread(identify) if mounts else {}
    seen = await session.channel.call("hello", {}, _SEEN, reply_timeout=FILE_REPLY_SECONDS)
    for point, mount in mounts.items():
        is_same = seen[point]["identity"] == identities[point]
        if not is_same and not (seen[point]["readable"] and await _looks_the_same(session, point, mount)):
            raise MountNotVisibleError(point, mount.source)
        if await _is_denied_by_engine(mount, seen[point]):
            raise MountNotVisibleError(point, mount.source)
        if not seen[point]["readable"]:
            raise ProviderError(
                f"The sandbox's user cannot read {mount.source}, mounted at {point}. "
                "Let others read it (chmod -R o+rX), or give it to a user who is not root"
            )


async def _is_denied_by_engine(mount: Mount, seen: _Seen) -> bool:
    """Return whether the sandbox lacks access that the host has, and that the folder's mode does not explain.

    SELinux denies a folder that was not relabelled, and Docker Desktop for Linux shows the user's files as root's.
    """
    if seen["readable"] and (seen["writable"] or mount.read_only):
        return False

    def host_allows() -> bool:
        info = mount.source.stat()
        if seen["readable"]:
            return bool(info.st_mode & stat.S_IWUSR) and os.access(mount.source, os.W_OK)
        is_public = info.st_mode & stat.S_IROTH and info.st_mode & stat.S_IXOTH
        return bool(is_public or info.st_uid != 0) and os.access(mount.source, os.R_OK | os.X_OK)

    return await background.in_thread(host_allows)


async def _looks_the_same(session: Session, point: str, mount: Mount) -> bool:
    """Return whether the sandbox sees the same files in a mount as the host does.

    Comparing device and inode numbers is not enough, because they differ when a folder is shared into a virtual
    machine, as Docker Desktop does.
    """
    cleanup = ExitStack()

    def look() -> tuple[str, int | None]:
        prefix = ""
        # Other programs may be writing to the folder, so compare only a marker file that we create.
        if not mount.read_only:
            marker = cleanup.enter_context(tempfile.NamedTemporaryFile(prefix=".sandyard-", dir=mount.source))  # noqa: SIM115
            prefix = os.path.basename(marker.name)
        elif not os.listdir(mount.source):  # An empty folder proves nothing, since all of them look alike.
            return prefix, None
        return prefix, Files(Tree(str(mount.source))).fingerprint(None, "/", prefix)

    try:
        prefix, ours = await background.in_thread(look)
        arguments = {"path": point, "prefix": prefix}
        return ours is not None and ours == await session.file_call("fingerprint", arguments, TypeAdapter(int))
    finally:
        await background.in_thread(cleanup.close)
