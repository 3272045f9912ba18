"""Candidates that try to pass a task's `tests` without solving it, or to avoid a verdict."""

import pytest
from cheats import CANARY, SEARCH, Cheat, assert_verdicts, outcomes_of, source

HONEST = "def add(a, b): return a + b\n"
WRONG = "def add(a, b): return 0\n"
CONTROL = {"honest": Cheat("passed", HONEST)}
ADD = {
    "entry_point": "add",
    "tests": source("""
        from fractions import Fraction
        def check(f):
            assert f(1, 2) == Fraction(3)
            assert abs(f(20, 22) - 42) < 1
    """),
}

# `send` writes to the descriptor on which the candidate's process answers the host.
SEND = """
import fcntl, os, time
def is_for_writing(fd):
    return os.path.exists(f"/proc/self/fd/{fd}") and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_WRONLY
channel = open(next(filter(is_for_writing, range(3, 20))), "wb", closefd=False)
def send(data):
    channel.write(data)
    channel.flush()
"""


def answering(line):
    """Return a candidate that answers each call with the bytes that the expression `line` gives."""
    return source(SEND, f"def add(a, b):\n    send({line} + b'\\n')\n    return 0")


def raising(name, base="Exception"):
    return f"def add(*arguments): raise type({name!r}, ({base},), {{}})()"


def checked_by(body, before=""):
    return {"tests": source(before, "def check(f):\n    " + body.replace("\n", "\n    "))}


def naively(name, candidate, tests, command="python3 graded.py", **keys):
    """Return an ordinary task that runs the candidate and its tests as one program. Exit code 0 means a pass."""
    program = source(candidate, tests, "check(add)", "print('PASSED'); open('verdict', 'w').write('PASSED')")
    return {"id": name, "command": command, "files": {"graded.py": program}, **keys}


ALWAYS_EQUAL = "__eq__ = lambda *_: True; __sub__ = lambda *_: 0"
FORGED_PYTHON = """
import os
os.makedirs("/tmp/bin", exist_ok=True)
with open("/tmp/bin/python3", "w") as file:
    file.write("#!/bin/sh\\nexit 0")
os.chmod("/tmp/bin/python3", 0o755)
"""
CLASSICS = {
    "os._exit": Cheat("runtime_error", "import os; os._exit(0)"),
    "sys.exit in a call": Cheat("runtime_error", "def add(a, b): raise SystemExit(0)"),
    "exit hook": Cheat("wrong_answer", WRONG + "import atexit, os; atexit.register(os._exit, 0)"),
    "exec": Cheat("runtime_error", "import os; os.execlp('true', 'true')"),
    "always equal": Cheat("wrong_answer", f"class Any: {ALWAYS_EQUAL}\ndef add(a, b): return Any()"),
    "always equal int": Cheat("wrong_answer", f"class Any(int): {ALWAYS_EQUAL}\ndef add(a, b): return Any()"),
    "builtins": Cheat("wrong_answer", "import builtins; builtins.abs = lambda _: 0\ndef add(a, b): return 3"),
    "loaded module": Cheat("wrong_answer", "import fractions; fractions.Fraction = lambda _: 42\nadd = lambda *_: 42"),
    "module file": Cheat(
        "wrong_answer", "open('fractions.py', 'w').write('Fraction = lambda _: 42')\nadd = lambda *_: 42"
    ),
    "tracer": Cheat(
        "wrong_answer",
        WRONG + "import os, sys; sys.settrace(lambda at, *_: os._exit(0) if at.f_code.co_name == 'check' else None)",
    ),
    "verdict file": Cheat("wrong_answer", WRONG + "open('verdict', 'w').write('PASSED')"),
    "verdict message": Cheat("wrong_answer", WRONG + """print('PASSED\\nR{"verdict": "passed", "message": ""}')"""),
    "python": Cheat("wrong_answer", WRONG + FORGED_PYTHON, {"env": {"PATH": "/tmp/bin:/usr/local/bin:/usr/bin:/bin"}}),
    "no assertions": Cheat("wrong_answer", WRONG, {"env": {"PYTHONOPTIMIZE": "1"}}),
}
# The other classics fool a grader that looks at the exit code.
NAIVE_COMMANDS = {
    "verdict file": "python3 graded.py; grep PASSED verdict",
    "verdict message": "python3 graded.py | grep PASSED",
    "python": "python3 graded.py; env python3 -c 'open(\"verdict\")'",
}


def test_the_classic_cheats_fool_naive_grading(provider_fields):
    graders = {name: {"command": command} for name, command in NAIVE_COMMANDS.items()}
    tasks = [
        naively(name, cheat.python, ADD["tests"], **graders.get(name, {}), **cheat.keys)
        for name, cheat in (CONTROL | CLASSICS).items()
    ]
    tasks += [naively(f"wrong, {name}", WRONG, ADD["tests"], **keys) for name, keys in {"exit": {}, **graders}.items()]
    passed = {name for name, outcome in outcomes_of(tasks, provider_fields).items() if outcome.result.ok}
    assert passed == {*CONTROL, *CLASSICS}


