"""Signs and checks the URLs to which a client uploads a build's files. The SDKs send no key with an upload."""

import hmac
import secrets
import time
from urllib.parse import urlencode

from starlette.requests import HTTPConnection

from sandyard.server.credentials import is_same_secret
from sandyard.server.errors import Refusal

VALID_SECONDS = 3600
_SECRET = secrets.token_bytes(32)  # A build does not outlive the server's process, so its URLs need not.


def for_upload(request: HTTPConnection, owner: str) -> str:
    """Return the request's own URL, with a signature that allows a `PUT` to it on behalf of the key `owner`."""
    expires = str(int(time.time()) + VALID_SECONDS)
    query = {"owner": owner, "expires": expires, "signature": _signature(request, owner, expires)}
    return str(request.url.replace(query=urlencode(query)))


def signer(request: HTTPConnection) -> str | None:
    """Return the name of the key that an upload is signed for, or `None` if the request is not a signed upload."""
    is_upload = request.scope.get("method") == "PUT" and request.scope["path"].startswith("/templates/")
    if not (is_upload and "signature" in request.query_params):
        return None
    owner, expires, signature = (request.query_params.get(name, "") for name in ("owner", "expires", "signature"))
    if not is_same_secret(signature, _signature(request, owner, expires)) or int(expires) < time.time():
        raise Refusal(401, "This URL has expired, or its signature is invalid. Start the build again")
    return owner


def _signature(request: HTTPConnection, owner: str, expires: str) -> str:
    return hmac.digest(_SECRET, ascii((request.scope["path"], owner, expires)).encode(), "sha256").hex()
