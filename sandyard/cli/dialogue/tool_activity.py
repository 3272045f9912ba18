"""Shows tool calls, their live output and their results. Calls that run in parallel are numbered."""

import json
import re
import time
from dataclasses import dataclass, field
from typing import Any

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

from sandyard.agent.error_text import error_message, raised_exception
from sandyard.agent.events import Output, ToolCall, ToolResult, ToolStart
from sandyard.cli.dialogue.terminal_writer import TerminalWriter, agent_label, escape_unprintable
from sandyard.cli.escapes import EscapeFilter, plain

_MAX_UNFINISHED_LINE = 4096
# The argument to show when summarizing a call to each built-in tool.
_LEADING_ARGUMENTS = {
    "execute": "command",
    "python": "code",
    **dict.fromkeys(("read_file", "write_file", "edit_file"), "file_path"),
}
_EXIT_CODE = re.compile(r"^\[Command (succeeded|failed) with exit code \d+\]$", re.MULTILINE)
# Sandyard ends a command's output with a sentence in brackets if it hit a limit. That is not part of the live output.
_NOTE = re.compile(r"\[([A-Z][a-z]* .*)\]")
_ECHOED_ARGUMENTS = re.compile(r"\AError invoking tool \S+ with kwargs .*? with error:")


@dataclass
class _Call:
    agent: str | None
    name: str = ""
    number: str = ""
    started: float | None = None
    # The filter buffers an escape sequence that is split between chunks, so that its second half is not shown as text.
    escapes: EscapeFilter = field(default_factory=EscapeFilter)
    unfinished_line: str = ""

    @property
    def label(self) -> str:
        return self.number + agent_label(self.agent)

    @property
    def margin(self) -> str:
        """The start of each line of output, so that a command's output cannot imitate Sandyard's."""
        return f"  │ {self.label}"


class ToolActivity:
    """Prints the tool events of one turn, and tracks the calls that have no result yet."""

    def __init__(self, writer: TerminalWriter) -> None:
        self._writer = writer
        self._calls: dict[tuple[str | None, str | None], _Call] = {}
        self._numbered = 0

    def request(self, event: ToolCall) -> None:
        self._announce(event, event.is_parallel or any(call.number for call in self._calls.values()))

    def start(self, event: ToolStart) -> None:
        if (event.agent, event.id) not in self._calls:  # An earlier turn requested it, perhaps along with others.
            self._announce(event, is_parallel=True)
        self._calls[event.agent, event.id].started = time.monotonic()

    def output(self, event: Output) -> None:
        """Print the complete lines. The rest is kept, so that the lines of parallel calls are not mixed."""
        call = self._calls.setdefault((event.agent, event.id), _Call(event.agent))
        text = re.sub(r"\r+\n", "\n", call.unfinished_line + call.escapes.feed(event.text))
        # A final carriage return may be the first half of a line ending.
        *lines, call.unfinished_line = re.split(r"\n|\r+(?=[^\r])", text)
        self._print_output(call, lines)
        if len(call.unfinished_line) > _MAX_UNFINISHED_LINE:
            self._end_output(call)

    def result(self, event: ToolResult) -> None:
        call = self._calls.pop((event.agent, event.id), _Call(event.agent))
        self._end_output(call)
        if event.name == "execute":
            self._end_output(self._calls.pop((event.agent, None), _Call(event.agent)))
        summary, has_failed = _summarize_result(event)
        heading = f"  └ {call.label}"
        if not has_failed:
            self._writer.line(heading + self._truncate(summary, heading), "faint")
            return
        lines = [escape_unprintable(summary)]
        if self._writer.is_terminal:
            lines = [line.plain for line in Text(lines[0]).wrap(Console(), self._room(heading))]
        self._writer.line(heading + f"\n{' ' * cell_len(heading)}".join(lines), "bad")

    def finish(self) -> None:
        """Print the last output of the calls that were stopped, and get ready for another turn."""
        for call in self._calls.values():
            self._end_output(call)
        self._calls, self._numbered = {}, 0

    def running(self) -> tuple[str, float] | None:
        """Return the names of the running calls and when the first started, or None if no call is running."""
        calls = [call for call in self._calls.values() if call.started is not None]
        calls = [call for call in calls if call.name != "task"] or calls
        names = ", ".join(f"{call.number}{escape_unprintable(call.name)}" for call in calls)
        return (names, min(call.started or 0 for call in calls)) if calls else None

    def unfinished_lines(self) -> list[str]:
        return [
            self._writer.styled(call.margin, "faint") + self._truncate(text, call.margin)
            for call in self._calls.values()
            if (text := plain(call.unfinished_line).expandtabs())
        ]

    def _announce(self, event: ToolCall | ToolStart, is_parallel: bool) -> None:
        self._numbered += is_parallel
        call = _Call(event.agent, event.name, f"#{self._numbered} " if is_parallel else "")
        self._calls[event.agent, event.id] = call
        heading = f"● {call.label}{escape_unprintable(event.name)} "
        self._writer.write(heading, "tool")
        self._writer.line(self._truncate(_summarize_call(event.name, event.args), heading))

    def _end_output(self, call: _Call) -> None:
        if plain(call.unfinished_line):
            self._print_output(call, [call.unfinished_line])
        call.unfinished_line = ""

    def _print_output(self, call: _Call, lines: list[str]) -> None:
        if self._writer.is_terminal:
            room = self._room(call.margin)
            lines = [part for line in lines for part in chop_cells(plain(line).expandtabs(), room) or [""]]
        self._writer.write("".join(f"{line}\n" for line in lines), margin=call.margin)

    def _room(self, heading: str) -> int:
        return max(self._writer.width - cell_len(heading), 10)

    def _truncate(self, text: str, heading: str) -> str:
        room = self._room(heading)
        line = Text(escape_unprintable(text[: room + 1]))
        line.truncate(room, overflow="ellipsis")
        return line.plain


def _summarize_call(tool: str, arguments: dict[str, Any]) -> str:
    if isinstance(leading := arguments.get(_LEADING_ARGUMENTS.get(tool, "")), str):
        return leading
    if tool == "task":
        return f"{arguments.get('subagent_type')}: {arguments.get('description')}"
    return " ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items())


def _summarize_result(result: ToolResult) -> tuple[str, bool]:
    """Return one line about a result, and whether the call failed."""
    text = plain(result.text).strip() or "(nothing)"
    if result.name == "execute" and (endings := list(_EXIT_CODE.finditer(text))):
        summary, has_failed = endings[-1][0].strip("[]"), endings[-1][1] == "failed"
        note = _NOTE.fullmatch(text[: endings[-1].start()].rstrip().rpartition("\n")[2])
        return f"{summary}: {error_message(note[1])}" if has_failed and note else summary, has_failed
    if result.is_error or (result.name == "python" and raised_exception(text)):
        return error_message(_ECHOED_ARGUMENTS.sub("Invalid arguments:", text)), True
    first, *others = text.splitlines()
    return first.expandtabs(1) + (f" (+{len(others)} line{'s' * (len(others) > 1)})" if others else ""), False
