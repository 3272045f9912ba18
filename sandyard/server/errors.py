"""Turns exceptions into HTTP replies."""

import errno
from collections.abc import Mapping

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.responses import JSONResponse

from sandyard.sandboxes.errors import ConfigError, SandboxLostError, SandyardError

EXPECTED = (HTTPException, RequestValidationError, ValidationError, ClientDisconnect, SandyardError, OSError)

_STATUS_OF_ERRNO = {errno.ENOENT: 404, errno.EEXIST: 409, errno.EFBIG: 413, errno.ENOSPC: 507, errno.EDQUOT: 507}
_CONNECT_SERVICES = ("/process.Process/", "/filesystem.Filesystem/")
_CONNECT_CODES = {
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    408: "deadline_exceeded",
    409: "already_exists",
    500: "internal",
    502: "unavailable",
    503: "unavailable",
    **dict.fromkeys((413, 429, 507), "resource_exhausted"),
}
_MOST_PROBLEMS = 5


class Refusal(HTTPException):
    """Ends a request with an HTTP status and a message for the client."""

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(status, message, headers)


class ErrorReply(BaseModel):
    """The body of every error. The code is the HTTP status, or its name in the Connect protocol."""

    code: int | str
    message: str


def unsupported(feature: str) -> Refusal:
    """Return the refusal for a part of a protocol that the server lacks. Clients do not retry its status."""
    return Refusal(400, f"This Sandyard server does not support {feature}")


def sandbox_gone(reason: object = "It has ended, or is paused") -> Refusal:
    """Return the refusal for a sandbox that is not running. E2B's SDKs look for the words "was not found"."""
    return Refusal(502, f"The sandbox was not found. {reason}")


def as_refusal(error: Exception) -> HTTPException:
    """Return the status and the message for one of the `EXPECTED` exceptions."""
    match error:
        case HTTPException():
            return error
        case RequestValidationError() | ValidationError():
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:_MOST_PROBLEMS])
            return Refusal(400, "; ".join(problems))
        case ConfigError() | ClientDisconnect():
            return Refusal(400, str(error))
        case SandboxLostError():
            return sandbox_gone(error)
        case SandyardError():
            return Refusal(500, str(error))
        case OSError():
            text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
            return Refusal(_STATUS_OF_ERRNO.get(error.errno or 0, 400), text)
    raise error


def error_body(error: Exception, *, is_connect: bool = False) -> dict[str, int | str]:
    refusal = as_refusal(error)
    code = _CONNECT_CODES.get(refusal.status_code, "invalid_argument") if is_connect else refusal.status_code
    return {"code": code, "message": refusal.detail.encode(errors="replace").decode()}


async def error_reply(request: HTTPConnection, error: Exception) -> JSONResponse:
    refusal = as_refusal(error)
    body = error_body(refusal, is_connect=request.scope["path"].startswith(_CONNECT_SERVICES))
    return JSONResponse(body, refusal.status_code, refusal.headers)
