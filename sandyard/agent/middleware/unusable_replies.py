"""Asks the model again if its final reply is empty, is cut off or is a tool call written as text."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, ToolCallRequest
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolMessage

from sandyard.agent.failures import ReplyError
from sandyard.agent.middleware.base import (
    AsyncCallModel,
    AsyncCallTool,
    CallModel,
    CallTool,
    ToolResult,
    failed_call,
    has_failed,
)
from sandyard.agent.middleware.broken_calls import AT_TOKEN_LIMIT, STOPPED_EARLY, endings_of
from sandyard.agent.tools.base import tool_name


@dataclass(frozen=True)
class _Fault:
    name: str
    to_model: str
    to_user: str


_EMPTY = _Fault(
    "empty",
    "Your reply was empty. Call a tool, or give your answer.",
    "The model's reply was empty, even when it was asked again. Reword the task, or use another model.",
)
_CUT_OFF = _Fault(
    "cut_off",
    "Your reply was cut off at the token limit. Give it again from the start, and make it much shorter.",
    "The model's reply was cut off at the token limit, even when it was asked again. "
    "Raise max_tokens under [agent], or give the model a larger context window.",
)
_CALL_AS_TEXT = _Fault(
    "call_as_text",
    "You wrote a tool call as text, so it did not run. Make it as a real tool call, or give your answer.",
    "The model wrote a tool call as text, even when it was asked again, so the call did not run. "
    "Check that the server has tool calling turned on, with a chat template that suits the model.",
)

_NAME = r'"name"\s*:\s*"([\w-]+)"'
# The markup of the Hermes, Qwen, Llama and Mistral chat templates, which the server should have parsed.
_TAGGED_CALL = re.compile(
    rf"(?:<tool_call>|<\|python_tag\|>|\[TOOL_CALLS\])\s*\[?\s*\{{.{{0,2000}}?{_NAME}|<function=([\w-]+)>", re.DOTALL
)
_FENCE = re.compile(r"\A```\w*|```\Z")
_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)


class UnusableReplies(AgentMiddleware[Any, Any]):
    """Tells the model once what was wrong with its reply, and raises `ReplyError` if the next is no better.

    Neither the faulty reply nor the correction is saved, so the conversation can go on after a failure. A `ReplyError`
    of a sub-agent becomes the result of its `task` call, since the main agent may find another way.
    """

    def wrap_model_call(self, request: ModelRequest[Any], handler: CallModel) -> ModelResponse[Any]:
        response = handler(request)
        again = _second_request(request, response)
        return _accepted(request, handler(again)) if again else response

    async def awrap_model_call(self, request: ModelRequest[Any], handler: AsyncCallModel) -> ModelResponse[Any]:
        response = await handler(request)
        again = _second_request(request, response)
        return _accepted(request, await handler(again)) if again else response

    def wrap_tool_call(self, request: ToolCallRequest, handler: CallTool) -> ToolResult:
        try:
            return handler(request)
        except ReplyError as error:
            return failed_call(request, f"The sub-agent failed. {error}")

    async def awrap_tool_call(self, request: ToolCallRequest, handler: AsyncCallTool) -> ToolResult:
        try:
            return await handler(request)
        except ReplyError as error:
            return failed_call(request, f"The sub-agent failed. {error}")


def _second_request(request: ModelRequest[Any], response: ModelResponse[Any]) -> ModelRequest[Any] | None:
    """Return the request that asks the model to correct its reply, or None if the reply needs no correction."""
    if not (fault := _fault_of(request, response)):
        return None
    history = request.state["messages"]
    if fault is _EMPTY and _work_succeeded(history) and _has_spoken(history):
        return None  # Some models give their answer along with their last call, and then have nothing to add.
    request.runtime.stream_writer({"type": "retry", "reason": fault.name})
    # Some chat templates need the roles to alternate. The whole reply might not fit the window.
    reply = AIMessage(response.result[-1].text.strip()[:300] or "...")
    return request.override(messages=[*request.messages, reply, HumanMessage(fault.to_model)])


def _accepted(request: ModelRequest[Any], response: ModelResponse[Any]) -> ModelResponse[Any]:
    if fault := _fault_of(request, response):
        raise ReplyError(fault.to_user)
    return response


def _fault_of(request: ModelRequest[Any], response: ModelResponse[Any]) -> _Fault | None:
    """Return what is wrong with a final reply. Raise `ReplyError` if the provider stopped it, as it would again."""
    reply = response.result[-1] if response.result else None
    if not isinstance(reply, AIMessage) or reply.tool_calls or response.structured_response is not None:
        return None
    endings, text = endings_of(reply), reply.text.strip()
    if endings & AT_TOKEN_LIMIT:
        return _CUT_OFF
    if reasons := endings & STOPPED_EARLY:
        raise ReplyError(f"The model's provider stopped the reply before its end ({', '.join(sorted(reasons))}).")
    if not text:
        has_other_content = any(block["type"] not in ("text", "reasoning") for block in reply.content_blocks)
        return None if has_other_content or reply.additional_kwargs.get("refusal") else _EMPTY
    return _CALL_AS_TEXT if _names_called(text) & set(map(tool_name, request.tools)) else None


def _names_called(text: str) -> set[str]:
    """Return the tools that `text` tries to call. A call that is quoted as code within an answer does not count."""
    with suppress(ValueError, RecursionError):
        value = json.loads(_FENCE.sub("", text))
        match value[0] if isinstance(value, list) and value else value:
            case {"parameters": {"type": "object"} | {"properties": _}}:  # This describes a tool.
                return set()
            case {"name": str(name), "arguments": dict() | str()} | {"name": str(name), "parameters": dict()}:
                return {name}
    return {name for names in _TAGGED_CALL.findall(_CODE.sub("", text)) for name in names}


def _work_succeeded(history: Sequence[AnyMessage]) -> bool:
    """Return whether the history ends with tool results, none of which failed."""
    results = list(takewhile(lambda message: message.type == "tool", reversed(history)))
    return bool(results) and not any(isinstance(result, ToolMessage) and has_failed(result) for result in results)


def _has_spoken(history: Sequence[AnyMessage]) -> bool:
    """Return whether the model has written any text in this turn."""
    turn = takewhile(lambda message: message.type != "human", reversed(history))
    return any(message.type == "ai" and message.text.strip() for message in turn)
