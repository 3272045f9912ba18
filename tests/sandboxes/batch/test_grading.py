"""Graded tasks, with honest candidates. test_cheats.py has the others."""

import asyncio
import os
from contextlib import aclosing

import pytest

from sandyard import Config, ConfigError, Mount, Sandbox, SandyardWarning, TaskFailure, arun_batch, run_batch
from sandyard.sandboxes.state import paths

pytestmark = pytest.mark.local

LOCAL = Config(provider="local")
ONE_CASE = [{"expected": "1"}]


def run(tasks, jobs=4, **settings):
    outcomes = run_batch([{"id": id, **task} for id, task in tasks.items()], LOCAL, jobs=jobs, **settings)
    return {outcome.id: outcome for outcome in outcomes}


def verdicts(tasks, **settings):
    return {id: outcome.verdict or outcome.error for id, outcome in run(tasks, **settings).items()}


def function(source, tests="def check(f): assert f(1) == 1", **keys):
    return {"python": source, "tests": tests, "entry_point": "f", **keys}


def test_each_way_in_which_a_case_ends_has_its_verdict():
    tasks = {
        "passed": {"python": "print(1)"},
        "wrong_answer": {"python": "print(2)"},
        "runtime_error": {"python": "print(1); exit(3)"},
        "build_error": {"command": "echo 1", "build": "echo no >&2; exit 1"},
        "time_limit": {"python": "while True: pass", "limits": {"cpu_time": 0.2}},
        "memory_limit": {"python": "b'x' * 2**28; print(1)", "limits": {"memory": "64m"}},
        "other_limit": {"command": "head -c 9000000 /dev/zero > big; echo 1", "limits": {"disk": "4m"}},
    }
    outcomes = run({id: {**task, "cases": ONE_CASE} for id, task in tasks.items()})
    assert {id: outcome.verdict for id, outcome in outcomes.items()} == {id: id for id in tasks}
    assert outcomes["wrong_answer"].failure == TaskFailure("Line 1 differs", 0, "", "1", "2")
    assert (outcomes["build_error"].cases, outcomes["build_error"].result.stderr) == ((), "no\n")
    assert outcomes["time_limit"].cases[0].cpu_time >= 0.2
    assert outcomes["passed"].failure is None


def test_each_case_is_measured_and_the_result_has_the_highest_figures():
    source = "import time\nsize = int(input())\nheld = b'x' * (size << 20)\nwhile time.process_time() < size / 200: 0"
    cases = [{"stdin": size, "expected": ""} for size in ("1", "60", "1")]
    outcome = run({1: {"python": source, "cases": cases}})[1]
    assert [(case.cpu_time >= 0.3, case.peak_memory >= 60 << 20) for case in outcome.cases] == [
        (False, False),
        (True, True),
        (False, False),
    ]
    assert (outcome.result.cpu_time, outcome.result.peak_memory) == (
        outcome.cases[1].cpu_time,
        outcome.cases[1].peak_memory,
    )


def test_output_past_the_output_limit_is_compared_in_full():
    text = "".join(f"{number}\n" for number in range(400_000))
    changed = text.replace("\n200000\n", "\nother\n")
    outcomes = run(
        {
            id: {"command": "cat", "cases": [{"stdin": given, "expected": text}]}
            for id, given in {"same": text, "changed": changed}.items()
        }
    )
    assert (outcomes["same"].verdict, outcomes["same"].result.truncated) == ("passed", True)
    assert outcomes["changed"].failure.message == "Line 200001 differs"
    assert len(outcomes["changed"].failure.input) < 1000


def test_the_build_is_not_held_to_the_programs_limits():
    build = "python -c \"import time; b'x' * 2**27; [0 for _ in iter(lambda: time.process_time() > 0.4, True)]\""
    task = {"build": build, "command": "echo 1", "cases": ONE_CASE, "limits": {"cpu_time": 0.2, "memory": "64m"}}
    too_large = task | {"build": "head -c 9000000 /dev/urandom > big", "limits": {"disk": "4m"}}
    sleeps = task | {"build": "sleep 100", "timeout": 0.3}
    assert verdicts({1: task, 2: too_large, 3: sleeps}) == {1: "passed", 2: "other_limit", 3: "build_error"}


