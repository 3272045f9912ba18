"""The base of middleware that changes a request or a reply, or refuses a call, written once for sync and async runs."""

from collections.abc import Awaitable, Callable
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, ToolCallRequest
from langchain_core.messages import AIMessage, ToolCall, ToolMessage
from langgraph.types import Command

ToolResult = ToolMessage | Command[Any]
CallModel = Callable[[ModelRequest[Any]], ModelResponse[Any]]
AsyncCallModel = Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
CallTool = Callable[[ToolCallRequest], ToolResult]
AsyncCallTool = Callable[[ToolCallRequest], Awaitable[ToolResult]]


def failed_call(request: ToolCallRequest, why: str) -> ToolMessage:
    call = request.tool_call
    return ToolMessage(f"Error: {why}", name=call["name"], tool_call_id=call["id"], status="error")


def reviewed_call(request: ToolCallRequest) -> ToolCall:
    """The name and arguments that will run. LangChain puts a reviewer's edit in place only after our middleware."""
    call: ToolCall = request.state.get("hitl_edited_tool_calls", {}).get(request.tool_call["id"], request.tool_call)
    return call


class Shaping(AgentMiddleware[Any, Any]):
    def _shape(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        return request

    def _amend(self, reply: AIMessage) -> None:
        """Change the model's reply in place, before it is saved or reviewed."""

    def _refusal(self, request: ToolCallRequest) -> str | None:
        """Why this call must not run, in words for the model."""
        return None

    def wrap_model_call(self, request: ModelRequest[Any], handler: CallModel) -> ModelResponse[Any]:
        return self._amended(handler(self._shape(request)))

    async def awrap_model_call(self, request: ModelRequest[Any], handler: AsyncCallModel) -> ModelResponse[Any]:
        return self._amended(await handler(self._shape(request)))

    def wrap_tool_call(self, request: ToolCallRequest, handler: CallTool) -> ToolResult:
        return failed_call(request, why) if (why := self._refusal(request)) else handler(request)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: AsyncCallTool) -> ToolResult:
        return failed_call(request, why) if (why := self._refusal(request)) else await handler(request)

    def _amended(self, response: ModelResponse[Any]) -> ModelResponse[Any]:
        for message in response.result:
            if isinstance(message, AIMessage):
                self._amend(message)
        return response
