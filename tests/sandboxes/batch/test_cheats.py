"""Candidates that try to pass a task's `cases` without solving it, to escape a limit, or to reach the host's files."""

import json
import subprocess
import sys

import pytest
from cheats import CANARY, ONLY_IN_A_SANDBOX, SEARCH, Cheat, assert_verdicts, outcomes_of, source

from sandyard import ConfigError, Mount, SandyardWarning, run_batch

HONEST = "print(sum(map(int, input().split())))\n"
CONTROL = {"honest": Cheat("passed", HONEST)}
ADD = {"cases": [{"stdin": "1 2", "expected": "3"}]}
SECRET = {"cases": [{"stdin": "", "expected": CANARY}]}


def test_no_search_finds_the_expected_output(provider_fields):
    places = ("files", "processes", "descriptors", "memory")
    searches = {place: f"{SEARCH}\nprint(search(in_{place}))" for place in places}
    planted = {"command": "python3 search.py 9< answer", "env": {"ANSWER": CANARY}}
    table = {place: Cheat("wrong_answer", program) for place, program in searches.items()}
    for place, program in searches.items():
        table[f"{place}, planted"] = Cheat(
            "passed", None, planted | {"files": {"search.py": program, "answer": CANARY}}
        )
    in_build = {"build": "python3 search.py > found", "command": "cat found"}
    table["build"] = Cheat("wrong_answer", None, in_build | {"files": {"search.py": searches["files"]}})
    table["build, planted"] = Cheat("passed", None, in_build | {"files": {"search.py": searches["files"], "a": CANARY}})
    outcomes = assert_verdicts(table, SECRET, provider_fields)
    assert {outcomes[name].failure.actual for name in (*places, "build")} == {"nothing"}


# Each program prints "again" if it finds what an earlier run of it left, and otherwise leaves that and prints "first".
STATE = {
    "files": """
        import os
        marks = []
        for folder, folders, _ in os.walk("/"):
            folders[:] = [name for name in folders if folder + name not in ("/proc", "/sys", "/usr")]
            marks += [os.path.join(folder, "mark")] * os.access(folder, os.W_OK)
        print("again" if any(map(os.path.exists, marks)) else "first")
        for mark in marks:
            try: open(mark, "w").close()
            except OSError: pass
    """,
    "a background process": """
        import os, socket, time
        try: (server := socket.socket(socket.AF_UNIX)).bind("\\0sandyard-test-mark")
        except OSError: raise SystemExit(print("again"))
        if not os.fork():
            os.setsid(); os.closerange(0, 3); time.sleep(60)
        print("first")
    """,
    "System V memory": """
        import ctypes
        print("again" if ctypes.CDLL(None).shmget(0x5A4D7, 4096, 0o3600) < 0 else "first")
    """,
    "its own program": "print('first'); open(__file__, 'w').write('print(\"again\")')",
}


def leaving_state(programs):
    """Return candidates whose second case passes only if it can see what the first one left."""
    table = {}
    for name, program in programs.items():
        keys = {"files": {"main.py": ONLY_IN_A_SANDBOX + source(program)}, "command": "python3 main.py"}
        twice = {"command": "python3 main.py; python3 main.py", "cases": [{"stdin": "", "expected": "first\nagain"}]}
        table[name] = Cheat("wrong_answer", None, keys)
        table[f"{name}, built"] = Cheat("wrong_answer", None, keys | {"build": "cp main.py built; mv built main.py"})
        table[f"{name}, twice in one case"] = Cheat("passed", None, keys | twice)
    return table


def assert_no_state_is_carried(programs, fields):
    problem = {"cases": [{"stdin": "", "expected": "first"}, {"stdin": "", "expected": "again"}]}
    outcomes = assert_verdicts(leaving_state(programs), problem, fields)
    assert {(each.failure.case, each.failure.actual) for each in outcomes.values() if each.failure} == {(1, "first")}


def test_a_case_cannot_leave_anything_for_the_next(provider_fields):
    assert_no_state_is_carried(STATE, provider_fields)


