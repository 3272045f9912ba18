"""The tasks format: one JSON object on each line."""

import difflib
import itertools
import json
import math
import reprlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sandyard.sandboxes.errors import ConfigError
from sandyard.sandboxes.units import format_size, parse_duration

MAX_LINE_BYTES = 16 * 1024**2

TaskId = str | int | float

_EXAMPLE = '{"id": "t1", "command": "python main.py"}'


@dataclass(frozen=True)
class Task:
    """One command, and what it needs in its sandbox."""

    id: TaskId
    command: str | list[str]
    files: Mapping[str, str] = field(default_factory=dict)
    stdin: str | None = None
    timeout: float | None = None


def count_tasks(path: Path) -> int:
    """Check the whole file as `read_tasks` does, and return how many tasks it has."""
    if not path.is_file():
        problem = "is not a regular file, which can be checked before it is run" if path.exists() else "does not exist"
        raise ConfigError(f"The tasks file {path} {problem}.")
    return sum(1 for _ in read_tasks(path))


def read_tasks(path: Path) -> Iterator[Task]:
    """Yield the tasks one by one, holding only their ids. Raises `ConfigError` with the line and the cause."""
    line_of_id: dict[str, int] = {}
    with path.open("rb") as file:
        for number in itertools.count(1):
            if not (line := file.readline(MAX_LINE_BYTES + 1)):
                return
            try:
                if (task := _parse_line(line)) is None:
                    continue
                # 7 and "7" are one id: they would be the same in a table or a file name.
                if (first := line_of_id.setdefault(str(task.id), number)) != number:
                    raise ValueError(f"the id {reprlib.repr(task.id)} is already used on line {first}")
            except ValueError as error:
                raise ConfigError(f"{path}, line {number}: {error}") from None
            yield task


def _parse_line(line: bytes) -> Task | None:
    if len(line) > MAX_LINE_BYTES:
        raise ValueError(f"longer than {format_size(MAX_LINE_BYTES)}; put large inputs in a mounted folder")
    try:
        text = line.decode("utf-8-sig").rstrip()
        return _parse_task(json.loads(text, object_pairs_hook=_without_repeats)) if text else None
    except UnicodeDecodeError:
        raise ValueError("not UTF-8 text; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(_explain_syntax(error)) from None
    except RecursionError:
        raise ValueError("nested too deeply; a task has at most 2 levels") from None


def _explain_syntax(error: json.JSONDecodeError) -> str:
    if error.doc.startswith("["):
        return "starts a JSON array; put each task on a line of its own, as jq -c '.[]' does"
    if "}\r" in error.doc:
        return "lines end with CR alone; save the file with LF or CRLF"
    problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return f"not valid JSON ({problem}); each line must be one whole task"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {reprlib.repr(key)} is given twice")
    return members


def _parse_task(record: object) -> Task:
    if not isinstance(record, dict):
        raise ValueError(f"a task must be a JSON object, such as {_EXAMPLE}")
    fields = {}
    for key, value in record.items():
        if key not in _PARSERS:
            nearest = difflib.get_close_matches(key[:100].lower(), _PARSERS, n=1, cutoff=0.4)
            hint = f"did you mean {nearest[0]!r}?" if nearest else f"the keys are {', '.join(_PARSERS)}"
            raise ValueError(f"unknown key {reprlib.repr(key)}; {hint}")
        # Tables exported to JSON write null for an empty cell.
        if value is not None:
            try:
                fields[key] = _PARSERS[key](value)
            except ValueError as error:
                raise ValueError(f"{key!r}: {error}") from None
    for key in ("id", "command"):
        if key not in fields:
            raise ValueError(f"{key!r} is missing; a task looks like {_EXAMPLE}")
    return Task(**fields)


def _parse_id(value: object) -> object:
    if (isinstance(value, str) and value) or type(value) is int or (type(value) is float and math.isfinite(value)):
        return value
    raise ValueError(f"expected a number or a non-empty string, not {reprlib.repr(value)}")


def _parse_command(value: object) -> str | list[str]:
    if isinstance(value, list) and value:
        return [_parse_word(value[0]), *(word if word == "" else _parse_word(word) for word in value[1:])]
    return _parse_word(value)


def _parse_files(value: object) -> dict[str, str]:
    if not isinstance(value, dict):
        raise ValueError(f'expected names and contents, such as {{"main.py": "print(1)"}}, not {reprlib.repr(value)}')
    return {_parse_word(name): _parse_text(content) for name, content in value.items()}


def _parse_word(value: object) -> str:
    """Accept text that the kernel takes as a command or a path."""
    text = _parse_text(value)
    if not text or "\0" in text:
        raise ValueError(f"expected a non-empty string with no NUL in it, not {reprlib.repr(value)}")
    return text


def _parse_text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"expected a string, not {reprlib.repr(value)}")
    value.encode()  # JSON can spell half of a surrogate pair, which no file can hold.
    return value


_PARSERS: dict[str, Callable[[object], Any]] = {
    "id": _parse_id,
    "command": _parse_command,
    "files": _parse_files,
    "stdin": _parse_text,
    "timeout": parse_duration,
}
