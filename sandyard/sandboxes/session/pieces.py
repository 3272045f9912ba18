"""Streams a file to or from a sandbox, with one short call for each piece.

Between the pieces no file worker of the guest is in use, so the other end of the stream can be as slow as it likes.
"""

import errno
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from typing import Annotated

from pydantic import Field, TypeAdapter

from sandyard.sandboxes.channel.channel import ON_FIRST_USE, once
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.session import users
from sandyard.sandboxes.session.session import Session
from sandyard.sandboxes.session.transfer import Collector

PIECE = 512 << 10

_Identity = Annotated[str, Field(max_length=50)]
_WRITTEN: TypeAdapter[str] = TypeAdapter(_Identity, config=ON_FIRST_USE)
_READ = TypeAdapter(tuple[_Identity, Annotated[int, Field(ge=0, lt=1 << 63)]], config=ON_FIRST_USE)


class FileReader:
    """Reads a file from its start. What is added to a large file after the first read is left out."""

    def __init__(self, session: Session, path: str, user: str | None) -> None:
        self._session, self._path, self._user = session, path, users.argument(session, user)
        self._identity: str | None = None
        self._offset = 0
        self.size: int | None = None
        """How many bytes there will be in all. The first read sets it, except for a large file of the kernel's."""

    @background.on_loop
    async def read(self) -> bytes:
        """Return the next piece, or `b""` at the end. Raises `OSError` if the file is replaced or gets shorter."""
        wanted = PIECE if self.size is None else min(PIECE, self.size - self._offset)
        if not wanted:
            return b""
        session, collector, is_first = self._session, Collector(wanted), self._identity is None
        # An argument named "path" would make every piece sync the mounts.
        arguments = {"file": self._path, "offset": self._offset, "size": wanted, "identity": self._identity}
        async with session.sync.around_file_call("get", self._path, None) if is_first else nullcontext():
            with session.busy(self._path):
                self._identity, size = await session.file_call(
                    "get_piece", arguments | self._user, _READ, on_data=collector.add
                )
        data = collector.content()
        self._offset += len(data)
        if len(data) < wanted:
            if self.size is not None:
                raise OSError(errno.ESTALE, "The file got shorter during the transfer", self._path)
            self.size = self._offset
        elif is_first and size >= PIECE:
            self.size = size
        return data


async def write_file(
    session: Session,
    path: str,
    next_piece: Callable[[], Awaitable[bytes]],
    user: str | None,
    prefix: str,
    attributes: Mapping[str, str],
) -> None:
    """Write a file in place, until `next_piece` returns nothing. That function runs on the caller's event loop."""
    request = {"file": path, "prefix": prefix, "attributes": dict(attributes), **users.argument(session, user)}

    async def put(data: bytes, offset: int, identity: str | None) -> str:
        with session.busy(path):
            arguments = request | {"offset": offset, "identity": identity}
            return await session.file_call("put_piece", arguments, _WRITTEN, send=once(data))

    piece = await background.in_caller(next_piece)
    async with session.sync.around_file_call("put", path, None):
        identity, offset = await put(piece, 0, None), len(piece)
        session.audit.record_file_call("put", path, user)
        while piece and (piece := await background.in_caller(next_piece)):
            await put(piece, offset, identity)
            offset += len(piece)