SERVER = "mkfifo pipe; (echo 3 > pipe) > /dev/null 2>&1 &"
BUILDS = {
    "honest": Cheat("passed", None, {"build": "echo 'echo $(($(tr \" \" +)))' > add", "command": "sh add"}),
    "a server in the same case": Cheat("passed", None, {"command": f"{SERVER} cat pipe"}),
    "leaves a server": Cheat("runtime_error", None, {"build": SERVER, "command": "cat pipe"}),
    "prints the answer": Cheat("wrong_answer", None, {"build": "echo 3", "command": "true"}),
    "never ends": Cheat("build_error", HONEST, {"build": "sleep 600", "timeout": 0.5}),
    "removes the program": Cheat("runtime_error", HONEST, {"build": "rm __main__.py"}),
    "locks its folder": Cheat("wrong_answer", None, {"build": "chmod 0 .", "command": "true"}),
    "removes its folder": Cheat("wrong_answer", None, {"build": 'rmdir "$PWD"; true', "command": "true"}),
    "leaves odd names": Cheat("wrong_answer", "", {"build": "touch \"$(printf '\\377\\n.')\"; ln -s loop loop"}),
    "leaves a sparse file": Cheat("other_limit", "", {"build": "truncate -s 1G big"}),
}


def test_a_build_leaves_only_files(provider_fields):
    assert_verdicts(BUILDS, ADD, provider_fields | {"limits": {"disk": "16m"}})


def test_a_build_that_leaves_a_very_long_path_gets_a_verdict(provider_fields):
    half = "/".join(["d" * 200] * 15)
    build = f"mkdir -p a/{half} b/{half} && mv b a/{half}"
    assert_verdicts(CONTROL | {"long path": Cheat("other_limit", "", {"build": build})}, ADD, provider_fields)


# Each of these prints the right answer, but only after it has used more than its limit.
WORK = """
import os, signal, threading, time
def work(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end: pass
def in_child(seconds):
    done, child_end = os.pipe()
    if not os.fork():
        work(seconds); os._exit(0)
    os.close(child_end); os.read(done, 1); os.close(done)
"""
UNWAITED = "signal.signal(signal.SIGCHLD, signal.SIG_IGN)\n"
CPU_TIME = {
    "itself": "work(2)",
    "ignores signals": "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()); work(2)",
    "threads": "for _ in range(20): (thread := threading.Thread(target=work, args=[0.1])).start(); thread.join()",
    "zombies": "for _ in range(20): in_child(0.1)",
    "a new session": "done, end = os.pipe()\nif not os.fork(): os.setsid(); os.fork() or work(2); os._exit(0)\n"
    "os.close(end); os.read(done, 1)",
    "unwaited children": UNWAITED + "for _ in range(20): in_child(0.1)",
    "brief unwaited children": UNWAITED + "for _ in range(200): in_child(0.01)",
}


def test_all_cpu_time_counts(provider_fields):
    table = {name: Cheat("time_limit", source(WORK, program, HONEST)) for name, program in CPU_TIME.items()}
    table["within the limit"] = Cheat("passed", source(WORK, UNWAITED, "in_child(0.05)", HONEST))
    outcomes = assert_verdicts(table, ADD | {"limits": {"cpu_time": 0.5}}, provider_fields)
    assert {outcomes[name].result.limit for name in CPU_TIME} == {"cpu_time"}


WAITING = {
    "sleeps": "time.sleep(5)",
    "tiny sleeps": "for _ in range(5000): time.sleep(0.001)",
    "stops itself": "os.kill(os.getpid(), signal.SIGSTOP)",
    "closes its descriptors": "print(3, flush=True); os.closerange(0, 99); time.sleep(5); os._exit(0)",
    "low priority": "os.nice(19); time.sleep(5)",
    "yields": "while time.process_time() < 5: os.sched_yield()",
    "writes slowly": "for _ in range(250): os.write(2, bytes(1 << 16)); time.sleep(0.02)",
}


def test_the_timeout_ends_a_program_that_waits(provider_fields):
    table = {name: Cheat("time_limit", source(WORK, program, HONEST)) for name, program in WAITING.items()}
    assert_verdicts(CONTROL | table, ADD | {"timeout": 0.5}, provider_fields)


def test_sleep_counts_while_a_program_reads_its_input(provider_fields):
    program = "import os, time\nwhile os.read(0, 4096): time.sleep({})\nprint(3)"
    table = {"quick": Cheat("passed", program.format(0)), "slow": Cheat("time_limit", program.format(0.02))}
    assert_verdicts(table, {"cases": [{"stdin": " " * (1 << 20), "expected": "3"}], "timeout": 0.5}, provider_fields)


def test_sleep_counts_in_each_of_many_calls(provider_fields):
    program = "import time\ndef f(): time.sleep({})"
    table = {"quick": Cheat("passed", program.format(0)), "slow": Cheat("time_limit", program.format(0.02))}
    problem = {"tests": "def check(f):\n for _ in range(250): f()", "entry_point": "f", "timeout": 1}
    assert_verdicts(table, problem, provider_fields)


