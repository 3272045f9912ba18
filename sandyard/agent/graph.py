"""Merges the settings and the caller's arguments into one call of `create_deep_agent`."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from deepagents import create_deep_agent
from deepagents.graph import DeepAgentState
from deepagents.middleware.async_subagents import AsyncSubAgentMiddleware
from deepagents.middleware.filesystem import FilesystemMiddleware, FilesystemPermission
from deepagents.middleware.subagents import GENERAL_PURPOSE_SUBAGENT, SubAgentMiddleware
from langchain.agents.middleware import AgentMiddleware, HumanInTheLoopMiddleware, TodoListMiddleware
from langchain_core.language_models import BaseChatModel
from langgraph.graph.state import CompiledStateGraph

from sandyard.agent import memory
from sandyard.agent.interpreter import check_interpreters
from sandyard.agent.interrupts import InterruptibleGraph
from sandyard.agent.middleware.approvals import Approvals, approval_rules, permission_rules, without_pauses
from sandyard.agent.middleware.broken_calls import BrokenCalls
from sandyard.agent.middleware.budget import Budget, MainBudget, TurnBudget
from sandyard.agent.middleware.builtin_tools import WithoutTools, kept_tools
from sandyard.agent.middleware.context_window import Summaries, offloading
from sandyard.agent.middleware.paths import RelativePathsMiddleware
from sandyard.agent.middleware.prompt import SandboxPrompt, describe_sandbox
from sandyard.agent.middleware.repeated_failures import RepeatedFailures
from sandyard.agent.middleware.subagents import GENERAL_PURPOSE, Isolation, OnlyTools, WithoutGeneralPurpose
from sandyard.agent.middleware.timeout import ReplyTimeout
from sandyard.agent.middleware.unusable_replies import UnusableReplies
from sandyard.agent.models import load_model
from sandyard.agent.scope import AgentScope
from sandyard.agent.skills import SKILLS
from sandyard.agent.tools.base import require_known, tool_name
from sandyard.agent.tools.jobs import job_tools
from sandyard.agent.tools.python import python_tool
from sandyard.sandboxes.errors import ConfigError
from sandyard.sandboxes.settings.agent import SubAgent

Graph = CompiledStateGraph[Any, Any, Any, Any]
Middleware = AgentMiddleware[Any, Any, Any]

# If the caller replaces one of these middleware classes, deepagents also gives the replacement to its general-purpose
# sub-agent.
_INHERITED = {"FilesystemMiddleware", "SummarizationMiddleware", "PatchToolCallsMiddleware", "SkillsMiddleware"}
# Only the main agent calls these tools, so approval rules for them work with every kind of sub-agent.
_DELEGATING = {"task", "start_async_task", "update_async_task", "check_async_task", "cancel_async_task"}


def build_graph(
    model: BaseChatModel, scope: AgentScope, recorders: Iterable[Middleware], arguments: Mapping[str, Any]
) -> Graph:
    """Build the agent's graph, without starting a sandbox. Only the main agent gets the `recorders` middleware."""
    return _Builder(model, scope, arguments).build(recorders)


class _SandboxTools(AgentMiddleware[Any, Any]):
    """Provides the background job tools and the `python` tool.

    They are added as middleware, like `execute`, so that a sub-agent with its own `tools` list still gets them.
    """

    def __init__(self, scope: AgentScope) -> None:
        self.tools = [*job_tools(scope), python_tool(scope)]


