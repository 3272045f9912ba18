"""Defines the outcome of a task, and the JSON line that stores it.

Later releases must be able to read these lines, so keys may be added but never changed.
"""

import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from sandyard.sandboxes.results import Result

FORMAT_VERSION = 1

TaskId = str | int | float
Verdict = Literal["passed", "wrong_answer", "runtime_error", "build_error", "time_limit", "memory_limit", "other_limit"]

# The keys that come from a `Result`, with their values for a task that has none.
_NO_RESULT = {
    "exit_code": None,
    "limit": None,
    "duration": None,
    "truncated": False,
    "stdout": "",
    "stderr": "",
    "output": "",
    "cpu_time": None,
    "peak_memory": None,
}


@dataclass(frozen=True, slots=True)
class CaseResult:
    """The verdict on one case of a graded task, and what the program used for it."""

    verdict: Verdict
    cpu_time: float
    """The seconds of CPU time that the program and its children used."""
    peak_memory: int
    """The most bytes of memory that the program and its children held at once."""


@dataclass(frozen=True, slots=True)
class TaskFailure:
    """Says why a graded task did not pass. Its texts are short excerpts, and may come from untrusted code."""

    message: str
    """What went wrong, such as `"Line 3 differs"`, or a traceback."""
    case: int | None = None
    """The index of the failed case, from 0, or `None` if the task failed before its first case."""
    input: str | None = None
    """The start of the case's `stdin`. With `tests`, this is their last call to the candidate."""
    expected: str | None = None
    """The expected output, from the line in which the real output differs."""
    actual: str | None = None
    """The real output, from that line. With `tests`, this is what their last call returned."""


@dataclass(frozen=True)
class Outcome:
    """The outcome of one task in a batch: either the command's `result`, or the `error` that prevented one."""

    id: TaskId
    result: Result | None = None
    error: str | None = None
    started: bool = True
    """Whether the command may have run. If `False`, it was never sent to a sandbox, so the task is safe to retry."""
    artifacts: Path | None = None
    """The host folder that holds the files that the task named in `collect`."""
    uncollected: Mapping[str, str] = field(default_factory=dict)
    """The names in `collect` that could not be copied to `artifacts`, each with the reason."""
    verdict: Verdict | None = None
    """The verdict on a task that has `cases` or `tests`. It is `None` for any other task, and after an `error`."""
    cases: tuple[CaseResult, ...] = ()
    """The cases that were run, in order, up to the first that failed. A task's `tests` count as one case."""
    failure: TaskFailure | None = None
    """Why the verdict is not `"passed"`."""
    group: TaskId | None = None
    """The task's `group`."""
    metadata: Any = None
    """The task's `metadata`."""


def result_line(result: Result | None, **labels: object) -> str:
    """Return a result as one line of JSON. The line is always printable ASCII, so it is safe to show on a terminal."""
    return json.dumps(_record(result, labels))


def outcome_line(outcome: Outcome) -> str:
    """Return an outcome as one line of a results file, with its checksum."""
    labels: dict[str, object] = {"id": outcome.id}
    labels |= {key: value for key in ("group", "metadata") if (value := getattr(outcome, key)) is not None}
    if outcome.verdict:
        labels |= {"verdict": outcome.verdict, "cases": [asdict(case) for case in outcome.cases]}
    if outcome.failure:
        labels["failure"] = asdict(outcome.failure)
    if outcome.error is not None:
        labels |= {"error": outcome.error, "started": outcome.started}
    if outcome.artifacts:
        labels |= {"artifacts": outcome.artifacts.name, "uncollected": outcome.uncollected}
    record = _record(outcome.result, labels)
    return json.dumps(record | {"checksum": checksum(record)})


def checksum(record: Mapping[str, object]) -> str:
    """Return the CRC-32 of the values that say how a task ended, so that resuming can detect a damaged line.

    The output is not covered, so users may still reformat a line, shorten its output or add keys.
    """
    values = ["error" in record, *(record.get(key) for key in ("id", "started", "exit_code", "limit"))]
    values += [record["verdict"]] if "verdict" in record else []
    return f"{zlib.crc32(json.dumps(values).encode()):08x}"


def _record(result: Result | None, labels: Mapping[str, object]) -> dict[str, object]:
    fields = _NO_RESULT if result is None else {key: getattr(result, key) for key in _NO_RESULT}
    return {"version": FORMAT_VERSION, **labels, **fields}
