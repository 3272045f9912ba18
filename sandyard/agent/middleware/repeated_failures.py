"""Notices a model that keeps making the same failing tool call, tells it so, and ends the run if it goes on."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from langchain.agents.middleware import ModelRequest
from langchain_core.messages import AIMessage, AnyMessage, ToolMessage

from sandyard.agent.failures import ReplyError
from sandyard.agent.middleware.base import SimpleMiddleware, has_failed
from sandyard.sandboxes.errors import printable

_TELL_AT, _STOP_AT = 3, 6
_ADVICE = "[This call keeps failing in the same way. Do not repeat it. Try another way, or say what is wrong.]"
_WAITS = re.compile(r"(\b|\\[nt])sleep[ (]")  # It searches JSON, where a line break is two characters.


class RepeatedFailures(SimpleMiddleware):
    """Counts the replies in which a call failed with the same arguments and result, since any call last succeeded."""

    def _edit_request(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        if not (repeats := _failures(request.state["messages"]).most_common(1)):
            return request
        (name, _arguments, result), count = repeats[0]
        if count >= _STOP_AT:
            raise ReplyError(
                f"The model made the same failing call to {printable(name)} {count} times, although it was told to "
                f"stop. Reword the task, or use another model. The result ended: {printable(_ending(result))}"
            )
        *earlier, last = request.messages
        if count < _TELL_AT or not (isinstance(last, ToolMessage) and isinstance(last.content, str)):
            return request
        if not last.text.startswith(result):  # The model has moved on to another call.
            return request
        told = last.model_copy(update={"content": f"{last.content}\n{_ADVICE}"})
        return request.override(messages=[*earlier, told])


def _failures(history: Sequence[AnyMessage]) -> Counter[tuple[str, str, str]]:
    counts: Counter[tuple[str, str, str]] = Counter()
    results: dict[str | None, str] = {}
    for message in reversed(history):
        if isinstance(message, ToolMessage) and has_failed(message):
            results[message.tool_call_id] = str(message.text)
        elif isinstance(message, AIMessage) and message.tool_calls:
            calls = {
                (call["name"], json.dumps(call["args"], sort_keys=True, default=str), results.get(call["id"], ""))
                for call in message.tool_calls
            }
            # A call that sleeps is polling, which is meant to fail until something is ready.
            counts.update(call for call in calls if not _WAITS.search(call[1]))
        else:
            break
    return counts


def _ending(result: str) -> str:
    return " ".join(result[-200:].split())
