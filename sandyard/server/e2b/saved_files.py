"""Takes and deletes the Sandyard snapshots that hold the files of templates and paused sandboxes."""

import asyncio
import re
import secrets
from collections.abc import Collection

from sandyard.sandboxes.environments import snapshots
from sandyard.sandboxes.sandbox import Sandbox
from sandyard.server.e2b.records import Environment

_NAME = re.compile(r"e2b-[a-z]+-i[0-9a-f]{20}-[0-9a-f]{8}")


async def save_files(box: Sandbox, environment: Environment, purpose: str, id: str) -> Environment:
    """Return `environment` with the sandbox's present files. The caller must delete them, or store the result."""
    snapshot = await box.asnapshot(f"e2b-{purpose}-{id}-{secrets.token_hex(4)}")
    return environment.model_copy(update={"snapshot": snapshot.id})


async def delete_files(environment: Environment) -> None:
    if environment.snapshot:
        await asyncio.to_thread(snapshots.delete, environment.snapshot)


def delete_all_but(kept: Collection[str | None]) -> None:
    """Delete the snapshots that `save_files` took, except those with these ids. This blocks."""
    for snapshot in snapshots.Snapshot.list():
        if _NAME.fullmatch(snapshot.name or "") and snapshot.id not in kept:
            snapshot.delete()
