"""Take one row's samples so that a change in the machine's load falls on every subject alike."""

import math
import random
import statistics
from contextlib import ExitStack
from dataclasses import dataclass, field

from benchmarks.rows import Row
from benchmarks.subjects import Subject

WARM_UP_SAMPLES = 2


@dataclass
class Timings:
    """Samples in seconds."""

    samples: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def p99(self) -> float:
        """By nearest rank, so the slowest sample when there are fewer than 100."""
        return sorted(self.samples)[math.ceil(0.99 * len(self.samples)) - 1]


def measure(row: Row, subjects: list[Subject]) -> dict[Subject, Timings]:
    """Time `row` on each subject that can do it. They take turns, and no sample after the warm-up is dropped."""
    timings = {subject: Timings() for subject in subjects if subject.sandboxed or not row.needs_sandbox}
    # A fixed order would make one subject always pay for what Docker tidies up after another.
    order = random.Random(0)
    with ExitStack() as stack:
        samplers = {subject: stack.enter_context(row.trial(subject)) for subject in timings}
        for sample in samplers.values():
            for _ in range(WARM_UP_SAMPLES):
                sample()
        for _ in range(row.rounds):
            for subject in order.sample(list(samplers), len(samplers)):
                timings[subject].samples += [samplers[subject]() for _ in range(row.burst)]
    return timings
