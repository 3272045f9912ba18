"""Decides which headers pass between a client and a port of a sandbox."""

import re
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection

from sandyard.server.credentials import basic_user
from sandyard.server.e2b import network, targets
from sandyard.server.e2b.targets import Target

RawHeaders = list[tuple[bytes, bytes]]

_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"),
    *(b"te", b"trailer", b"transfer-encoding", b"upgrade"),
}
_NOT_FOR_THE_SANDBOX = {
    *(targets.ACCESS_HEADER.encode(), targets.TRAFFIC_HEADER.encode(), b"e2b-sandbox-id", b"e2b-sandbox-port"),
    *(b"host", b"x-forwarded-host", b"x-forwarded-proto", b"expect", b"sec-websocket-extensions"),
}
# These act beyond the sandbox's own origin, or on a proxy in front of the server. The server adds a date of its own.
_NOT_FOR_THE_CLIENT = {b"alt-svc", b"clear-site-data", b"date", b"set-cookie2", b"x-accel-redirect", b"x-sendfile"}
# A request that names its sandbox in headers has the server's own origin, which is also that of the operator's page.
_NOT_ON_OUR_ORIGIN = {b"cache-control", b"set-cookie", b"strict-transport-security"}
_ON_OUR_ORIGIN = [(b"cache-control", b"no-store"), (b"content-security-policy", b"sandbox")]
_API_KEY = re.compile(rb"e2b_[0-9a-f]{40}")


def for_sandbox(request: HTTPConnection, target: Target) -> RawHeaders:
    """Return a request's headers without the server's credentials. An application's own credentials are kept."""
    record, host = target.sandbox.record, request.headers.get("host", "localhost").encode("latin-1")
    tokens = record.access_token.encode(), record.traffic_token.encode()

    def is_secret(name: bytes, value: bytes) -> bool:
        if name == b"authorization":
            value += basic_user(Headers(raw=[(name, value)])).encode()
        return bool(_API_KEY.search(value)) or any(token in value for token in tokens)

    kept = [each for each in _end_to_end(request.headers.raw, _NOT_FOR_THE_SANDBOX) if not is_secret(*each)]
    return [
        (b"Host", network.masked_host(record, target.port).encode() or host),
        *kept,
        (b"X-Forwarded-Host", host),
        (b"X-Forwarded-Proto", b"https" if request.scope["scheme"] in ("https", "wss") else b"http"),
    ]


def for_client(request: HTTPConnection, headers: Iterable[tuple[bytes, bytes]]) -> RawHeaders:
    """Return a reply's headers without those that could affect the server's domain, or another sandbox's."""
    if not targets.is_named_by_host(request):
        return _end_to_end(headers, _NOT_FOR_THE_CLIENT | _NOT_ON_OUR_ORIGIN) + _ON_OUR_ORIGIN
    kept = _end_to_end(headers, _NOT_FOR_THE_CLIENT)
    return [(name, _without_domain(value) if name == b"set-cookie" else value) for name, value in kept]


def _without_domain(cookie: bytes) -> bytes:
    pair, *attributes = cookie.split(b";")
    return b";".join([pair, *(each for each in attributes if b"domain" not in each.partition(b"=")[0].lower())]).strip()


def _end_to_end(headers: Iterable[tuple[bytes, bytes]], unwanted: set[bytes]) -> RawHeaders:
    found = [(name.lower(), value) for name, value in headers]
    listed = b",".join(value for name, value in found if name == b"connection").lower().split(b",")
    dropped = _HOP_BY_HOP | unwanted | ({name.strip() for name in listed} - {b"content-length"})
    if any(name == b"transfer-encoding" for name, _ in found):  # That decided where the body ends.
        dropped.add(b"content-length")
    return [each for each in found if each[0] not in dropped]
