"""Python tasks and sessions that run in a fork of the template's interpreter."""

import pytest
from forks import FORKING, NOT_FORKING, forked
from servers.package_index import make_wheel

from sandyard import Sandbox, run_batch

pytestmark = pytest.mark.local

# A new interpreter gets the variables of its command, and a fork still shows those of the template.
IS_WARM = "b'/proc/none' in open('/proc/self/environ', 'rb').read()"

PROGRAMS = [
    "import sys; print(__name__, __file__, sys.argv, sys.path, sys.flags, sys.executable, sorted(sys.modules))",
    "import os, site, sys; print(sorted(os.environ.items()), os.getcwd(), site.USER_SITE, len(sys.meta_path), input())",
    "import sys; print([(s.name, s.mode, s.encoding, s.errors, s.write_through) for s in (sys.stdout, sys.stderr)])",
    "import os; print(os.listdir('/proc/self/fd'), os.getsid(0) == os.getpid(), os.umask(0), os.getppid())",
    "import re; print(re.findall('(?m)^(?:Cap|Sig[BC]|NoNew|Seccomp:|Threads).*', open('/proc/self/status').read()))",
    "print(open('/proc/self/oom_score_adj').read())",
    "import signal; print([signal.getsignal(number) for number in range(1, 32)])",
    "print([line for line in open('/proc/self/limits') if 'locks' not in line])",
    "def f(): raise KeyError(1)\ntry: f()\nexcept KeyError as error: raise ValueError from error",
    "def f(:",
    "raise SystemExit('why')",
    "import sys; sys.exit(7)",
    "raise KeyboardInterrupt",
    "import os; os.abort()",
    "import sys; sys.excepthook = lambda *_: print('hook'); 1 / 0",
    "import atexit, threading; atexit.register(print, 'last'); threading.Timer(0.1, print, ['thread']).start()",
    "class Last:\n    def __del__(self): print('freed')\nlast = Last(); last.cycle = last",
    "unflushed = open(1, 'w', closefd=False); unflushed.write('flushed at exit')",
    "import sys; sys.stdout = open(1, 'w', closefd=False); print('buffered')",
    "import ctypes; ctypes.CDLL(None).printf(b'from C')",
    "import multiprocessing as m\nif __name__ == '__main__': print(m.get_context('spawn').Pool(1).map(abs, [-1]))",
    "import pickle\nclass Own: pass\nprint(type(pickle.loads(pickle.dumps(Own()))))",
    "# coding: latin-1\nprint(len('é'))",
]


def results(config, programs, **fields):
    tasks = [{"id": id, "python": source, "stdin": "in"} for id, source in enumerate(["", *programs])]
    return [each.result for each in sorted(run_batch(tasks, config, **fields), key=lambda each: each.id)][1:]


def test_a_forked_interpreter_behaves_as_a_new_one():
    programs = [f"print({IS_WARM})", *PROGRAMS]
    (new, *expected), (warm, *actual) = results(NOT_FORKING, programs), results(FORKING, programs)
    assert (new.stdout, warm.stdout) == ("False\n", "True\n")
    for source, one, other in zip(PROGRAMS, expected, actual, strict=True):
        assert (other.exit_code, other.stdout, other.stderr) == (one.exit_code, one.stdout, one.stderr), source


def test_a_forked_interpreter_is_confined_and_limited_like_any_command():
    attempts = """
import ctypes, os, resource
libc = ctypes.CDLL(None)
print(libc.unshare(0x10000000), libc.setrlimit(10, (ctypes.c_long * 2)(1, 1)), libc.ptrace(16, 1, 0, 0), flush=True)
print(libc.prlimit(0, 10, (ctypes.c_long * 2)(1, 1), None), libc.sched_setaffinity(5, 8, b"\\1" + bytes(7)))
"""
    confined, spins, grows = results(
        FORKING, [attempts, "while True: pass", "b'x' * 2**28"], limits={"cpu_time": 1, "memory": "100m"}
    )
    assert (confined.stdout.split(), spins.limit, grows.limit) == (["-1"] * 5, "cpu_time", "memory")


def test_a_forked_interpreter_never_held_the_guests_settings():
    search = """
import os, re
own = os.open("/proc/self/mem", os.O_RDONLY)
def holds(pattern):
    spans = [(int(a, 16), int(b, 16)) for a, b in re.findall(r"(?m)^(\\w+)-(\\w+) rw", open("/proc/self/maps").read())]
    return any(re.search(pattern, os.pread(own, end - start, start)) for start, end in spans)
holds(b"sandyard.sandboxes.[g]uest"), holds(b"hosts: files [d]ns")
"""
    with forked(preload=["decimal"]) as box:
        assert "hosts: files dns" in box.read_text("/etc/nsswitch.conf")  # The guest got this text in its settings.
        assert box.python(search).value == "(True, False)"


