"""Parses and validates tasks. A tasks file has one JSON object on each line."""

import difflib
import json
import posixpath
import reprlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sandyard.sandboxes.batch.grading.comparison import Comparison
from sandyard.sandboxes.batch.results import TaskId
from sandyard.sandboxes.batch.task_values import MAX_METADATA_DEPTH, PARSERS, Case
from sandyard.sandboxes.settings.config import Config, Limits
from sandyard.sandboxes.settings.units import format_size

MAX_LINE_BYTES = 256 * 1024**2
PROGRAM_FILE = "__main__.py"

_EXAMPLE = '{"id": "t1", "command": "python main.py"}'
# Names that people and datasets use for our keys.
_HINTS = {
    "expected expected_output output outputs stdout answer inputs": (
        'put it in \'cases\', as in "cases": [{"stdin": "1 2", "expected": "3"}]'
    ),
    "input": "did you mean 'stdin'?",
    "cmd run": "did you mean 'command'?",
    "code source program solution completion": "put Python source in 'python', and other source in 'files'",
    "test_cases testcases": "did you mean 'cases'?",
    "compile": "did you mean 'build'?",
    "task_id problem_id": "use 'id' for this task, and 'group' for the problem that it is a sample of",
    "time_limit memory_limit": 'put it in \'limits\', as in "limits": {"cpu_time": 2, "memory": "256m"}',
}
_CONFLICTS = (
    ("command", "python", "keep one"),
    ("tests", "cases", "keep one, or make two tasks"),
    ("tests", "command", "put the candidate's source in 'python'"),
    ("stdin", "cases", "give each case its own 'stdin'"),
    ("stdin", "tests", "the tests pass their input as arguments"),
)
_NEEDS = (
    ("tests", "python", "the candidate's source"),
    ("tests", "entry_point", "the name of the function to test"),
    ("entry_point", "tests", "Python source that defines check(candidate)"),
    ("compare", "cases", "whose output it compares"),
    ("tolerance", "cases", "whose output it compares"),
)


@dataclass(frozen=True)
class Task:
    """A program to run in a fresh sandbox, with its input files, its settings, and what grades it."""

    id: TaskId
    command: str | list[str] | None = None
    files: Mapping[str, str] = field(default_factory=dict)
    stdin: str | None = None
    timeout: float | None = None
    limits: Limits | None = None
    collect: tuple[str, ...] = ()
    python: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    build: str | list[str] | None = None
    cases: tuple[Case, ...] = ()
    compare: Comparison = "lines"
    tolerance: float | None = None
    tests: str | None = None
    entry_point: str | None = None
    group: TaskId | None = None
    metadata: Any = None

    @property
    def is_graded(self) -> bool:
        return bool(self.cases) or self.tests is not None


def parse_line(line: bytes) -> Task | None:
    """Parse one line of a tasks file, or return `None` if it is blank. Raises `ValueError` if it is invalid."""
    if len(line) > MAX_LINE_BYTES:
        raise ValueError(f"longer than {format_size(MAX_LINE_BYTES)}; put large inputs in a mounted folder")
    try:
        text = line.decode("utf-8-sig").rstrip()
        return parse_task(json.loads(text, object_pairs_hook=_without_repeats)) if text else None
    except UnicodeDecodeError:
        raise ValueError("not UTF-8 text; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(_explain_syntax(error)) from None
    except RecursionError:
        raise ValueError(f"nested too deeply; 'metadata' may have at most {MAX_METADATA_DEPTH} levels") from None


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


def parse_task(record: object) -> Task:
    """Convert a dict to a `Task`. Raises `ValueError`, with a message that says what to change, if it is invalid."""
    if not isinstance(record, Mapping):
        raise ValueError(f"a task must be a JSON object, such as {_EXAMPLE}")
    fields = {}
    for key, value in record.items():
        if key not in PARSERS:
            raise ValueError(f"unknown key {reprlib.repr(key)}; {_hint_for(str(key))}")
        # Tables exported to JSON write null for an empty cell.
        if value is not None:
            try:
                fields[key] = PARSERS[key](value)
            except ValueError as error:
                raise ValueError(f"{key!r}: {error}") from None
    _require_consistent(fields)
    return Task(**fields)


def _hint_for(key: str) -> str:
    key = key[:100].lower().replace("-", "_")
    for spellings, hint in _HINTS.items():
        if key in spellings.split():
            return hint
    if key in Limits.model_fields and key not in PARSERS:
        return f'put it in \'limits\', as in "limits": {{"{key}": ...}}'
    if key in Config.model_fields and key not in PARSERS:
        return "that is a setting of the whole batch, so give it as a flag or in the configuration"
    if nearest := difflib.get_close_matches(key, PARSERS, n=1, cutoff=0.7):
        return f"did you mean {nearest[0]!r}?"
    return f"put your own data in 'metadata'. The keys are {', '.join(PARSERS)}"


def _require_consistent(given: Mapping[str, Any]) -> None:
    """Refuse a combination of keys in which one would be ignored."""
    if "id" not in given:
        raise ValueError(f"'id' is missing; a task looks like {_EXAMPLE}")
    for one, other, advice in _CONFLICTS:
        if one in given and other in given:
            raise ValueError(f"{one!r} and {other!r} cannot be combined; {advice}")
    for key, needed, what in _NEEDS:
        if key in given and needed not in given:
            raise ValueError(f"{key!r} needs {needed!r}, {what}")
    if "command" not in given and "python" not in given:
        raise ValueError(f"'command' is missing; a task looks like {_EXAMPLE}, or has a program's source in 'python'")
    if "tolerance" in given and given.get("compare") != "tokens":
        raise ValueError('\'tolerance\' needs "compare": "tokens"')
    if "python" in given and PROGRAM_FILE in map(posixpath.normpath, given.get("files", ())):
        raise ValueError(f"'files' cannot have {PROGRAM_FILE}, which is the file that 'python' is written to")
