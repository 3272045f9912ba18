"""The results format. It is stored, so later releases must read it: add keys freely, and change none."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sandyard.sandboxes.batch.tasks import TaskId
from sandyard.sandboxes.results import Result

FORMAT_VERSION = 1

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


def result_line(result: Result | None, **labels: object) -> str:
    """Return one line of JSON. It is printable ASCII whatever the command wrote, so it is safe on a terminal."""
    fields = _NO_RESULT if result is None else {key: getattr(result, key) for key in _NO_RESULT}
    return json.dumps({"version": FORMAT_VERSION, **labels, **fields})


class ResultsFile:
    """A new file of results. A line survives the death of this process once `append` has returned."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("w", encoding="ascii")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self._file.close()

    def append(self, outcome: Outcome) -> None:
        error = {} if outcome.error is None else {"error": outcome.error}
        self._file.write(result_line(outcome.result, id=outcome.id, **error) + "\n")
        self._file.flush()
