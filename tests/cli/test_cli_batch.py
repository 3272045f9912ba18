"""`sandyard batch`, as a shell would call it."""

import json
import re
import signal
import uuid
from pathlib import Path

import pytest

from sandyard import ConfigError, Outcome
from sandyard.sandboxes.batch.results import checksum, outcome_line
from sandyard.sandboxes.batch.results_file import ResultsFile

BATCH = ("batch", "tasks.jsonl", "--out", "results.jsonl")
RESULTS = Path("results.jsonl")

each_provider = pytest.mark.usefixtures("on_each_provider")
local = pytest.mark.local


def write_tasks(*tasks):
    Path("tasks.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))


def read_results():
    return {result["id"]: result for result in map(json.loads, RESULTS.read_text().splitlines())}


@each_provider
def test_each_task_gets_a_fresh_sandbox_and_a_result(sandyard):
    write_tasks(
        {"id": 1, "command": "python src/a.py", "files": {"src/a.py": "print(input() * 2)"}, "stdin": "é"},
        {"id": "fresh", "command": ["test", "-e", "src/a.py"]},
        {"id": "slow", "command": "sleep 30", "timeout": 0.2},
    )
    run = sandyard(*BATCH, "-j", "1")
    assert (run.returncode, run.stdout) == (0, b"")
    assert b"1 passed, 1 failed, 1 hit the timeout limit" in run.stderr
    results = read_results()
    assert all(results[1].pop(key) > 0 for key in ("duration", "cpu_time", "peak_memory"))
    assert results[1] == {
        "version": 1,
        "id": 1,
        "exit_code": 0,
        "limit": None,
        "truncated": False,
        "stdout": "éé\n",
        "stderr": "",
        "output": "éé\n",
        "checksum": checksum(results[1]),
    }
    assert results["fresh"]["exit_code"] == 1
    assert (results["slow"]["exit_code"], results["slow"]["limit"]) == (124, "timeout")


@local
def test_graded_results_are_stored_and_resumed(sandyard):
    tested = {"python": "f = abs", "entry_point": "f", "group": "p", "metadata": {"model": "m"}}
    tasks = [
        {"id": "right", **tested, "tests": "def check(f): assert f(-1) == 1"},
        {"id": "wrong", "command": "echo 4", "cases": [{"stdin": "1 2", "expected": "3"}]},
        {"id": "broken", **tested, "tests": "def check(f) pass"},
    ]
    write_tasks(*tasks[:2])
    run = sandyard(*BATCH)
    assert (run.returncode, b"1 passed, 1 wrong answer." in run.stderr) == (0, True)
    write_tasks(*tasks)
    run = sandyard(*BATCH, "--resume")
    assert (run.returncode, b"1 could not be run, 2 done earlier" in run.stderr) == (1, True)
    right, wrong, broken = map(read_results().get, ("right", "wrong", "broken"))
    assert (right["verdict"], right["group"], right["metadata"]) == ("passed", "p", {"model": "m"})
    assert right["cases"] == [{key: right[key] for key in ("verdict", "cpu_time", "peak_memory")}]
    assert wrong["failure"] == {"message": "Line 1 differs", "case": 0, "input": "1 2", "expected": "3", "actual": "4"}
    assert ("verdict" in broken, "SyntaxError" in broken["error"], broken["group"]) == (False, True, "p")
    RESULTS.write_text(RESULTS.read_text().replace('"verdict": "wrong_answer"', '"verdict": "passed"'))
    assert b"damaged or was edited" in sandyard(*BATCH, "--resume").stderr


@local
def test_jobs_is_how_many_run_at_once(sandyard):
    meet = "touch /data/{0}; until [ -e /data/{1} ]; do sleep 0.05; done; sleep 0.5; touch /data/met"
    write_tasks(
        {"id": "a", "command": meet.format("a", "b")},
        {"id": "b", "command": meet.format("b", "a")},
        {"id": "c", "command": "test -e /data/met"},
    )
    assert b"3 passed" in sandyard(*BATCH, "-j", "2", "--data", "data", "--timeout", "20").stderr


@each_provider
def test_results_are_stored_as_they_finish_and_ctrl_c_leaves_nothing(sandyard, is_running, wait_until):
    name = uuid.uuid4().hex
    write_tasks({"id": "slow", "command": f"exec -a {name} sleep 100"}, {"id": "quick", "command": "true"})
    process = sandyard.start(*BATCH)
    wait_until(lambda: is_running(name) and RESULTS.read_text())
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    assert b"sandyard: 1 of 2 tasks" in process.stderr.read()
    assert list(read_results()) == ["quick"]
    assert not is_running(name)


@local
def test_a_task_that_cannot_be_run_is_reported_safely_and_the_rest_go_on(sandyard):
    hostile = "[/bold]\x1b]0;title\x07"
    write_tasks({"id": hostile, "command": "true", "files": {f"/proc/{hostile}": ""}}, {"id": 2, "command": "true"})
    shown, _ = sandyard.on_terminal(*BATCH, "-j", "1")
    assert sandyard.started[0].returncode == 1
    assert re.search(rb"2/2 tasks, [\d.]+/s, 0:00:00 left: 1 passed, 0 failed, 1 could", shown)
    assert b"[/bold]" in shown
    assert b"\x1b]" not in shown
    results = read_results()
    assert results[hostile]["exit_code"] is None
    assert "/proc/" in results[hostile]["error"]
    assert results[2]["exit_code"] == 0


def test_a_bad_last_line_stops_the_batch_before_anything_runs(sandyard):
    write_tasks({"id": 1, "command": "touch /data/ran"}, {"id": 2, "command": "true", "timout": 1})
    run = sandyard(*BATCH, "--data", "data")
    assert run.returncode == 2
    assert run.stderr == b"sandyard: tasks.jsonl, line 2: unknown key 'timout'; did you mean 'timeout'?\n"
    assert not Path("data/ran").exists()
    assert not RESULTS.exists()


def test_a_pipe_is_refused_since_checking_it_would_use_it_up(sandyard):
    run = sandyard("batch", "/dev/stdin", "--out", "results.jsonl")
    assert run.returncode == 2
    assert b"not a regular file" in run.stderr


@local
def test_earlier_results_are_replaced_only_when_asked(sandyard):
    write_tasks({"id": 1, "command": "true"})
    RESULTS.write_text("precious\n")
    refused = sandyard(*BATCH)
    assert (refused.returncode, RESULTS.read_text()) == (2, "precious\n")
    assert b"--overwrite" in refused.stderr
    assert b"is the tasks file" in sandyard("batch", "tasks.jsonl", "--out", "./tasks.jsonl", "--overwrite").stderr
    assert sandyard(*BATCH, "--overwrite").returncode == 0
    assert list(read_results()) == [1]


def test_a_provider_that_cannot_work_stops_the_batch_and_spares_earlier_results(sandyard, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    write_tasks({"id": 1, "command": "true"})
    RESULTS.write_text("precious\n")
    run = sandyard(*BATCH, "--overwrite", "--provider", "docker", "--image", "sandyard-python")
    assert (run.returncode, RESULTS.read_text()) == (1, "precious\n")
    assert b"absent.sock" in run.stderr


@local
def test_a_silent_producer_holds_back_neither_a_result_nor_ctrl_c(sandyard, wait_until):
    process = sandyard.start("batch", "-", "--out", "results.jsonl")
    process.stdin.write(b'{"id": 1, "command": "true"}\n{"id": 2, ')
    process.stdin.flush()
    wait_until(lambda: RESULTS.exists() and RESULTS.read_text())
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    assert list(read_results()) == [1]


@local
def test_a_bad_line_on_stdin_lets_the_running_tasks_finish(sandyard):
    run = sandyard("batch", "-", "--out", "results.jsonl", input=b'{"id": 1, "command": "true"}\n' * 2)
    assert run.returncode == 2
    assert b"stdin, line 2: the id 1 is already used on line 1" in run.stderr
    assert read_results()[1]["exit_code"] == 0


@local
def test_a_batch_has_its_file_to_itself_and_resumes_after_kill_9(sandyard, wait_until):
    write_tasks(
        {"id": 1, "command": "echo 1 >> /data/ran"},
        {"id": 2, "command": "test -e /data/go || sleep 100"},
        {"id": 3, "command": "echo 3 >> /data/ran"},
    )
    first = sandyard.start(*BATCH, "-j", "1", "--data", "data")
    wait_until(lambda: RESULTS.exists() and RESULTS.read_text())
    written = RESULTS.read_text()
    assert b"Another batch is writing" in sandyard(*BATCH, "--overwrite").stderr
    first.kill()
    first.wait()
    with RESULTS.open("a") as file:
        file.write('{"version": 1, "id": 2, "exit_c')
    Path("data/go").touch()
    run = sandyard(*BATCH, "--resume", "--data", "data")
    assert run.returncode == 0
    assert b"2 passed, 0 failed, 1 done earlier" in run.stderr
    assert RESULTS.read_text().startswith(written)
    assert sorted(read_results()) == [1, 2, 3]
    assert Path("data/ran").read_text() == "1\n3\n"


@local
def test_resume_repeats_an_error_only_if_its_command_never_started(sandyard):
    write_tasks({"id": "lost", "command": "true"}, {"id": "unstarted", "command": "true"})
    errors = [Outcome("unstarted", error="down", started=False), Outcome("lost", error="gone")]
    RESULTS.write_text("\n".join(map(outcome_line, errors)))
    assert sandyard(*BATCH, "--resume").returncode == 1
    lines = [json.loads(line) for line in RESULTS.read_text().splitlines()]
    assert [(line["id"], line["exit_code"]) for line in lines] == [
        ("unstarted", None),
        ("lost", None),
        ("unstarted", 0),
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("precious", "line 1: not a result"),
        ('{"id": 1, "command": "true"}\n', "line 1: not a result"),
        ('{"version": 1, "id": 1, "exit\n{"version": 1, "id": 2, "exit_code": 0}\n', "line 1: not a result"),
        ('{"version": 1, "id": 1, "exit_code": 0}\n{"version": 2}\n', "line 2: these results have version 2"),
    ],
)
def test_resume_refuses_what_it_cannot_read_and_leaves_it_alone(tmp_path, content, cause):
    path = tmp_path / "results.jsonl"
    path.write_text(content)
    with ResultsFile(path) as results, pytest.raises(ConfigError, match=cause):
        results.keep_earlier()
    assert path.read_text() == content


@each_provider
def test_a_task_has_its_own_limits_and_its_own_artifacts(sandyard):
    command = "mkdir out; echo kept > out/a; seq 1000"
    write_tasks({"id": "../up", "command": command, "limits": {"output": 200}, "collect": ["out", "absent"]})
    assert sandyard(*BATCH, "--artifacts", "artifacts").returncode == 0
    result = read_results()["../up"]
    assert result["truncated"]
    assert [path.name for path in Path("artifacts").iterdir()] == [result["artifacts"]]
    assert Path("artifacts", result["artifacts"], "out/a").read_text() == "kept\n"
    assert list(result["uncollected"]) == ["absent"]


@pytest.mark.parametrize(("tasks", "out"), [("data/tasks.jsonl", "results.jsonl"), ("tasks.jsonl", "data/link.jsonl")])
def test_files_that_a_task_could_change_are_refused(sandyard, tasks, out):
    write_tasks({"id": 1, "command": "true"})
    Path("data").mkdir()
    Path("data/tasks.jsonl").write_text(Path("tasks.jsonl").read_text())
    Path("precious").write_text("kept")
    Path("data/link.jsonl").symlink_to("../precious")
    run = sandyard("batch", tasks, "--out", out, "--overwrite", "--data", "data")
    assert (run.returncode, b"in the writable mount /data" in run.stderr) == (2, True)
    assert Path("precious").read_text() == "kept"
