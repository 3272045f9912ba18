"""Which tool calls wait for a person."""

from collections.abc import Iterable, Mapping
from typing import Any

from sandyard.agent.tools.jobs import START_JOB
from sandyard.agent.tools.python import PYTHON


def pauses(approve: Iterable[str], interrupt_on: Mapping[str, Any] | None) -> dict[str, Any]:
    """An `interrupt_on` for deepagents. The one given can refine what `approve` asks for, but never lift it."""
    rules = {name: {"allowed_decisions": ["approve", "edit", "reject"]} for name in approve}
    rules.update((name, rule) for name, rule in (interrupt_on or {}).items() if rule)
    if "execute" in rules:
        rules.setdefault(START_JOB, rules["execute"])
        rules.setdefault(PYTHON, _for_every_call(rules["execute"]))
    return rules


def _for_every_call(rule: Any) -> Any:
    """A rule's `when`, `description` and `args_schema` are about a command, and would find none in other calls."""
    return {"allowed_decisions": rule.get("allowed_decisions")} if isinstance(rule, Mapping) else rule
