"""Asks a sandbox for full descriptions of its files, and checks what `guest/file_workers/details.py` sends back."""

import errno
import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from sandyard.sandboxes.channel.channel import NOTHING
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.session import users
from sandyard.sandboxes.session.listings import malformed
from sandyard.sandboxes.session.session import Session
from sandyard.sandboxes.session.transfer import Collector
from sandyard.sandboxes.shared.protocol import MAX_DETAILS, MAX_DETAILS_SIZE

T = TypeVar("T")

_Mode = Annotated[int, Field(ge=0, lt=1 << 16)]
_LONGEST_LINE = 256 << 10


@dataclass(frozen=True, slots=True)
class Details:
    """Describes a file, a folder or a link more fully than `Entry` does. Bytes that are not UTF-8 become U+FFFD."""

    path: str
    mode: _Mode
    """The type and the permissions, as in `os.stat_result`."""
    size: Annotated[int, Field(ge=0, lt=1 << 63)]
    modified: Annotated[float, Field(allow_inf_nan=False)]
    owner: str
    """The user's name, or the number if it has none."""
    group: str
    target: str | None
    """The absolute path that a link leads to, after following all further links."""
    target_mode: _Mode | None
    """The mode of a link's target, if that exists."""
    attributes: dict[str, str]
    """The extended attributes that start with the prefix that was asked for, without it."""


_DETAILS = TypeAdapter(Details)


async def describe(session: Session, path: str, depth: int, user: str | None, prefix: str) -> list[Details]:
    """Describe `path` if `depth` is 0, and otherwise what is in that folder, down to that depth, in order of path."""
    arguments = {"path": path, "depth": depth, "prefix": prefix, **users.argument(session, user)}
    found = await fetch_records(session, "describe", arguments, _DETAILS)
    if not depth and len(found) != 1:
        raise malformed()
    return found


async def fetch_records(
    session: Session, operation: str, arguments: Mapping[str, object], shape: TypeAdapter[T]
) -> list[T]:
    """Run an operation whose output has one JSON record on each line, and return the records."""
    collector = Collector(MAX_DETAILS_SIZE)
    await session.file_call(operation, arguments, NOTHING, on_data=collector.add)

    def parse() -> list[T]:
        records = list[T]()
        for line in io.BytesIO(collector.content()):
            if len(records) == MAX_DETAILS or len(line) > _LONGEST_LINE:
                raise OSError(errno.E2BIG, "The sandbox sent too many entries, or one that is too long")
            try:
                records.append(shape.validate_json(line, strict=True))
            except ValidationError:
                raise malformed() from None
        return records

    return await background.in_thread(parse)
