"""What the model is told about its sandbox."""

from typing import Any

from langchain.agents.middleware import ModelRequest
from langchain_core.messages import SystemMessage

from sandyard.agent.shaping import Shaping
from sandyard.sandboxes.config import Config
from sandyard.sandboxes.named import DEFAULT_TTL
from sandyard.sandboxes.units import format_size

# Under this heading deepagents says that commands run in the host's shell, whenever a backend has a route.
_HOST_SHELL_HEADING = "## Shell paths vs. virtual paths"


class SandboxPrompt(Shaping):
    """Opens the system prompt with the paragraphs given."""

    def __init__(self, *paragraphs: str) -> None:
        self._text = "\n\n".join(filter(None, paragraphs))

    def shape(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        blocks: list[Any] = [{"type": "text", "text": f"{self._text}\n\n"}]
        for block in request.system_message.content_blocks if request.system_message else ():
            if block["type"] != "text":
                blocks.append(block)
            elif (text := block["text"].partition(_HOST_SHELL_HEADING)[0]).strip():
                blocks.append({**block, "text": text})
        return request.override(system_message=SystemMessage(content_blocks=blocks))


def describe_sandbox(config: Config, *, is_fork: bool = False) -> str:
    """Names no folder of the host, and no value of `env`."""
    limits = config.limits
    lifetime = (
        "This sandbox is your own copy of the main agent's. What you change outside the shared folders is discarded "
        "when you finish, so put what matters in your answer."
        if is_fork
        else "Files and installed packages last from one call and one turn to the next, until the conversation's "
        f"sandbox is removed or is {(config.ttl or DEFAULT_TTL) / 3600:.3g} hours old."
    )
    facts = [
        f"Each command starts a new shell in {config.workdir}, so `cd` and `export` do not carry over. Relative paths "
        "in the file tools start there too.",
        lifetime,
        *(
            f"{point} is a shared folder that you can only read."
            if mount.read_only
            else f"{point} is a shared folder: the user sees it, and it outlasts the sandbox. Put results there."
            for point, mount in config.mounts.items()
        ),
        *([] if config.mounts else ["No folder is shared with the user, so give results in your answer."]),
        f"Stay within these limits: {format_size(limits.memory)} of memory, {limits.cpus:g} CPU, {limits.pids} "
        f"processes and {format_size(limits.disk)} of files outside the shared folders. Those files may count as "
        "memory too.",
        f"A command is stopped after {limits.timeout:g} s unless you give it another timeout.",
        "The sandbox has network access."
        if config.network.direct
        else "The sandbox has no network, so nothing can be downloaded into it.",
    ]
    opening = "## Your sandbox\n\nThe shell and the file tools work in a Linux sandbox, apart from the user's machine."
    return "\n".join([opening, "", *(f"- {fact}" for fact in facts)])
