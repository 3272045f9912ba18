"""Formats rows of text as a table for the terminal."""

import re
from collections.abc import Iterable, Sequence


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """Return the lines of a table whose columns are aligned with spaces.

    Control characters and other invisible ones are written as escapes, so that a cell cannot forge or hide a row.
    """
    lines = [headings, *([visible(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def short_image(image: str | None) -> str:
    """Return an image's name for a cell, with a digest cut to 12 digits."""
    return re.sub(r"(sha256:[0-9a-f]{12})[0-9a-f]{52}", r"\1", image or "-")


def visible(text: str, keep: str = "") -> str:
    """Write invisible characters, except those in `keep`, as escapes, so that they cannot hide or reorder text."""
    return "".join(each if each.isprintable() or each in keep else ascii(each)[1:-1] for each in text)
