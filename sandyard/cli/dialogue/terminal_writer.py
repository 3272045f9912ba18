"""Writes untrusted text to a terminal. Styles are passed as arguments, so the text is never parsed as markup."""

import os
from typing import Any, TextIO

import typer

from sandyard.cli.escapes import plain

STYLES: dict[str, dict[str, Any]] = {
    "strong": {"bold": True},
    "faint": {"dim": True},
    "good": {"fg": "green"},
    "bad": {"fg": "red"},
    "notice": {"fg": "yellow", "bold": True},
    "tool": {"fg": "cyan", "bold": True},
}


def escape_unprintable(text: str) -> str:
    """Return `text` as one line, with each unprintable character replaced by its backslash escape.

    That covers characters that are invisible, move the cursor or change the direction of text.
    """
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def agent_label(agent: str | None) -> str:
    """Return the label that marks a line as a sub-agent's."""
    return "" if agent is None else f"[{escape_unprintable(agent)}] "


class TerminalWriter:
    """Writes to one stream, removing all control characters from the text except tab and newline."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.is_terminal = stream.isatty() and os.environ.get("TERM") != "dumb"
        self.has_colour = self.is_terminal and not os.environ.get("NO_COLOR")
        self.is_mid_line = False

    @property
    def width(self) -> int:
        return (os.get_terminal_size(self._stream.fileno()).columns or 80) if self.is_terminal else 200

    @property
    def height(self) -> int:
        return os.get_terminal_size(self._stream.fileno()).lines or 24

    def write(self, text: str, style: str | None = None, *, margin: str = "") -> None:
        """Write `text` in the given style, with `margin` at the start of each new line."""
        if not (text := plain(text)):
            return
        margin = self.styled(plain(margin), "faint")
        body, ending = (text[:-1], "\n") if text.endswith("\n") else (text, "")
        shown = ("" if self.is_mid_line else margin) + self.styled(body, style).replace("\n", f"\n{margin}") + ending
        self.is_mid_line = not ending
        self.write_trusted(shown)

    def write_trusted(self, text: str) -> None:
        """Write `text` with its escape codes. Any untrusted part of it must already have been filtered."""
        self._stream.buffer.write(text.encode(self._stream.encoding, "backslashreplace"))
        self._stream.buffer.flush()

    def line(self, text: str = "", style: str | None = None) -> None:
        self.write(f"{text}\n", style)

    def end_line(self) -> None:
        if self.is_mid_line:
            self.line()

    def styled(self, text: str, style: str | None) -> str:
        return typer.style(text, **STYLES[style]) if text and style and self.has_colour else text
