"""`sandyard run`, as a shell would call it."""

import json
import random
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from sandyard import __version__

each_provider = pytest.mark.usefixtures("on_each_provider")
local = pytest.mark.local


@each_provider
def test_streams_and_exit_code_pass_through_exactly(sandyard):
    data = random.Random(0).randbytes(3_000_000) + b"\x1b]0;title\x07"
    run = sandyard("run", "-c", "cat; printf oops >&2; exit 3", input=data)
    assert (run.returncode, run.stderr) == (3, b"oops")
    assert run.stdout == data


@each_provider
def test_input_and_output_are_live_and_the_end_of_input_is_not_awaited(sandyard):
    Path("echo.py").write_text("print(input().upper())\ninput()")
    process = sandyard.start("run", "--timeout", "30", "echo.py", bufsize=0)
    process.stdin.write(b"one\n")
    assert process.stdout.readline() == b"ONE\n"
    process.stdin.write(b"two\n")
    assert process.wait(60) == 0


@local
def test_a_file_can_be_standard_input(sandyard):
    Path("input.txt").write_text("b\na\n")
    with open("input.txt") as file:
        assert sandyard.start("run", "-c", "sort", stdin=file).stdout.read() == b"a\nb\n"


@each_provider
def test_arguments_after_the_file_reach_the_script_untouched(sandyard):
    Path("it's a job.py").write_text("import os, sys; print([os.fsencode(word) for word in sys.argv[1:]])")
    words = [b"--timeout", b"--help", b"-c", b"--", b"", b"a b", b"$HOME *", "你好".encode(), b"\xff"]
    assert sandyard("run", "it's a job.py", *words).stdout.decode() == f"{words}\n"


@local
@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("windows.sh", "\ufeffif [[ -n x ]]; then\r\n  echo ok\r\nfi\r\n"),
        ("windows", "\ufeff#!/usr/bin/env python\r\nprint('ok')\r\n"),
        ("shebang-wins.sh", "#!/opt/elsewhere/bin/python -O\nassert False\nprint('ok')\n"),
    ],
)
def test_the_interpreter_is_found(sandyard, name, source):
    Path(name).write_bytes(source.encode())
    run = sandyard("run", name)
    assert (run.returncode, run.stdout) == (0, b"ok\n")


@local
def test_a_compiled_program_is_copied_unchanged(sandyard):
    assert sandyard("run", shutil.which("printf"), "ok").stdout == b"ok"


@each_provider
def test_mounts_and_the_copy_leaves_the_original_alone(sandyard):
    script = Path("project/job.sh")
    source = b"cat /inputs/a.txt > /data/b.txt\r\ntouch /inputs/c.txt\r\n"
    for folder in ("project", "raw:1"):
        Path(folder).mkdir()
    script.write_bytes(source)
    Path("raw:1/a.txt").write_text("hello")
    run = sandyard("run", "--data", "out", "--mount", "raw:1:/inputs:ro", "--mount", "project:/workspace", str(script))
    assert b"Read-only file system" in run.stderr
    assert Path("out/b.txt").read_text() == "hello"
    assert script.read_bytes() == source


@local
def test_a_timeout_is_explained_on_a_line_of_its_own(sandyard):
    for timeout in ("0.5", "2.5", "12.5"):  # On a crowded machine the shell may not start in time.
        run = sandyard("run", "--timeout", timeout, "-c", "printf started >&2; sleep 30")
        if b"started" in run.stderr:
            break
    assert (run.returncode, run.stdout) == (124, b"")
    assert run.stderr.startswith(b"started\nsandyard: ")
    assert timeout.encode() in run.stderr


@each_provider
def test_json_names_the_limit_and_flags_beat_the_config_file(sandyard):
    Path("other.toml").write_text('[limits]\nmemory = "2g"\n[env]\nWORD = "hi"')
    hog = "echo $WORD; python -c \"b'x' * (256 << 20)\""
    run = sandyard("run", "--config", "other.toml", "--memory", "64m", "--json", "-c", hog)
    result = json.loads(run.stdout)
    assert (result["version"], result["limit"], result["stdout"]) == (1, "memory", "hi\n")
    assert run.returncode == result["exit_code"] == 137
    assert b"64" in run.stderr


@each_provider
def test_a_closed_pipe_ends_the_run_quietly(sandyard):
    process = sandyard.start("run", "-c", "yes")
    assert process.stdout.readline() == b"y\n"
    process.stdout.close()
    assert process.wait(60) == 141
    assert process.stderr.read() == b""


@each_provider
def test_ctrl_c_leaves_nothing(sandyard, is_running, wait_until):
    name = uuid.uuid4().hex
    process = sandyard.start("run", "-c", f"exec -a {name} sleep 100")
    wait_until(lambda: is_running(name))
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    assert process.stderr.read() == b""
    assert not is_running(name)


@local
def test_a_terminal_gets_colours_only_and_keeps_its_input(sandyard):
    command = r"cat; printf '\e[31mred\e'; sleep 0.2; printf ']0;title\a!'; printf '\e]52;c;aGk=\a' >&2"
    shown, unread = sandyard.on_terminal("run", "-c", command, typed=b"typed\n")
    assert shown == b"typed\r\n\x1b[31mred!\x1b[0m"
    assert unread == b"typed\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either a FILE or -c"),
        (["-c", "echo", "hello"], "either a FILE or -c"),
        (["--no-such-flag"], "--no-such-flag"),
        (["[bold]\x1b]0;title\x07missing.py"], "[bold]missing.py: No such file"),
        (["notes.txt"], "Cannot tell how to run notes.txt"),
        (["--mount", "raw", "-c", "true"], "./raw:/inputs"),
        (["--data", "a", "--mount", "b:/data", "-c", "true"], "Two folders"),
        (["--memory", "lots", "-c", "true"], "sandyard: --memory: 'lots' is not a size"),
        (["--memory", "512", "-c", "true"], "sandyard: --memory: 512 bytes is too little"),
        (["--timeout", "0", "-c", "true"], "sandyard: --timeout: '0' is not a duration"),
        (["--provider", "dokcer", "-c", "true"], "docker"),
        (["--config", "missing.toml", "-c", "true"], "missing.toml"),
    ],
)
def test_sandyards_own_failures_exit_125(sandyard, arguments, message):
    Path("notes.txt").write_text("hello")
    run = sandyard("run", *arguments)
    assert (run.returncode, run.stdout) == (125, b"")
    assert message in run.stderr.decode()


@local
def test_run_loads_no_slow_library():
    command = [sys.executable, "-X", "importtime", "-m", "sandyard", "run", "--provider", "local", "-c", "true"]
    log = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"langchain_core", "deepagents", "docker", "rich", "sandyard.sandboxes.batch"}


def test_version(sandyard):
    assert sandyard("--version").stdout.decode() == f"sandyard {__version__}\n"
