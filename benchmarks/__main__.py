"""Print every row, and exit 1 unless each Sandyard backend reaches the required speed-ups and keeps memory flat."""

import os
import platform
import sys

from benchmarks import download
from benchmarks.measure import Timings, measure
from benchmarks.rows import EXECUTE, LEASE, ROWS, Row
from benchmarks.subjects import BASELINE, SANDYARD, SUBJECTS, Subject

REQUIRED_SPEEDUPS = {EXECUTE: 20, LEASE: 50}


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
    is_flat = download.main() == 0  # first, while the process has no freed memory in which growth could hide
    results = {}
    for row in ROWS:
        results[row] = measure(row, SUBJECTS)
        print_row(row, results[row])

    print()
    verdicts = []
    for row, required in REQUIRED_SPEEDUPS.items():
        for subject in SANDYARD:
            ratio = speedup(results[row], subject)
            verdicts.append(ratio >= required)
            print(
                f"{'ok' if verdicts[-1] else 'TOO SLOW'}: {subject.name}, {row.name}: {ratio:.1f}x (needs {required}x)"
            )
    return 0 if is_flat and all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
