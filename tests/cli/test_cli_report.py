"""`sandyard report`, run as a user runs it."""

import base64
import hashlib
import json
import os
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

from sandyard.sandboxes.batch.results import checksum

HOSTILE = "</title></pre><script>alert(1)</script><img src=x onerror=alert(1)>&amp;\x1b]0;x\x07\x9b\u202e\ud800\0\r"
ESCAPED = r"</title></pre><script>alert(1)</script><img src=x onerror=alert(1)>&amp;\x1b]0;x\x07\x9b\u202e\ud800\x00\r"


def result(task_id, **keys):
    record = {"version": 1, "id": task_id, "exit_code": None if "error" in keys else 0, "limit": None, **keys}
    return json.dumps(record | {"checksum": checksum(record)}) + "\n"


MIXED = [
    result("a1", group=7, verdict="passed", cpu_time=0.1, duration=1, peak_memory=1 << 20),
    result("a2", group="7", verdict="wrong_answer", cpu_time=0.3, duration=2, peak_memory=3 << 20),
    result("a3", group=7, verdict="time_limit", limit="cpu_time", duration=6),
    result("a4", group=7, error="the sandbox was lost", started=True),
    result("b1", group="b", verdict="wrong_answer"),
    result("b2", group="b", verdict="wrong_answer"),
    result("u1"),
    result("u2", exit_code=3),
    result("u3", limit="memory"),
]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_bytes().decode())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def report(sandyard):
    def run(lines, *flags):
        Path("results.jsonl").write_bytes("".join(lines).encode())
        ended = sandyard("report", "results.jsonl", *flags)
        assert ended.returncode == 0, ended.stderr
        return json.loads(ended.stdout) if "--json" in flags else ended.stdout.decode()

    return run


def test_report_prints_verdicts_pass_at_k_spread_and_errors(report):
    assert report(MIXED).splitlines() == [
        "9 tasks in 5 groups: 2 passed, 6 failed, 1 could not be run.",
        "",
        "VERDICT                          TASKS  SHARE",
        "passed                           1      12.5%",
        "wrong_answer                     3      37.5%",
        "time_limit                       1      12.5%",
        "passed (ungraded)                1      12.5%",
        "failed (ungraded)                1      12.5%",
        "hit the memory limit (ungraded)  1      12.5%",
        "",
        "K  PASS@K  GROUPS",
        "1  26.7%   5 of 5",
        "2  33.3%   2 of 5",
        "Each figure covers only the groups that have at least k samples.",
        "A task with no group is a group of its own (3 tasks).",
        "An ungraded task passes if it exits with 0 and hits no limit (3 tasks).",
        "",
        "MEASURE      TASKS  MIN     MEDIAN  P90      P99       MAX",
        "CPU time     2      100 ms  200 ms  280 ms   298 ms    300 ms",
        "Wall time    3      1 s     2 s     5.2 s    5.92 s    6 s",
        "Peak memory  2      1 MiB   2 MiB   2.8 MiB  2.98 MiB  3 MiB",
        "",
        "TASK  ERROR",
        "a4    the sandbox was lost",
        "1 task could not be run. Errors are not verdicts, so the shares and pass@k leave them out.",
    ]


def test_json_has_the_chosen_ks_even_if_no_group_is_large_enough(report):
    figures = report(MIXED, "--json", "-k", "4", "-k", "3", "-k", "3")
    assert figures["pass_at_k"] == [{"k": 3, "value": 1, "groups": 1}, {"k": 4, "value": None, "groups": 0}]
    assert (figures["tasks"], figures["errors"], figures["groups"]) == (9, 1, 5)
    assert (figures["verdicts"]["passed"], figures["verdicts"]["build_error"], figures["ungraded"]["passed"]) == (
        1,
        0,
        1,
    )
    spread = {"count": 3, "min": 1, "median": 2, "p90": 5.2, "p99": 5.92, "max": 6, "exact": True}
    assert figures["duration"] == pytest.approx(spread)


@pytest.mark.local
def test_report_reads_what_batch_writes(sandyard):
    tasks = b'{"id": 1, "command": "true"}\n{"id": 2, "command": "false"}\n'
    assert sandyard("batch", "-", "--out", "results.jsonl", input=tasks).returncode == 0
    figures = json.loads(sandyard("report", "results.jsonl", "--json").stdout)
    assert (figures["pass_at_k"], figures["cpu_time"]["count"]) == ([{"k": 1, "value": 0.5, "groups": 2}], 2)


@pytest.mark.local
def test_report_reads_a_graded_batch(sandyard):
    task = {"group": "p", "entry_point": "add", "tests": "def check(f): assert f(1, 2) == 3"}
    tasks = "\n".join(json.dumps(task | {"id": sign, "python": f"def add(a, b): return a {sign} b"}) for sign in "+-")
    assert sandyard("batch", "-", "--out", "results.jsonl", input=tasks.encode()).returncode == 0
    figures = json.loads(sandyard("report", "results.jsonl", "--json", "--html", "page.html").stdout)
    assert [(each["k"], each["value"]) for each in figures["pass_at_k"]] == [(1, 0.5), (2, 1)]
    assert {"add(1, 2)", "-1", "AssertionError"} <= set(Page("page.html").texts)


