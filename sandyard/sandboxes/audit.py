"""The audit log: one JSON line for each event, and a span for it where OpenTelemetry is in use."""

import json
import os
import shlex
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sandyard.sandboxes import paths, state
from sandyard.sandboxes.errors import SandyardError, SandyardWarning

VERSION = 1
MAX_FILE = 10 << 20
KEPT_FILES = 5
_MAX_TEXT = 4096
_SHORTEST_SECRET = 4  # Shorter values, such as "1", are everywhere, and hiding them would hide the command.
_FILE_CHANGES = {"put": "write", "edit": "edit", "delete": "delete", "unpack": "upload"}


class Trail:
    """Writes the events of one sandbox. No value of `secrets` is ever written, and a failure to write is a warning."""

    def __init__(self, sandbox: str | None, name: str | None, provider: str, secrets: Iterable[str] = ()) -> None:
        self._subject = {"sandbox": sandbox, "name": name, "provider": provider}
        self._secrets = list(secrets)
        self._folder: Path | None = None

    def record(self, event: str, secrets: Iterable[str] = (), **details: str | float | None) -> None:
        """A `duration` among the details makes the event that many seconds long, ending now."""
        hidden = sorted((s for s in (*self._secrets, *secrets) if len(s) >= _SHORTEST_SECRET), key=len, reverse=True)
        facts = {key: _clean(value, hidden) if isinstance(value, str) else value for key, value in details.items()}
        facts = {**self._subject, "pid": os.getpid(), **facts}
        line = {"version": VERSION, "time": datetime.now(UTC).isoformat(timespec="microseconds"), "event": event}
        try:
            self._folder = self._folder or state.folder("audit")
            _append(self._folder, json.dumps(line | facts).encode() + b"\n")
        except (OSError, SandyardError) as error:
            self._folder = None
            warnings.warn(f"The audit log cannot be written: {error}", SandyardWarning, stacklevel=1)
        # Whoever collects traces has imported this. For everyone else it costs nothing.
        if trace := sys.modules.get("opentelemetry.trace"):
            _emit_span(trace, event, facts)

    def record_file_call(self, operation: str, path: str) -> None:
        if change := _FILE_CHANGES.get(operation):
            self.record("file", change=change, path=path)


def events() -> Iterator[dict[str, Any]]:
    """Every event that is kept, oldest first. A line that a crash tore is passed over."""
    for age in reversed(range(KEPT_FILES)):
        with suppress(FileNotFoundError), _file(paths.state_folder() / "audit", age).open("rb") as lines:
            for line in lines:
                with suppress(ValueError):
                    if isinstance(event := json.loads(line), dict):
                        yield event


def _file(folder: Path, age: int) -> Path:
    return folder / (f"audit.{age}.jsonl" if age else "audit.jsonl")


def _append(folder: Path, line: bytes) -> None:
    """One `write` in append mode, so lines from several processes never mix."""
    descriptor = os.open(os.path.join(folder, "audit.jsonl"), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        os.write(descriptor, line)
        is_full = os.lseek(descriptor, 0, os.SEEK_CUR) >= MAX_FILE
    finally:
        os.close(descriptor)
    if is_full:
        _rotate(folder)


def _rotate(folder: Path) -> None:
    from filelock import FileLock, Timeout

    # Whoever holds the lock is rotating already, or has just done so.
    with suppress(Timeout, FileNotFoundError), FileLock(folder / "rotation.lock", mode=0o600, blocking=False):
        if _file(folder, 0).stat().st_size >= MAX_FILE:
            for age in reversed(range(KEPT_FILES - 1)):
                with suppress(FileNotFoundError):
                    _file(folder, age).replace(_file(folder, age + 1))


def _clean(text: str, hidden: list[str]) -> str:
    for secret in hidden:
        text = text.replace(secret, "[hidden]").replace(shlex.quote(secret).strip("'"), "[hidden]")
    return text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}[... {len(text) - _MAX_TEXT} more characters]"


def _emit_span(trace: Any, event: str, facts: dict[str, Any]) -> None:
    now = time.time_ns()
    attributes = {f"sandyard.{key}": value for key, value in facts.items() if value is not None}
    started = now - int(facts.get("duration", 0) * 1e9)
    trace.get_tracer("sandyard").start_span(f"sandyard.{event}", attributes=attributes, start_time=started).end(now)
