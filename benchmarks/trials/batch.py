"""Measures the CPU time of a batch's own process. However many cores run the tasks, that time bounds their rate."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.figures import Figure
from benchmarks.subjects import RELEASE, RELEASE_COMMIT
from benchmarks.trials import Readings, Sampler, Subject

REPOSITORY = Path(__file__).resolve().parents[2]


def _measure_package_in(folder: Path) -> Readings:
    command, variables = [sys.executable, "-m", "benchmarks.batch_cost"], {**os.environ, "PYTHONPATH": str(REPOSITORY)}
    return [(Figure.TASK_CPU, float(subprocess.check_output(command, cwd=folder, env=variables)))]


@contextmanager
def own_cpu(subject: Subject) -> Iterator[Sampler]:
    if subject != RELEASE:
        yield lambda: _measure_package_in(REPOSITORY)
        return
    archive = subprocess.run(["git", "archive", RELEASE_COMMIT, "sandyard"], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        print(f"\nLeaving out {subject.name}: this checkout lacks that commit. Run `git fetch --unshallow`.")
        yield list
        return
    with TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        yield lambda: _measure_package_in(Path(folder))
