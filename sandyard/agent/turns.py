"""Runs a conversation one turn at a time, handles its approvals, and sends events to a listener."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from langchain_core.callbacks import UsageMetadataCallbackHandler
from langchain_core.messages import convert_to_messages
from langchain_core.runnables import RunnableConfig
from langgraph.types import Command, Interrupt

from sandyard import Mount, SandyardError
from sandyard.agent.changes import MountWatch
from sandyard.agent.error_text import error_message, explain_model_error
from sandyard.agent.events import STREAM_MODES, Approval, Event, Status, StreamReader, Summary

Decision = dict[str, Any]
# A reviewer decides about one tool call. It returns None to leave the conversation paused.
Reviewer = Callable[[Approval], Decision | None]

APPROVE: Decision = {"type": "approve"}
UNANSWERABLE = (
    "A tool called interrupt(), which only a Python caller can answer. To be asked before a tool runs, "
    "list it in approve under [agent]."
)


def rejection(reason: str = "") -> Decision:
    return {"type": "reject", "message": reason}


def replacement(call: Approval) -> Decision:
    """Return a decision that runs `call`, as edited by the user, in place of the original call."""
    return {"type": "edit", "edited_action": {"name": call.name, "args": call.args}}


class Turns:
    """Runs the turns of one conversation. Use this class from the main thread, so that Ctrl-C can cancel a turn.

    Every turn runs on the same `runner`, because a model's client is bound to the event loop that first used it.
    """

    def __init__(
        self,
        graph: Any,
        conversation: str,
        mounts: Mapping[str, Mount],
        runner: asyncio.Runner,
        listener: Callable[[Event], None],
        reviewer: Reviewer,
    ) -> None:
        self.conversation = conversation
        self.last_failure: Exception | None = None
        self._graph = graph
        self._mounts = mounts
        self._runner = runner
        self._listener = listener
        self._reviewer = reviewer
        self._thread: RunnableConfig = {"configurable": {"thread_id": conversation}}
        self._usage = UsageMetadataCallbackHandler()

    def is_paused(self) -> bool:
        return bool(self._pending(StreamReader()))

    def start(self, messages: Sequence[Any]) -> Summary:
        """Run a new turn. A failure or Ctrl-C is reported in the summary's status instead of being raised."""
        return self._turn({"messages": convert_to_messages(messages)}, self._reviewer)

    def resume(self, decision: Decision | None = None) -> Summary:
        """Continue a paused turn. `decision` applies to the calls waiting now, and the reviewer decides later ones."""
        return self._turn(None, (lambda _call: decision) if decision else self._reviewer)

    def _turn(self, graph_input: dict[str, Any] | None, first_reviewer: Reviewer) -> Summary:
        reader, watch, began = StreamReader(), MountWatch(self._mounts), time.monotonic()
        self.last_failure, self._usage = None, UsageMetadataCallbackHandler()
        try:
            if graph_input:
                self._runner.run(self._stream(graph_input, reader))
            status = self._run_until_done_or_paused(reader, first_reviewer)
        except KeyboardInterrupt:
            status = "interrupted"
        except BrokenPipeError:
            raise
        except Exception as failure:  # The user's tools and the model's client can raise any exception.
            status, self.last_failure = "failed", failure
        error = explain_failure(self.last_failure) if self.last_failure else None
        duration = round(time.monotonic() - began, 3)
        summary = Summary(
            self.conversation, status, error, reader.tool_calls, duration, watch.changes(), self._tokens()
        )
        self._listener(summary)
        return summary

    def _tokens(self) -> dict[str, int] | None:
        if not (models := self._usage.usage_metadata.values()):
            return None
        return {
            "input": sum(usage["input_tokens"] for usage in models),
            "output": sum(usage["output_tokens"] for usage in models),
        }

    def _run_until_done_or_paused(self, reader: StreamReader, reviewer: Reviewer) -> Status:
        while pending := self._pending(reader):
            if (answers := _review(pending, reviewer)) is None:
                for calls in pending.values():
                    for call in calls:
                        self._listener(call)
                return "paused"
            self._runner.run(self._stream(Command(resume=answers), reader))
            reviewer = self._reviewer
        if not all(map(approval_requests, self._graph.get_state(self._thread).interrupts)):
            raise SandyardError(UNANSWERABLE)
        return reader.stopped_by or "done"

    async def _stream(self, graph_input: object, reader: StreamReader) -> None:
        # durability="sync" saves each step before the next starts, so Ctrl-C cannot lose a step that the user has seen.
        config = {**self._thread, "callbacks": [self._usage]}
        parts = self._graph.astream(graph_input, config, stream_mode=STREAM_MODES, subgraphs=True, durability="sync")
        try:
            async for part in parts:
                for event in reader.read(*part):
                    self._listener(event)
        finally:
            await parts.aclose()

    def _pending(self, reader: StreamReader) -> dict[str, list[Approval]]:
        """Return the calls that are waiting for approval, grouped by the id of their interrupt."""
        pending = {}
        for task in self._graph.get_state(self._thread).tasks:
            if task.result is not None:
                reader.finished_tasks.add(task.id)
            if task.result is not None or not task.interrupts:
                continue  # A finished task still lists its old interrupts.
            namespace = f"{task.name}:{task.id}"
            inner = self._graph.checkpointer.get_tuple(
                {"configurable": {"thread_id": self.conversation, "checkpoint_ns": namespace}}
            )
            agent = None
            if inner:
                # A task also lists an old interrupt if it was stopped after its sub-agent received the decision. Do not
                # ask again, because a rejection would have no effect.
                if not any(channel == "__interrupt__" for _task, channel, _value in inner.pending_writes):
                    continue
                if name := inner.metadata.get("lc_agent_name"):
                    reader.agent_names[namespace,] = name
                agent = reader.agent_at((namespace,))
            for interrupt in task.interrupts:
                if requests := approval_requests(interrupt):
                    pending[interrupt.id] = [Approval(agent, each["name"], each["args"]) for each in requests]
        return pending


def approval_requests(interrupt: Interrupt) -> list[dict[str, Any]]:
    """Return the calls that an interrupt asks approval for. There are none if a user's tool called `interrupt()`."""
    return interrupt.value.get("action_requests", []) if isinstance(interrupt.value, dict) else []


def _review(pending: dict[str, list[Approval]], reviewer: Reviewer) -> dict[str, dict[str, list[Decision]]] | None:
    """Ask the reviewer about each call. Return None, discarding all the decisions, if any call is left undecided."""
    answers: dict[str, dict[str, list[Decision]]] = {interrupt: {"decisions": []} for interrupt in pending}
    for interrupt, calls in pending.items():
        for call in calls:
            if (decision := reviewer(call)) is None:
                return None
            answers[interrupt]["decisions"].append(decision)
    return answers


def explain_failure(failure: Exception) -> str:
    """Return the error message to show to the user instead of a traceback."""
    if isinstance(failure, SandyardError):
        return str(failure)
    return (
        explain_model_error(failure) or f"The run failed with {type(failure).__name__}: {error_message(str(failure))}"
    )
