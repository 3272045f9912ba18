"""Shows the progress bar and the summary of `sandyard batch`."""

import sys
import time
from collections import Counter
from datetime import timedelta
from pathlib import Path
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from sandyard.cli.messages import say
from sandyard.sandboxes.batch.results import Outcome

_PASSED = "passed"
_FAILED = "failed"
_NOT_RUN = "could not be run"
_SECONDS_BETWEEN_LINES = 30


class BatchDisplay:
    """Reports a batch's progress on stderr, and prints a summary at the end.

    A terminal gets a live progress bar. Anything else gets a status line at most every 30 seconds.
    """

    def __init__(self, total: int | None, results_file: Path) -> None:
        self._total = total
        self._results_file = results_file
        self._counts = Counter({_PASSED: 0, _FAILED: 0})
        self._skipped = self._skipped_errors = 0
        self._has_verdicts = False
        self._started = self._last_line = time.monotonic()
        self._live = Live(console=Console(stderr=True), transient=True, get_renderable=self._render)

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            self._live.start(refresh=True)
        return self

    def __exit__(self, *_exception: object) -> None:
        self._live.stop()
        seconds = time.monotonic() - self._started
        done = f"{self._done()}" if self._total is None else f"{self._done()} of {self._total}"
        say(
            f"{done} tasks in {seconds:.1f} s, {self._rate():.2f}/s: {self._counts_text()}. "
            f"Results are in {self._results_file}"
        )

    @property
    def every_task_ran(self) -> bool:
        return not (self._counts[_NOT_RUN] or self._skipped_errors)

    def skip(self, is_error: bool) -> None:
        """Count a task that is skipped because it has a result from an earlier run."""
        self._skipped += 1
        self._skipped_errors += is_error

    def add(self, outcome: Outcome) -> None:
        if outcome.error is not None:
            say(f"task {outcome.id!r} {_NOT_RUN}: {outcome.error}")
        for name, reason in outcome.uncollected.items():
            say(f"task {outcome.id!r}: {name!r} was not collected: {reason}")
        self._has_verdicts |= outcome.verdict is not None
        # Update a copy, because the progress bar reads the counts from another thread.
        counts = self._counts.copy()
        counts[_label(outcome)] += 1
        self._counts = counts
        if not self._live.is_started and time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            say(self._status())

    def _render(self) -> Group:
        return Group(ProgressBar(self._total, self._done(), width=40), Text(), Text(self._status()))

    def _status(self) -> str:
        done, rate = self._done(), self._rate()
        if self._total is None:
            return f"{done} tasks, {rate:.2f}/s: {self._counts_text()}"
        left = timedelta(seconds=round(max(self._total - done, 0) / rate)) if rate else "?"
        return f"{done}/{self._total} tasks, {rate:.2f}/s, {left} left: {self._counts_text()}"

    def _done(self) -> int:
        return self._counts.total() + self._skipped

    def _rate(self) -> float:
        finished = self._counts.total()
        return finished and finished / (time.monotonic() - self._started)

    def _counts_text(self) -> str:
        parts = [f"{count} {label}" for label, count in self._counts.items()]
        if self._has_verdicts:  # Beside "3 wrong answer", "0 failed" would be misleading.
            parts = [part for part in parts if part != f"0 {_FAILED}"]
        if self._skipped:
            errors = f" ({self._skipped_errors} with an error)" if self._skipped_errors else ""
            parts.append(f"{self._skipped} done earlier{errors}")
        return ", ".join(parts)


def _label(outcome: Outcome) -> str:
    if outcome.result is None:
        return _NOT_RUN
    if outcome.verdict:
        return outcome.verdict.replace("_", " ")
    if outcome.result.limit:
        return f"hit the {outcome.result.limit} limit"
    return _FAILED if outcome.result.exit_code else _PASSED