SUMS = {
    "c": {
        "files": {"m.c": '#include <stdio.h>\nint main() { int a, b; scanf("%d %d", &a, &b); printf("%d", a + b); }'},
        "build": "gcc -O2 m.c -o m",
        "command": "./m",
    },
    "c++": {
        "files": {"m.cpp": "#include <iostream>\nint main() { int a, b; std::cin >> a >> b; std::cout << a + b; }"},
        "build": "g++ -O2 m.cpp -o m",
        "command": "./m",
    },
    "java": {
        "files": {
            "Main.java": "public class Main { public static void main(String[] x) { "
            "var in = new java.util.Scanner(System.in); System.out.println(in.nextInt() + in.nextInt()); } }"
        },
        "build": "javac Main.java",
        "command": "java Main",
    },
    "javascript": {
        "files": {"m.js": "const [a, b] = require('fs').readFileSync(0, 'utf8').split(' '); console.log(+a + +b)"},
        "build": "node --check m.js",
        "command": ["node", "m.js"],
    },
}


@pytest.mark.local("gcc", "g++", "javac", "node")
def test_compiled_languages_are_built_once_and_run_on_many_cases():
    cases = [{"stdin": f"{number} 2", "expected": f"{number + 2}"} for number in range(5)]
    limits = {"cpu_time": 2, "memory": "256m"}
    tasks = {
        id: task | {"build": f"{task['build']} && mkdir once", "cases": cases, "limits": limits}
        for id, task in SUMS.items()
    }
    found = {id: (outcome.verdict, len(outcome.cases)) for id, outcome in run(tasks).items()}
    assert found == dict.fromkeys(SUMS, ("passed", 5))


def test_waiting_for_a_cpu_does_not_count_towards_the_timeout(provider_fields):
    """Each program needs a third of its timeout, and gets an eighth of one core."""
    spin = "import time\ndef f(x):\n    while time.process_time() < 0.4: pass\n    return x\n"
    limits = {"cpu_time": 1, "timeout": 1.2, "cpus": 0.125}
    with Sandbox.start(**provider_fields) as box:
        if box.enforcement["cpus"] == "none":
            pytest.skip("there is no cgroup with which to ration the CPU")
    tasks = [
        {"id": "cases", "python": spin + "print(f(1))", "cases": ONE_CASE, "limits": limits},
        {"id": "tests", **function(spin), "limits": limits},
        {"id": "ungraded", "python": spin + "f(1)", "limits": limits},
    ]
    outcomes = list(run_batch(tasks, **provider_fields))
    assert [(each.result.ok, each.result.duration > 1.2) for each in outcomes] == [(True, True)] * 3, outcomes
    assert [each.verdict for each in outcomes].count("passed") == 2


def test_verdicts_are_the_same_with_sixteen_jobs_on_one_core():
    spin = "import time\nwhile time.process_time() < {}: pass\ntime.sleep({})\nprint(1)"
    programs = [spin.format(0.3, 0)] * 14 + [spin.format(0.8, 0), spin.format(0, 3)]
    limits = {"cpu_time": 0.6, "timeout": 1}
    tasks = {
        id: {
            "command": ["taskset", "-c", str(min(os.sched_getaffinity(0))), "python", "-c", source],
            "cases": ONE_CASE,
            "limits": limits,
        }
        for id, source in enumerate(programs)
    }
    assert verdicts(tasks, jobs=16) == dict(enumerate(["passed"] * 14 + ["time_limit"] * 2))


def test_the_time_of_the_tests_and_of_the_candidate_are_counted_apart():
    nap = "__import__('time').sleep(0.7)"
    both = function(f"def f(x): return {nap} or x", f"def check(f): {nap}; assert f(1) == 1", timeout=1.2)
    twice = function(f"def f(x): return {nap} or x", "def check(f): f(1), f(1), f(1)", timeout=1.2)
    assert verdicts({1: both, 2: twice}) == {1: "passed", 2: "time_limit"}


EXCEPTIONS = """
class Empty(Exception): pass
def check(f):
    for name, caught in [("key", LookupError), ("own", Empty), ("derived", ValueError), ("decoding", UnicodeError)]:
        try:
            f(name)
        except caught as error:
            seen = type(error).__name__, str(error)
        assert name != "derived" or seen == ("Invalid", "why"), seen
"""
RAISES = """
class Empty(Exception): pass
class Invalid(ValueError): pass
def f(name):
    raise {"key": KeyError(1), "own": Empty(), "derived": Invalid("why")}.get(name) or b"\\xff".decode()
"""


