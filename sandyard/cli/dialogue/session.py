"""Connects one of an agent's conversations to this process's standard streams."""

import asyncio
import secrets
import shlex
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TextIO

from sandyard import ConfigError
from sandyard.agent.conversations.api import Conversations, check_name
from sandyard.agent.events import Approval, Event, Node, Status, Summary
from sandyard.agent.factory import OpenAgent, open_agent
from sandyard.agent.turns import Decision, Turns
from sandyard.cli.agent_options import AgentFlags
from sandyard.cli.dialogue.approvals import ask_about
from sandyard.cli.dialogue.json_lines import write_event
from sandyard.cli.dialogue.terminal_writer import TerminalWriter
from sandyard.cli.dialogue.transcript import Transcript
from sandyard.cli.messages import say
from sandyard.cli.streams import reserved_stdout
from sandyard.sandboxes.lifecycle import named
from sandyard.sandboxes.lifecycle.conversation_sandbox import ConversationSandbox

_EXIT_CODES = {"done": 0, "failed": 1, "paused": 3, "max_steps": 4, "max_time": 4, "interrupted": 130}


class Session:
    """An open conversation. `status` says how the last turn that this process ran ended."""

    def __init__(self, flags: AgentFlags, agent: OpenAgent, runner: asyncio.Runner, stdout: TextIO) -> None:
        self.flags = flags
        self.agent = agent
        # An unnamed conversation is saved too, because any turn might pause for approval and be resumed by another
        # process.
        self.name = flags.conversation or f"task-{secrets.token_hex(4)}"
        self.status: Status = "done"
        self.writer = TerminalWriter(sys.stderr)
        self.has_terminal = sys.stdin.isatty() and sys.stderr.isatty()
        # On Windows the run pauses instead, and the user continues it with --approve or --reject.
        self._can_ask = self.has_terminal and sys.platform != "win32"
        self.conversations = Conversations(agent.config, agent.storage)
        self._transcript = None if flags.as_json else Transcript(TerminalWriter(stdout), self.writer)
        self._render = self._transcript or partial(write_event, stdout)
        self._turns = Turns(agent.graph, self.name, agent.config._shared_mounts(), runner, self._show, self._review)

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.status]

    def has_history(self) -> bool:
        return any(each.name == self.name for each in self.conversations.list())

    def is_paused(self) -> bool:
        return self._turns.is_paused()

    def start(self, messages: Sequence[Any]) -> None:
        """Run a new turn. Raise `ConfigError` if calls are waiting for approval, as a new turn would drop them."""
        if self.is_paused():
            raise ConfigError(
                f"Conversation {self.name} is waiting for approval, so it cannot take a new task. "
                f"{self.how_to_continue()}"
            )
        self._run_turn(partial(self._turns.start, messages))

    def resume(self, decision: Decision | None = None) -> None:
        """Continue a paused turn."""
        if not self.is_paused():
            raise ConfigError(
                f"Nothing is waiting for approval in conversation {self.name}. "
                "Give it a TASK, or check the name with `sandyard conversations ls`."
            )
        self._run_turn(partial(self._turns.resume, decision))

    def how_to_continue(self) -> str:
        """Return a message with the commands that continue this conversation."""
        command = shlex.join(["sandyard", "agent", *self.flags.as_arguments(), "--conversation", self.name])
        if self.is_paused():
            return f"Continue with one of:\n  {command} --approve\n  {command} --reject"
        return f"Continue with:\n  {command} TASK"

    def how_to_take_edits(self) -> list[str]:
        """Return a message for each copied mount, with the command that prints its changes, if the sandbox exists."""
        copies = self.agent.config._copied_mounts()
        sandbox = ConversationSandbox(self.name, self.agent.config).name
        if not copies or all(record.name != sandbox for record in named.records(warn=False)):
            return []
        return [
            f"Edits in {point} stay in the sandbox until it ends. To get them as a patch, run:\n"
            f"  {shlex.join(['sandyard', 'diff', sandbox, point])}"
            for point in copies
        ]

    def _run_turn(self, turn: Callable[[], Summary]) -> None:
        self._show_waiting(True)
        try:
            summary = turn()
        finally:
            self._show_waiting(False)
        self.status = summary.status
        if self.flags.debug and self._turns.last_failure:
            self.writer.write("".join(traceback.format_exception(self._turns.last_failure)))
        if summary.error:
            say(summary.error)

    def _show(self, event: Event) -> None:
        is_repeat = isinstance(event, Approval) and self._can_ask and not self.flags.as_json
        if not is_repeat and (self.flags.debug or not isinstance(event, Node)):
            self._render(event)

    def _review(self, call: Approval) -> Decision | None:
        if not self._can_ask:
            return None
        self._show_waiting(False)
        decision = ask_about(self.writer, call)
        self._show_waiting(True)
        return decision

    def _show_waiting(self, is_waiting: bool) -> None:
        if self._transcript and is_waiting:
            self._transcript.start_waiting()
        elif self._transcript:
            self._transcript.stop_waiting()


@contextmanager
def open_session(flags: AgentFlags) -> Iterator[Session]:
    """Open the agent and the conversation that the flags describe.

    An unnamed conversation is deleted when the block ends, unless its last turn was paused or interrupted.
    """
    config = flags.load_config()
    if flags.conversation is not None:
        check_name(flags.conversation)
    elif copies := config._copied_mounts():
        say(
            f"warning: Edits in {', '.join(copies)} are made to a copy, and are discarded at the end. To keep them, "
            "add --conversation NAME, and then take them with `sandyard diff`."
        )
    with reserved_stdout() as stdout, open_agent(None, config, {}) as agent, asyncio.Runner() as runner:
        session = Session(flags, agent, runner, stdout)
        try:
            yield session
        finally:
            if session.status in ("paused", "interrupted") and session.has_history():
                say(f"Conversation {session.name} is saved. {session.how_to_continue()}")
            elif flags.conversation is None and session.has_history():
                session.conversations.remove(session.name)
            for message in session.how_to_take_edits():
                say(message)
