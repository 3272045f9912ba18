"""Counts the samples and passes of each group, and estimates pass@k from them."""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple


class Score(NamedTuple):
    """How many samples a group has, and how many of them passed."""

    samples: int
    passes: int


class PassAtK(NamedTuple):
    """The mean of pass@k over the groups that have at least k samples. `value` is `None` if there are none."""

    k: int
    value: float | None
    groups: int


def pass_at_k(n: int, c: int, k: int) -> float:
    """Return 1 - C(n-c, k) / C(n, k): the chance that k of n samples, of which c passed, include one that passed."""
    if n - c < k:
        return 1.0
    # The ratio is a product that is symmetric in c and k, so the smaller one can set the number of factors.
    fewer, more = sorted((c, k))
    return abs(math.expm1(math.fsum(math.log1p(-more / (n - i)) for i in range(fewer))))


class Groups:
    """Holds a score for each named group. Tasks with no group are groups of their own, and are only counted."""

    def __init__(self) -> None:
        self.named: dict[str, Score] = {}
        self._unnamed: Counter[Score] = Counter()

    def __len__(self) -> int:
        return len(self.named) + self._unnamed.total()

    def add(self, name: str | None, *, samples: int, passes: int) -> None:
        if name is None:
            self._unnamed[Score(samples, passes)] += 1
        else:
            earlier_samples, earlier_passes = self.named.get(name, (0, 0))
            self.named[name] = Score(earlier_samples + samples, earlier_passes + passes)

    def estimates(self, ks: Sequence[int]) -> list[PassAtK]:
        """Return pass@k for each k. If none is given, use 1, 2, 5, 10 and so on, up to the largest group's size."""
        scores = Counter(self.named.values()) + self._unnamed
        if not ks:
            largest = max((score.samples for score in scores), default=0)
            steps = (step * 10**power for power in itertools.count() for step in (1, 2, 5))
            ks = list(itertools.takewhile(lambda k: k <= largest, steps))
        return [_mean(scores, k) for k in sorted(set(ks))]

    def hardest(self, count: int) -> list[tuple[str, Score]]:
        """Return the named groups with the lowest pass rates, leaving out those in which nothing failed."""
        failing = ((name, score) for name, score in self.named.items() if score.passes < score.samples)
        return heapq.nsmallest(count, failing, key=lambda item: (item[1].passes / item[1].samples, -item[1].samples))

    def by_pass_rate(self) -> list[int]:
        """Count the named groups in 12 bins: none passed, ten equal ranges of the rate, and all passed."""
        bins = [0] * 12
        for samples, passes in self.named.values():
            if samples:
                bins[1 + 10 * passes // samples if passes else 0] += 1
        return bins


def _mean(scores: Counter[Score], k: int) -> PassAtK:
    covered = {score: count for score, count in scores.items() if score.samples >= k}
    total = math.fsum(count * pass_at_k(*score, k) for score, count in covered.items())
    groups = sum(covered.values())
    return PassAtK(k, total / groups if groups else None, groups)
