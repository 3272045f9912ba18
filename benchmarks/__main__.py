"""Measure Sandyard beside other ways to run a command, and exit 1 if it misses a target.

A run with no arguments also draws docs/reference/speed.svg.
"""

import argparse
import os
import platform
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks import chart, peers, report
from benchmarks.figures import Results
from benchmarks.measure import measure
from benchmarks.rows import ROWS
from benchmarks.subjects import PEERS
from benchmarks.targets import judge

CHART = Path(__file__).parents[1] / "docs/reference/speed.svg"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of: {', '.join(ROWS)}; by default all")
    parser.add_argument("--rounds", type=int, metavar="N", help="take N rounds of each row")
    parser.add_argument("--no-peers", action="store_true", help="leave out sandlock, SWE-ReX and llm-sandbox")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"no row is named {unknown[0]}. Choose from: {', '.join(ROWS)}")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    chosen = [ROWS[name] for name in arguments.rows or ROWS]
    if not arguments.no_peers and not peers.PYTHON.exists() and any(set(PEERS) & set(row.subjects) for row in chosen):
        parser.error("the peers are not installed. Use `make bench`, which installs them, or add --no-peers")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    left_out = PEERS if arguments.no_peers else ()
    print(
        f"{platform.system()} {platform.release()} on {platform.machine()}, {os.cpu_count()} cores, "
        f"load average {os.getloadavg()[0]:.1f}, Python {platform.python_version()}"
    )
    results: Results = {}
    for name in arguments.rows or ROWS:
        row = ROWS[name]
        if row.needs and not row.needs.exists():
            print(f"\nSkipping {name}: {os.path.relpath(row.needs)} is absent.")
            continue
        subjects = [subject for subject in row.subjects if subject not in left_out]
        for figure, taken in measure(replace(row, subjects=subjects, rounds=arguments.rounds or row.rounds)).items():
            results[figure] = taken
            print(f"\n{report.figure_table(figure, taken)}", flush=True)

    verdicts = list(judge(results))
    print(f"\n{report.summary_table(results)}\n\n{report.verdict_table(verdicts)}")
    if not (arguments.rows or arguments.rounds or arguments.no_peers):
        CHART.write_text(chart.draw(results))
        print(f"\nDrew {os.path.relpath(CHART)}.")
    return 1 if any(verdict.is_missed for verdict in verdicts) else 0


if __name__ == "__main__":
    sys.exit(main())
