"""The results format. It is stored, so later releases must read it: add keys freely, and change none."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from sandyard.sandboxes.results import Result

FORMAT_VERSION = 1

TaskId = str | int | float

# The keys that come from a `Result`, with their values for a task that has none.
_NO_RESULT = {
    "exit_code": None,
    "limit": None,
    "duration": None,
    "truncated": False,
    "stdout": "",
    "stderr": "",
    "output": "",
}


@dataclass(frozen=True)
class Outcome:
    """What came of one task: its `result`, or else the `error` that kept it from having one."""

    id: TaskId
    result: Result | None = None
    error: str | None = None
    started: bool = True
    """False if the command was never sent to a sandbox, so that running the task again repeats nothing."""
    artifacts: Path | None = None
    """The folder with what the task named in `collect`."""
    uncollected: Mapping[str, str] = field(default_factory=dict)
    """The names in `collect` that are not in that folder, each with the reason."""


def result_line(result: Result | None, **labels: object) -> str:
    """Return one line of JSON. It is printable ASCII whatever the command wrote, so it is safe on a terminal."""
    fields = _NO_RESULT if result is None else {key: getattr(result, key) for key in _NO_RESULT}
    return json.dumps({"version": FORMAT_VERSION, **labels, **fields})


def outcome_line(outcome: Outcome) -> str:
    labels: dict[str, object] = {"id": outcome.id}
    if outcome.error is not None:
        labels |= {"error": outcome.error, "started": outcome.started}
    if outcome.artifacts:
        labels |= {"artifacts": outcome.artifacts.name, "uncollected": outcome.uncollected}
    return result_line(outcome.result, **labels)
