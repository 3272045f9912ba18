"""Shows a turn's events to the user, with the answers on one stream and the tool activity on another."""

import time

from rich.text import Text as RichText

from sandyard.agent.events import (
    RETRY_REASONS,
    Approval,
    Event,
    Node,
    Output,
    Retry,
    Summary,
    Text,
    Todos,
    ToolCall,
    ToolResult,
    ToolStart,
)
from sandyard.cli.dialogue.approvals import show_call
from sandyard.cli.dialogue.live_area import LiveArea
from sandyard.cli.dialogue.markdown import MarkdownStream
from sandyard.cli.dialogue.terminal_writer import TerminalWriter, agent_label, escape_unprintable
from sandyard.cli.dialogue.tool_activity import ToolActivity
from sandyard.cli.escapes import EscapeFilter

_MAX_FILES = 20
_TODO_MARKS = {"completed": ("[x]", "faint"), "in_progress": ("[>]", "strong")}
_CHANGE_MARKS = {"added": ("+", "good"), "changed": ("~", None), "removed": ("-", "bad")}
_ENDINGS = {
    "done": ("Done", "good"),
    "paused": ("Paused", "notice"),
    "max_steps": ("Stopped at max_steps", "notice"),
    "max_time": ("Stopped at max_time", "notice"),
    "interrupted": ("Interrupted", "notice"),
    "failed": ("Failed", "bad"),
}


class Transcript:
    """A listener for `Turns` that prints each event as readable text."""

    def __init__(self, answers: TerminalWriter, work: TerminalWriter) -> None:
        self._answers = answers
        self._work = work
        # The filter buffers an escape sequence that is split between chunks. Otherwise its second half would be printed
        # as text.
        self._answer_filter = EscapeFilter()
        self._markdown = MarkdownStream(answers)
        self._tools = ToolActivity(work)
        self._live = LiveArea(work, self._live_lines)
        self._waiting_since = time.monotonic()
        self._is_answering = False

    def start_waiting(self) -> None:
        """Show what the agent is waiting for, on a terminal, until `stop_waiting` or the end of the turn."""
        self._waiting_since = time.monotonic()
        self._live.start()

    def stop_waiting(self) -> None:
        """Finish what is on the screen, so that something else can write to it."""
        self._live.stop()
        self._end_answer()

    def __call__(self, event: Event) -> None:
        with self._live.lock:
            if not isinstance(event, Text):
                self._live.erase()
                self._end_answer()
                self._show_work(event)
            # Skip sub-agents' text, which is meant for the main agent and may be interleaved. Their final answer is
            # shown as the result of `task`.
            elif event.agent is None:
                self._answer(self._answer_filter.feed(event.text))

    def _answer(self, text: str) -> None:
        self._is_answering = True
        if self._answers.is_terminal:
            self._print_markdown(self._markdown.feed(text))
        else:
            self._live.erase()
            self._answers.write(text)

    def _end_answer(self) -> None:
        self._is_answering = False
        self._print_markdown(self._markdown.finish())
        self._answers.end_line()

    def _print_markdown(self, lines: list[str]) -> None:
        if lines:
            self._live.erase()
            self._answers.write_trusted("".join(f"{line}\n" for line in lines))

    def _show_work(self, event: Event) -> None:
        match event:
            case ToolCall() if event.name != "write_todos":
                self._tools.request(event)
            case ToolStart() if event.name != "write_todos":
                self._tools.start(event)
            case Output():
                self._tools.output(event)
            case ToolResult():
                self._waiting_since = time.monotonic()
                if event.name != "write_todos" or event.is_error:
                    self._tools.result(event)
            case Todos():
                self._todos(event)
            case Retry():
                why = RETRY_REASONS[event.reason]
                self._work.line(f"{agent_label(event.agent)}The model's reply {why}. Asking again.", "notice")
            case Node():
                self._work.line(f"· {agent_label(event.agent)}node {event.name}", "faint")
            case Approval():
                show_call(self._work, event)
            case Summary():
                self._summary(event)

    def _live_lines(self) -> list[str]:
        if self._answers.is_mid_line:
            return []  # A pipe such as `| tee` may have put part of a line on this terminal, which must not be erased.
        running = self._tools.running()
        subject, since = running or ("the model", self._waiting_since)
        minutes, seconds = divmod(int(time.monotonic() - since), 60)
        elapsed = f" ({minutes}m {seconds}s)" if minutes else f" ({seconds}s)"
        activity = RichText("The model is writing" if self._is_answering else f"Waiting for {subject}")
        activity.truncate(max(self._work.width - len(elapsed) - 1, 1), overflow="ellipsis")
        status = self._work.styled(activity.plain + elapsed, "faint")
        return [*self._markdown.unfinished(), *self._tools.unfinished_lines(), status]

    def _todos(self, todos: Todos) -> None:
        self._work.line(f"● {agent_label(todos.agent)}Todo list", "tool")
        for todo in todos.todos:
            mark, style = _TODO_MARKS.get(todo["status"], ("[ ]", None))
            self._work.line(f"  {mark} {escape_unprintable(todo['content'])}", style)

    def _summary(self, summary: Summary) -> None:
        self._live.stop()
        self._answer_filter = EscapeFilter()
        self._tools.finish()
        ending, style = _ENDINGS[summary.status]
        figures = [f"{summary.duration:.1f}s"]
        if summary.tool_calls:
            figures.append(f"{summary.tool_calls} tool call{'s' * (summary.tool_calls > 1)}")
        self._work.line()
        self._work.write(ending, style)
        self._work.line(f" ({', '.join(figures)})", "faint")
        if summary.tokens:
            self._work.line(f"Tokens: {summary.tokens['input']:,} in, {summary.tokens['output']:,} out", "faint")
        if summary.files is None:
            self._work.line("The mounts hold too many files to list the changes.", "faint")
        elif summary.files:
            self._work.line("Files changed:")
            for path, change in list(summary.files.items())[:_MAX_FILES]:
                mark, colour = _CHANGE_MARKS[change]
                self._work.line(f"  {mark} {escape_unprintable(path)}", colour)
            if len(summary.files) > _MAX_FILES:
                self._work.line(f"  and {len(summary.files) - _MAX_FILES} more", "faint")
