"""The progress bar and the summary of `sandyard batch`."""

import sys
import time
from collections import Counter
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from sandyard.cli.messages import say
from sandyard.sandboxes.batch.results import Outcome

_PASSED = "passed"
_FAILED = "failed"
_NOT_RUN = "could not be run"


class BatchDisplay:
    """Counts outcomes on stderr: a bar where that is a terminal, and a summary however the batch ends."""

    def __init__(self, total: int, results_file: Path) -> None:
        self._total = total
        self._results_file = results_file
        self._counts = Counter({_PASSED: 0, _FAILED: 0})
        self._started = time.monotonic()
        self._progress = Progress(
            BarColumn(bar_width=24),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.description}"),
            console=Console(stderr=True),
            transient=True,
            disable=not sys.stderr.isatty(),
        )
        self._bar = self._progress.add_task("", total=total)

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_exception: object) -> None:
        self._progress.stop()
        seconds = time.monotonic() - self._started
        say(
            f"{self._counts.total()} of {self._total} tasks in {seconds:.1f} s: {self._tally()}. "
            f"Results are in {self._results_file}"
        )

    @property
    def every_task_ran(self) -> bool:
        return not self._counts[_NOT_RUN]

    def add(self, outcome: Outcome) -> None:
        if outcome.error is not None:
            say(f"task {outcome.id!r} {_NOT_RUN}: {outcome.error}")
        self._counts[_label(outcome)] += 1
        self._progress.update(self._bar, advance=1, description=self._tally())

    def _tally(self) -> str:
        return ", ".join(f"{count} {label}" for label, count in self._counts.items())


def _label(outcome: Outcome) -> str:
    if outcome.result is None:
        return _NOT_RUN
    if outcome.result.limit:
        return f"hit the {outcome.result.limit} limit"
    return _FAILED if outcome.result.exit_code else _PASSED