class _Builder:
    def __init__(self, model: BaseChatModel, scope: AgentScope, arguments: Mapping[str, Any]) -> None:
        self._model = model
        self._scope, self._config, self._settings = scope, scope.config, scope.config.agent
        self._given = {key: value for key, value in arguments.items() if value is not None}
        self._budgets: dict[str, TurnBudget] = {}
        self._sandbox_tools = _SandboxTools(scope)
        self._skills = [*([f"{SKILLS}/"] if self._settings.skills else []), *self._given.get("skills", ())]
        self._built_in = _tools_of([FilesystemMiddleware(), TodoListMiddleware(), self._sandbox_tools])
        self._on = kept_tools(self._settings, {*self._built_in, "task"}, has_skills=bool(self._skills))
        self._without = WithoutTools({*self._built_in, "task"} - self._on, self._on)
        self._tools = list(self._given.get("tools", ()))
        # The caller's middleware applies only to the main agent, but a sub-agent can list its tools by name.
        self._middleware_tools = [
            tool for each in self._given.get("middleware", ()) for tool in getattr(each, "tools", ())
        ]

    def build(self, recorders: Iterable[Middleware]) -> Graph:
        settings = self._settings
        _refuse_duplicates("agent.tools", "tools", [*self._built_in, "task", *map(tool_name, self._tools)])
        subagents = [
            *map(self._from_settings, settings.subagents),
            *map(self._with_middleware, self._given.get("subagents", ())),
        ]
        names = [spec["name"] for spec in subagents]
        _refuse_duplicates("agent.subagents", "sub-agents", names)
        rules = self._rules({})
        for each in self._given.get("middleware", ()):
            if isinstance(each, SubAgentMiddleware | AsyncSubAgentMiddleware):
                _refuse_rules(rules, f"middleware: the sub-agents of your own {each.name}", "Pass them as subagents")
        common = self._common(self._model, settings.system_prompt)
        middleware = [MainBudget(settings, self._budgets), *common, *recorders]
        if isolated := [subagent.name for subagent in settings.subagents if subagent.isolated]:
            middleware.append(Isolation(self._scope, isolated))
        if GENERAL_PURPOSE not in names:
            subagents.insert(0, self._general_purpose())
            if not settings.general_purpose:
                middleware.append(WithoutGeneralPurpose(names))
        merged = {
            "middleware": self._with_approvals(_replaced_by_name(middleware, self._given.get("middleware", ())), rules),
            "subagents": subagents,
            "skills": self._skills or None,
            # `Approvals` replaces the middleware that deepagents adds for these rules, and keeps its position.
            "interrupt_on": rules or None,
            # Without an explicit schema, sub-agents get one that saves all their messages again at every step.
            "state_schema": self._given.get("state_schema", DeepAgentState),
        }
        check_interpreters(merged["middleware"], subagents, settings)
        graph: Graph = create_deep_agent(self._model, **{**self._given, **merged})
        # deepagents has no argument for the graph's class. Copies of the graph keep this class.
        graph.__class__ = InterruptibleGraph
        known = set(graph.nodes["tools"].bound.tools_by_name)  # type: ignore[attr-defined]
        for spec in subagents:
            known.update(map(tool_name, spec.get("tools", ())), _tools_of(spec.get("middleware", ())))
        require_known("agent.approve", settings.approve, known)
        # A step visits each node at most once, so the run reaches max_steps before this limit.
        recursion_limit = (settings.max_steps + 2) * len(graph.nodes)
        return graph.with_config(
            recursion_limit=recursion_limit, configurable={"thread_id": self._scope.throwaway_thread}
        )

    def _rules(self, spec: Mapping[str, Any]) -> dict[str, Any]:
        """Return all the approval rules for the sub-agent `spec`, or for the main agent if `spec` is empty."""
        return {
            **permission_rules(self._permissions(spec), self._given["backend"]),
            **approval_rules(self._settings.approve, spec.get("interrupt_on", self._given.get("interrupt_on"))),
        }

    def _permissions(self, spec: Mapping[str, Any]) -> list[FilesystemPermission]:
        return list(spec.get("permissions", self._given.get("permissions")) or ())

    def _with_approvals(self, middleware: list[Middleware], rules: Mapping[str, Any]) -> list[Middleware]:
        """Add `Approvals`. It takes over the rules of the caller's own `HumanInTheLoopMiddleware`, if there is one."""
        ours = Approvals(dict(rules))
        theirs = next((each for each in middleware if each.name == ours.name), None)
        if theirs is None:
            return [*middleware, ours]
        if type(theirs) is not HumanInTheLoopMiddleware or theirs.interrupt_mode != "batched":
            if rules:
                raise ConfigError(
                    f"middleware: your own {theirs.name} would replace the approval of {', '.join(sorted(rules))}. "
                    "Give its rules as interrupt_on, or move all rules into it"
                )
            return middleware
        ours.interrupt_on.update(theirs.interrupt_on)
        ours.description_prefix, ours.edit_notice = theirs.description_prefix, theirs.edit_notice
        return [ours if each is theirs else each for each in middleware]

    def _common(self, model: BaseChatModel, prompt: str = "", *, is_fork: bool = False) -> list[Middleware]:
        settings, backend = self._settings, self._given["backend"]
        memories = memory.PROMPT if self._on >= {"read_file", "write_file"} else ""
        return [
            *([offloading(backend, settings.context_window)] if settings.context_window else []),
            Summaries(model, backend, settings, self._without),
            SandboxPrompt(describe_sandbox(self._config, self._on, is_fork=is_fork), memories, prompt),
            *([self._without] if settings.builtin_tools is not None else []),
            RelativePathsMiddleware(self._config.workdir),
            *([TodoListMiddleware()] if "write_todos" in self._on else []),
            RepeatedFailures(),
            UnusableReplies(),
            BrokenCalls(),
            ReplyTimeout(settings.timeout),
            self._sandbox_tools,
        ]

    def _general_purpose(self) -> dict[str, Any]:
        inherited = [each for each in self._given.get("middleware", ()) if each.name in _INHERITED]
        return self._with_middleware({**GENERAL_PURPOSE_SUBAGENT, "skills": self._skills, "middleware": inherited})

    def _from_settings(self, subagent: SubAgent) -> dict[str, Any]:
        spec: dict[str, Any] = {
            "name": subagent.name,
            "description": subagent.description,
            "system_prompt": subagent.prompt,
            "skills": self._skills,
        }
        if subagent.model:
            spec["model"] = subagent.model
        if subagent.tools is not None:
            others = {tool_name(tool): tool for tool in (*self._middleware_tools, *self._tools)}
            require_known(f"agent.subagents.{subagent.name}.tools", subagent.tools, {*self._built_in, *others})
            spec["tools"] = [tool for name, tool in others.items() if name in {*subagent.tools} - self._built_in]
            spec["middleware"] = [OnlyTools(subagent.tools)]
        return self._with_middleware(spec, is_fork=subagent.isolated)

    def _with_middleware(self, spec: Mapping[str, Any], *, is_fork: bool = False) -> dict[str, Any]:
        """Return a sub-agent's spec with the same Sandyard middleware and approval rules as the main agent has.

        A compiled or remote sub-agent cannot be given middleware. It is returned unchanged, or refused if an approval
        rule would apply to its calls.
        """
        rules = self._rules(spec)
        if "runnable" in spec or "graph_id" in spec:
            _refuse_rules(
                rules,
                f"subagents: {spec['name']!r} is {'remote' if 'graph_id' in spec else 'compiled'}, so it",
                'Describe it with "system_prompt" and "tools" instead. If it asks for approval itself, move the rules '
                'from approve to interrupt_on, and give it "interrupt_on": {} and "permissions": []',
            )
            return dict(spec)
        model = load_model(spec["model"], self._settings) if "model" in spec else self._model
        ours = [Budget(self._settings, self._budgets), *self._common(model, is_fork=is_fork)]
        if spec.get("mode") == "fork":  # deepagents gives it the caller's middleware, unless its spec has that name.
            inherited = _INHERITED & {each.name for each in self._given.get("middleware", ())}
            ours = [each for each in ours if each.name not in inherited]
        return {
            **spec,
            **({"model": model} if "model" in spec else {}),
            "middleware": self._with_approvals(_replaced_by_name(ours, spec.get("middleware", ())), rules),
            # If either of these has an approval rule, deepagents adds middleware that `Approvals` cannot replace.
            "interrupt_on": {},
            "permissions": without_pauses(self._permissions(spec)),
        }


def _refuse_rules(rules: Mapping[str, Any], who: str, remedy: str) -> None:
    if unenforced := sorted(rules.keys() - _DELEGATING):
        raise ConfigError(f"{who} would run {', '.join(unenforced)} without approval. {remedy}")


def _replaced_by_name(ours: Iterable[Middleware], theirs: Iterable[Middleware]) -> list[Middleware]:
    given = list(theirs)
    return [*(each for each in ours if all(each.name != other.name for other in given)), *given]


def _tools_of(middleware: Iterable[Middleware]) -> set[str]:
    return {tool.name for each in middleware for tool in getattr(each, "tools", ())}


def _refuse_duplicates(key: str, kind: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ConfigError(f"{key}: two {kind} are named {name!r}. Rename one")
