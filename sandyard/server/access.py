"""Authenticates every request before a route sees it, and before its body is read.

A request that names a sandbox needs that sandbox's token. The upload of a build's files needs a signed URL. Any other
request needs a key, except `/health`.
"""

from contextlib import ExitStack

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket

from sandyard.server import credentials, errors
from sandyard.server.bodies import LimitedBody
from sandyard.server.context import Context
from sandyard.server.e2b import targets
from sandyard.server.e2b.builds import signed_urls
from sandyard.server.e2b.table import SandboxTable
from sandyard.server.errors import Refusal

_ASK_FOR_KEY = {"WWW-Authenticate": 'Basic realm="Sandyard: give the key as the user name"'}


class Authentication:
    """ASGI middleware that sets `key`, `target` or `uploader` in `request.state`, or else refuses the request."""

    def __init__(self, app: ASGIApp, context: Context, table: SandboxTable) -> None:
        self._app, self._context, self._table = app, context, table

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        request = HTTPConnection(scope)
        if scope["type"] == "http":
            receive = LimitedBody(request, receive, self._context.settings.max_body)
        with ExitStack() as in_progress:
            try:
                if owner := self._authenticate(request):
                    in_progress.enter_context(self._context.activity.request(owner))
            except errors.EXPECTED as error:
                await _refuse(request, error, receive, send)
                return
            await self._app(scope, receive, send)

    def _authenticate(self, request: HTTPConnection) -> str | None:
        """Return the name of the key that the request counts against, or `None` if it needs none."""
        request.state.key = request.state.target = request.state.uploader = None
        if target := targets.find(request, self._table):
            if not self._context.keys.named(owner := target.sandbox.record.owner):
                raise Refusal(401, "The key that this sandbox belongs to has been removed")
            request.state.target = target
            return owner
        if request.scope["path"] == "/health":
            return None
        _refuse_other_sites(request)
        if uploader := signed_urls.signer(request):
            if not self._context.keys.named(uploader):
                raise Refusal(401, "The key that this URL was made for has been removed")
            request.state.uploader = uploader
            return uploader
        if not (key := self._context.keys.find(credentials.api_key(request.headers))):
            raise Refusal(401, "This request needs a valid API key. `sandyard keys create` makes one", _ASK_FOR_KEY)
        request.state.key = key
        return key.name


def _refuse_other_sites(request: HTTPConnection) -> None:
    """Refuse what another site's page makes a browser send, since the browser adds the key that it has remembered."""
    headers = request.headers
    is_foreign = "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
    is_link = headers.get("sec-fetch-dest") == "document" and request.scope.get("method") == "GET"
    if is_foreign or (headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_link):
        raise Refusal(403, "A page from another site cannot use this server")


async def _refuse(request: HTTPConnection, error: Exception, receive: Receive, send: Send) -> None:
    reply = await errors.error_reply(request, error)
    if request.scope["type"] == "websocket":
        await WebSocket(request.scope, receive, send).send_denial_response(reply)
    else:
        await reply(request.scope, receive, send)
