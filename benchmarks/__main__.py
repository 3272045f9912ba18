"""Print every row, and exit 1 unless each Sandyard backend executes 20 times faster than plain `docker exec`."""

import os
import platform
import sys

from benchmarks.measure import Timings, measure
from benchmarks.rows import EXECUTE, ROWS, Row
from benchmarks.subjects import BASELINE, SANDYARD, SUBJECTS, Subject

REQUIRED_SPEEDUP = 20


def speedup(timings: dict[Subject, Timings], subject: Subject) -> float:
    return timings[BASELINE].median / timings[subject].median


def print_row(row: Row, timings: dict[Subject, Timings]) -> None:
    title = f"{row.name}, {row.rounds * row.burst} samples"
    print(f"\n{title:<36}{'median ms':>11}{'p99 ms':>11}{'speed-up':>11}")
    for subject, timing in timings.items():
        figures = f"{timing.median * 1000:>11.2f}{timing.p99 * 1000:>11.2f}{speedup(timings, subject):>10.1f}x"
        print(f"  {subject.name:<34}{figures}", flush=True)


def main() -> int:
    print(
        f"{platform.system()} {platform.release()} on {platform.machine()}, {os.cpu_count()} cores, "
        f"load average {os.getloadavg()[0]:.1f}, Python {platform.python_version()}"
    )
    results = {}
    for row in ROWS:
        results[row] = measure(row, SUBJECTS)
        print_row(row, results[row])

    print()
    speedups = {subject: speedup(results[EXECUTE], subject) for subject in SANDYARD}
    for subject, ratio in speedups.items():
        verdict = "ok" if ratio >= REQUIRED_SPEEDUP else "TOO SLOW"
        print(f"{verdict}: {subject.name} executes {ratio:.1f}x as fast as {BASELINE.name} (needs {REQUIRED_SPEEDUP}x)")
    return 0 if min(speedups.values()) >= REQUIRED_SPEEDUP else 1


if __name__ == "__main__":
    sys.exit(main())
