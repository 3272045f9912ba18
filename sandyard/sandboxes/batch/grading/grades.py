"""Defines the grade of one run of a candidate, and derives it from the way in which a command ended."""

from dataclasses import dataclass

from sandyard.sandboxes.batch.results import TaskFailure, Verdict
from sandyard.sandboxes.results import LimitName, Result

_VERDICTS: dict[LimitName, Verdict] = {"timeout": "time_limit", "cpu_time": "time_limit", "memory": "memory_limit"}


@dataclass(frozen=True)
class Grade:
    """The verdict on one command, with its result and, unless it passed, the reason."""

    verdict: Verdict
    result: Result
    failure: TaskFailure | None = None


def verdict_of_ending(result: Result) -> Verdict | None:
    """Return the verdict on a command that hit a limit or failed, or `None` if it ended normally."""
    if result.limit:
        return _VERDICTS.get(result.limit, "other_limit")
    return "runtime_error" if result.exit_code else None


def describe_ending(subject: str, result: Result) -> str:
    if result.limit:
        return f"{subject} hit the {result.limit} limit"
    return f"{subject} exited with code {result.exit_code}"
