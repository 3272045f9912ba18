"""Turns the `Result` of a Python call into the events that end an execution."""

import re
from collections.abc import Iterator
from typing import Any

from sandyard.sandboxes.results import Result
from sandyard.sandboxes.sandbox import Sandbox
from sandyard.sandboxes.session.python.calls import explain_python_limit
from sandyard.sandboxes.session.python.program.contract import PLAIN
from sandyard.server.e2b.interpreter.contexts import Language
from sandyard.server.e2b.interpreter.program.forms import CHART, DATA, JSON

Event = dict[str, Any]

COUNT = "e2b/count+json"  # the type of the display in which the session gives the call's number

_FIELDS = {
    PLAIN: "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "text/latex": "latex",
    JSON: "json",
    "application/javascript": "javascript",
    DATA: "data",
    CHART: "chart",
}
_STRING = re.compile(r"""(['"])(.*)\1""", re.DOTALL)
_LOST = "The context has been restarted, so its variables are lost."


def events_of(result: Result, language: Language, box: Sandbox, timeout: float) -> Iterator[Event]:
    displays = list(result.displays)
    count = displays.pop(0)[COUNT] if displays and COUNT in displays[0] else None
    if isinstance(count, int):
        yield {"type": "number_of_executions", "execution_count": count}
    final = [each for each in displays if result.value is not None and each.get(PLAIN) == result.value][-1:]
    for display in displays:
        fields = {_FIELDS[name]: content for name, content in display.items() if name in _FIELDS}
        if language == "python" and (string := _STRING.fullmatch(fields.get("text", ""))):
            fields["text"] = string[2]  # E2B gives a string's `repr` without its quotes.
        extra = {name: content for name, content in display.items() if name not in _FIELDS}
        yield {"type": "result", "is_main_result": any(display is each for each in final), "extra": extra, **fields}
    if error := _error_of(result, count is not None, explain_python_limit(result, box, timeout)):
        yield error


def error_event(name: str, value: str, traceback: str | None = None) -> Event:
    return {"type": "error", "name": name, "value": value, "traceback": traceback or f"{name}: {value}\n"}


def _error_of(result: Result, has_answered: bool, limit: str | None) -> Event | None:
    exception = result.exception
    is_lost = result.restarted and not (has_answered or exception)
    if limit:
        value = f"{limit} {_LOST}" if is_lost else limit
        return error_event(
            "LimitExceeded", value, f"{exception.traceback if exception else ''}LimitExceeded: {value}\n"
        )
    if exception:
        return error_event(exception.name, exception.value, exception.traceback)
    if is_lost:
        return error_event("ContextRestarted", f"The interpreter ended with exit code {result.exit_code}. {_LOST}")
    if not has_answered:
        return error_event("InterpreterError", f"The interpreter did not run the code. {result.stderr[-1000:]}".strip())
    return error_event("SystemExit", str(result.exit_code)) if result.exit_code else None
