"""Finds the sandbox and the port that a request names, and checks that the request carries the sandbox's token."""

import base64
import hashlib
import re
import time
from typing import NamedTuple

from starlette.requests import HTTPConnection

from sandyard.server import errors
from sandyard.server.credentials import is_same_secret
from sandyard.server.e2b import network
from sandyard.server.e2b.records import SandboxRecord
from sandyard.server.e2b.sandbox import E2BSandbox
from sandyard.server.e2b.table import SandboxTable
from sandyard.server.errors import Refusal

ENVD_PORT, INTERPRETER_PORT = 49983, 49999
ACCESS_HEADER, TRAFFIC_HEADER = "x-access-token", "e2b-traffic-access-token"

_HOST = re.compile(r"([0-9]{1,5})-(i[0-9a-f]{20})\.")
_PORT = re.compile(r"[0-9]{1,5}")


class Target(NamedTuple):
    sandbox: E2BSandbox
    port: int


def find(request: HTTPConnection, table: SandboxTable) -> Target | None:
    """Return the request's target, or `None` if it names no sandbox. Refuse it if it may not use that target."""
    headers = request.headers
    if named := _HOST.match(headers.get("host", "").lower()):
        port, id = named.groups()
    else:
        port, id = headers.get("e2b-sandbox-port", str(ENVD_PORT)), headers.get("e2b-sandbox-id", "")
    if not (_PORT.fullmatch(port) and 0 < int(port) < 1 << 16):
        raise Refusal(400, "The sandbox's port must be a number from 1 to 65535")
    is_signed = int(port) == ENVD_PORT and request.scope["path"] == "/files" and "signature" in request.query_params
    if not id:
        return Target(_signer(request, list(table.sandboxes.values())), ENVD_PORT) if is_signed else None
    if not (sandbox := table.sandboxes.get(id)):
        raise errors.sandbox_gone()
    if not _has_token(request, table, Target(sandbox, int(port))):
        if not is_signed:
            raise Refusal(401, "This request needs the sandbox's access token")
        _signer(request, [sandbox])
    return Target(sandbox, int(port))


def is_named_by_host(request: HTTPConnection) -> bool:
    """Return whether the request is for a subdomain of the sandbox's own, and not for the server's."""
    return bool(_HOST.match(request.headers.get("host", "").lower()))


def has_port_token(request: HTTPConnection, record: SandboxRecord) -> bool:
    """Return whether the request carries one of the two tokens that open the sandbox's ports."""
    tokens = {ACCESS_HEADER: record.access_token, TRAFFIC_HEADER: record.traffic_token}
    return any(is_same_secret(request.headers.get(name), token) for name, token in tokens.items())


def _has_token(request: HTTPConnection, table: SandboxTable, target: Target) -> bool:
    record = target.sandbox.record
    if target.port == ENVD_PORT:
        return is_same_secret(request.headers.get(ACCESS_HEADER), record.access_token)
    is_public = target.port != INTERPRETER_PORT and network.is_public(table.context.config, record)
    return is_public or has_port_token(request, record)


def _signer(request: HTTPConnection, sandboxes: list[E2BSandbox]) -> E2BSandbox:
    """Return the sandbox whose token signed the URL. A signed URL does not say which one it is for."""
    query = request.query_params
    operation = "read" if request.scope.get("method") in ("GET", "HEAD") else "write"
    expiry = query.get("signature_expiration")
    for sandbox in sandboxes:
        parts = [query.get("path", ""), operation, query.get("username", ""), sandbox.record.access_token]
        digest = hashlib.sha256(":".join(parts if expiry is None else [*parts, expiry]).encode()).digest()
        if is_same_secret(query["signature"], f"v1_{base64.b64encode(digest).decode().rstrip('=')}"):
            if expiry is not None and not (re.fullmatch("[0-9]{1,18}", expiry) and int(expiry) >= time.time()):
                raise Refusal(401, "signature is already expired")  # E2B's tests compare this text.
            return sandbox
    raise Refusal(401, "invalid signature")
