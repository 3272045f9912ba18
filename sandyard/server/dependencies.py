"""The parameter types through which a route gets the server's objects, and the caller that `access.py` found."""

from typing import Annotated

from fastapi import Depends
from starlette.requests import HTTPConnection

from sandyard.server.context import Context
from sandyard.server.errors import Refusal
from sandyard.server.keys import Key


async def _context(request: HTTPConnection) -> Context:
    context: Context = request.app.state.context
    return context


async def require_key(request: HTTPConnection) -> Key:
    key: Key | None = request.state.key
    if not key:
        raise Refusal(401, "This route needs an API key, and a request that names no sandbox")
    return key


async def require_admin(request: HTTPConnection) -> Key:
    if not (key := await require_key(request)).is_admin:
        raise Refusal(403, "This route needs an admin key. `sandyard keys create --admin` makes one")
    return key


ServerContext = Annotated[Context, Depends(_context)]
AnyKey = Annotated[Key, Depends(require_key)]
AdminKey = Annotated[Key, Depends(require_admin)]
