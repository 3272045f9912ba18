"""Sandyard's performance targets, and the code that checks results against them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks.figures import MB, Figure, Results
from benchmarks.subjects import (
    BARE,
    DOCKER,
    DOCKER_CLI,
    EMPTY_HANDLER,
    INSPECT_LOCAL,
    LOCAL,
    PLAIN,
    RELEASE,
    SANDLOCK,
    SANDYARD,
    SERVE,
)
from benchmarks.trials import Subject


@dataclass(frozen=True)
class Target:
    """An upper limit on a figure.

    If `of` names another subject or figure, the limit is `most` times its median. Otherwise the limit is `most`.
    `aim` is a stricter limit to work towards, in the same unit. It is shown, but a run that exceeds it still passes.
    `plus` names a subject whose median is added to the limit, as a cost that is not Sandyard's.
    """

    figure: Figure
    most: float
    of: Subject | Figure | None = None
    subjects: Sequence[Subject] = SANDYARD
    statistic: str = "median"
    aim: float | None = None
    plus: Subject | None = None


TARGETS = [
    Target(Figure.EXECUTE, 2, of=BARE),
    Target(Figure.READ, 1 / 100, of=PLAIN),
    Target(Figure.WRITE, 1 / 100, of=PLAIN),
    Target(Figure.START, 0.2, of=PLAIN, subjects=[LOCAL]),
    Target(Figure.START, 0.8, of=PLAIN, subjects=[DOCKER]),
    Target(Figure.FRESH, 2, aim=1, of=SANDLOCK, subjects=[LOCAL]),
    Target(Figure.PANDAS, 0.2, aim=0.05, of=BARE, subjects=[LOCAL]),
    Target(Figure.PACKAGES_START, 1.5, of=Figure.BARE_START),
    Target(Figure.DOCKERFILE_START, 1.5, of=Figure.BARE_START),
    Target(Figure.SNAPSHOT_START, 2, aim=1.2, of=Figure.NO_SNAPSHOT_START),
    Target(Figure.LEASE, 1 / 50, of=PLAIN),
    Target(Figure.BYTES_UP, 1, of=PLAIN),
    Target(Figure.BYTES_DOWN, 1, of=PLAIN),
    Target(Figure.TREE_UP, 1, of=PLAIN),
    Target(Figure.TREE_DOWN, 1, of=PLAIN),
    Target(Figure.STREAM_MEMORY, 50 * MB, statistic="p99"),
    Target(Figure.BUSY_UP, 10, of=Figure.IDLE, statistic="p99"),
    Target(Figure.BUSY_DOWN, 10, of=Figure.IDLE, statistic="p99"),
    Target(Figure.GREP, 1, of=PLAIN),
    Target(Figure.GLOB, 1, of=PLAIN),
    Target(Figure.HUMANEVAL_COMMAND, 2, aim=1.4, of=BARE, subjects=[LOCAL]),
    Target(Figure.HUMANEVAL_PYTHON, 1, aim=0.7, of=BARE, subjects=[LOCAL]),
    Target(Figure.HUMANEVAL_GRADED, 2, aim=1.2, of=BARE, subjects=[LOCAL]),
    Target(Figure.TASK_CPU, 1 / 4, of=RELEASE, subjects=[LOCAL]),
    Target(Figure.TASK_CPU, 1 / 500, subjects=[LOCAL]),
    Target(Figure.LOGIN_SHELL, 5, of=LOCAL, plus=EMPTY_HANDLER, subjects=[SERVE]),
    Target(Figure.PROGRAMS, 2, of=LOCAL, subjects=[SERVE]),
    Target(Figure.EVALUATION, 1.5, of=INSPECT_LOCAL, subjects=[LOCAL]),
    Target(Figure.CLI, 0.6, aim=0.4, of=DOCKER_CLI, subjects=[LOCAL]),
    Target(Figure.GUEST_MEMORY, 15 * MB, statistic="p99"),
    Target(Figure.PROXY_MEMORY, 10 * MB, statistic="p99"),
]


@dataclass(frozen=True)
class Verdict:
    target: Target
    subject: Subject
    reached: float | None
    """The measured value, in the same unit as `target.most`, or `None` if the subject to compare with was not run."""

    @property
    def is_missed(self) -> bool:
        return self.reached is not None and self.reached > self.target.most


def judge(results: Results) -> Iterator[Verdict]:
    """Give a verdict for each subject of each target whose figure was measured."""
    for target in TARGETS:
        if target.figure in results:
            for subject in target.subjects:
                yield Verdict(target, subject, _reached(target, subject, results))


def _reached(target: Target, subject: Subject, results: Results) -> float | None:
    value = getattr(results[target.figure][subject.name], target.statistic)
    if target.plus:
        value -= results[target.figure][target.plus.name].median
    if target.of is None:
        return value
    figure, other = (target.of, subject) if isinstance(target.of, Figure) else (target.figure, target.of)
    reference = results[figure].get(other.name)
    return value / reference.median if reference else None
