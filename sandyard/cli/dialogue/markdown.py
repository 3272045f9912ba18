"""Renders a model's Markdown for a terminal, one block at a time as the text arrives.

The text is untrusted. Only styles that rich chooses become escape codes, and a link is shown with its address.
"""

import re
from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich import markdown
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.table import Table
from rich.text import Text
from rich.theme import Theme

from sandyard.cli.dialogue.terminal_writer import TerminalWriter, escape_unprintable
from sandyard.cli.escapes import plain

# The disabled rules would hide text, such as <stdin> or an image's address, or decode it into control characters.
_PARSER = MarkdownIt(options_update={"html": False}).enable("table").disable(["image", "reference", "entity"])
_THEME = Theme({"markdown.code": "cyan", "markdown.code_block": "cyan"})  # readable on light and dark backgrounds
_DIRECTION_OVERRIDES = re.compile("[\u202a-\u202e\u2066-\u2069]")


class MarkdownStream:
    """Collects chunks of Markdown, and returns each block's lines, styled for `writer`, once the block is complete."""

    def __init__(self, writer: TerminalWriter) -> None:
        self._writer = writer
        self._pending = ""
        self._preview: tuple[str, list[str]] = ("", [])

    def feed(self, text: str) -> list[str]:
        """Add a chunk, and return the lines of the blocks that it completes."""
        self._pending += _DIRECTION_OVERRIDES.sub(lambda found: escape_unprintable(found[0]), plain(text))
        if "\n" not in text:
            return []
        lines = self._pending.split("\n")
        # Leave out the unfinished line, because its first characters may not yet show which block it belongs to.
        starts = [token.map[0] for token in _PARSER.parse("\n".join(lines[:-1])) if token.level == 0 and token.map]
        if len(starts) < 2:
            return []
        shown = self._render("\n".join(lines[: starts[-1]]))
        self._pending = "\n".join(lines[starts[-1] :])
        return shown

    def unfinished(self) -> list[str]:
        """Return the lines of the block that is still arriving."""
        if self._preview[0] != self._pending:
            self._preview = (self._pending, self._render(self._pending))
        return self._preview[1]

    def finish(self) -> list[str]:
        """Return the remaining lines, and get ready for another reply."""
        shown, self._pending = self._render(self._pending), ""
        return shown

    def _render(self, text: str) -> list[str]:
        if not text.strip():
            return []
        console = Console(width=self._writer.width, height=25, theme=_THEME)
        lines = [self._styled(line) for line in console.render_lines(_Markdown(text), pad=False)]
        return ["", *"\n".join(lines).strip("\n").split("\n")]

    def _styled(self, line: list[Segment]) -> str:
        used = len("".join(segment.text for segment in line).rstrip())
        shown = ""
        for text, style, _control in line:
            text, used = plain(text[: max(used, 0)]), used - len(text)
            shown += style.render(text) if style and self._writer.has_colour else text
        return shown


class _Heading(markdown.Heading):
    """A heading that is aligned left at every level."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield self.text


class _Code(markdown.CodeBlock):
    """A code block with no padding, so that it can be copied."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Text(self.text.plain.rstrip(), self.style_name)


class _Table(markdown.TableElement):
    """A table that wraps a cell that is too wide, where rich would cut it short."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            if isinstance(table, Table):
                table.show_edge = False
                for column in table.columns:
                    column.overflow = "fold"
            yield table


class _Markdown(markdown.Markdown):
    elements: ClassVar[dict[str, type[markdown.MarkdownElement]]] = {
        **markdown.Markdown.elements,
        "heading_open": _Heading,
        "fence": _Code,
        "code_block": _Code,
        "table_open": _Table,
    }

    def __init__(self, text: str) -> None:
        super().__init__("", hyperlinks=False)
        self.parsed = _PARSER.parse(text)
        for block in self.parsed:
            _keep_literal_text(block.children or [])


def _keep_literal_text(tokens: list[Token]) -> None:
    """Keep line breaks, and the marks in text such as 2*3*4 and __init__.py, which Markdown reads as emphasis."""
    is_literal: list[bool] = []
    before = ""
    for token in tokens:
        if token.type == "softbreak":
            token.type = "hardbreak"
        elif token.tag in ("em", "strong"):
            if token.nesting == 1:
                is_literal.append("_" in token.markup or bool(re.fullmatch(r"[A-Za-z0-9)/]", before[-1:])))
            if is_literal[-1] if token.nesting == 1 else is_literal.pop():
                token.type, token.content = "text", token.markup
        before = token.content