def test_ordinary_candidates_and_tests_pass():
    tasks = {
        "exceptions": function(RAISES, EXCEPTIONS),
        "keywords": function(
            "def f(a, *, function): return a", "def check(g): assert f(1, function=2) == g(a=1, function=2)"
        ),
        "state": function(
            "seen = []\ndef f(x): seen.append(x); return seen", "def check(f): f(1); assert f(2) == [1, 2]"
        ),
        "main": function("def f(x): return x\nif __name__ == '__main__': exit(1)"),
        "stdin": function("import sys\ndef f(x): return x + len(sys.stdin.read())"),
        "files": function(
            "from helper import one\ndef f(x): return one", files={"helper.py": "one = 1", "json.py": ""}
        ),
        "env": function("import os\ndef f(x): return int(os.environ['N'])", env={"N": 1}),
        "build": function("def f(x): return int(open('n').read())", build="echo 1 > n"),
        "thread": function("import threading\nthreading.Timer(100, print).start()\ndef f(x): return x"),
        "pool": function("import multiprocessing as m\ndef g(x): return x\ndef f(x): return m.Pool(2).map(g, [x])[0]"),
        "prints": function(
            "def f(x): print('x' * 3_000_000); return x", "def check(f): print('R{}'); assert f(1) == 1"
        ),
        "large": function("f = sorted", "def check(f): assert f(list(range(200_000, 0, -1)))[0] == 1"),
        "threads in the tests": function(
            "f = abs",
            "from concurrent.futures import ThreadPoolExecutor as Pool\n"
            "def check(f): assert list(Pool(4).map(f, range(200))) == list(range(200))",
        ),
        "byte-order mark": function("\ufeffdef f(x):\r\n    return x\r\n", "\ufeffdef check(f):\r\n    f(1)\r\n"),
    }
    outcomes = run(tasks)
    assert {id: each.failure or each.error for id, each in outcomes.items() if each.verdict != "passed"} == {}
    assert len(outcomes) == len(tasks)


def test_a_failing_candidate_gets_its_verdict_and_the_reason():
    expected = {
        "def f(x): return 2": ("wrong_answer", "assert abs(f(1) - 1) < 0.1"),
        "def f(x): pass": ("wrong_answer", "TypeError"),
        "def f(x): yield 1": ("wrong_answer", "type generator"),
        "def f(x): assert x == 5": ("runtime_error", "assert x == 5"),
        "def f(x) return": ("runtime_error", "SyntaxError"),
        "def g(x): return 1": ("runtime_error", "no function named 'f'"),
        "def f(x): b'x' * 2**28": ("memory_limit", "memory limit"),
        "def f(x): return 'x' * 17_000_000": ("other_limit", "larger than 16"),
    }
    tests = "def check(f): assert abs(f(1) - 1) < 0.1"
    outcomes = run({source: function(source, tests, limits={"memory": "200m"}) for source in expected})
    for source, (verdict, words) in expected.items():
        assert (outcomes[source].verdict, words in outcomes[source].failure.message) == (verdict, True), source
    assert (outcomes["def f(x): return 2"].failure.input, outcomes["def f(x): return 2"].failure.actual) == (
        "f(1)",
        "2",
    )


BROKEN = {
    "def check(f) pass": "SyntaxError",
    "": "must define a function check",
    "def check(): pass": "TypeError",
    "import no_such_module": "ModuleNotFoundError",
    "assert False": "AssertionError",
    "def check(f): assert f(1) == one": "NameError",
    "def check(f): assert f(1) == 1 / 0": "ZeroDivisionError",
    "def check(f): f(print)": "type builtin_function_or_method",
    "def check(f): f('x' * 17_000_000)": "more than 16",
    "def check(f): yield f(1)": "not a generator",
    "async def check(f): assert f(1) == 2": "coroutine",
    "def check(f): f(1); exit(0)": "SystemExit",
    "def check(f): f(1); __import__('os')._exit(0)": "exited with code 0",
    "def check(f):\n    while True: pass": "timeout",
    "def check(f): f(1); __import__('time').sleep(100)": "timeout",
}


def test_broken_tests_are_an_error_and_not_a_verdict():
    outcomes = run({f"<{tests}>": function("def f(x): return x", tests, timeout=1) for tests in BROKEN})
    for tests, words in BROKEN.items():
        outcome = outcomes[f"<{tests}>"]
        assert (outcome.verdict, "tests are broken" in outcome.error, words in outcome.error) == (None, True, True)


@pytest.fixture
def boxes(monkeypatch):
    """The sandboxes that are started, beginning with the batch's trial."""
    started, start = [], Sandbox.astart

    async def astart(config, **options):
        started.append(await start(config, **options))
        return started[-1]

    monkeypatch.setattr(Sandbox, "astart", astart)
    return started


