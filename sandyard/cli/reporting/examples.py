"""Keeps a few failed tasks to show, with their text cut to a fixed length."""

from typing import NamedTuple

from sandyard.cli.reporting.reading import Line

_KEPT = 5
_LONGEST_MESSAGE, _LONGEST_EXCERPT = 500, 2000


class Example(NamedTuple):
    """One task that failed, or that had an error. Its text is untrusted."""

    id: str
    group: str | None
    message: str
    case: int | None
    excerpts: dict[str, str]


class Examples:
    """Keeps the first few lines that it is given, and prefers lines from different groups."""

    def __init__(self) -> None:
        self._distinct: list[Example] = []
        self._repeated: list[Example] = []
        self._groups: set[str | None] = set()

    def add(self, line: Line) -> None:
        if len(self._distinct) == _KEPT:
            return
        if line.group is None or line.group not in self._groups:
            self._groups.add(line.group)
            self._distinct.append(_example(line))
        elif len(self._repeated) < _KEPT:
            self._repeated.append(_example(line))

    def kept(self) -> list[Example]:
        return (self._distinct + self._repeated)[:_KEPT]


def short_error(line: Line) -> str:
    """Return a line's error message. A long one loses its middle, because it may end with a traceback."""
    error: str = line.record["error"]
    half = _LONGEST_MESSAGE // 2
    return error if len(error) <= _LONGEST_MESSAGE else shortened(error, half) + error[-half:]


def _example(line: Line) -> Example:
    record = line.record
    if line.label is None:
        return Example(line.id, line.group, short_error(line), None, {})
    failure = record.get("failure") or {}
    excerpts = {
        key: shortened(failure[key], _LONGEST_EXCERPT)
        for key in ("input", "expected", "actual")
        if failure.get(key) is not None
    }
    for key in ("stderr",) if "actual" in excerpts else ("stdout", "stderr"):
        if text := record.get(key):
            excerpts[key] = _both_ends(text)
    ending = "" if record["exit_code"] is None else f"exit code {record['exit_code']}"
    message = _both_ends(failure.get("message") or ending)
    return Example(line.id, line.group, message, failure.get("case"), excerpts)


def shortened(text: str, length: int) -> str:
    """Return `text`, or its start and three dots if it has more than `length` characters."""
    return text if len(text) <= length else f"{text[: length - 3]}..."


def _both_ends(text: str) -> str:
    """Cut the middle out of long output. A compiler's first error is at the start, and a traceback is at the end."""
    if len(text) <= _LONGEST_EXCERPT:
        return text
    half = _LONGEST_EXCERPT // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
