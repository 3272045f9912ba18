"""HumanEval through `sandyard batch`: every right program passes, and every empty one fails."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest

HUMANEVAL = Path(__file__).resolve().parents[2] / "shared/data/HumanEval.jsonl.gz"

pytestmark = pytest.mark.skipif(not HUMANEVAL.exists(), reason="../shared/data/HumanEval.jsonl.gz is absent")


@pytest.fixture
def problems():
    with gzip.open(HUMANEVAL, "rt", encoding="utf-8") as file:
        problems = [json.loads(line) for line in file]
    assert len(problems) == 164
    return problems


@pytest.fixture
def run_batch(provider_fields, provider_in_environment, problems, tmp_path):
    """Runs all the problems on the providers in `in_full_on`, and a sample of 8 on the others."""
    tasks_file, results_file = tmp_path / "tasks.jsonl", tmp_path / "results.jsonl"

    def run(body_of, in_full_on, as_task=as_command):
        chosen = problems if provider_fields["provider"] in in_full_on else problems[::21]
        tasks_file.write_text("".join(json.dumps(as_task(problem, body_of(problem))) + "\n" for problem in chosen))
        subprocess.run([sys.executable, "-m", "sandyard", "batch", tasks_file, "--out", results_file], check=True)
        results = [json.loads(line) for line in results_file.read_text().splitlines()]
        assert sorted(result["id"] for result in results) == sorted(problem["task_id"] for problem in chosen)
        return results

    return run


def as_command(problem, body):
    program = f"{problem['prompt']}{body}{problem['test']}\ncheck({problem['entry_point']})"
    return {"id": problem["task_id"], "command": "python main.py", "files": {"main.py": program}}


def as_graded(problem, body):
    prompt, tests = problem["prompt"], problem["prompt"] + problem["test"]
    return {"id": problem["task_id"], "python": prompt + body, "tests": tests, "entry_point": problem["entry_point"]}


def test_every_solution_is_graded_as_passed(run_batch):
    results = run_batch(lambda problem: problem["canonical_solution"], ["local"], as_graded)
    assert [result for result in results if result["verdict"] != "passed"] == []


def test_every_empty_body_is_graded_as_a_wrong_answer(run_batch):
    results = run_batch(lambda problem: "    pass\n", ["local"], as_graded)
    assert [result for result in results if result["verdict"] != "wrong_answer"] == []


def test_every_solution_passes(run_batch):
    results = run_batch(lambda problem: problem["canonical_solution"], in_full_on=["local", "kubernetes"])
    assert [result for result in results if result["exit_code"] != 0] == []


def test_every_empty_body_fails_its_check(run_batch):
    results = run_batch(lambda problem: "    pass\n", in_full_on=["local"])
    assert [result for result in results if result["exit_code"] != 1 or "in check" not in result["stderr"]] == []
