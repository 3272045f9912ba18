"""Finds the part of an error that a user needs, in a tool's result or in an exception from a model's client."""

import json
import re
import textwrap
from contextlib import suppress

from langchain_core.exceptions import (
    ModelAuthenticationError,
    ModelConnectionError,
    ModelError,
    ModelNotFoundError,
    ModelPermissionDeniedError,
    ModelRateLimitError,
)

_MAX_LENGTH = 500
_ADVICE = {
    ModelAuthenticationError: "Check the API key, and that api_key_env under [agent] names its variable.",
    ModelPermissionDeniedError: "Check that your account may use this model.",
    ModelNotFoundError: "Check model and base_url under [agent], or --model and --base-url.",
    ModelRateLimitError: "Try again later, or check your account's quota.",
    ModelConnectionError: "Check that the server is running, and base_url under [agent] or --base-url.",
}
# The frames of a traceback are indented, and the exception is the first line after them that is not.
_TRACEBACK = re.compile(r"^Traceback \(most recent call last\):\n(?:[ \t].*\n)*(\S.*)", re.MULTILINE)


def raised_exception(text: str) -> str | None:
    """Return the line that names the exception of the last Python traceback in `text`, or None if there is none."""
    return found[-1] if (found := _TRACEBACK.findall(text)) else None


def error_message(error: object) -> str:
    """Return an error as one short line. Of a traceback, JSON or a web page, keep only the message."""
    if isinstance(error, str):
        before, brace, rest = error.partition("{")
        with suppress(ValueError, RecursionError):
            if message := _find_message(json.loads(brace + rest)):
                error = before + message
    text = _find_message(error) or str(error)
    if re.match(r"\s*<(!doctype|html)", text, re.IGNORECASE):
        title = re.search(r"<title>([^<]*)", text, re.IGNORECASE)
        text = title[1] if title else "The reply is a web page"
    line = " ".join((raised_exception(text) or text).split())
    return line if len(line) <= _MAX_LENGTH else f"{textwrap.wrap(line[: _MAX_LENGTH + 1], _MAX_LENGTH)[0]}…"


def explain_model_error(failure: Exception) -> str | None:
    """Return the message for a failed request to a model, or None if `failure` is something else."""
    status, body = getattr(failure, "status_code", None), getattr(failure, "body", None)
    # LangChain has no class for some statuses, such as 402 and 413, so the client's own exception arrives.
    is_from_client = type(failure).__module__.partition(".")[0] in ("openai", "anthropic")
    if not (isinstance(failure, ModelError) or is_from_client):
        return None
    heading = f"The model failed with HTTP status {status}" if status else "The model failed"
    url = getattr(getattr(failure, "request", None), "url", None)
    if isinstance(failure, ModelConnectionError) and url is not None:
        heading = f"The connection to the model at {url.netloc.decode()} failed"
        body = _first_cause(failure)
    message = f"{heading}: {error_message(body or str(failure)).rstrip('.')}."
    return "\n".join([message, *(advice for kind, advice in _ADVICE.items() if isinstance(failure, kind))])


def _find_message(body: object) -> str | None:
    while isinstance(body, dict):
        body = body.get("error") if isinstance(body.get("error"), dict) else _message_field(body)
    return body if isinstance(body, str) else None


def _message_field(body: dict[str, object]) -> object:
    return body.get("message") or body.get("error") or body.get("detail")


def _first_cause(failure: BaseException) -> str:
    """Return the message of the innermost cause that has one, because the client says only "Connection error"."""
    return (failure.__cause__ and _first_cause(failure.__cause__)) or str(failure)
