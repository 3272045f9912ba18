"""Defines the events of a turn as plain data, and converts the graph's stream into them.

All text in an event is untrusted. An event's `agent` is the name of the sub-agent that it comes from, or None for the
main agent.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langgraph.types import StreamMode

Status = Literal["done", "paused", "max_steps", "max_time", "interrupted", "failed"]
Namespace = tuple[str, ...]


@dataclass(frozen=True)
class Text:
    """A chunk of the model's answer."""

    agent: str | None
    text: str


@dataclass(frozen=True)
class ToolCall:
    """A tool call that the model requested. The call may still need approval before it runs.

    `is_parallel` says whether the same reply has other calls.
    """

    agent: str | None
    id: str | None
    name: str
    args: dict[str, Any]
    is_parallel: bool = False


@dataclass(frozen=True)
class ToolStart:
    """A tool call has begun to run. A `task` call begins again each time its sub-agent resumes after an approval."""

    agent: str | None
    id: str | None
    name: str
    args: dict[str, Any]


@dataclass(frozen=True)
class Output:
    """A chunk of a running command's output. `id` is the id of its tool call, or None if that is not known."""

    agent: str | None
    text: str
    id: str | None = None


@dataclass(frozen=True)
class ToolResult:
    """The result of the tool call that has the same `id`."""

    agent: str | None
    id: str
    name: str | None
    text: str
    is_error: bool


@dataclass(frozen=True)
class Todos:
    """The complete todo list after a change. Each item has the keys `content` and `status`."""

    agent: str | None
    todos: list[dict[str, str]]


@dataclass(frozen=True)
class Retry:
    """The reply that was just streamed is dropped, and the model is asked again."""

    agent: str | None
    reason: Literal["empty", "cut_off", "call_as_text"]


@dataclass(frozen=True)
class Node:
    """A node of the graph has run."""

    agent: str | None
    name: str


@dataclass(frozen=True)
class Approval:
    """A tool call that is waiting for the user's decision."""

    agent: str | None
    name: str
    args: dict[str, Any]


@dataclass(frozen=True)
class Summary:
    """The last event of every turn.

    `files` maps each changed path in the mounts to "added", "changed" or "removed". It is None if the mounts have too
    many files to compare. `tokens` has the "input" and "output" totals of the turn's model calls. It is None if no
    model reported any.
    """

    conversation: str
    status: Status
    error: str | None
    tool_calls: int
    duration: float
    files: dict[str, str] | None
    tokens: dict[str, int] | None = None


Event = Text | ToolCall | ToolStart | Output | ToolResult | Todos | Retry | Node | Approval | Summary

RETRY_REASONS = {"empty": "was empty", "cut_off": "was cut off", "call_as_text": "had a tool call written as text"}
STREAM_MODES: list[StreamMode] = ["messages", "updates", "custom", "tasks"]


class StreamReader:
    """Converts a graph's stream into events. The stream must use `stream_mode=STREAM_MODES` and `subgraphs=True`."""

    def __init__(self) -> None:
        self.agent_names: dict[Namespace, str] = {}
        self.stopped_by: Status | None = None
        self.tool_calls = 0
        # LangGraph runs each tool call as a task. When a run resumes, it announces the finished tasks again.
        self.finished_tasks: set[str] = set()
        self._call_of_task: dict[str, str | None] = {}

    def read(self, namespace: Namespace, mode: str, data: Any) -> Iterator[Event]:
        if mode == "messages":
            yield from self._message(namespace, *data)
        elif mode == "updates":
            for node, update in data.items():
                yield from self._update(self.agent_at(namespace), node, update)
        elif mode == "tasks":
            yield from self._task(self.agent_at(namespace), data)
        elif isinstance(data, dict) and data.get("type") == "output":
            call = self._call_of_task.get(str(data.get("task")))
            yield Output(self.agent_at(namespace), str(data.get("text", "")), call)
        elif isinstance(data, dict) and data.get("type") == "retry" and data.get("reason") in RETRY_REASONS:
            yield Retry(self.agent_at(namespace), data["reason"])
        elif isinstance(data, dict) and data.get("type") == "stopped" and not namespace:
            self.stopped_by = data["reason"]

    def agent_at(self, namespace: Namespace) -> str | None:
        return self.agent_names.get(namespace, "sub-agent") if namespace else None

    def _task(self, agent: str | None, task: dict[str, Any]) -> Iterator[Event]:
        if task["name"] == "tools" and isinstance(task.get("input"), list) and task["id"] not in self.finished_tasks:
            for call in task["input"]:
                if isinstance(call, dict) and call.get("type") == "tool_call":
                    self._call_of_task[task["id"]] = call["id"]
                    yield ToolStart(agent, call["id"], call["name"], call["args"])

    def _message(self, namespace: Namespace, message: BaseMessage, metadata: dict[str, Any]) -> Iterator[Event]:
        if name := metadata.get("lc_agent_name"):
            self.agent_names[namespace] = name
        agent, node = self.agent_at(namespace), metadata["langgraph_node"]
        # Skip messages that are not part of the answer: repairs to the history, summaries of it, and (below) the
        # replies of a model that a tool calls.
        if node.endswith(".before_agent") or metadata.get("lc_source") == "summarization":
            return
        if isinstance(message, ToolMessage):
            # `_update` reports the error for a broken tool call, so that the error comes after the call.
            if node != "model":
                yield _result(agent, message)
        elif isinstance(message, AIMessage) and message.text and node != "tools":
            yield Text(agent, str(message.text))

    def _update(self, agent: str | None, node: str, update: Any) -> Iterator[Event]:
        if node.startswith("__"):
            return
        yield Node(agent, node)
        # The update is a list if the node wrote to the same key twice.
        for values in update if isinstance(update, list) else [update or {}]:
            if node == "tools" and "todos" in values:
                yield Todos(agent, values["todos"])
            if node == "model":
                for message in values.get("messages", ()):
                    calls = getattr(message, "tool_calls", ())
                    for call in calls:
                        self.tool_calls += 1
                        yield ToolCall(agent, call["id"], call["name"], call["args"], len(calls) > 1)
                    if isinstance(message, ToolMessage):
                        yield _result(agent, message)


def _result(agent: str | None, message: ToolMessage) -> ToolResult:
    return ToolResult(agent, message.tool_call_id, message.name, str(message.text), message.status == "error")
