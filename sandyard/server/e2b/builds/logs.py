"""Defines the log of one build, which has a limited size."""

import re
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from sandyard.sandboxes.errors import printable
from sandyard.sandboxes.results import Chunk

MOST_LINES, MOST_CHARACTERS = 5000, 1 << 19  # of the commands' output
_LONGEST_LINE = 1000
_COLOR_OR_MOVE = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")

Level = Literal["debug", "info", "warn", "error"]


class LogEntry(NamedTuple):
    timestamp: datetime
    level: Level
    message: str
    step: str


class BuildLog:
    """The server's own messages, and the first lines of the commands' output."""

    def __init__(self) -> None:
        self.entries: list[LogEntry] = []
        self.step = "base"
        """What the build is doing, as the SDKs name it: `base`, the number of a step from 1, or `finalize`."""
        self._unfinished: dict[str, str] = {}
        self._lines, self._characters, self._is_full = 0, 0, False

    def add(self, message: str, level: Level = "info") -> None:
        text = printable(_COLOR_OR_MOVE.sub("", message[:_LONGEST_LINE]).replace("\t", "    "))
        self.entries.append(LogEntry(datetime.now(UTC), level, text, self.step))

    def add_output(self, chunk: Chunk) -> None:
        if self._is_full:
            return
        *lines, rest = re.split("[\r\n]+", self._unfinished.pop(chunk.stream, "") + chunk.text)
        self._unfinished[chunk.stream] = rest[:_LONGEST_LINE]
        self._add_lines(lines)

    def end_output(self) -> None:
        """Add the last lines of a command, which may have had no line ending."""
        self._add_lines(list(self._unfinished.values()))
        self._unfinished.clear()

    def _add_lines(self, lines: list[str]) -> None:
        for line in filter(None, lines):
            if self._is_full:
                return
            self.add(line)
            self._lines, self._characters = self._lines + 1, self._characters + min(len(line), _LONGEST_LINE)
            if self._lines >= MOST_LINES or self._characters >= MOST_CHARACTERS:
                self._is_full = True
                self.add("The log is full, so further output is left out", "warn")
