"""Reads the credentials in a request's headers."""

import base64
import hmac
from contextlib import suppress

from starlette.datastructures import Headers


def api_key(headers: Headers) -> str:
    """Return the key from `X-API-KEY`, a bearer token or basic authentication's user name, or else nothing."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return (headers.get("x-api-key") or (token if scheme.lower() == "bearer" else basic_user(headers))).strip()


def basic_user(headers: Headers) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    with suppress(ValueError):
        if scheme.lower() == "basic":
            return base64.b64decode(token).decode().partition(":")[0]
    return ""


def is_same_secret(given: str | None, expected: str) -> bool:
    return hmac.compare_digest((given or "").encode(errors="replace"), expected.encode())
