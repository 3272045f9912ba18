"""The examples that point smolagents and the OpenAI Agents SDK at `sandyard serve`, run as a reader would run them."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from servers import package_index
from servers.sandyard_server import Server

ROOT = Path(__file__).resolve().parents[2]

pytestmark = pytest.mark.local


@pytest.fixture
def run_example(tmp_path):
    """Call it to run an example. Traffic for any host but the server's goes to a proxy, where it fails the test."""
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        # The real variables are left out, so that no key or setting of the developer's applies.
        environment = {"HOME": str(tmp_path), "HTTP_PROXY": address, "HTTPS_PROXY": address, "NO_PROXY": "127.0.0.1"}
        proxy.setblocking(False)

        def run(name, variables):
            command = [sys.executable, ROOT / "examples" / name]
            done = subprocess.run(command, env=environment | variables, capture_output=True, text=True, timeout=300)
            with pytest.raises(BlockingIOError):
                proxy.accept()
            return done

        yield run


@pytest.fixture
def numpy_and_pillow(tmp_path, monkeypatch):
    """Serve both from loopback. The wheels come from the project's environment, whose Python is the host's version."""
    python, version = ROOT / ".venv/bin/python", "import sys; print(sys.version_info[:2])"
    host = subprocess.check_output(["python3", "-c", version], env={"PATH": os.defpath})
    if subprocess.check_output([python, "-c", version]) != host:
        pytest.skip("the installed numpy is not for the sandbox's Python")
    with package_index.PackageIndex(tmp_path / "index") as index:
        repack = "import sys, package_index; package_index.repack_with_dependencies(*sys.argv[1:])"
        subprocess.run([python, "-c", repack, index.folder, "numpy", "pillow"], cwd=ROOT / "tests/servers", check=True)
        package_index.use_only(index.url, tmp_path / "uv-cache", monkeypatch)
        yield ["numpy", "pillow"]


def assert_one_sandbox_came_and_went(server):
    with server.client(server.admin_key) as operator, server.client() as client:
        assert re.search(r"^sandyard_sandbox_starts_total{.*e2b.*} 1(\.0)?$", operator.get("/metrics").text, re.M)
        assert client.get("/v2/sandboxes").json() == []


def test_smolagents_keeps_variables_between_steps_with_no_network(run_example, numpy_and_pillow, tmp_path):
    with Server(tmp_path, server={"templates": {"code-interpreter-v1": {"packages": numpy_and_pillow}}}) as server:
        done = run_example("smolagents_on_server.py", server.variables)

        assert done.stdout.endswith("The agent's answer: {'count': 25, 'largest': 97}\n"), done.stdout + done.stderr
        assert "Requirement already satisfied: pillow" in done.stdout
        assert "[83, 89, 97]" in done.stdout
        assert_one_sandbox_came_and_went(server)


def test_the_openai_sdk_writes_a_program_and_runs_it(run_example, provider_fields, tmp_path):
    # Root needs an image. With it, the user cannot write in `/`, where the SDK puts its workspace.
    allow_root = "image" in provider_fields
    with Server(tmp_path, **provider_fields, server={"allow_root": allow_root}) as server:
        done = run_example("openai_agents_on_server.py", server.variables)

        # With tracing on and no key, the SDK would warn on stderr.
        assert (done.stdout, done.stderr) == ("The agent's answer: Total: 500\n", "")
        assert_one_sandbox_came_and_went(server)


@pytest.mark.parametrize("name", ["smolagents_on_server.py", "openai_agents_on_server.py"])
def test_an_example_stops_if_a_variable_is_missing(run_example, name):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        done = run_example(name, {"E2B_API_URL": f"http://127.0.0.1:{unused.getsockname()[1]}", "E2B_API_KEY": "none"})

    assert done.returncode == 1
    assert done.stderr.startswith("Set E2B_API_URL, E2B_SANDBOX_URL and E2B_API_KEY")
