"""The README and the pages under docs/, read as Markdown."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
WEB_GUIDE = ROOT / "docs/guides/web-application.md"
TROUBLESHOOTING = ROOT / "docs/guides/troubleshooting.md"
LOCAL_MODELS = ROOT / "docs/guides/local-models.md"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@dataclass(frozen=True)
class Block:
    page: Path
    heading: str
    first_line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page.stem}:{self.first_line}"

    @property
    def file_name(self):
        """The name that its first line gives it, if the reader is to save it."""
        named = re.match(r"# (\w+\.py)\n", self.text)
        return named and named[1]


@cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def _under_headings(page):
    """Yield each token with the anchor of the heading above it, as GitHub spells that."""
    tokens, heading = _tokens(page), ""
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            heading = re.sub(r"[^\w -]", "", tokens[index + 1].content.lower()).replace(" ", "-")
        yield heading, token


def blocks(*languages, pages=PAGES):
    """The blocks of code in these languages, or in all."""
    found = [
        Block(page, heading, token.map[0] + 2, token.info, token.content)
        for page in pages
        for heading, token in _under_headings(page)
        if token.type in ("fence", "code_block")
    ]
    return [block for block in found if block.language in languages or not languages]


def failing_blocks():
    return blocks("console", pages=[TROUBLESHOOTING])


def web_blocks():
    return blocks("sh", "console", pages=[WEB_GUIDE])


def sample(language, page, heading):
    [block] = [block for block in blocks(language, pages=[ROOT / "docs" / page]) if block.heading == heading]
    return block


def anchors(page):
    return {heading for heading, _ in _under_headings(page)}


def links(page):
    return [target for token in _inline(page) if (target := token.attrs.get("href") or token.attrs.get("src"))]


def spans(page):
    """What stands between backticks."""
    return [token.content for token in _inline(page) if token.type == "code_inline"]


def quotes(page):
    """The text of each block quote."""
    tokens = _tokens(page)
    return [tokens[index + 2].content for index, token in enumerate(tokens) if token.type == "blockquote_open"]


def table(page, heading):
    """The rows of the tables under a heading, each a list of its cells' Markdown."""
    rows, is_in_body = [], False
    for above, token in _under_headings(ROOT / "docs" / page):
        if token.type in ("tbody_open", "tbody_close"):
            is_in_body = token.type == "tbody_open" and above == heading
        elif is_in_body and token.type == "tr_open":
            rows.append([])
        elif is_in_body and token.type == "inline":
            rows[-1].append(token.content)
    return rows


def commands(block):
    """Each command of a shell block with its output. A `console` block shows that, and an `sh` block does not."""
    if block.language == "sh":
        return [(line, None) for line in block.text.splitlines()]
    return re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", block.text)
