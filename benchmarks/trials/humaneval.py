"""Runs HumanEval's reference solutions with their tests, as many at once as there are cores."""

import gzip
import json
import os
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.figures import Figure
from benchmarks.subjects import BARE, python_of_sandboxes
from benchmarks.trials import WARM_UP_STARTS, Readings, Sampler, Subject, timed
from sandyard import run_batch

PROBLEMS = Path(__file__).resolve().parents[3] / "shared/data/HumanEval.jsonl.gz"
JOBS = os.cpu_count() or 1

Problem = dict[str, str]


def _program(problem: Problem) -> str:
    return "{prompt}{canonical_solution}{test}\ncheck({entry_point})".format(**problem)


def _graded(problem: Problem) -> dict[str, str]:
    solution, tests = (problem["prompt"] + problem[part] for part in ("canonical_solution", "test"))
    return {"python": solution, "tests": tests, "entry_point": problem["entry_point"]}


_TASK_OF = {
    Figure.HUMANEVAL_COMMAND: lambda problem: {"command": "python main.py", "files": {"main.py": _program(problem)}},
    Figure.HUMANEVAL_PYTHON: lambda problem: {"python": _program(problem)},
    Figure.HUMANEVAL_GRADED: _graded,
}


def _time_batch(figure: Figure, problems: list[Problem]) -> float:
    def run() -> list[object]:
        outcomes = run_batch(tasks, jobs=JOBS, provider="local")
        return [each.error or each.verdict or each.result.exit_code for each in outcomes]

    tasks = [{"id": problem["task_id"], **_TASK_OF[figure](problem)} for problem in problems]
    success = "passed" if figure == Figure.HUMANEVAL_GRADED else 0
    return timed(run, lambda endings: endings == [success] * len(tasks))


def _in_sandboxes(problems: list[Problem]) -> Readings:
    return [(figure, _time_batch(figure, problems)) for figure in _TASK_OF]


def _on_host(python: str, problems: list[Problem]) -> Readings:
    """Run each program in a new process. That one time is the baseline for every kind of task."""

    def run_one(problem: Problem) -> int:
        with TemporaryDirectory() as folder:
            Path(folder, "main.py").write_text(_program(problem), encoding="utf-8")
            return subprocess.run([python, "main.py"], cwd=folder, env={}, capture_output=True).returncode

    with ThreadPoolExecutor(JOBS) as threads:
        seconds = timed(lambda: list(threads.map(run_one, problems)), lambda codes: codes == [0] * len(problems))
    return [(figure, seconds) for figure in _TASK_OF]


@contextmanager
def all_problems(subject: Subject) -> Iterator[Sampler]:
    with gzip.open(PROBLEMS, "rt", encoding="utf-8") as file:
        problems = [json.loads(line) for line in file]
    run = partial(_on_host, python_of_sandboxes()) if subject == BARE else _in_sandboxes
    run(problems[:WARM_UP_STARTS])
    yield lambda: run(problems)
