"""Measures a small pandas job in a fresh sandbox that preloads pandas, beside a new Python process on the host."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.figures import Figure
from benchmarks.subjects import BARE, python_of_sandboxes
from benchmarks.trials import Sampler, Subject, check, succeeded, timed
from sandyard import Config, Sandbox

CONFIG = Config(provider="local", packages=["pandas"], preload=["pandas"])
JOB = """
import pandas
table = pandas.DataFrame({"key": [n % 10 for n in range(1000)], "value": range(1000)})
print(table.groupby("key")["value"].sum().max())
"""
ANSWER = f"{sum(range(9, 1000, 10))}\n"


def _in_sandbox() -> str:
    with Sandbox.start(CONFIG) as box:
        return box.python(JOB).output


def _copy_packages(destination: Path) -> None:
    """Copy the sandboxes' packages to the host, so that both run the same pandas."""
    with Sandbox.start(CONFIG) as box:
        found = box.python("import os, pandas; print(os.path.realpath(os.path.dirname(pandas.__path__[0])))")
        check(succeeded(found), found)
        box.download(found.stdout.strip(), destination)


@contextmanager
def pandas_job(subject: Subject) -> Iterator[Sampler]:
    if subject != BARE:
        yield lambda: [(Figure.PANDAS, timed(_in_sandbox, lambda output: output == ANSWER))]
        return

    def on_host() -> str:
        return subprocess.check_output([python, "-c", JOB], cwd=folder, env={"PYTHONPATH": "packages"}, text=True)

    python = python_of_sandboxes()
    with TemporaryDirectory() as folder:
        _copy_packages(Path(folder, "packages"))
        yield lambda: [(Figure.PANDAS, timed(on_host, lambda output: output == ANSWER))]
