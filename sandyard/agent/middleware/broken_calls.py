"""Refuses tool calls that were cut off or whose arguments are not a JSON object, and tells the model why."""

import json
import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import takewhile
from typing import Any
from uuid import UUID

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, AIMessageChunk, AnyMessage, ToolCall, ToolMessage
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.tracers.context import register_configure_hook
from pydantic import ValidationError

from sandyard.agent.middleware.base import AsyncCallModel, CallModel
from sandyard.sandboxes.errors import SandyardError

_MAX_IN_A_ROW = 5
_REFUSED = "sandyard_refused"  # the key in `response_metadata` that marks a reply with a refused call

_TOKEN_LIMIT = (
    "Your reply was cut off at the token limit, so none of its tool calls ran. "
    "Send less in one reply: make fewer calls, or write a long file in several parts."
)
_STOPPED = "The model's provider stopped your reply before its end, so none of its tool calls ran."
_NOT_JSON = "The call did not run, because its arguments were cut off or are not a valid JSON object. Send it again."

# How a reply ended, as reported by OpenAI's two APIs, Anthropic and Google, and as normalized by LangChain.
_FINISH_KEYS = ("normalized_finish_reason", "finish_reason", "stop_reason", "status")
AT_TOKEN_LIMIT = {"length", "max_tokens", "context_exceeded", "model_context_window_exceeded"}
STOPPED_EARLY = {"content_filter", "refusal", "incomplete", "failed", "error"}


class BrokenCalls(AgentMiddleware[Any, Any]):
    """Answers each cut-off or malformed tool call with an error, so that it is never offered for approval or run.

    Without this middleware, LangChain would complete the partial JSON of a streamed call and run it. If the reply was
    not streamed, LangChain would end the turn.
    """

    def wrap_model_call(self, request: ModelRequest[Any], handler: CallModel) -> ModelResponse[Any]:
        with _recording() as stream:
            try:
                response = handler(request)
            except ValidationError as error:
                response = _unparsed_reply(error)
        return _checked(response, stream, request.state["messages"])

    async def awrap_model_call(self, request: ModelRequest[Any], handler: AsyncCallModel) -> ModelResponse[Any]:
        with _recording() as stream:
            try:
                response = await handler(request)
            except ValidationError as error:
                response = _unparsed_reply(error)
        return _checked(response, stream, request.state["messages"])


class _StreamedCalls(BaseCallbackHandler):
    """Records the arguments of streamed calls as the model sent them. The finished message has only the parsed form."""

    run_inline = True

    def __init__(self) -> None:
        self._chunks: defaultdict[UUID, list[AIMessageChunk]] = defaultdict(list)

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, run_id: UUID, **_others: Any) -> None:
        if getattr(message := getattr(chunk, "message", None), "tool_call_chunks", None):
            assert isinstance(message, AIMessageChunk)
            self._chunks[run_id].append(message)

    def are_valid(self, *, is_finished: bool) -> dict[str | None, bool]:
        """Return whether each call's arguments are a JSON object, by call id.

        If the model was retried, the last try counts.
        """
        verdicts: dict[str | None, bool] = {}
        for chunks in self._chunks.values():
            calls = add_ai_message_chunks(*chunks).tool_call_chunks
            # Empty arguments are valid only if the reply finished. They can mean that the tool takes none, or that the
            # stream ended before they arrived.
            broken = {call["id"] for call in calls if not (_is_object(call["args"]) if call["args"] else is_finished)}
            verdicts |= {call["id"]: call["id"] not in broken for call in calls}
        return verdicts


_recorder: ContextVar[_StreamedCalls | None] = ContextVar("sandyard_streamed_calls", default=None)
register_configure_hook(_recorder, inheritable=True)


@contextmanager
def _recording() -> Iterator[_StreamedCalls]:
    token = _recorder.set(stream := _StreamedCalls())
    try:
        yield stream
    finally:
        _recorder.reset(token)


def _unparsed_reply(error: ValidationError) -> ModelResponse[Any]:
    """Return a reply with one invalid call, in place of one that LangChain could not turn into a message.

    That happens when a reply that is not streamed has arguments that are JSON, but not an object.
    """
    if error.title != "AIMessage" or any(fault["loc"][:1] != ("tool_calls",) for fault in error.errors()):
        raise error
    return ModelResponse([AIMessage("", invalid_tool_calls=[{"id": None, "name": None, "args": None, "error": None}])])


