"""The quantities that are measured, and their statistics."""

import math
import statistics
from dataclasses import dataclass, field
from enum import StrEnum

MB = 1_000_000


class Figure(StrEnum):
    """A measured quantity: a time in seconds, or a size in bytes if the name ends in `_MEMORY`."""

    EXECUTE = "run `true`"
    READ = "read 4 KB"
    WRITE = "write 4 KB"
    EDIT = "edit 4 KB"
    LS = "ls of ten files"
    START = "cold start"
    FRESH = "start, run `true`, close"
    PANDAS = "a pandas job"
    BARE_START = "start with nothing added"
    PACKAGES_START = "start with 200 MB of packages"
    DOCKERFILE_START = "start with a Dockerfile"
    NO_SNAPSHOT_START = "start with no snapshot"
    SNAPSHOT_START = "start from a 200 MB snapshot"
    LEASE = "warm lease"
    BYTES_UP = "64 MiB up"
    BYTES_DOWN = "64 MiB down"
    TREE_UP = "2,000 files up"
    TREE_DOWN = "2,000 files down"
    STREAM_UP = "1 GB up"
    STREAM_DOWN = "1 GB down"
    STREAM_MEMORY = "host's growth over 1 GB"
    IDLE = "`true` while idle"
    BUSY_UP = "`true` during 1 GB up"
    BUSY_DOWN = "`true` during 1 GB down"
    GREP = "grep of 20,000 files"
    GLOB = "glob of 20,000 files"
    HUMANEVAL_COMMAND = "HumanEval as `command` tasks"
    HUMANEVAL_PYTHON = "HumanEval as `python` tasks"
    HUMANEVAL_GRADED = "HumanEval as graded tasks"
    TASK_CPU = "a batch's own CPU for each task"
    LOGIN_SHELL = "run `/bin/bash -l -c true`"
    PROGRAMS = "200 small Python programs"
    EVALUATION = "an Inspect evaluation of 50 samples"
    CLI = "a whole `run` process"
    GUEST_MEMORY = "idle guest"
    PROXY = "100 MB through the proxy"
    PROXY_MEMORY = "host's growth while proxying"

    def format(self, value: float) -> str:
        if self.name.endswith("_MEMORY"):
            return f"{value / MB:.1f} MB"
        if self is Figure.TASK_CPU:
            return f"{rounded(value * 1000)} ms, or {rounded(1 / value)} tasks a second"
        return f"{rounded(value * 1000)} ms" if value < 1 else f"{rounded(value)} s"


@dataclass
class Samples:
    values: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def p99(self) -> float:
        """Return the 99th percentile by nearest rank, which is the largest sample if there are fewer than 100."""
        return sorted(self.values)[math.ceil(0.99 * len(self.values)) - 1]


Results = dict[Figure, dict[str, Samples]]  # The inner key is the subject's name.


def rounded(number: float) -> str:
    """Format a number with three significant digits and no exponent."""
    decimals = 2 - int(f"{number:.2e}".partition("e")[2])
    return f"{number:,.{max(decimals, 0)}f}"
