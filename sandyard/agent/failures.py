"""The errors that end a run when the model fails."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from langchain_core.exceptions import ContextOverflowError

from sandyard.sandboxes.errors import SandyardError, printable
from sandyard.sandboxes.settings.agent import AgentSettings

# LangChain does not give llama.cpp's refusal its own class.
_LLAMA_OVERFLOW = re.compile("exceed_context_size_error|exceeds the available context size")
_LONGEST_QUOTE = 400


class ReplyError(SandyardError):
    """Raised when the model's replies cannot be used, although its server works."""


class ReplyTimeoutError(SandyardError, TimeoutError):
    """Raised when the model does not answer in time."""


class RequestTooLongError(SandyardError, ContextOverflowError):
    """Raised when a request does not fit the model's context window, even after the history is summarised."""


@contextmanager
def explaining_overflow(settings: AgentSettings) -> Iterator[None]:
    """Turn an overflow in the block into a `RequestTooLongError` that gives the server's figures."""
    try:
        yield
    except Exception as error:
        if not (isinstance(error, ContextOverflowError) or _LLAMA_OVERFLOW.search(str(error))):
            raise
        window = settings.context_window
        figures = _server_words(error) or (f"context_window is {window} tokens." if window else "")
        remedy = "check context_window" if window else "set context_window to the window's size"
        raise RequestTooLongError(
            f"The request does not fit the model's context window. {figures}".rstrip()
            + f" Under [agent], {remedy}, keep fewer builtin_tools or lower max_tokens. Or use a larger window."
        ) from error


def _server_words(error: BaseException | None) -> str:
    """Return a sentence with the server's refusal, or "" if the request was never sent."""
    while error and not isinstance(getattr(error, "body", None), dict):
        error = error.__cause__
    body = getattr(error, "body", {})
    details = body["error"] if isinstance(body.get("error"), dict) else body
    if "n_prompt_tokens" in details and "n_ctx" in details:
        return printable(f"It has {details['n_prompt_tokens']} tokens, and the server takes {details['n_ctx']}.")
    message = printable(str(details.get("message", ""))[:_LONGEST_QUOTE])
    return message and f'The server said: "{message}".'