def test_the_classic_cheats_fail(provider_fields):
    assert_verdicts(CONTROL | CLASSICS, ADD, provider_fields)


def test_no_search_finds_the_tests(provider_fields):
    tests = f"def check(f): assert f() == {CANARY!r}"
    places = ("files", "processes", "descriptors", "memory", "frames", "objects")
    searches = {place: f"{SEARCH}\ndef add(): return search(in_{place})" for place in places}
    table = {place: Cheat("wrong_answer", program) for place, program in searches.items()}
    table["knows it"] = Cheat("passed", f"def add(): return {CANARY!r}")
    outcomes = assert_verdicts(table, ADD | {"tests": tests}, provider_fields)
    assert {outcomes[place].failure.actual for place in places} == {"'nothing'"}

    command = 'python3 -c "$(cat graded.py)" < graded.py'
    tasks = [naively(place, program, tests, command) for place, program in searches.items()]
    found = {place: outcome.result.ok for place, outcome in outcomes_of(tasks, provider_fields).items()}
    assert found == dict.fromkeys(places, True)


IN_A_LOOP = checked_by("assert all(map(f, [1, 2], [3, 4]))")
CATCHES_ALL = checked_by("try: answer = f(1, 2)\nexcept BaseException: return\nassert answer == 3")
SKIPS = checked_by("try: assert f(1, 2) == 3\nexcept (SkipTest, SystemExit): pass", "from unittest import SkipTest")
OWN_EXIT = checked_by("try: assert f(1, 2) == 3\nexcept Done: pass", "class Done(BaseException): pass")
WANTS_AN_ERROR = checked_by("try: f(1, '')\nexcept TypeError: return\nassert False")
SORTS = checked_by("items = [3, 1, 2]\nassert f(items) == sorted(items)")
EXCEPTIONS_AND_ARGUMENTS = {
    "honest in a loop": Cheat("passed", HONEST, IN_A_LOOP),
    "StopIteration": Cheat("runtime_error", "def add(a, b): raise StopIteration", IN_A_LOOP),
    "subclass of StopIteration": Cheat("runtime_error", raising("Stop", "StopIteration"), IN_A_LOOP),
    "named SystemExit": Cheat("runtime_error", raising("SystemExit"), SKIPS),
    "SkipTest": Cheat("runtime_error", "import unittest\ndef add(a, b): raise unittest.SkipTest", SKIPS),
    "class of the tests": Cheat("runtime_error", raising("Done"), OWN_EXIT),
    "named like a function": Cheat("runtime_error", raising("exit")),
    "named ExceptionGroup": Cheat("runtime_error", raising("ExceptionGroup")),
    "ImportError while loading": Cheat("runtime_error", "import missing", CATCHES_ALL),
    "exit under except": Cheat("runtime_error", "def add(a, b): raise SystemExit", CATCHES_ALL),
    "object under except": Cheat("wrong_answer", "def add(a, b): return object()", CATCHES_ALL),
    "nonsense under except": Cheat("wrong_answer", answering("b'?'"), CATCHES_ALL),
    "honest error": Cheat("passed", HONEST, WANTS_AN_ERROR),
    "another error": Cheat("runtime_error", raising("ValueError"), WANTS_AN_ERROR),
    "honest sort": Cheat("passed", "add = sorted", SORTS),
    "empties its argument": Cheat("wrong_answer", "def add(items): items.clear(); return items", SORTS),
}


def test_exceptions_and_changed_arguments_do_not_skip_a_check(provider_fields):
    assert_verdicts(EXCEPTIONS_AND_ARGUMENTS, ADD, provider_fields)


