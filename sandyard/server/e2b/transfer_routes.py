"""The routes of envd that upload and download files. The server holds only one piece of a file at a time."""

import asyncio
import posixpath
import re
import zlib
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from typing import Literal
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from python_multipart.multipart import parse_options_header
from starlette.types import Receive, Scope, Send

from sandyard.sandboxes import internal
from sandyard.sandboxes.session.pieces import PIECE, FileReader
from sandyard.sandboxes.settings.values import Text
from sandyard.server import errors
from sandyard.server.bodies import LimitedBody
from sandyard.server.e2b import uploads
from sandyard.server.e2b.dependencies import Envd
from sandyard.server.e2b.entries import METADATA_PREFIX
from sandyard.server.e2b.messages import Message
from sandyard.server.errors import Refusal
from sandyard.server.streams import Stream

router = APIRouter(tags=["E2B: files"])

_BYTES, _FORM = "application/octet-stream", "multipart/form-data"
_BINARY = {"schema": {"type": "string", "format": "binary"}}
_UPLOAD_BODY = {"content": {_BYTES: _BINARY, _FORM: {"schema": {"type": "object", "properties": {"file": {}}}}}}
# A download has the origin of the operator's page, so a browser must never show it as a page, or run it as a script.
_NEVER_A_PAGE = {
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "sandbox; default-src 'none'",
    "Cache-Control": "no-store",
}
_ACCEPTS_GZIP = re.compile(r"(^|,)\s*gzip\s*(,|$|;\s*q=(?!0\.?0*\s*(,|$)))", re.IGNORECASE)
_METADATA_HEADER = "x-metadata-"
_MAX_METADATA_KEY, _MAX_METADATA = 255 - len(METADATA_PREFIX), 4096
_MAX_PATH = 4096


class Written(Message):
    name: str
    type: Literal["file"] = "file"
    path: str
    metadata: dict[str, str]


class Download(Stream):
    """A file's content. If reading it fails midway, the connection is cut, so that the client sees it is incomplete."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(*errors.EXPECTED):
            await super().__call__(scope, receive, send)


@router.head("/files", include_in_schema=False)
@router.get("/files", response_class=Response, responses={200: {"content": {_BYTES: _BINARY}}})
async def download(request: Request, running: Envd, path: Text = "", username: str = "") -> Response:
    """Download a file, with gzip if the client accepts that."""
    path = running.path(path, username)
    reader = internal.file_reader(running.box, path, running.user(username))
    first = await reader.read()
    name = quote(posixpath.basename(path), safe="")
    headers = _NEVER_A_PAGE | {"Content-Disposition": f"attachment; filename*=UTF-8''{name}"}
    chunks = _pieces(first, reader)
    if request.method == "GET" and await _should_compress(request, first):
        return Download(_compressed(chunks), _BYTES, headers | {"Content-Encoding": "gzip"})
    if reader.size is not None:
        headers["Content-Length"] = str(reader.size)
    if request.method == "HEAD":
        await chunks.aclose()
    return Download(chunks, _BYTES, headers)


@router.post("/files", openapi_extra={"requestBody": _UPLOAD_BODY})
async def upload(request: Request, running: Envd, path: Text = "", username: str = "") -> list[Written]:
    """Write the body, or each of its parts that is named `file`, and create any missing folders.

    Each header `X-Metadata-KEY` is kept with the files, in place of the metadata that they had.
    """
    user, metadata = running.user(username), _metadata(request)

    async def write(name: str, content: AsyncIterator[bytes]) -> Written:
        if not 0 < len(name) <= _MAX_PATH:
            raise Refusal(400, f"A file needs a path or a file name, of at most {_MAX_PATH} characters")
        target, pieces = running.path(name, username), uploads.in_pieces(content)
        await internal.write_pieces(running.box, target, lambda: anext(pieces, b""), user, METADATA_PREFIX, metadata)
        return Written(name=posixpath.basename(target), path=target, metadata=metadata)

    body = _body(request, running.box.config.limits.disk)
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind == _BYTES.encode():
        return [await write(path, body)]
    if kind != _FORM.encode():
        raise errors.unsupported(f"uploads of another type than {_BYTES} and {_FORM}")
    written: list[Written] = []
    async for name, content in uploads.Form(body, options.get(b"boundary", b"")).files():
        if path and written:
            raise Refusal(400, "An upload that has a path can have only one file. The first was written")
        written.append(await write(path or name, content))  # A signature covers the path, so that comes first.
    return written


def _body(request: Request, max_size: int) -> AsyncIterator[bytes]:
    LimitedBody.of(request).max_size = max_size
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip"):
        raise errors.unsupported(f"the content encoding {encoding!r:.80}")
    return uploads.decompressed(request.stream(), max_size) if encoding == "gzip" else request.stream()


def _metadata(request: Request) -> dict[str, str]:
    given = (each for each in request.headers.items() if each[0].startswith(_METADATA_HEADER))
    metadata = {name.removeprefix(_METADATA_HEADER): value for name, value in given}
    for key, value in metadata.items():
        if not (0 < len(key) <= _MAX_METADATA_KEY and value.isascii() and value.isprintable()):
            raise Refusal(
                400, f"Metadata needs keys of 1 to {_MAX_METADATA_KEY} characters, and printable ASCII values"
            )
    if sum(len(METADATA_PREFIX + key + value) for key, value in metadata.items()) > _MAX_METADATA:
        raise Refusal(400, f"The metadata is over the limit of {_MAX_METADATA} bytes")
    return metadata


async def _should_compress(request: Request, first: bytes) -> bool:
    """Return whether to use gzip. The SDKs always accept it, but it only slows a large file that does not shrink."""
    if not _ACCEPTS_GZIP.search(request.headers.get("accept-encoding", "")):
        return False
    return len(first) < PIECE or len(await asyncio.to_thread(zlib.compress, first, 1)) < 0.9 * PIECE


async def _pieces(piece: bytes, reader: FileReader) -> AsyncGenerator[bytes, None]:
    while piece:
        yield piece
        piece = await reader.read()


async def _compressed(pieces: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
    compressor = zlib.compressobj(1, wbits=uploads.GZIP)
    async for piece in pieces:
        yield await asyncio.to_thread(compressor.compress, piece)
    yield compressor.flush()
