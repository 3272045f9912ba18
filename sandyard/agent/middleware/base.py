"""Provides a base class and helpers for middleware that behaves the same in sync and async runs."""

import contextvars
import re
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, ToolCallRequest
from langchain_core.messages import AIMessage, ToolCall, ToolMessage
from langgraph.types import Command

T = TypeVar("T")
ToolResult = ToolMessage | Command[Any]
CallModel = Callable[[ModelRequest[Any]], ModelResponse[Any]]
AsyncCallModel = Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
CallTool = Callable[[ToolCallRequest], ToolResult]
AsyncCallTool = Callable[[ToolCallRequest], Awaitable[ToolResult]]


def failed_call(request: ToolCallRequest, why: str) -> ToolMessage:
    call = request.tool_call
    return ToolMessage(f"Error: {why}", name=call["name"], tool_call_id=call["id"], status="error")


def has_failed(result: ToolMessage) -> bool:
    """Return whether a tool reported an error, or ran a command or Python code that exited with one."""
    exit_code = result.artifact.get("exit_code") if isinstance(result.artifact, dict) else None
    has_raised = result.name == "python" and re.search(r"\[Exit code -?\d+\]\Z", result.text)
    return result.status == "error" or bool(exit_code or has_raised)


def in_daemon_thread(work: Callable[[], T]) -> Future[T]:
    """Run `work` in a daemon thread. A thread pool would make the program wait for abandoned work before it exits."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    return outcome


def reviewed_call(request: ToolCallRequest) -> ToolCall:
    """Return the tool call as it will run, including any edit that the user made when approving it.

    `request.tool_call` is not enough, because LangChain applies the edit only after our middleware has run.
    """
    call: ToolCall = request.state.get("hitl_edited_tool_calls", {}).get(request.tool_call["id"], request.tool_call)
    return call


class SimpleMiddleware(AgentMiddleware[Any, Any]):
    """A base class for middleware that edits model requests, edits replies or refuses tool calls.

    A subclass overrides the hooks that it needs, and they are used in both sync and async runs.
    """

    def _edit_request(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        return request

    def _edit_reply(self, reply: AIMessage) -> None:
        """Change the model's reply in place, before it is saved or reviewed."""

    def _refusal(self, request: ToolCallRequest) -> str | None:
        """Return a message that tells the model why this call must not run, or None to let it run."""
        return None

    def wrap_model_call(self, request: ModelRequest[Any], handler: CallModel) -> ModelResponse[Any]:
        return self._edit_replies(handler(self._edit_request(request)))

    async def awrap_model_call(self, request: ModelRequest[Any], handler: AsyncCallModel) -> ModelResponse[Any]:
        return self._edit_replies(await handler(self._edit_request(request)))

    def wrap_tool_call(self, request: ToolCallRequest, handler: CallTool) -> ToolResult:
        return failed_call(request, why) if (why := self._refusal(request)) else handler(request)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: AsyncCallTool) -> ToolResult:
        return failed_call(request, why) if (why := self._refusal(request)) else await handler(request)

    def _edit_replies(self, response: ModelResponse[Any]) -> ModelResponse[Any]:
        for message in response.result:
            if isinstance(message, AIMessage):
                self._edit_reply(message)
        return response