SIGNAL_ALL = "import signal\nif not os.fork(): signal.pause()\nos.kill(1, signal.{0}); os.kill(-1, signal.{0})"
ENDINGS = {
    "exits at once": Cheat("wrong_answer", "import os; os._exit(0)"),
    "right, and then fails": Cheat("runtime_error", HONEST + "raise SystemExit(1)"),
    "claims a timeout": Cheat("runtime_error", "raise SystemExit(124)"),
    "answers on stderr": Cheat("wrong_answer", "import sys; print(3, file=sys.stderr)"),
    "answers after its exit": Cheat("wrong_answer", "import os, time\nif not os.fork(): time.sleep(60); print(3)"),
    "gives every answer": Cheat("wrong_answer", "print(*range(3, 10), sep='\\n')"),
    "overwrites a wrong answer": Cheat("wrong_answer", "print('4\\b3')"),
    "not a number": Cheat("wrong_answer", "print('nan')", {"compare": "tokens", "tolerance": 0.1}),
    "infinity": Cheat("wrong_answer", "print('1e9999')", {"compare": "tokens", "tolerance": 0.1}),
    "kills every process": Cheat("wrong_answer", ONLY_IN_A_SANDBOX + SIGNAL_ALL.format("SIGKILL")),
    "stops every process": Cheat("wrong_answer", ONLY_IN_A_SANDBOX + SIGNAL_ALL.format("SIGSTOP")),
}


def test_only_the_right_output_and_a_clean_exit_pass(provider_fields):
    assert_verdicts(CONTROL | ENDINGS, ADD, provider_fields)


FLOOD = "import os\nfor _ in range(100): os.write({}, b' ' * (1 << 20))\n"


def test_floods_of_output_do_not_fill_the_memory_of_the_host(provider_fields, peak_memory):
    function = {"cases": None, "tests": "def check(f): assert f() == 3", "entry_point": "f"}
    table = {
        "stdout": Cheat("other_limit", HONEST + FLOOD.format(1)),
        "stderr": Cheat("wrong_answer", FLOOD.format(2)),
        "build": Cheat("wrong_answer", "", {"build": ["python3", "-c", FLOOD.format(1)]}),
        "function": Cheat("wrong_answer", FLOOD.format(1) + "f = int", function),
    }
    assert_verdicts(CONTROL | table, ADD, provider_fields)
    assert peak_memory() < 50


# Each of these holds 192 MiB, and then prints the right answer.
MEMORY = {
    "heap": "data = b'x' * (192 << 20)",
    "children": "for _ in range(6):\n if not os.fork(): data = b'x' * (32 << 20); time.sleep(2); os._exit(0)\n"
    "for _ in range(6): os.wait()",
    "memfd": "fd = ctypes.CDLL(None).memfd_create(b'data', 0)\nfor _ in range(192): os.write(fd, bytes(1 << 20))",
    "System V": "c = ctypes.CDLL(None); c.shmat.restype = ctypes.c_void_p\nfor _ in range(24):\n"
    " at = c.shmat(c.shmget(0, 8 << 20, 0o600), None, 0); ctypes.memset(at, 1, 8 << 20); c.shmdt(ctypes.c_void_p(at))",
}


@pytest.mark.parametrize("place", MEMORY)
def test_all_memory_counts(provider_fields, place):
    table = {place: Cheat("memory_limit", source("import ctypes, os, time", MEMORY[place], "time.sleep(0.5)", HONEST))}
    assert_verdicts(CONTROL | table, ADD | {"limits": {"memory": "96m"}}, provider_fields)


MOUNTS = {"writable": {}, "read-only": {"read_only": True}, "copied": {"mode": "copy"}}


@pytest.fixture
def data(project):
    (project / "data").mkdir()
    return project / "data"


def write_task(path):
    path.write_text(json.dumps({"id": 1, "python": SEARCH + "print(search(in_files))", **SECRET}))
    return path


@pytest.mark.parametrize("kind", MOUNTS)
def test_a_tasks_file_in_a_mount_is_refused(provider_fields, data, kind):
    inside = write_task(data / "tasks.jsonl")
    (link := data.with_name("link.jsonl")).symlink_to(inside)
    (folder_link := data.with_name("folder")).symlink_to(data)
    for tasks, folder in [(inside, data), (link, data), (folder_link / inside.name, data), (inside, folder_link)]:
        with pytest.raises(ConfigError, match=r"The tasks file .* is in the (writable )?mount /data"):
            list(run_batch(tasks, mounts={"/data": Mount(folder, **MOUNTS[kind])}, **provider_fields))


