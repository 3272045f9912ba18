"""Reads a results file one line at a time, and validates the keys that a report uses."""

import hashlib
import json
import math
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple, get_args

from sandyard import ConfigError
from sandyard.sandboxes.batch.results import FORMAT_VERSION, Verdict, checksum
from sandyard.sandboxes.results import LimitName
from sandyard.sandboxes.settings.units import format_size

MAX_LINE_BYTES = 256 << 20
PASSED = "passed"
VERDICTS: tuple[str, ...] = get_args(Verdict)
MEASURES = ("cpu_time", "duration", "peak_memory")

_LIMIT_LABELS = {limit: f"hit the {limit} limit" for limit in get_args(LimitName)}
UNGRADED_LABELS = (PASSED, "failed", *_LIMIT_LABELS.values())

_LARGEST_MEASURE = 1e18
_LONGEST_NAME = 200
_LINE_START = b'{"version"'
_KINDS = {str: "a string", int: "a whole number", bool: "true or false", dict: "an object"}


class Line(NamedTuple):
    """One validated result."""

    id: str
    group: str | None
    label: str | None
    """The verdict of a graded task, or how an ungraded one ended. It is `None` if the line has an error."""
    graded: bool
    record: Mapping[str, Any]


class ResultsReader:
    """Iterates over the results in a file. Raises `ConfigError`, with the line number, at the first invalid line."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file = file
        self._name = name
        self.incomplete_line: int | None = None
        """The number of the last line, if it was only partly written and so was skipped."""

    def __iter__(self) -> Iterator[Line]:
        for number, data in enumerate(iter(lambda: self._file.readline(MAX_LINE_BYTES + 1), b""), 1):
            try:
                if line := _parse(data):
                    yield line
            except _IncompleteError:
                self.incomplete_line = number
            except ValueError as error:
                raise ConfigError(f"{self._name}, line {number}: {error}") from None
            # A running batch may have written more by now, but that would be the rest of this line.
            if not data.endswith(b"\n"):
                return


class _IncompleteError(Exception):
    """The file ends part of the way through a result."""


def _parse(data: bytes) -> Line | None:
    """Parse a line, or return `None` if it is blank. Raises `ValueError` if it is invalid."""
    if len(data) > MAX_LINE_BYTES:
        raise ValueError(f"longer than {format_size(MAX_LINE_BYTES)}; shorten its output or its metadata")
    try:
        text = data.decode("utf-8-sig").rstrip()
        if not text:
            return None
        record = json.loads(text)
    except UnicodeDecodeError:
        raise ValueError("not UTF-8 text; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        if not data.endswith(b"\n") and _is_cut_short(error):
            raise _IncompleteError from None
        raise ValueError(_explain_syntax(error)) from None
    except ValueError:
        raise ValueError("a number has too many digits") from None
    except RecursionError:
        raise ValueError("nested too deeply") from None
    return _validate(record)


def _is_cut_short(error: json.JSONDecodeError) -> bool:
    # After a power cut, some file systems show NULs in place of what had not reached the disk.
    text = error.doc.rstrip("\0")
    has_more_after_a_result = error.msg == "Extra data" and error.pos < len(text)
    return _LINE_START.startswith(text[: len(_LINE_START)].encode()) and not has_more_after_a_result


def _explain_syntax(error: json.JSONDecodeError) -> str:
    if "}\r" in error.doc:
        return "lines end with CR alone; save the file with LF or CRLF"
    problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return f"not valid JSON ({problem}); each line must be one whole result"


def _validate(record: object) -> Line:
    if not isinstance(record, dict):
        raise ValueError("not a JSON object; each line must be one result of a batch")
    if "version" not in record and ("command" in record or "python" in record):
        raise ValueError("this is a task, not a result. Give the file that `sandyard batch --out` wrote")
    if (version := _optional(record, "version", int) or 0) > FORMAT_VERSION:
        raise ValueError(
            f"these results have version {reprlib.repr(version)}, and this release reads version {FORMAT_VERSION}. "
            "Upgrade Sandyard to read them"
        )
    if version < 1 or "id" not in record or "exit_code" not in record:
        raise ValueError('not a result of a batch, which has a "version", an "id" and an "exit_code"')
    _check_types(record)
    line = Line(
        id=_name(record, "id"),
        group=None if record.get("group") is None else _name(record, "group"),
        label=_label(record),
        graded=record.get("verdict") is not None,
        record=record,
    )
    if record.get("checksum") is not None and record["checksum"] != checksum(record):
        raise ValueError('this result is damaged or was edited. Remove the line, or remove its "checksum" to count it')
    return line


def _check_types(record: Mapping[str, Any]) -> None:
    for key in ("error", "verdict", "limit", "stdout", "stderr"):
        _optional(record, key, str)
    _optional(record, "exit_code", int)
    _optional(record, "started", bool)
    for key in MEASURES:
        value = record.get(key)
        if value is not None and not (type(value) in (int, float) and 0 <= value <= _LARGEST_MEASURE):
            raise _wrong(key, "a number from 0 to 10^18", value)
    if failure := _optional(record, "failure", dict):
        _optional(failure, "case", int)
        for key in ("message", "input", "expected", "actual"):
            _optional(failure, key, str)


def _label(record: Mapping[str, Any]) -> str | None:
    if record.get("error") is not None:
        return None
    if (verdict := record.get("verdict")) is not None:
        if verdict not in VERDICTS:
            raise _wrong("verdict", f"one of {', '.join(VERDICTS)}", verdict)
        return str(verdict)
    if (limit := record.get("limit")) is not None:
        if limit not in _LIMIT_LABELS:
            raise _wrong("limit", f"one of {', '.join(_LIMIT_LABELS)}", limit)
        return _LIMIT_LABELS[limit]
    if record["exit_code"] is None:
        raise _wrong("exit_code", 'a whole number in a result that has no "error"', None)
    return "failed" if record["exit_code"] else PASSED


def _name(record: Mapping[str, Any], key: str) -> str:
    """Return an id or a group as text. The end of a long one is replaced by a digest, so names stay distinct."""
    value = record[key]
    if not (type(value) in (str, int) or (type(value) is float and math.isfinite(value))):
        raise _wrong(key, "a string or a number", value)
    if len(name := str(value)) <= _LONGEST_NAME:
        return name
    digest = hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).hexdigest()
    return f"{name[:_LONGEST_NAME]}... ({digest})"


def _optional(record: Mapping[str, Any], key: str, kind: type) -> Any:
    value = record.get(key)
    if value is not None and type(value) is not kind:
        raise _wrong(key, _KINDS[kind], value)
    return value


def _wrong(key: str, expected: str, value: object) -> ValueError:
    return ValueError(f'"{key}" must be {expected}, not {"null" if value is None else reprlib.repr(value)}')
