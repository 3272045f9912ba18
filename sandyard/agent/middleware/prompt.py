"""Adds a description of the sandbox to the model's system prompt."""

from collections.abc import Set
from typing import Any

from langchain.agents.middleware import ModelRequest
from langchain_core.messages import SystemMessage

from sandyard.agent.middleware.base import SimpleMiddleware
from sandyard.sandboxes.lifecycle.named import DEFAULT_TTL
from sandyard.sandboxes.settings.config import Config
from sandyard.toolkit import prompts

# When a backend has routes, deepagents adds a section with this heading, which wrongly tells the model that commands
# run on the host. We remove that section.
_HOST_SHELL_HEADING = "## Shell paths vs. virtual paths"
_FILE_TOOLS = frozenset({"ls", "read_file", "write_file", "edit_file", "delete", "glob", "grep"})


class SandboxPrompt(SimpleMiddleware):
    """Middleware that puts the given paragraphs at the start of the system prompt."""

    def __init__(self, *paragraphs: str) -> None:
        self._text = "\n\n".join(filter(None, paragraphs))

    def _edit_request(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        blocks: list[Any] = [{"type": "text", "text": f"{self._text}\n\n"}] if self._text else []
        for block in request.system_message.content_blocks if request.system_message else ():
            if block["type"] != "text":
                blocks.append(block)
            elif (text := block["text"].partition(_HOST_SHELL_HEADING)[0]).strip():
                blocks.append({**block, "text": text})
        return request.override(system_message=SystemMessage(content_blocks=blocks) if blocks else None)


def describe_sandbox(config: Config, tools: Set[str] = _FILE_TOOLS | {"execute"}, *, is_fork: bool = False) -> str:
    """Describe the sandbox to a model that has these built-in tools. Return "" if none of them uses the sandbox."""
    if not tools - {"task", "write_todos"}:
        return ""
    lifetime = (
        "This sandbox is your own copy of the main agent's. What you change outside the shared folders is discarded "
        "when you finish, so put what matters in your answer."
        if is_fork
        else "Files and installed packages last from one call and one turn to the next, until the conversation's "
        f"sandbox is removed or is {(config.ttl or DEFAULT_TTL) / 3600:.3g} hours old."
    )
    return prompts.describe_sandbox(
        config, lifetime, has_shell=bool(tools & {"execute", "start_job"}), has_files=bool(tools & _FILE_TOOLS)
    )
