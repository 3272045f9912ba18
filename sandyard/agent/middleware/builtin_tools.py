"""Applies `builtin_tools`, by hiding the other built-in tools from the model and refusing calls to them."""

import re
from collections.abc import Collection
from typing import Any

from langchain.agents.middleware import ModelRequest, ToolCallRequest
from langchain_core.messages import AnyMessage, ToolMessage
from langchain_core.tools import BaseTool

from sandyard.agent.middleware.base import SimpleMiddleware, reviewed_call
from sandyard.agent.tools.base import require_known, tool_name
from sandyard.sandboxes.errors import ConfigError
from sandyard.sandboxes.settings.agent import AgentSettings

# deepagents' note on a result that it moved to a file has two paragraphs on how to use `read_file`.
_READ_FILE_ADVICE = re.compile(r"\A(Tool result too large.*\n\n)(?:.*read_file.*\n\n)+")


def kept_tools(settings: AgentSettings, built_in: set[str], *, has_skills: bool) -> set[str]:
    """Return the built-in tools that are on. Raise `ConfigError` if another setting needs one that is off."""
    if settings.builtin_tools is None:
        return built_in
    require_known("agent.builtin_tools", settings.builtin_tools, built_in)
    needs = [("read_file", "skills")] if has_skills else []
    for subagent in settings.subagents:
        needs += [(name, f"the sub-agent {subagent.name}") for name in ("task", *(subagent.tools or ()))]
    for name, user in needs:
        if name in built_in and name not in settings.builtin_tools:
            raise ConfigError(f"agent.builtin_tools: {user} cannot work without {name}. Add it to the list")
    return set(settings.builtin_tools)


class WithoutTools(SimpleMiddleware):
    """Hides the tools in `off`, along with the advice to use them in the descriptions of the tools in `on`.

    The tools stay in the graph, because deepagents cannot be built without `read_file` or `task`.
    """

    def __init__(self, off: Collection[str], on: Collection[str]) -> None:
        self._off, self._on = off, on
        # A name such as "delete" is also a plain word, so it counts only where it is marked as a tool's name.
        self._mention = re.compile(
            "|".join(rf"\b{name}\b" if "_" in name else rf"`{name}`|\b{name}(\(|(, \w+)* tool)" for name in off)
        )

    def trim(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        """Return the request without the tools that are off."""
        if not self._off:
            return request
        return request.override(tools=[self._described(t) for t in request.tools if tool_name(t) not in self._off])

    def _edit_request(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        if "read_file" in self._off:
            request = request.override(messages=list(map(_without_read_file, request.messages)))
        return self.trim(request)

    def _refusal(self, request: ToolCallRequest) -> str | None:
        name = reviewed_call(request)["name"]
        return f"You do not have the tool {name}. Use one that you were given." if name in self._off else None

    def _described(self, tool: BaseTool | dict[str, Any]) -> BaseTool | dict[str, Any]:
        if not (isinstance(tool, BaseTool) and tool.name in self._on):
            return tool
        first, *rest = tool.description.split("\n")
        kept = [first, *(line for line in rest if not self._mention.search(line))]
        return tool.model_copy(update={"description": "\n".join(kept)})


def _without_read_file(message: AnyMessage) -> AnyMessage:
    if isinstance(message, ToolMessage) and isinstance(message.content, str):
        return message.model_copy(update={"content": _READ_FILE_ADVICE.sub(r"\1", message.content)})
    return message
