"""Which tool calls wait for a person."""

from collections.abc import Iterable, Mapping
from typing import Any

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import AIMessage

from sandyard.agent.middleware.base import Shaping
from sandyard.agent.tools.jobs import START_JOB
from sandyard.agent.tools.python import PYTHON

_GUARDED = "sandyard_guarded"  # a key of a stored message's `response_metadata`
_RULES_CHANGED = (
    "The call was not run. The rules for approval changed while it waited, so the user's decision is not known. "
    "Ask the user before you repeat it."
)


def pauses(approve: Iterable[str], interrupt_on: Mapping[str, Any] | None) -> dict[str, Any]:
    """An `interrupt_on` for deepagents. The one given can refine what `approve` asks for, but never lift it."""
    rules = {name: {"allowed_decisions": ["approve", "edit", "reject"]} for name in approve}
    rules.update((name, rule) for name, rule in (interrupt_on or {}).items() if rule)
    if "execute" in rules:
        rules.setdefault(START_JOB, rules["execute"])
        rules.setdefault(PYTHON, _for_every_call(rules["execute"]))
    return rules


class SameRules(Shaping):
    """Refuses the calls of a paused reply if a rule that held one of them has since been lifted or narrowed.

    LangChain works out anew which calls wait when a run goes on, and runs the others whatever was decided.
    """

    def __init__(self, rules: Mapping[str, Any]) -> None:
        self._guarded = {
            name: "sometimes" if isinstance(rule, Mapping) and rule.get("when") else "always"
            for name, rule in rules.items()
        }

    def _amend(self, reply: AIMessage) -> None:
        if names := self._guarded.keys() & {call["name"] for call in reply.tool_calls}:
            reply.response_metadata[_GUARDED] = {name: self._guarded[name] for name in names}

    def _refusal(self, request: ToolCallRequest) -> str | None:
        replies = (message for message in reversed(request.state["messages"]) if isinstance(message, AIMessage))
        then: dict[str, str] = next((reply.response_metadata.get(_GUARDED, {}) for reply in replies), {})
        return None if all(self._guarded.get(name) in (how, "always") for name, how in then.items()) else _RULES_CHANGED


def _for_every_call(rule: Any) -> Any:
    """A rule's `when`, `description` and `args_schema` are about a command, and would find none in other calls."""
    return {"allowed_decisions": rule.get("allowed_decisions")} if isinstance(rule, Mapping) else rule
