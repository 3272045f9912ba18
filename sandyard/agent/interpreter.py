"""Refuses a QuickJS interpreter (`langchain-quickjs`) that could bypass approvals or the sub-agents' settings.

The interpreter calls tools directly, so no middleware sees those calls. Nor can they be made to wait for approval:
a resumed run evaluates the script again from its start, and would repeat every call that came before the pause.
"""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from langchain.agents.middleware import HumanInTheLoopMiddleware

from sandyard.agent.tools.base import tool_name
from sandyard.sandboxes.errors import ConfigError
from sandyard.sandboxes.settings.agent import AgentSettings

_NO_TASK = "Pass subagents=False to the interpreter"


def check_interpreters(
    middleware: Sequence[Any], subagents: Sequence[Mapping[str, Any]], settings: AgentSettings
) -> None:
    """Raise `ConfigError` if an interpreter of the main agent or of a sub-agent could skip one of their rules.

    `middleware`, and that of each of the `subagents`, must already include the middleware that asks for approval.
    """
    interpreters = _interpreters(middleware)
    _check_ptc("middleware", interpreters, middleware)
    if any(each._subagents for each in interpreters) and (skipped := _skipped_by_task(middleware, subagents, settings)):
        raise ConfigError(f"middleware: the interpreter's task() cannot be combined with {skipped}. {_NO_TASK}")
    for spec in subagents:
        where, own = f"subagents: {spec['name']!r}", spec.get("middleware", ())
        # deepagents gives the main agent's middleware to a sub-agent in fork mode.
        is_fork = spec.get("mode") == "fork" and "graph_id" not in spec and "runnable" not in spec
        inherited = middleware if is_fork else ()
        effective = list({each.name: each for each in (*inherited, *own)}.values())
        _check_ptc(where, _interpreters(effective), effective)
        can_delegate = is_fork or any(tool.name == "task" for each in effective for tool in getattr(each, "tools", ()))
        if can_delegate and _needing_approval(effective) and any(each._subagents for each in _interpreters(effective)):
            raise ConfigError(f"{where}: the interpreter's task() cannot be combined with approvals. {_NO_TASK}")
        for tool in (tool for each in interpreters if each not in effective for tool in each.tools):
            if any(tool is listed for listed in spec.get("tools", ())):
                raise ConfigError(
                    f"{where} lists {tool.name}, which works only with its middleware. "
                    'Pass the sub-agent in subagents=, with an interpreter in its "middleware"'
                )


def _interpreters(middleware: Iterable[Any]) -> list[Any]:
    """Return the interpreters among `middleware`, without importing their package, which is optional.

    An interpreter keeps its options only in private attributes. They are read with no default, so that if a release
    renames them, the agent fails to build instead of going unchecked.
    """
    package = sys.modules.get("langchain_quickjs")
    return [each for each in middleware if package and isinstance(each, package.CodeInterpreterMiddleware)]


def _check_ptc(where: str, interpreters: Iterable[Any], middleware: Iterable[Any]) -> None:
    exposed = {tool if isinstance(tool, str) else tool_name(tool) for each in interpreters for tool in each._ptc or ()}
    if names := ", ".join(sorted(exposed & _needing_approval(middleware))):
        raise ConfigError(
            f"{where}: the interpreter would run {names} without approval. "
            f"Remove {names} from its ptc list. The model can still make such calls outside the interpreter"
        )


def _skipped_by_task(
    middleware: Sequence[Any], subagents: Sequence[Mapping[str, Any]], settings: AgentSettings
) -> str | None:
    """Describe a rule that would not hold for a sub-agent that a script starts, or return None if there is none."""
    theirs = [each for spec in subagents for each in spec.get("middleware", ())]
    ruled = _needing_approval([*middleware, *theirs])
    if not _interpreters(theirs) and all(spec.get("mode") != "fork" for spec in subagents):
        # Only the main agent can run a script, and it pauses for that call as for any other.
        ruled -= {tool.name for each in _interpreters(middleware) for tool in each.tools}
    if names := sorted(ruled):
        return f"the approval of {', '.join(names)}"
    if names := [subagent.name for subagent in settings.subagents if subagent.isolated]:
        return f"isolated sub-agents ({', '.join(names)})"
    if not settings.general_purpose:
        return "general_purpose = false"
    if settings.builtin_tools is not None and "task" not in settings.builtin_tools:
        return "a builtin_tools list without task"
    return None


def _needing_approval(middleware: Iterable[Any]) -> set[str]:
    return {name for each in middleware if isinstance(each, HumanInTheLoopMiddleware) for name in each.interrupt_on}