@pytest.mark.parametrize(
    "fields",
    [
        {"env": {"PYTHONHASHSEED": "1"}},
        {"env": {"LC_ALL": "C"}},
        {"setup": ["mkdir -p $(python -m site --user-site)"]},
        {"setup": ["ln -s $(which python3) ~/.local/bin/python3"]},
    ],
    ids=str,
)
def test_a_new_interpreter_starts_if_a_fork_would_differ_from_it(fields):
    assert [each.stdout for each in results(FORKING, [f"print({IS_WARM})"] * 2, **fields)] == ["False\n"] * 2


def test_only_the_first_session_is_forked_and_a_waiting_interpreter_is_not_a_command():
    with forked(preload=["decimal"]) as box:
        assert box.usage().processes == 0
        assert [box.python(IS_WARM, session=name).value for name in "ab"] == ["True", "False"]
    with forked(preload=["decimal"]) as box:
        box.run("pkill -9 -nx python3; until [ $(pgrep -cx python3) = 1 ]; do sleep 0.01; done")
        assert box.python(f"{IS_WARM}, 'decimal' in __import__('sys').modules").value == "(False, True)"


def test_a_preloaded_module_that_the_guest_also_uses_is_whole():
    with forked(preload=["ctypes.util"]) as box:
        assert box.python(f"import ctypes.util; {IS_WARM}, ctypes.util.__name__").value == "(True, 'ctypes.util')"


def test_nothing_is_preloaded_in_the_template_if_a_variable_leads_to_a_mount(tmp_path):
    with forked(preload=["decimal"], mounts={"/data": tmp_path}, env={"XDG_CACHE_HOME": "/data/cache"}) as box:
        assert box.python(IS_WARM).value == "False"


def with_module(folder, source):
    make_wheel(folder, "example", files={"example.py": source})
    return {"packages": ["example"], "build": {"find_links": [str(folder)]}, "preload": ["example"]}


def test_preloaded_modules_are_imported_once_but_each_fork_has_its_own_state(tmp_path):
    source = """
import os, random
seen, token, mode = [], os.urandom(8).hex(), os.environ["MODE"]
os.environ["SET_BY_MODULE"] = "1"
print("noise", file=open(os.path.expanduser("~/cache"), "w"))
print("noise")
"""
    program = """
import example, os, random
example.seen.append(1)
print(example.token, random.random(), example.seen, example.mode, os.environ["SET_BY_MODULE"])
print(os.listdir(os.environ["HOME"]).count("cache"))
"""
    one, other = (
        each.stdout.split()
        for each in results(FORKING, [program] * 2, env={"MODE": "m"}, **with_module(tmp_path, source))
    )
    assert (one[0] == other[0], one[1] == other[1]) == (True, False)
    assert one[2:] == other[2:] == ["[1]", "m", "1", "1"]


@pytest.mark.parametrize(
    "source",
    [
        "import os; pipe = os.pipe()",
        "import mmap; shared = mmap.mmap(-1, 1)",
        "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()",
    ],
)
def test_a_module_whose_state_forks_would_share_is_imported_in_each_sandbox(tmp_path, source):
    with forked(**with_module(tmp_path, source)) as box:
        assert box.python(f"{IS_WARM}, 'example' in __import__('sys').modules").value == "(False, True)"


def test_the_template_runs_no_code_from_packages_without_preload_or_from_a_mounted_home(tmp_path):
    mark = "import os; open(f'/data/{os.getpid()}', 'w')\n"
    make_wheel(tmp_path, "example", files={"example.pth": mark})
    with Sandbox.start(FORKING, mounts={"/home": tmp_path / "home"}) as box:
        box.run("folder=$(python -m site --user-site); mkdir -p $folder; cat > $folder/usercustomize.py", stdin=mark)
    fields = {"packages": ["example"], "build": {"find_links": [str(tmp_path)]}}
    with forked(mounts={"/data": tmp_path / "data", "/home": tmp_path / "home"}, **fields) as box:
        assert box.listdir("/data") == []
        box.run("python -c pass")
        assert len(box.listdir("/data")) == 1


@pytest.mark.usefixtures("data_packages")
def test_pandas_is_preloaded_and_numpy_is_seeded_in_each_fork():
    program = f"""
import numpy, pandas
ones = pandas.DataFrame(numpy.ones((200, 200)))
print({IS_WARM}, numpy.random.randint(2**62), (ones @ ones).iloc[0, 0])
"""
    one, other = (
        each.stdout.split() for each in results(FORKING, [program] * 2, packages=["pandas"], preload=["pandas"])
    )
    assert (one[0], other[0], one[1] == other[1], one[2]) == ("True", "True", False, "200.0")
