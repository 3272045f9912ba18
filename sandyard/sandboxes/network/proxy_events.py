"""Copies the events of a proxy that runs on a server to the audit log of its client.

The client keeps one call open, and the server sends each event as one chunk of that call's output.
"""

import math
from contextlib import suppress
from typing import Literal, NotRequired

from pydantic import TypeAdapter, ValidationError
from typing_extensions import TypedDict

from sandyard.sandboxes.channel.channel import NOTHING, Channel
from sandyard.sandboxes.errors import SandyardError
from sandyard.sandboxes.state.audit import AuditLog

OPERATION = "proxy_events"


class _Details(TypedDict):
    host: str | None
    port: int | None
    reason: NotRequired[str]
    address: NotRequired[str | None]
    count: int


_EVENT: TypeAdapter[tuple[Literal["connect", "refuse"], _Details]] = TypeAdapter(
    tuple[Literal["connect", "refuse"], _Details]
)


async def copy_events(channel: Channel, audit: AuditLog) -> None:
    """Record the server's events until the channel closes."""

    async def record(_: int, chunk: bytes) -> None:
        with suppress(ValidationError):
            event, details = _EVENT.validate_json(chunk)
            audit.record(event, (), **details)

    with suppress(SandyardError, OSError):
        await channel.call(OPERATION, {}, NOTHING, reply_timeout=math.inf, on_data=record)
