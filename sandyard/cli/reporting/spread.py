"""Estimates the quantiles of a stream of measurements in constant memory."""

import math
from array import array
from collections import Counter

EXACT_VALUES = 10_000
QUANTILES = {"min": 0.0, "median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}

# Each bucket ends 2% above its start, so the geometric mean of its ends is within 1% of every value in it.
_LOG_WIDTH = math.log(1.02)


def bucket_position(value: float) -> float:
    """Convert a positive value to the buckets' logarithmic scale. Its bucket is the floor of the result."""
    return math.log(value) / _LOG_WIDTH


def bucket_value(position: float) -> float:
    """Return the value at a position on the buckets' scale."""
    return math.exp(position * _LOG_WIDTH)


class Spread:
    """A histogram of non-negative numbers, with logarithmic buckets.

    Quantiles are exact for up to `EXACT_VALUES` values, and within 1% after that. The extremes are always exact.
    """

    def __init__(self) -> None:
        self.count = self.zeros = 0
        self.buckets: Counter[int] = Counter()
        self._first = array("d")
        self._min, self._max = math.inf, 0.0

    @property
    def is_exact(self) -> bool:
        return self.count <= EXACT_VALUES

    def add(self, value: float) -> None:
        self.count += 1
        if self.count <= EXACT_VALUES:
            self._first.append(value)
        if value < self._min:
            self._min = value
        if value > self._max:
            self._max = value
        if value:
            self.buckets[math.floor(bucket_position(value))] += 1
        else:
            self.zeros += 1

    def quantiles(self) -> dict[str, float]:
        """Return each of `QUANTILES`, interpolated between the two nearest values. There must be at least one value."""
        at_rank = sorted(self._first).__getitem__ if self.is_exact else self._estimate
        found = {}
        for name, share in QUANTILES.items():
            rank = share * (self.count - 1)
            below, above = at_rank(math.floor(rank)), at_rank(math.ceil(rank))
            found[name] = below + (above - below) * (rank % 1)
        return found

    def _estimate(self, rank: int) -> float:
        """Estimate the value that would be at this index if all the values were sorted."""
        seen = self.zeros
        if rank == 0 or rank < seen:
            return self._min
        if rank < self.count - 1:
            for bucket, count in sorted(self.buckets.items()):
                if rank < (seen := seen + count):
                    return min(max(bucket_value(bucket + 0.5), self._min), self._max)
        return self._max