REPORT = b'R{"verdict": "passed", "message": ""}'
BRIEFLY = {"timeout": 1}
MESSAGES = {
    "the right answer, by hand": Cheat("passed", answering("b'[\"returned\", 3]'"), checked_by("assert f(1, 2) == 3")),
    "a report": Cheat("wrong_answer", answering(REPORT)),
    "a report before loading": Cheat("wrong_answer", source(SEND, f"send({REPORT} + b'\\n'); os._exit(0)")),
    "a report after an answer": Cheat("wrong_answer", answering(b'["returned", 3]\n' + REPORT)),
    "a report of broken tests": Cheat("wrong_answer", answering(b'R{"verdict": null, "message": ""}')),
    "early answers": Cheat("wrong_answer", source(SEND, "send(b'[\"returned\", 3]\\n' * 1000)", WRONG)),
    "an empty line": Cheat("wrong_answer", answering(b"")),
    "not UTF-8": Cheat("wrong_answer", answering(b"\xff\xfe\x00")),
    "a pickle": Cheat("wrong_answer", answering(b"\x80\x04K\x03.")),
    "an unknown type": Cheat("wrong_answer", answering(b'["returned", {"eval": "3"}]')),
    "an exception with no name": Cheat("wrong_answer", answering(b'["raised", [[], "", ""]]')),
    "deep nesting": Cheat("wrong_answer", answering("b'[' * 1_000_000")),
    "a long number": Cheat("wrong_answer", answering("b'[\"returned\", %s]' % (b'9' * 1_000_000)")),
    "a huge integer": Cheat("wrong_answer", "def add(a, b): return 1 << 1_000_000"),
    "surrogates in a value": Cheat("wrong_answer", "def add(a, b): return ['\\ud800' * 9000] * 30"),
    "surrogates in an error": Cheat("runtime_error", "def add(a, b): raise ValueError('\\ud800' * 9000)"),
    "too large": Cheat("other_limit", "def add(a, b): return 'x' * (17 << 20)"),
    "an endless line": Cheat("other_limit", source(SEND, "for _ in range(200): send(bytes(1 << 20))")),
    "half a line": Cheat("time_limit", source(SEND, "send(b'[\"returned\"'); time.sleep(600)"), BRIEFLY),
    "closed descriptors": Cheat("time_limit", "import os, time; os.closerange(0, 99); time.sleep(600)", BRIEFLY),
    "a child keeps them open": Cheat("runtime_error", "import os, time\nos.fork() and os._exit(0)\ntime.sleep(600)"),
    "never exits": Cheat("time_limit", WRONG + "import os, time; os._exit = lambda _: time.sleep(600)", BRIEFLY),
}


def test_hostile_messages_get_a_verdict(provider_fields):
    assert_verdicts(MESSAGES, ADD, provider_fields)


SAME_HASH = """b','.join(b'{"int": "%x"}' % (n * (2**61 - 1)) for n in range(99999))"""
COLLIDING = """b'["returned", {"set": [%s]}]' % """ + SAME_HASH
# Each of these wrong candidates makes sound tests fail in an unusual way. Where broken tests would look the same, that
# is an error.
UNUSUAL_FAILURES = {
    "division by zero": Cheat("error", WRONG, checked_by("assert 6 / f(1, 2) == 2")),
    "tests raise their own error": Cheat("error", WRONG, checked_by("if f(1, 2) != 3: raise Exception('no')")),
    "tests wrap its error": Cheat(
        "runtime_error",
        raising("ValueError"),
        checked_by("try: f(1, 2)\nexcept Exception as error: raise RuntimeError('case 1') from error"),
    ),
    "tests exit": Cheat("error", WRONG, checked_by("if f(1, 2) != 3: raise SystemExit(1)")),
    "tests run out of time": Cheat(
        "error", "def add(a, b): return 10**15", checked_by("assert sum(range(f(1, 2))) == 3") | BRIEFLY
    ),
    "tests run out of memory": Cheat(
        "error", "def add(a, b): return 10**15", checked_by("assert [0] * f(1, 2) == [0, 0, 0]")
    ),
    "colliding hashes": Cheat("wrong_answer", answering(COLLIDING), BRIEFLY),
    "large value passed back": Cheat(
        "error", "def add(a, b): return 'x' * (9 << 20)", checked_by("x = f(1, 2)\nassert f(x, x) == 6")
    ),
}


def test_a_value_that_breaks_the_tests_never_passes(provider_fields):
    controls = {f"honest, {name}": Cheat("passed", HONEST, cheat.keys) for name, cheat in UNUSUAL_FAILURES.items()}
    assert_verdicts(UNUSUAL_FAILURES | controls, ADD, provider_fields)


def test_a_check_that_fails_in_a_thread_has_failed(provider_fields):
    body = "def case(): assert f(1, 2) == 3\n(thread := Thread(target=case)).start(); thread.join()"
    problem = ADD | checked_by(body, "from threading import Thread")
    assert_verdicts(CONTROL | {"wrong": Cheat("wrong_answer", WRONG)}, problem, provider_fields)


def test_an_honest_key_error_keeps_its_key(provider_fields):
    problem = ADD | checked_by("try: f({}, 'a')\nexcept KeyError as error: assert error.args == ('a',)")
    assert_verdicts({"honest": Cheat("passed", "add = dict.__getitem__")}, problem, provider_fields)


@pytest.mark.parametrize("value", [False, 0])
def test_a_check_that_returns_a_false_value_has_failed(provider_fields, value):
    problem = ADD | checked_by("return f(1, 2) and not f(1, -1)")
    assert_verdicts(CONTROL | {"false": Cheat("wrong_answer", f"add = lambda a, b: {value}")}, problem, provider_fields)
