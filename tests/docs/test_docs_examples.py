"""Runs each Python and shell block of the manual by itself, and compares the results with those that it shows."""

import dataclasses
import inspect
import re
import subprocess

import manual
import pytest
from servers.sandyard_server import Server
from stand_ins.model import call, last_result

pytestmark = [pytest.mark.local, pytest.mark.usefixtures("reader")]

# Every other command is run. test_docs_references.py checks the targets, extras and files that these name.
NOT_RUN = {
    "make ": "it would install packages, and run these tests again",
    "pip install ": "it would change the environment that the tests run in",
    "sandyard run --copy . --with ": "it needs a package index",
    "sudo apt install ": "it would change this machine",
    "sandyard run --image ": "it needs a public registry, or the reader's own image",
    "sandyard run --system-package ": "it needs a public registry; test_builds.py does the same on loopback",
    "sandyard run --dockerfile ": "it needs a public registry; test_builds.py does the same on loopback",
    "sandyard build --dockerfile ": "it needs a public registry",
    "sandyard serve": "it runs until it is stopped; the other examples of its guide use such a server",
    "llama-server ": "it needs a model; `make test-model` starts such a server",
    "sandyard agent --base-url http://127.0.0.1:8080/": "it needs that server; `make test-model` uses the same flag",
    "kubectl apply ": "it needs a cluster; the tests on Kubernetes apply the same file",
}
# Ids and times, which differ from run to run, and the padding of their columns.
VARYING = re.compile(r"\b[0-9a-f]{16}\b|(?<=AGE) +|(?<=MEMORY) +|\d+\.\ds +[\d.]+ MiB +|\b(\d+[dhms])+\b *")
# `sandyard ls` also finds the sandboxes of other tests, and has no name for them.
STRANGERS = re.compile(r"(?m)^- +\w+ .*\n")


@pytest.fixture(autouse=True)
def replies_to_the_guides_prompts(folder, scripted):
    def first_line(request):
        return last_result(request).partition("\n")[0] or "Done."

    for words, command in {
        "Count the sales": "touch /data/new || tail -n +2 /data/sales.csv | wc -l > /results/count.txt",
        "Keep a list": "tail -n +2 /data/sales.csv | cut -d, -f2 | sort -u > /workspace/regions.txt",
        "Which region": "python /dev/stdin --top 1 <<'END' | cut -d' ' -f1\n" + (folder / "job.py").read_text() + "END",
    }.items():
        scripted.script(call("execute", command=command), first_line, when=words)
    scripted.script(call("execute", command="wc -l < regions.txt"), first_line, when="Keep a list")


@pytest.fixture
def teams_server(tmp_path, monkeypatch):
    (tmp_path / "server").mkdir()
    with Server(tmp_path / "server") as server:
        for name, value in server.variables.items():
            monkeypatch.setenv(name, value)
        yield


def run_python(block):
    """Each `print` has a comment that shows what it prints."""
    lines = enumerate(block.text.splitlines(), block.first_line)
    shown = {number: line.partition("  # ")[2] for number, line in lines if line.lstrip().startswith("print(")}
    assert shown, "A failed command raises nothing, so an example must print a result"
    printed = {}

    def record(*values):
        printed[inspect.currentframe().f_back.f_lineno] = " ".join(map(str, values)).strip()

    code = compile("\n" * (block.first_line - 1) + block.text, block.page, "exec")
    exec(code, {"__name__": "__main__", "print": record})
    assert printed == shown


def run_shell(block):
    for command, shown in manual.commands(block):
        if command.startswith(tuple(NOT_RUN)):
            continue
        assert "--allow" not in command, "Only in this process do allowed hosts lead to a stand-in"
        ran = subprocess.run(
            ["bash", "-o", "pipefail", "-c", command],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert ran.returncode == 0, f"{command}\n{ran.stdout}{ran.stderr}"
        if shown is not None:
            assert VARYING.sub("_", STRANGERS.sub("", ran.stdout)) == VARYING.sub("_", shown), command


def run(block):
    (run_python if block.language == "python" else run_shell)(block)


def has_something_to_run(block):
    if block.page.stem == "other-frameworks":
        return False  # tests/adapters/ runs these, in the environment that has their frameworks.
    if block.language == "python":
        return not block.file_name
    if block in manual.web_blocks() + manual.failing_blocks():
        return False  # test_docs_web_application.py and test_docs_troubleshooting.py run these.
    return not all(command.startswith(tuple(NOT_RUN)) for command, _ in manual.commands(block))


@pytest.mark.parametrize("block", list(filter(has_something_to_run, manual.blocks("python", "sh", "console"))), ids=str)
def test_example_gives_what_it_shows(block, request, tmp_path):
    if "pandas" in block.text or block.page.stem == "analysing-data":
        request.getfixturevalue("data_packages")
        # These examples share one cache, because each build takes seconds.
        (shared := tmp_path.with_name("docs-cache")).mkdir(exist_ok=True)
        (tmp_path / "state").mkdir(0o700, exist_ok=True)
        (tmp_path / "state/cache").symlink_to(shared)
    if block.page.stem == "running-a-server":
        request.getfixturevalue("teams_server")
    run(block)


def test_each_excuse_is_needed_and_each_saved_file_is_run():
    commands = [command for block in manual.blocks("sh", "console") for command, _ in manual.commands(block)]
    assert [start for start in NOT_RUN if not any(command.startswith(start) for command in commands)] == []
    for block in manual.blocks("python"):
        if name := block.file_name:
            assert any(name in command or f"uvicorn {name.removesuffix('.py')}:" in command for command in commands)


@pytest.mark.parametrize(
    ("language", "text", "error"),
    [
        ("python", "print(1 + 1)  # 3\n", AssertionError),
        ("python", "print(1 + 1)\n", AssertionError),
        ("python", "if False:\n    print(2)  # 2\n", AssertionError),
        ("python", "import sandyard\n", AssertionError),
        ("python", "import sandyard\nprint(sandyard.Sandbox.begin)  # x\n", AttributeError),
        ("sh", "sandyard run --memry 1g -c true | cat\n", AssertionError),
        ("console", "$ echo one\ntwo\n", AssertionError),
    ],
)
def test_broken_example_fails(language, text, error):
    with pytest.raises(error):
        run(dataclasses.replace(manual.blocks()[0], language=language, text=text))
