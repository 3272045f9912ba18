"""Measures single calls on a backend, the time from a start to the first result, and a sandbox's whole life."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from time import perf_counter
from typing import Any

from benchmarks.figures import Figure
from benchmarks.trials import Readings, Sampler, Subject, check, shell, succeeded, time_true, timed

FOLDER = "/tmp/sample"
PATHS = [f"{FOLDER}/{number}.txt" for number in range(10)]
PATH = PATHS[0]


def _line(version: int) -> str:
    return f"{version:063}\n"


def _text(version: int = 0) -> str:
    """Return 4 KB of text in 64 lines. The first line contains `version`."""
    return _line(version) + ("x" * 63 + "\n") * 63


@contextmanager
def _with_files(subject: Subject, paths: list[str]) -> Iterator[Any]:
    with subject.start() as backend:
        shell(backend, f"mkdir {FOLDER}")
        for path in paths:
            backend.write(path, _text())
        yield backend


def _check_file(backend: Any, version: int) -> None:
    content = shell(backend, f"cat {PATH}")
    check(content == _text(version), content)


@contextmanager
def execute(subject: Subject) -> Iterator[Sampler]:
    with subject.start() as backend:
        yield lambda: [(Figure.EXECUTE, time_true(backend))]


@contextmanager
def read(subject: Subject) -> Iterator[Sampler]:
    def is_whole(answer: Any) -> bool:
        return not answer.error and answer.file_data["content"].splitlines() == _text().splitlines()

    with _with_files(subject, [PATH]) as backend:
        yield lambda: [(Figure.READ, timed(lambda: backend.read(PATH), is_whole))]


@contextmanager
def write(subject: Subject) -> Iterator[Sampler]:
    versions = count(1)

    def sample() -> Readings:
        text = _text(next(versions))
        yield Figure.WRITE, timed(lambda: backend.write(PATH, text), lambda answer: not answer.error)

    with _with_files(subject, [PATH]) as backend:
        yield sample
        _check_file(backend, next(versions) - 1)


@contextmanager
def edit(subject: Subject) -> Iterator[Sampler]:
    """Measure edits, each of which replaces the text that the previous edit wrote."""
    versions = count(1)

    def sample() -> Readings:
        version = next(versions)
        old, new = _line(version - 1), _line(version)
        yield Figure.EDIT, timed(lambda: backend.edit(PATH, old, new), lambda answer: answer.occurrences == 1)

    with _with_files(subject, [PATH]) as backend:
        yield sample
        _check_file(backend, next(versions) - 1)


@contextmanager
def ls(subject: Subject) -> Iterator[Sampler]:
    def lists_all(answer: Any) -> bool:
        return sorted(entry["path"] for entry in answer.entries or ()) == PATHS

    with _with_files(subject, PATHS) as backend:
        yield lambda: [(Figure.LS, timed(lambda: backend.ls(FOLDER), lists_all))]


def time_start(subject: Subject) -> float:
    began = perf_counter()
    with subject.start() as backend:
        time_true(backend)
        return perf_counter() - began


@contextmanager
def start(subject: Subject) -> Iterator[Sampler]:
    yield lambda: [(Figure.START, time_start(subject))]


@contextmanager
def fresh(subject: Subject) -> Iterator[Sampler]:
    def run_and_close() -> Any:
        with subject.start() as box:
            return box.run(["true"])

    yield lambda: [(Figure.FRESH, timed(run_and_close, succeeded))]
