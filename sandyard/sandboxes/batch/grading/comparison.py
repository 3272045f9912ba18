"""Compares a program's output with the expected output, and describes the first difference."""

import io
import itertools
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Literal, NamedTuple

Comparison = Literal["lines", "exact", "tokens"]

EXCERPT_BYTES = 500

_BEFORE_DIFFERENCE = 100  # bytes of a long line that an excerpt shows before the difference
_BLOCK = 4096
_TOKEN = re.compile(rb"\S+")
_NUMBER = re.compile(rb"[+-]?([0-9]{1,500}(\.[0-9]{0,500})?|\.[0-9]{1,500})([eE][+-]?[0-9]{1,4})?")

_Piece = tuple[int, bytes]  # a line or a token, with its offset


class Difference(NamedTuple):
    message: str
    expected: str
    actual: str


def first_difference(expected: bytes, actual: bytes, how: Comparison, tolerance: float | None) -> Difference | None:
    """Return the first difference between the two outputs, or `None` if they match."""
    if how == "lines":
        expected, actual = _with_plain_line_ends(expected), _with_plain_line_ends(actual)
    if expected == actual:
        return None
    if how == "exact":
        offset = _common_length(expected, actual)
        return Difference(f"Byte {offset + 1} differs", _around(expected, offset), _around(actual, offset))
    unit, split = ("Line", _lines) if how == "lines" else ("Token", _tokens)
    for number, (wanted, given) in enumerate(itertools.zip_longest(split(expected), split(actual)), 1):
        if wanted is None:
            return Difference(f"{unit} {number} is one too many", "", _around(actual, given[0]))
        if given is None:
            return Difference(f"{unit} {number} is missing", _around(expected, wanted[0]), "")
        if wanted[1] != given[1] and not (tolerance is not None and _is_close(wanted[1], given[1], tolerance)):
            common = _common_length(wanted[1], given[1])
            excerpts = _around(expected, wanted[0] + common), _around(actual, given[0] + common)
            return Difference(f"{unit} {number} differs", *excerpts)
    return None


def excerpt(data: bytes, start: int = 0) -> str:
    """Return at most `EXCERPT_BYTES` of `data` as text, with `...` where more follows."""
    end = start + EXCERPT_BYTES
    return data[start:end].decode(errors="replace") + ("..." if end < len(data) else "")


def _around(data: bytes, offset: int) -> str:
    """Return an excerpt that starts with the line that `offset` is in, or shortly before `offset` in a long line."""
    line_start = data.rfind(b"\n", 0, offset) + 1
    start = max(line_start, offset - _BEFORE_DIFFERENCE)
    return ("..." if start > line_start else "") + excerpt(data, start)


def _with_plain_line_ends(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n").rstrip()


def _lines(data: bytes) -> Iterator[_Piece]:
    offset = 0
    for line in io.BytesIO(data):
        yield offset, line.rstrip()
        offset += len(line)


def _tokens(data: bytes) -> Iterator[_Piece]:
    return ((match.start(), match[0]) for match in _TOKEN.finditer(data))


def _is_close(expected: bytes, actual: bytes, tolerance: float) -> bool:
    """Return whether both are numbers that are within `tolerance`, either absolutely or relative to `expected`.

    With floats, integers past 2**53 would match their neighbours, and `1e999` would match any number.
    """
    if not (_NUMBER.fullmatch(expected) and _NUMBER.fullmatch(actual)):
        return False
    wanted, given = Decimal(expected.decode()), Decimal(actual.decode())
    return abs(given - wanted) <= Decimal(str(tolerance)) * max(abs(wanted), Decimal(1))


def _common_length(one: bytes, other: bytes) -> int:
    length, shorter = 0, min(len(one), len(other))
    for step in (_BLOCK, 1):
        while length + step <= shorter and one[length : length + step] == other[length : length + step]:
            length += step
    return length
