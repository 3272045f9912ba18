"""Enforces `timeout`, the longest wait for one reply.

The limit is not given to the model's client, which would retry a timeout as often as it retries a rate limit.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from typing import Any, TypeVar

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.exceptions import ModelTimeoutError

from sandyard.agent.failures import ReplyTimeoutError
from sandyard.agent.middleware.base import AsyncCallModel, CallModel, in_daemon_thread

T = TypeVar("T")


class ReplyTimeout(AgentMiddleware[Any, Any]):
    """Raises `ReplyTimeoutError` if a model call takes longer than `seconds`, or if the model's client times out."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds

    def wrap_model_call(self, request: ModelRequest[Any], handler: CallModel) -> ModelResponse[Any]:
        return self.limit(lambda: handler(request))

    async def awrap_model_call(self, request: ModelRequest[Any], handler: AsyncCallModel) -> ModelResponse[Any]:
        return await self.alimit(handler(request))

    def limit(self, call: Callable[[], T]) -> T:
        with _explaining_client_timeout():
            if self._seconds is None:
                return call()
            outcome = in_daemon_thread(call)
            if not wait([outcome], min(self._seconds, threading.TIMEOUT_MAX)).done:
                raise self._too_late()
            return outcome.result()

    async def alimit(self, call: Awaitable[T]) -> T:
        with _explaining_client_timeout():
            try:
                async with asyncio.timeout(self._seconds) as timer:
                    return await call
            except TimeoutError:
                if not timer.expired():
                    raise
                raise self._too_late() from None

    def _too_late(self) -> ReplyTimeoutError:
        return ReplyTimeoutError(
            f"The model did not finish its reply within {self._seconds:g} s. "
            "Check that its server is working, or raise timeout under [agent]."
        )


@contextmanager
def _explaining_client_timeout() -> Iterator[None]:
    try:
        yield
    except ModelTimeoutError as error:
        raise ReplyTimeoutError(
            "The model's server did not answer within its client's own timeout. Check that the server is working."
        ) from error
    except TimeoutError as error:
        if not (seconds := getattr(error, "timeout_s", None)):  # OpenAI's client sets this when a stream stalls.
            raise
        raise ReplyTimeoutError(
            f"The model sent nothing for {seconds:g} s. Check that its server is working, or set timeout under [agent]."
        ) from error
