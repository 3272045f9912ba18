"""The routes of envd's filesystem service: describing, listing, changing and watching a sandbox's files."""

import asyncio
import functools
import json
import math
import stat
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from pydantic import Field

from sandyard.sandboxes import internal
from sandyard.sandboxes.session.details import Details
from sandyard.sandboxes.settings.values import Text
from sandyard.server.credentials import basic_user
from sandyard.server.e2b import connect
from sandyard.server.e2b.connect import Json
from sandyard.server.e2b.dependencies import Envd
from sandyard.server.e2b.entries import METADATA_PREFIX, EntryInfo, entry_info
from sandyard.server.e2b.messages import Message
from sandyard.server.e2b.running import Running
from sandyard.server.e2b.watchers import Event, Watchers, WatchRequest
from sandyard.server.errors import Refusal
from sandyard.server.streams import Stream

router = APIRouter(prefix="/filesystem.Filesystem", tags=["E2B: filesystem"])

_SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"

# An empty path means the home folder, which nobody means to move or delete.
_GivenPath = Annotated[Text, Field(min_length=1)]


async def _user(request: Request) -> str:
    return basic_user(request.headers)


User = Annotated[str, Depends(_user)]


class PathRequest(Message):
    path: Text = ""


class ListRequest(PathRequest):
    depth: Annotated[int, Field(ge=0, lt=1 << 32)] = 0


class RemoveRequest(Message):
    path: _GivenPath


class MoveRequest(Message):
    source: _GivenPath
    destination: _GivenPath


class Watcher(Message):
    watcher_id: str = Field(alias="watcherId")


@router.post("/Stat")
async def describe(wanted: PathRequest, running: Envd, user: User) -> dict[str, EntryInfo]:
    """Describe a file, a folder or a link."""
    return await _entry(running, wanted.path, user)


@router.post("/ListDir", response_model=dict[str, list[EntryInfo]])
async def list_folder(wanted: ListRequest, running: Envd, user: User) -> Response:
    """List what is in a folder, down to `depth` levels, in order of path."""
    path, depth = running.path(wanted.path, user), wanted.depth or 1
    found = await internal.describe(running.box, path, depth, running.user(user), METADATA_PREFIX)
    # One call of `dumps` for a long list would keep the event loop from getting the interpreter's lock.
    entries = await asyncio.to_thread(lambda: ",".join(json.dumps(entry_info(each)) for each in found))
    return Response(f'{{"entries":[{entries}]}}', media_type="application/json")


@router.post("/MakeDir")
async def make_folder(wanted: PathRequest, running: Envd, user: User) -> dict[str, EntryInfo]:
    """Create a folder and its parents. Answer `already_exists` if it is there."""
    path = running.path(wanted.path, user)
    await _refuse_existing_folder(running, path, user)
    try:
        try:
            await running.box.amkdir(path, user=running.user(user))
        except PermissionError:
            if not await _make_top_folder(running, path, user):
                raise
            await running.box.amkdir(path, user=running.user(user))
    except FileExistsError:  # The SDKs would take `already_exists` to mean that it is a folder.
        raise Refusal(400, f"{path}: The path exists, but is not a folder") from None
    return await _entry(running, path, user)


@router.post("/Move")
async def move(wanted: MoveRequest, running: Envd, user: User) -> dict[str, EntryInfo]:
    """Give a file, a folder or a link a new path, and create its parents. A file is replaced, but never a folder."""
    source, destination = running.path(wanted.source, user), running.path(wanted.destination, user)
    await _refuse_existing_folder(running, destination, user)
    await running.box.amove(source, destination, user=running.user(user))
    return await _entry(running, destination, user)


@router.post("/Remove")
async def remove(wanted: RemoveRequest, running: Envd, user: User) -> dict[str, str]:
    """Delete a file, a link, or a folder with all that is in it. A missing path is no error."""
    with suppress(FileNotFoundError, NotADirectoryError):
        await running.box.aremove(running.path(wanted.path, user), recursive=True, user=running.user(user))
    return {}


@router.post("/CreateWatcher")
async def create_watcher(wanted: WatchRequest, running: Envd, user: User) -> Watcher:
    """Start recording the changes in a folder."""
    return Watcher(watcherId=await running.part(Watchers).create(wanted, user))


@router.post("/GetWatcherEvents")
async def watcher_events(wanted: Watcher, running: Envd) -> dict[str, list[Event]]:
    """Give a watcher's events since the last call. Answer `resource_exhausted` if some were lost."""
    return {"events": await running.part(Watchers).take_events(wanted.watcher_id)}


@router.post("/RemoveWatcher")
async def remove_watcher(wanted: Watcher, running: Envd) -> dict[str, str]:
    """Stop a watcher."""
    await running.part(Watchers).remove(wanted.watcher_id)
    return {}


@router.post("/WatchDir", response_class=Stream, openapi_extra=connect.OPENAPI, status_code=200)
async def watch_folder(request: Request, running: Envd, user: User) -> Stream:
    """Stream the changes in a folder, until `Connect-Timeout-Ms` has passed."""
    wanted, watchers = await connect.only_message(request, WatchRequest), running.part(Watchers)
    interval, deadline = connect.keepalive_seconds(request), time.monotonic() + (connect.timeout(request) or math.inf)

    async def events() -> AsyncGenerator[Json, None]:
        id = await watchers.create(wanted, user)
        try:
            yield {"start": {}}
            while (left := deadline - time.monotonic()) > 0:
                if await watchers.find(id).wait(min(interval, left)):
                    for event in await watchers.take_events(id):
                        yield {"filesystem": event}
                else:
                    yield {"keepalive": {}}
            raise Refusal(408, "The watch reached its timeout")
        finally:
            await watchers.remove(id)

    return connect.reply(events())


async def _details(running: Running, path: str, user: str) -> Details:
    return (await internal.describe(running.box, running.path(path, user), 0, running.user(user), METADATA_PREFIX))[0]


async def _entry(running: Running, path: str, user: str) -> dict[str, EntryInfo]:
    try:
        return {"entry": entry_info(await _details(running, path, user))}
    except NotADirectoryError as error:  # The SDKs' `exists` is false only for `not_found`.
        raise Refusal(404, f"{error.filename}: {error.strerror}") from None


async def _make_top_folder(running: Running, path: str, user: str) -> bool:
    """Create the first folder of `path` as root and give it to the user. Return False if that cannot be done.

    The OpenAI Agents SDK creates `/workspace` as the default user, who cannot write in `/` if the sandbox has root.
    Root creates nothing deeper, because a link that the user made could lead it anywhere.
    """
    if not (name := running.user(user)):
        return False
    run = functools.partial(running.box.arun, cwd="/", env={"PATH": _SYSTEM_PATH})
    owner = await run(["sh", "-c", 'echo "$(id -u):$(id -g)"'], user=name)
    top = "/" + path.lstrip("/").partition("/")[0]
    return (await run(["sh", "-c", 'mkdir -- "$1" && chown -h -- "$2" "$1"', "sh", top, owner.stdout.strip()])).ok


async def _refuse_existing_folder(running: Running, path: str, user: str) -> None:
    with suppress(FileNotFoundError):
        details = await _details(running, path, user)
        if stat.S_ISDIR(details.target_mode or details.mode):
            raise Refusal(409, f"{path}: The folder already exists")
