"""What is timed. To add a row, write a trial and add it to `ROWS`.

A trial sets a subject up, yields a function that takes one sample in seconds, and cleans up.
Every sample checks its answer, so a quick failure is never counted as speed.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from time import perf_counter, sleep
from typing import Any

from benchmarks.subjects import Subject
from sandyard.backends import SandboxBackend

Sampler = Callable[[], float]

REFILL_SECONDS = 1
PATH = "/tmp/sample.txt"
TEXT_4KB = ("x" * 63 + "\n") * 64


@dataclass(frozen=True)
class Row:
    """One operation, sampled `rounds * burst` times for each subject."""

    name: str
    trial: Callable[[Subject], AbstractContextManager[Sampler]]
    rounds: int
    burst: int
    needs_sandbox: bool = True


def _timed(call: Callable[[], Any], is_right: Callable[[Any], bool]) -> float:
    began = perf_counter()
    answer = call()
    seconds = perf_counter() - began
    if not is_right(answer):
        raise RuntimeError(f"A timed call gave the wrong answer: {answer!r}")
    return seconds


def _execute(backend: Any) -> float:
    return _timed(lambda: backend.execute("true"), lambda answer: answer.exit_code == 0)


def _write(backend: Any) -> float:
    return _timed(lambda: backend.write(PATH, TEXT_4KB), lambda answer: not answer.error)


def _read(backend: Any) -> float:
    return _timed(
        lambda: backend.read(PATH),
        lambda answer: not answer.error and answer.file_data["content"].split() == TEXT_4KB.split(),
    )


@contextmanager
def execute(subject: Subject) -> Iterator[Sampler]:
    with subject.start() as backend:
        yield lambda: _execute(backend)


@contextmanager
def write(subject: Subject) -> Iterator[Sampler]:
    with subject.start() as backend:
        yield lambda: _write(backend)


@contextmanager
def read(subject: Subject) -> Iterator[Sampler]:
    with subject.start() as backend:
        _write(backend)
        yield lambda: _read(backend)


@contextmanager
def start(subject: Subject) -> Iterator[Sampler]:
    def sample() -> float:
        began = perf_counter()
        with subject.start() as backend:
            _execute(backend)
            return perf_counter() - began

    yield sample


@contextmanager
def lease(subject: Subject) -> Iterator[Sampler]:
    """A subject with no pool has to start a sandbox."""
    if not subject.pool:
        with start(subject) as sample:
            yield sample
        return

    def sample() -> float:
        began = perf_counter()
        with manager.lease() as box:
            _execute(SandboxBackend(box))
            seconds = perf_counter() - began
        sleep(REFILL_SECONDS)  # so that the refill falls on nobody's sample
        return seconds

    with subject.pool() as manager:
        yield sample


LEASE = Row("warm lease to first command", lease, rounds=20, burst=1)
EXECUTE = Row('execute("true")', execute, rounds=30, burst=10, needs_sandbox=False)
ROWS = [
    EXECUTE,
    Row("write 4 KB", write, rounds=10, burst=10),
    Row("read 4 KB", read, rounds=10, burst=10),
    Row("start to first command", start, rounds=20, burst=1),
    LEASE,
]
