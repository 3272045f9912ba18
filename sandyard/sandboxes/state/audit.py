"""Writes and reads the audit log, which has one JSON line per event. Events also become OpenTelemetry spans."""

import json
import os
import re
import shlex
import sys
import time
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sandyard.sandboxes.errors import SandyardError, SandyardWarning
from sandyard.sandboxes.state import paths, store

VERSION = 1
MAX_FILE = 10 << 20
# Without O_BINARY, Windows would convert the line endings.
_APPENDING = os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
_KEPT_FILES = 5
_MAX_TEXT = 4096
_HIDDEN = "[hidden]"
_CHECKSUM_KEY = b', "checksum": '
_SHORTEST_SECRET = 4  # Shorter values, such as "1", are so common that hiding them would make commands unreadable.
FILE_CHANGES = {
    "put": "write",
    "edit": "edit",
    "delete": "delete",
    "unpack": "upload",
    "make_folder": "mkdir",
    "move": "move",
    "remove": "delete",
}
# The values of these keys come from fixed lists, so they are never hidden, even if they match a secret.
_NEVER_HIDDEN = {"change", "limit", "interrupted"}

_unwritable: set[Path] = set()  # the state folders for which a warning has already been given


class AuditLog:
    """Writes the events of one sandbox, with the values in `secrets` hidden.

    If the log cannot be written, Sandyard warns once and continues.
    """

    def __init__(self, sandbox: str | None, name: str | None, provider: str, secrets: Iterable[str] = ()) -> None:
        self._subject = {"sandbox": sandbox, "name": name, "provider": provider}
        self._secrets = _longest_first(secrets)
        self._folder: Path | None = None
        self._hides_variables = True

    def show_variables(self, values: Iterable[str] = ()) -> None:
        """Stop hiding `values`, and the variables of single calls. A server's client could hide commands in them."""
        shown = _longest_first(values)
        self._secrets = [secret for secret in self._secrets if secret not in shown]
        self._hides_variables = False

    def record(self, event: str, variables: Iterable[str] = (), **details: str | float | None) -> None:
        """Write one event. If `details` has a `duration`, the event's span began that many seconds ago.

        `variables` are the values of the `env` argument of a single call. Each is hidden only where it is a whole word,
        and never if it contains spaces. Otherwise a caller could hide a command by also passing it as a variable.
        """
        words = _longest_first(value for value in variables if self._hides_variables and value.split() == [value])
        facts: dict[str, Any] = {**self._subject, "pid": os.getpid()}
        for key, value in details.items():
            is_users_text = isinstance(value, str) and key not in _NEVER_HIDDEN
            facts[key] = _clean(str(value), self._secrets, words) if is_users_text else value
        line = {"version": VERSION, "time": datetime.now(UTC).isoformat(timespec="microseconds"), "event": event}
        try:
            self._write(_with_checksum(json.dumps(line | facts).encode().removesuffix(b"}")) + b"\n")
        except (OSError, SandyardError) as error:
            if (folder := paths.state_folder()) not in _unwritable:
                _unwritable.add(folder)
                warnings.warn(f"The audit log cannot be written: {error}", SandyardWarning, stacklevel=1)
        # A program that collects traces has already imported this module. Other programs avoid the import.
        if "opentelemetry.trace" in sys.modules:
            _emit_span(event, facts)

    def record_file_call(
        self, operation: str, path: str, user: str | None = None, destination: str | None = None
    ) -> None:
        if change := FILE_CHANGES.get(operation):
            details = {key: value for key, value in (("destination", destination), ("user", user)) if value}
            self.record("file", change=change, path=path, **details)

    def _write(self, line: bytes) -> None:
        if self._folder:
            with suppress(FileNotFoundError):  # The folder has been deleted since the last event.
                _append(self._folder, line)
                return
        self._folder = store.folder("audit")
        _append(self._folder, line)


class Reader:
    """Reads each event of the log once, oldest first, even if the files are rotated during or between its reads."""

    def __init__(self) -> None:
        # The open files by inode, oldest first. Keeping a file open stops its inode from being reused.
        self._files: dict[int, _LogFile] = {}

    def new_events(self, *, is_last: bool = False) -> Iterator[dict[str, Any]]:
        """Yield the events that no earlier call has yielded. Skip damaged lines with a warning.

        An unfinished last line is left for the next call, unless `is_last` says that there will be none.
        """
        present = self._open_new_files()
        for inode, file in list(self._files.items()):
            yield from file.new_events(is_last)
            if inode not in present:
                self._files.pop(inode).close()

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def _open_new_files(self) -> set[int]:
        """Open the files that are not open yet, and return the inodes of all that exist."""
        present = []
        known = set(self._files)
        # Rotation renames files in the direction of this loop, so a file may be opened twice but is never missed.
        for age in range(_KEPT_FILES):
            with suppress(FileNotFoundError):
                file = _LogFile(_file(paths.state_folder() / "audit", age))
                present.append(file.inode)
                if self._files.setdefault(file.inode, file) is not file:
                    file.close()
        for inode in reversed(dict.fromkeys(present)):
            if inode not in known:
                self._files[inode] = self._files.pop(inode)
        return set(present)


