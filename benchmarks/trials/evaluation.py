"""Measures a whole Inspect evaluation. Inspect has its own environment, so each sample is taken by a new process."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.subjects import INSPECT_LOCAL
from benchmarks.trials import Sampler, Subject

REPOSITORY = Path(__file__).resolve().parents[2]


@contextmanager
def fifty_samples(subject: Subject) -> Iterator[Sampler]:
    sandbox = "local" if subject == INSPECT_LOCAL else "sandyard"
    command = [REPOSITORY / "scripts/with_frameworks.sh", "python", "-m", "benchmarks.inspect_evaluation", sandbox]
    variables = {**os.environ, "SANDYARD_PROVIDER": "local"}
    yield lambda: [(Figure.EVALUATION, float(subprocess.check_output(command, cwd=REPOSITORY, env=variables)))]