def _checked(response: ModelResponse[Any], stream: _StreamedCalls, history: Sequence[AnyMessage]) -> ModelResponse[Any]:
    reply = next((message for message in reversed(response.result) if isinstance(message, AIMessage)), None)
    if reply is None or not (reply.tool_calls or reply.invalid_tool_calls):
        return response
    broken, why = _find_broken(reply, stream)
    if not broken:
        return response
    if _refused_in_a_row(history) + 1 >= _MAX_IN_A_ROW:
        raise SandyardError(
            f"The model's last {_MAX_IN_A_ROW} replies each had a tool call that was cut off or was not valid JSON. "
            "Those calls did not run. Raise max_tokens under [agent], or use another model."
        )
    errors = [
        ToolMessage(f"Error: {why}", name=call["name"], tool_call_id=call["id"], status="error")
        for call in _drop_arguments(reply, broken)
    ]
    # LangChain has already answered a call that carries the structured response. Drop that answer if the call is
    # broken.
    kept = [each for each in response.result if not (isinstance(each, ToolMessage) and each.tool_call_id in broken)]
    return ModelResponse([*kept, *errors], response.structured_response if kept == response.result else None)


def endings_of(reply: AIMessage) -> set[str]:
    """Return the words with which the provider and LangChain say why the reply ended."""
    return {str(value).lower() for key in _FINISH_KEYS if (value := reply.response_metadata.get(key))}


def _find_broken(reply: AIMessage, stream: _StreamedCalls) -> tuple[set[str | None], str]:
    """Return the ids of the calls that must not run, and the reason to give the model."""
    endings = endings_of(reply)
    parsed, unparsed = {call["id"] for call in reply.tool_calls}, {call["id"] for call in reply.invalid_tool_calls}
    if endings & (AT_TOKEN_LIMIT | STOPPED_EARLY):
        # Some servers close the JSON of a call that they cut off, so valid arguments prove nothing here.
        return parsed | unparsed, _TOKEN_LIMIT if endings & AT_TOKEN_LIMIT else _STOPPED
    is_valid = stream.are_valid(is_finished=bool(endings))
    return unparsed | {call for call in parsed if not is_valid.get(call, True)}, _NOT_JSON


def _drop_arguments(reply: AIMessage, broken: set[str | None]) -> list[ToolCall]:
    """Empty the arguments of the broken calls, and return those calls. Servers refuse a history with invalid JSON."""
    calls: list[ToolCall] = []
    emptied: list[ToolCall] = []
    for call in (*reply.tool_calls, *reply.invalid_tool_calls):
        if call["id"] in broken:
            call_id = call["id"] or f"call_{secrets.token_hex(8)}"
            emptied.append(ToolCall(type="tool_call", id=call_id, name=call["name"] or "unknown", args={}))
        calls.append(emptied[-1] if call["id"] in broken else call)  # type: ignore[arg-type]  # A valid call.
    reply.tool_calls, reply.invalid_tool_calls = calls, []
    reply.response_metadata[_REFUSED] = True
    if isinstance(reply.content, list):
        reply.content = [_emptied(block, broken) if isinstance(block, dict) else block for block in reply.content]
    return emptied


def _emptied(block: dict[str, Any], broken: set[str | None]) -> dict[str, Any]:
    """Return a content block without the arguments, if it is a copy of a broken call."""
    if block.get("call_id", block.get("id")) not in broken:
        return block
    rest: Mapping[str, Any] = {key: value for key, value in block.items() if key not in ("partial_json", "error")}
    match block.get("type"):
        case "function_call":  # OpenAI's Responses API
            return {**rest, "arguments": "{}"}
        case "tool_use":  # Anthropic
            return {**rest, "input": {}}
        case "tool_call" | "tool_call_chunk" | "invalid_tool_call":  # LangChain's standard blocks
            return {**rest, "type": "tool_call", "args": {}}
    return block


def _refused_in_a_row(history: Sequence[AnyMessage]) -> int:
    latest_first = (message for message in reversed(history) if not isinstance(message, ToolMessage))
    return len(list(takewhile(lambda message: _REFUSED in message.response_metadata, latest_first)))


def _is_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text, strict=False), dict)  # LangChain also allows raw line breaks in a string.
    except (ValueError, RecursionError):
        return False
