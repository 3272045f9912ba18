"""Sandyard without the modules and attributes that macOS and Windows lack. Neither system is really run."""

import subprocess
import sys
from pathlib import Path

import pytest

DISGUISE = Path(__file__).with_name("disguise.py")

IMPORT_EVERYTHING = """
import sandyard.agent, sandyard.backends, sandyard.testing
from sandyard.sandboxes.providers.registry import load_provider
from sandyard.sandboxes.settings.provider_names import provider_names

for package in (sandyard, sandyard.agent, sandyard.backends, sandyard.testing):
    exec(f"from {package.__name__} import *")
for name in provider_names():
    load_provider(name, sandyard.Config())
"""
ASK_FOR_EVERY_HELP = """
import sys
from typer.main import get_command
from sandyard import cli
from sandyard.cli.subcommands import app

sys.argv[1:] = ["--help"]
try:
    cli.main()
finally:
    for name, command in get_command(app).commands.items():
        command.main(["--help"], prog_name=name, standalone_mode=False)
"""


@pytest.fixture(params=["darwin", "win32"])
def system(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return request.param


@pytest.fixture
def docker_address(monkeypatch):
    """On Windows the default is a named pipe."""
    context = ["docker", "context", "inspect", "--format", "{{.Endpoints.docker.Host}}"]
    monkeypatch.setenv("DOCKER_HOST", subprocess.check_output(context, text=True).strip())
    monkeypatch.setenv("SANDYARD_IMAGE", "sandyard-python")


def python(system, code, stdin=""):
    command = [sys.executable, DISGUISE, system, code]
    ended = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)
    assert "Traceback" not in ended.stderr, ended.stderr
    return ended


def sandyard(system, *arguments, stdin=""):
    return python(system, f"sys.argv[1:] = {arguments!r}; from sandyard.cli import main; main()", stdin)


def test_the_disguise_hides_names_from_our_modules_alone():
    code = "import os; os.O_PATH; exec('import os; print(hasattr(os, \"O_PATH\"))', {'__name__': 'sandyard'})"
    assert python("darwin", code).stdout == "False\n"


def test_everything_public_imports_and_every_command_has_help(system):
    ended = python(system, IMPORT_EVERYTHING + ASK_FOR_EVERY_HELP)
    assert ended.returncode == 0
    assert {"run", "batch", "shell", "chat"} <= {usage.split()[0] for usage in ended.stdout.split("Usage: ")[1:]}


def test_doctor_says_that_local_needs_linux(system, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    ended = sandyard(system, "doctor")
    assert ended.returncode == 1
    assert "local is not ready\n  The local provider needs Linux" in ended.stdout


@pytest.mark.docker
@pytest.mark.usefixtures("docker_address")
def test_a_script_runs_on_docker(system):
    Path("job.py").write_text("print(input().upper())")
    ended = sandyard(system, "run", "job.py", stdin="hello\n")
    assert (ended.returncode, ended.stdout) == (0, "HELLO\n")


@pytest.mark.parametrize("arguments", [["shell", "box"], ["mcp"], ["acp"]])
def test_windows_refuses_what_needs_unix(arguments):
    assert "On Windows, use WSL" in sandyard("win32", *arguments).stderr


@pytest.mark.docker
@pytest.mark.usefixtures("docker_address")
@pytest.mark.parametrize(("system", "said"), [("darwin", "from the host"), ("win32", "use WSL")], indirect=["system"])
def test_a_synced_mount_works_on_macos_and_is_refused_on_windows(system, said, monkeypatch):
    monkeypatch.setenv("SANDYARD_PROVIDERS__DOCKER__SYNC", "true")
    Path("data").mkdir()
    Path("data/note").write_text("from the host")
    ended = sandyard(system, "run", "--data", "data", "-c", "cat /data/note")
    assert said in ended.stdout + ended.stderr
