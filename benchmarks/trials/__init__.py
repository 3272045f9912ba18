"""What is measured. A trial sets a subject up, yields a function that takes a sample, and cleans up.

Every sample checks its answer, so a quick failure never counts as speed. This module and `calls` also run in the
peers' environment, so they import only the standard library.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks.figures import Figure


@dataclass(frozen=True)
class Subject:
    """A way to start a backend. One with a `python` of its own is measured in a process of that interpreter."""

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
    """Return the seconds that `call` took. The check is not timed, and is left out only where a later one covers it."""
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
    """The bytes on one line of a process's `status` file."""
    return int(re.findall(rf"{name}:\s+(\d+) kB", status)[0]) * 1024


def watch_growth() -> Callable[[], int]:
    """Return a function that says how far this process's resident memory has ever been above its present size."""
    status = Path("/proc/self/status")
    Path("/proc/self/clear_refs").write_text("5")  # makes the kernel forget the peak so far
    before = status_size(status.read_text(), "VmRSS")
    return lambda: status_size(status.read_text(), "VmHWM") - before
