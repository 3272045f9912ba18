"""The workloads that are measured. A trial sets up a subject, yields a function that takes a sample, and cleans up.

Every sample checks its result, so that a fast failure never counts as good performance. This module and `calls` also
run in the environment of the other sandbox libraries, so they import only the standard library.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks.figures import Figure

# A process's second sandbox of one kind starts the fork server, and a snapshot's first starts build its layer.
WARM_UP_STARTS = 3


@dataclass(frozen=True)
class Subject:
    """A backend to measure. If `python` is set, it is measured in a separate process of that interpreter."""

    name: str
    start: Callable[..., AbstractContextManager[Any]]
    python: Path | None = None


Readings = Iterable[tuple[Figure, float]]
Sampler = Callable[[], Readings]
Trial = Callable[[Subject], AbstractContextManager[Sampler]]


def check(is_right: bool, answer: object) -> None:
    if not is_right:
        text = repr(answer)
        shown = text if len(text) < 1000 else f"{text[:500]} ... {text[-500:]}"
        raise RuntimeError(f"A call gave the wrong answer: {shown}")


def timed(call: Callable[[], Any], is_right: Callable[[Any], bool] = lambda _: True) -> float:
    """Return the seconds that `call` took, excluding `is_right`. Omit that check only if a later one covers it."""
    began = perf_counter()
    answer = call()
    seconds = perf_counter() - began
    check(is_right(answer), answer)
    return seconds


def succeeded(answer: Any) -> bool:
    return answer.exit_code == 0


def time_true(backend: Any) -> float:
    return timed(lambda: backend.execute("true"), succeeded)


def shell(backend: Any, command: str) -> str:
    answer = backend.execute(command)
    check(succeeded(answer), answer)
    return answer.output


def status_size(status: str, name: str) -> int:
    """Return the size in bytes that the field `name` has in a process's `status` file."""
    return int(re.findall(rf"{name}:\s+(\d+) kB", status)[0]) * 1024


def watch_growth() -> Callable[[], int]:
    """Return a function that gives this process's peak resident memory from now on, minus its current size."""
    status = Path("/proc/self/status")
    Path("/proc/self/clear_refs").write_text("5")  # This resets the kernel's record of the peak.
    before = status_size(status.read_text(), "VmRSS")
    return lambda: status_size(status.read_text(), "VmHWM") - before
