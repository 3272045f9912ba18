"""Reading a tasks file."""

import json
import re

import pytest

from sandyard import ConfigError
from sandyard.sandboxes.batch.sources import count_tasks, read_tasks
from sandyard.sandboxes.batch.tasks import MAX_LINE_BYTES, Task

FIRST = b'{"id": 7, "command": "true"}\n'


@pytest.fixture
def tasks_file(tmp_path):
    return tmp_path / "tasks.jsonl"


def test_a_file_saved_on_windows_or_exported_from_a_table_is_read(tasks_file):
    tasks_file.write_text(
        '\ufeff{"id": 1, "command": "cat", "stdin": "a\u2028b", "files": null, "timeout": null}\r\n'
        "\r\n  \r\n"
        '{"id": "é", "command": ["echo", ""], "files": {"a/b.py": ""}, "timeout": "2m"}',
        encoding="utf-8",
    )
    assert list(read_tasks(tasks_file)) == [
        Task(1, "cat", stdin="a\u2028b"),
        Task("é", ["echo", ""], files={"a/b.py": ""}, timeout=120),
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"id": "a", "command": "x"', "not valid JSON"),
        (b"[", "starts a JSON array"),
        (b'{"id": "a", "command": "x"}\r{"id": "b", "command": "x"}', "CR alone"),
        (b'["a"]', "must be a JSON object"),
        (b'{"id": "a", "comand": "x"}', "unknown key 'comand'; did you mean 'command'?"),
        (b'{"ID": "a", "command": "x"}', "did you mean 'id'?"),
        (b'{"id": "a"}', "'command' is missing"),
        (b'{"id": "7", "command": "x"}', "already used on line 1"),
        (b'{"id": true, "command": "x"}', "'id': expected a number or a non-empty string"),
        (b'{"id": NaN, "command": "x"}', "'id': expected a number"),
        (b'{"id": "a", "command": "x", "command": "y"}', "'command' is given twice"),
        (b'{"id": "a", "command": []}', "'command': expected a string"),
        (b'{"id": "a", "command": "x\\u0000"}', "no NUL"),
        (b'{"id": "a", "command": "x", "files": {"a": {"b": ""}}}', "'files': expected a string"),
        (b'{"id": "a", "command": "x", "stdin": "\\ud800"}', "'stdin': "),
        (b'{"id": "a", "command": "x", "timeout": 0}', "'timeout': "),
        (b'{"id": "a", "command": "x", "timeout": NaN}', "'timeout': "),
        (b'{"id": "a", "command": "x", "timeout": "soon"}', "'timeout': "),
        (b'{"id": "a", "command": "x", "limits": {"memry": 1}}', "Did you mean 'memory'?"),
        (b'{"id": "a", "command": "x", "limits": "2g"}', "'limits': expected limits"),
        (b'{"id": "a", "command": "x", "collect": "out"}', "'collect': expected a list"),
        (b'{"id": "a", "command": "x", "collect": ["a/../../b"]}', "below the working folder"),
        (b'{"id": "a", "command": "x", "collect": ["/tmp/a"]}', "below the working folder"),
        (b'{"id": "a", "command": "x", "collect": ["out/a", "out.b", "OUT"]}', "'OUT' already covers 'out/a'"),
        (b'{"id": "a", "command": "x", "collect": ["out"]}', "give --artifacts"),
        (b'{"id": "caf\xe9", "command": "x"}', "not UTF-8"),
        pytest.param(b'{"id": "a", "command": "x", "timeout": 1' + b"0" * 400 + b"}", "'timeout': ", id="huge"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(tasks_file, line, cause):
    tasks_file.write_bytes(FIRST + b"\n" + line + b"\n")
    with pytest.raises(ConfigError, match=f"line 3: .*{re.escape(cause)}"):
        count_tasks(tasks_file)


CASES = [{"expected": ""}]
TESTED = {"command": None, "python": "", "tests": "", "entry_point": "f"}


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"expected": "3"}, "unknown key 'expected'; put it in 'cases'"),
        ({"code": ""}, "put Python source in 'python'"),
        ({"test": ""}, "did you mean 'tests'?"),
        ({"entrypoint": ""}, "did you mean 'entry_point'?"),
        ({"cpu_time": 2}, "put it in 'limits'"),
        ({"image": "x"}, "a setting of the whole batch"),
        ({"model": "m"}, "put your own data in 'metadata'"),
        ({"python": ""}, "'command' and 'python' cannot be combined"),
        ({"cases": []}, "at least one case"),
        ({"cases": [*CASES, {"stdin": ""}]}, "case 1: 'expected' is missing"),
        ({"cases": [{"input": "", "expected": ""}]}, "case 0: unknown key 'input'"),
        ({"cases": [{"expected": 3}]}, "case 0: expected a string, not 3"),
        ({"cases": CASES, "stdin": ""}, "give each case its own 'stdin'"),
        ({"cases": CASES, "compare": "float"}, '"lines", "exact" or "tokens"'),
        ({"cases": CASES, "tolerance": 0.1}, 'needs "compare": "tokens"'),
        ({"cases": CASES, "compare": "tokens", "tolerance": -1}, "0 or more"),
        ({"compare": "exact"}, "'compare' needs 'cases'"),
        ({"tests": "", "entry_point": "f"}, "put the candidate's source in 'python'"),
        (TESTED | {"entry_point": None}, "'tests' needs 'entry_point'"),
        (TESTED | {"tests": None}, "'entry_point' needs 'tests'"),
        (TESTED | {"entry_point": "Solution().f"}, "the name of a function"),
        (TESTED | {"entry_point": "check"}, "cannot be 'check'"),
        (TESTED | {"cases": CASES}, "'tests' and 'cases' cannot be combined"),
        (TESTED | {"files": {"./__main__.py": ""}}, "cannot have __main__.py"),
        ({"env": {"A=": ""}}, "cannot contain '='"),
        ({"env": {"A": True}}, "must be a string"),
        ({"group": ["a"]}, "'group': expected a number"),
        ({"metadata": {"score": float("nan")}}, "cannot be written as JSON"),
        ({"metadata": json.loads("[" * 51 + "]" * 51)}, "more than 50 levels"),
    ],
)
def test_a_mistake_in_a_graded_task_gets_advice(tasks_file, keys, cause):
    tasks_file.write_text(json.dumps({"id": 1, "command": "x"} | keys))
    with pytest.raises(ConfigError, match=f"line 1: .*{re.escape(cause)}"):
        count_tasks(tasks_file)


def test_a_line_past_the_limit_is_refused(tasks_file):
    with tasks_file.open("wb") as file:
        file.truncate(MAX_LINE_BYTES + 1)
    with pytest.raises(ConfigError, match="line 1: longer than 256"):
        count_tasks(tasks_file)


def test_a_task_is_yielded_before_the_next_line_is_parsed(tasks_file):
    tasks_file.write_bytes(FIRST + b"not a task\n")
    assert next(read_tasks(tasks_file)) == Task(7, "true")
