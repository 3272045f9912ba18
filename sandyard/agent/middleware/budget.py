"""Enforces `max_steps` and `max_time`. The main agent and its sub-agents share one budget for each turn."""

import asyncio
import contextvars
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from typing import Any, TypeVar

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, ToolCallRequest
from langchain_core.messages import AIMessage
from langgraph.errors import GraphRecursionError

from sandyard.agent.middleware.base import (
    AsyncCallModel,
    AsyncCallTool,
    CallModel,
    CallTool,
    ToolResult,
    failed_call,
    in_daemon_thread,
)
from sandyard.backends.langgraph_thread import running_thread
from sandyard.sandboxes.settings.agent import AgentSettings

T = TypeVar("T")

OUT_OF_TIME = "The call was cut short, because the run reached its time limit."
_TOO_LONG = "The sub-agent took too many steps, and was stopped."

# A synchronous call cannot be cancelled, only abandoned. These tools stop themselves at the time limit, so we wait this
# many extra seconds for them.
_SECONDS_TO_STOP = {"execute": 10, "python": 10, "task": 20}

seconds_left: contextvars.ContextVar[float | None] = contextvars.ContextVar("seconds_left", default=None)


class TurnBudget:
    """Counts the steps and seconds that are left in a turn.

    Time counts only while a model or a tool is running, so waiting for approval uses none.
    """

    def __init__(self, settings: AgentSettings) -> None:
        self._steps, self._seconds = settings.max_steps, settings.max_time
        self._lock = threading.Lock()
        self._workers, self._read_at = 0, 0.0

    def take_step(self) -> bool:
        with self._lock:
            self._steps -= 1
            return self._steps >= 0

    @contextmanager
    def working(self) -> Iterator[float | None]:
        """Count the time spent in this block, and yield the seconds that are left, or None if there is no limit."""
        left = self._count_worker(+1)
        token = seconds_left.set(left)
        try:
            yield left
        finally:
            seconds_left.reset(token)
            self._count_worker(-1)

    def _count_worker(self, change: int) -> float | None:
        with self._lock:
            now = time.monotonic()
            if self._workers and self._seconds is not None:
                self._seconds = max(0, self._seconds - (now - self._read_at))
            self._workers, self._read_at = self._workers + change, now
            return self._seconds


class Budget(AgentMiddleware[Any, Any]):
    """Middleware that ends the run when the budget is used up, by giving a final answer in place of the model."""

    def __init__(self, settings: AgentSettings, budgets: dict[str, TurnBudget]) -> None:
        self._settings, self._budgets = settings, budgets

    @property
    def name(self) -> str:
        return "Budget"  # Shared with MainBudget, so that a sub-agent's own Budget replaces an inherited MainBudget.

    def wrap_model_call(self, request: ModelRequest[Any], handler: CallModel) -> ModelResponse[Any]:
        if not self._budget().take_step():
            return self._stop(request, "max_steps")
        return self._within_time_limit(lambda: handler(request)) or self._stop(request, "max_time")

    async def awrap_model_call(self, request: ModelRequest[Any], handler: AsyncCallModel) -> ModelResponse[Any]:
        if not self._budget().take_step():
            return self._stop(request, "max_steps")
        return await self._awithin_time_limit(lambda: handler(request)) or self._stop(request, "max_time")

    def wrap_tool_call(self, request: ToolCallRequest, handler: CallTool) -> ToolResult:
        grace = _SECONDS_TO_STOP.get(request.tool_call["name"], 0)
        try:
            return self._within_time_limit(lambda: handler(request), grace) or failed_call(request, OUT_OF_TIME)
        except GraphRecursionError:  # deepagents gives sub-agents a fixed recursion limit.
            return failed_call(request, _TOO_LONG)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: AsyncCallTool) -> ToolResult:
        try:
            return await self._awithin_time_limit(lambda: handler(request)) or failed_call(request, OUT_OF_TIME)
        except GraphRecursionError:
            return failed_call(request, _TOO_LONG)

    def _budget(self) -> TurnBudget:
        return self._budgets.setdefault(running_thread(), TurnBudget(self._settings))

    def _within_time_limit(self, work: Callable[[], T], grace: float = 0) -> T | None:
        with self._budget().working() as left:
            if left is None:
                return work()
            if not left:
                return None
            outcome = in_daemon_thread(work)
            return outcome.result() if wait([outcome], min(left + grace, threading.TIMEOUT_MAX)).done else None

    async def _awithin_time_limit(self, work: Callable[[], Awaitable[T]]) -> T | None:
        with self._budget().working() as left:
            if left == 0:
                return None
            seconds_left.set(None)  # Cancellation stops the command, so it does not need its own timeout.
            try:
                async with asyncio.timeout(left) as timer:
                    return await work()
            except TimeoutError:
                if not timer.expired():
                    raise
                return None

    def _stop(self, request: ModelRequest[Any], reason: str) -> ModelResponse[Any]:
        limit = f"{self._settings.max_steps} steps" if reason == "max_steps" else f"{self._settings.max_time:g} s"
        return ModelResponse([AIMessage(f"Stopped before finishing: the run reached its limit of {limit} ({reason}).")])


class MainBudget(Budget):
    """The main agent's `Budget`, which also resets the budget for each turn and streams a "stopped" event."""

    def before_agent(self, state: Any, runtime: Any) -> None:
        self._budgets.pop(running_thread(), None)

    def after_agent(self, state: Any, runtime: Any) -> None:
        self._budgets.pop(running_thread(), None)

    def _stop(self, request: ModelRequest[Any], reason: str) -> ModelResponse[Any]:
        request.runtime.stream_writer({"type": "stopped", "reason": reason})
        return super()._stop(request, reason)