def test_a_later_line_supersedes_only_an_error_that_did_not_start(report):
    busy = {"error": "busy", "started": False}
    first = [result(1, **busy), result(2, **busy), result(3, error="lost", started=True)]
    figures = report([*first, result("1", verdict="passed"), result(2, **busy), result(3)], "--json")
    assert (figures["tasks"], figures["errors"]) == (4, 2)
    assert figures["pass_at_k"] == [{"k": 1, "value": 1, "groups": 2}]


def test_stdin_with_a_bom_crlf_and_blank_lines_gives_the_same_report(sandyard, report):
    saved = "\ufeff" + " \n".join(MIXED).replace("\n", "\r\n").rstrip()
    assert sandyard("report", "-", input=saved.encode()).stdout.decode() == report(MIXED)


def test_an_empty_file_has_no_results(report):
    assert report([], "--html", "page.html") == "There are no results.\n"
    assert "There are no results." in Page("page.html").texts


def test_a_partly_written_line_is_left_out_with_a_note(report):
    assert report([result(1), result(2)[:30]]).splitlines()[:2] == [
        "1 task: 1 passed, 0 failed.",
        "Line 2 is incomplete, and was left out. The batch may still be running.",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tasks.jsonl", "--html", "page.html"], b"tasks.jsonl, line 1: this is a task"),
        (["missing.jsonl"], b"missing.jsonl: No such file"),
        (["-", "-k", "0"], b"'-k'"),
        (["-", "--html", "."], b"--html needs the name of a file"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(sandyard, arguments, message):
    Path("tasks.jsonl").write_text('{"id": 1, "command": "true"}\n')
    ended = sandyard("report", *arguments)
    assert (ended.returncode, ended.stdout, Path("page.html").exists()) == (2, b"", False)
    assert message in ended.stderr


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_the_page_never_replaces_the_results_file(sandyard, link):
    Path("results.jsonl").touch()
    link("results.jsonl", "page.html")
    ended = sandyard("report", "results.jsonl", "--html", "page.html")
    assert (ended.returncode, Path("results.jsonl").read_text()) == (2, "")
    assert b"is the results file" in ended.stderr


def test_the_page_never_replaces_results_that_came_through_a_pipe(sandyard):
    Path("results.jsonl").write_text(result(1))
    assert sandyard("report", "-", "--html", "results.jsonl", input=result(1).encode()).returncode == 2
    assert Path("results.jsonl").read_text() == result(1)


def test_untrusted_text_stays_text_on_the_terminal_and_the_page(report):
    failure = dict.fromkeys(["message", "input", "expected", "actual"], HOSTILE)
    lines = [
        result(HOSTILE, group=HOSTILE, verdict="wrong_answer", failure=failure, stderr=HOSTILE, duration=1),
        result("\u202e\x1b[2J", error=f"{HOSTILE}\nforged", started=True),
    ]
    shown = report(lines, "--html", "page.html")
    assert rf"\u202e\x1b[2J  {ESCAPED}\nforged" in shown.splitlines()
    page = Page("page.html")
    # The id, the group twice, the message twice, four excerpts, and the first line of the error.
    assert page.texts.count(ESCAPED) == 10
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link", "a"}
    assert not [name for _, attributes in page.tags for name in attributes if name.startswith(("on", "src", "href"))]
    assert "".join(page.texts).replace("\n", "").isprintable()


def test_the_pages_policy_allows_only_its_own_style(report):
    report(MIXED, "--html", "new/page.html")
    page = Page("new/page.html")
    [policy] = [each["content"] for _, each in page.tags if each.get("http-equiv") == "Content-Security-Policy"]
    [style] = [text for text in page.texts if "prefers-color-scheme" in text]
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    assert policy.startswith(f"default-src 'none'; style-src 'sha256-{digest}';")
    assert not [tag for tag, attributes in page.tags if "style" in attributes]
    assert sum(attributes.get("role") == "img" for _, attributes in page.tags) == 5


def test_the_page_is_bounded_and_samples_different_groups(report):
    huge = "start" + "\1" * (1 << 20) + "end"
    lines = [result(n, group=n // 10, verdict="runtime_error") for n in range(1, 2000)]
    first = result(0, group=0, verdict="runtime_error", stdout=huge, stderr=huge, output=huge)
    Path("page.html").write_text("<p>An earlier page")
    report([first, *lines], "--html", "page.html")
    texts = Page("page.html").texts
    assert [texts[index - 1] for index, text in enumerate(texts) if text == " group "] == ["0", "10", "20", "30", "40"]
    assert sum(text.startswith("start") and text.endswith("end") for text in texts) == 2
    assert Path("page.html").stat().st_size < 50_000


def test_help_does_not_import_the_reports_parts():
    code = "import sys, sandyard.cli.report; print([name for name in sys.modules if 'cli.reporting' in name])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"