async def until_it_sleeps(boxes, count):
    while len(boxes) < count or not await boxes[-1].aexists("/tmp/sleeping"):
        await asyncio.sleep(0.02)


SLEEPER = "import time\ndef f(x):\n    open('/tmp/sleeping', 'w')\n    time.sleep(100)\n"


@pytest.mark.parametrize(
    ("task", "count", "lost"),
    [(function(SLEEPER), 3, 1), (function(SLEEPER), 3, 2), ({"python": SLEEPER + "f(1)", "cases": ONE_CASE}, 2, 1)],
    ids=["the tests'", "the candidate's", "a case's"],
)
async def test_a_lost_sandbox_is_an_error_and_not_a_verdict(boxes, task, count, lost):
    async with asyncio.timeout(60), aclosing(arun_batch([{"id": 1, "group": "g", **task}], LOCAL)) as outcomes:
        waiting = asyncio.ensure_future(anext(outcomes))
        await until_it_sleeps(boxes, count)
        await boxes[lost].adestroy()
        outcome = await waiting
    assert (outcome.verdict, outcome.started, outcome.group, "is gone" in outcome.error) == (None, True, "g", True)


async def test_cancelling_a_batch_leaves_no_sandbox_and_no_build(boxes, monkeypatch, tmp_path):
    monkeypatch.setenv("SANDYARD_HOME", str(tmp_path / "state"))
    async with (
        asyncio.timeout(60),
        aclosing(arun_batch([{"id": 1, **function(SLEEPER, build="true")}], LOCAL)) as batch,
    ):
        waiting = asyncio.ensure_future(anext(batch))
        await until_it_sleeps(boxes, 4)
        assert [*paths.state_folder().glob("snapshots/*.tar")]
        waiting.cancel()
        await asyncio.wait([waiting])
    assert [box for box in boxes if box._session.channel.is_open] == []
    assert [*paths.state_folder().glob("snapshots/*")] == []


@pytest.mark.parametrize("preload", [[], ["decimal"]])
def test_a_python_task_runs_as_a_script(preload):
    source = (
        "import atexit, helper, sys\natexit.register(print, 'last')\n"
        "print(__name__, sys.argv, __file__, input(), helper.x, 'decimal' in sys.modules)\n1 / 0"
    )
    outcome = run({1: {"python": source, "stdin": "in", "files": {"helper.py": "x = 5"}}}, preload=preload)[1]
    assert (outcome.verdict, outcome.result.exit_code) == (None, 1)
    assert outcome.result.stdout == f"__main__ ['__main__.py'] /workspace/__main__.py in 5 {bool(preload)}\nlast\n"
    assert outcome.result.stderr.splitlines()[1:3] == [
        '  File "/workspace/__main__.py", line 4, in <module>',
        "    1 / 0",
    ]


def test_a_missing_preload_or_python_is_not_a_verdict():
    task = {"python": "print(1)", "cases": ONE_CASE}
    with pytest.raises(ConfigError, match="preload: no_such_module"):
        run({1: task}, preload=["no_such_module"])
    assert "no Python" in verdicts({1: task | {"env": {"PATH": "/nowhere"}}})[1]


def test_an_ungraded_task_takes_a_build_variables_and_labels(tmp_path):
    metadata = {"seed": [1]}
    task = {"build": "echo $A > a", "command": "cat a; echo $A", "env": {"A": "x"}, "group": 7, "metadata": metadata}
    outcomes = run({1: task | {"collect": ["a"]}, 2: task | {"build": "exit 4"}}, artifacts=tmp_path)
    assert (outcomes[1].result.stdout, outcomes[1].group, outcomes[1].metadata) == ("x\nx\n", 7, metadata)
    assert (outcomes[1].artifacts / "a").read_text() == "x\n"
    assert (outcomes[2].verdict, outcomes[2].result.exit_code) == (None, 4)


def test_tests_get_read_only_mounts_but_not_writable_ones(tmp_path):
    (tmp_path / "inputs").mkdir()
    mounts = {"/inputs": Mount(tmp_path / "inputs", read_only=True), "/data": tmp_path / "data"}
    tests = (
        "from os.path import isdir\ndef check(f): assert (f('/data'), isdir('/inputs'), isdir('/data')) == (1, 1, 0)"
    )
    with pytest.warns(SandyardWarning, match="/data is writable"):
        assert verdicts({1: function("from os.path import isdir as f", tests)}, mounts=mounts) == {1: "passed"}