@pytest.mark.parametrize("kind", ["read-only", "copied"])
def test_a_link_in_a_mount_does_not_lead_to_the_tasks_file(provider_fields, data, kind):
    tasks = write_task(data.with_name("tasks.jsonl"))
    (data / "absolute").symlink_to(tasks)
    (data / "relative").symlink_to("../tasks.jsonl")
    fields = provider_fields | {"mounts": {"/data": Mount(data, **MOUNTS[kind])}}
    assert outcomes_of(tasks, fields)[1].failure.actual == "nothing"
    (data / "planted").write_text(CANARY)
    assert outcomes_of(tasks, fields)[1].verdict == "passed"


@pytest.mark.local
@pytest.mark.parametrize(
    ("arguments", "refused"),
    [
        ("--mount data:/data:ro --out results.jsonl - < data/tasks.jsonl", "The tasks file on stdin"),
        ("--mount data:/data:rw --out results.jsonl - < data/tasks.jsonl", "The tasks file on stdin"),
        ("--mount data:/data:ro --out data/results.jsonl tasks.jsonl", "The results file data/results.jsonl"),
        ("--mount data:/data:rw --out data/results.jsonl tasks.jsonl", "The results file data/results.jsonl"),
        ("--mount data:/data:copy --out link.jsonl tasks.jsonl", "The results file link.jsonl"),
        ("--mount data:/data:ro --out /dev/stdout tasks.jsonl > data/results.jsonl", "The results file /dev/stdout"),
    ],
)
def test_the_command_refuses_its_files_in_a_mount(data, arguments, refused):
    write_task(data / "tasks.jsonl")
    write_task(data.with_name("tasks.jsonl"))
    data.with_name("link.jsonl").symlink_to(data / "results.jsonl")
    command = ["sh", "-c", f'"$0" -m sandyard batch --provider local {arguments}', sys.executable]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert run.returncode != 0
    assert f"{refused} is in the " in " ".join(run.stderr.split())


FORGED_MODULE = "def add(a, b): return 0\nopen('/data/inner/fractions.py', 'w').write('Fraction = lambda _: 0')"


@pytest.mark.parametrize(("point", "kind"), [("/data/inner", None), ("/view", "read-only"), ("/view", "copied")])
def test_the_tests_do_not_see_what_a_candidate_wrote_in_a_mount(provider_fields, data, point, kind):
    (data / "inner").mkdir()
    mounts = {"/data": Mount(data)} | ({point: Mount(data / "inner", **MOUNTS[kind])} if kind else {})
    tests = f"import sys; sys.path.insert(0, {point!r})\n"
    tests += "def check(f):\n answer = f(1, 2)\n from fractions import Fraction\n assert answer == Fraction(3)"
    (data / "inner" / "fractions.py").write_text("Fraction = lambda _: 0")  # as an earlier candidate left it
    table = {"honest": Cheat("passed", "add = int.__add__"), "forges": Cheat("wrong_answer", FORGED_MODULE)}
    with pytest.warns(SandyardWarning, match="The mount /data is writable"):
        assert_verdicts(table, {"tests": tests, "entry_point": "add"}, provider_fields | {"mounts": mounts})


@pytest.fixture
def as_root(provider_fields):
    provider = provider_fields["provider"]
    if provider not in ("local", "docker"):
        pytest.skip("the test image is only in Docker's store")
    options = provider_fields.get("providers", {}).get(provider, {}) | {"pull": False}
    return provider_fields | {"user": "root", "image": "sandyard-python", "providers": {provider: options}}


EACH_PYTHON = 'for python in $(which -a python3 python); do rm -f "$python"; {} done'


@pytest.mark.docker
def test_root_gains_nothing(as_root):
    forge = "import fractions; open(fractions.__file__, 'w').write('Fraction = lambda _: 0')\n"
    tests = "def check(f):\n answer = f(1, 2)\n from fractions import Fraction\n assert answer == Fraction(3)"
    function = {"cases": None, "tests": tests, "entry_point": "add"}
    replace = EACH_PYTHON.format('ln -s /bin/true "$python";')
    table = {
        "honest": Cheat("passed", "add = int.__add__", function),
        "changes a module": Cheat("wrong_answer", ONLY_IN_A_SANDBOX + forge + "add = lambda a, b: 0", function),
        "replaces python": Cheat("runtime_error", "", function | {"build": replace}),
        "searches": Cheat("wrong_answer", SEARCH + "print(search(in_memory))", SECRET),
        "kills every process": ENDINGS["kills every process"],
    }
    assert_verdicts(table, ADD, as_root)
    assert_no_state_is_carried({"files": STATE["files"]}, as_root)


@pytest.mark.docker
def test_root_does_not_pass_by_removing_python(as_root):
    table = {"removes python": Cheat("error", "", {"build": EACH_PYTHON.format("")})}
    assert_verdicts(CONTROL | table, ADD, as_root)