class _LogFile:
    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        self.inode = os.fstat(self._file.fileno()).st_ino
        self._lines_read, self._has_warned = 0, False

    def new_events(self, is_last: bool) -> Iterator[dict[str, Any]]:
        while line := self._file.readline():
            if not (is_last or line.endswith(b"\n")):
                self._file.seek(-len(line), os.SEEK_CUR)
                return
            self._lines_read += 1
            if event := _parse(line.strip()):
                yield event
            elif line.strip() and not self._has_warned:
                self._has_warned = True
                message = (
                    f"{self._file.name} has damaged lines, which are left out. The first is line {self._lines_read}"
                )
                warnings.warn(message, SandyardWarning, stacklevel=1)

    def close(self) -> None:
        self._file.close()


def events() -> Iterator[dict[str, Any]]:
    """Yield every stored event once, oldest first, even during a rotation. Skip damaged lines with a warning."""
    with closing(Reader()) as reader:
        yield from reader.new_events(is_last=True)


def _with_checksum(start: bytes) -> bytes:
    """Complete a JSON object that lacks its closing brace, adding the CRC-32 of `start` as the last key."""
    return b'%s%s"%08x"}' % (start, _CHECKSUM_KEY, zlib.crc32(start))


def _parse(line: bytes) -> dict[str, Any] | None:
    """Return the event on a line, or `None` if the line is damaged. Older lines have no checksum."""
    start, has_checksum, _ = line.rpartition(_CHECKSUM_KEY)
    if has_checksum and line != _with_checksum(start):
        return None
    try:
        event = json.loads(start + b"}" if has_checksum else line)
    except (ValueError, RecursionError):
        return None
    return event if isinstance(event, dict) else None


def _file(folder: Path, age: int) -> Path:
    return folder / (f"audit.{age}.jsonl" if age else "audit.jsonl")


def _append(folder: Path, line: bytes) -> None:
    """Append a line with a single `write` in append mode, so that lines from several processes never interleave."""
    descriptor = os.open(os.path.join(folder, "audit.jsonl"), _APPENDING, 0o600)
    try:
        os.write(descriptor, line)
        end = os.lseek(descriptor, 0, os.SEEK_CUR)
        # Check that the previous line was complete. This needs no lock, because all earlier writes have finished.
        if end > len(line):
            os.lseek(descriptor, end - len(line) - 1, os.SEEK_SET)
            if os.read(descriptor, 1) != b"\n":
                os.write(descriptor, line)  # The first copy was joined to an incomplete line, so write it again.
    finally:
        os.close(descriptor)
    if end >= MAX_FILE:
        _rotate(folder)


def _rotate(folder: Path) -> None:
    from filelock import FileLock, Timeout

    # If the lock is taken, another writer is rotating the files or has just done so.
    with suppress(Timeout, FileNotFoundError), FileLock(folder / "rotation.lock", mode=0o600, blocking=False):
        if _file(folder, 0).stat().st_size >= MAX_FILE:
            for age in reversed(range(_KEPT_FILES - 1)):
                with suppress(FileNotFoundError):
                    _file(folder, age).replace(_file(folder, age + 1))


def _longest_first(values: Iterable[str]) -> list[str]:
    """Return the values that are long enough to hide, and their shell-quoted forms, longest first."""
    long_enough = (value for value in values if len(value) >= _SHORTEST_SECRET)
    spellings = {spelling for value in long_enough for spelling in (value, shlex.quote(value).strip("'"))}
    return sorted(spellings, key=len, reverse=True)


def _clean(text: str, secrets: list[str], words: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, _HIDDEN)
    if present := "|".join(re.escape(word) for word in words if word in text):
        text = re.sub(rf"{re.escape(_HIDDEN)}|(?<!\w)(?:{present})(?!\w)", _HIDDEN, text)
    if len(text) > _MAX_TEXT:
        text = f"{text[:_MAX_TEXT]}[... {len(text) - _MAX_TEXT} more characters]"
    return text.encode(errors="backslashreplace").decode()  # Exporters and strict JSON readers refuse lone surrogates.


def _emit_span(event: str, facts: dict[str, Any]) -> None:
    from opentelemetry import trace  # The import waits if another thread is still importing this module.

    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return  # LangChain imports the API, but nobody has set up tracing.
    now = time.time_ns()
    attributes = {f"sandyard.{key}": value for key, value in facts.items() if value is not None}
    started = now - int(facts.get("duration", 0) * 1e9)
    trace.get_tracer("sandyard").start_span(f"sandyard.{event}", attributes=attributes, start_time=started).end(now)
