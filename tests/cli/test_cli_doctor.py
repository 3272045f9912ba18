"""`sandyard doctor`, as a shell would call it."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingUnixStreamServer

import pytest


@pytest.fixture
def requests_to_an_empty_daemon(monkeypatch, tmp_path):
    """Point Docker at a stand-in that has no images, and return the requests it gets."""
    requests = []

    class Daemon(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(f"{self.command} {self.path}")
            answers = {"version": {"ApiVersion": "1.41"}, "info": {"OSType": "linux"}, "containers/json": []}
            answer = answers.get(re.sub(r"^/(v[\d.]+/)?|\?.*", "", self.path))
            self.send_response(404 if answer is None else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"message": "not found"} if answer is None else answer).encode())

        do_POST = do_GET

        def log_message(self, *_details):
            pass

    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/d.sock")
    with ThreadingUnixStreamServer(f"{tmp_path}/d.sock", Daemon) as server:
        threading.Thread(target=server.serve_forever).start()
        yield requests
        server.shutdown()


@pytest.mark.usefixtures("on_each_provider")
def test_a_working_provider_is_tried_without_the_users_setup_or_ttl(sandyard, provider_fields):
    Path("sandyard.toml").write_text('setup = ["false"]\nttl = "1ms"')
    run = sandyard("doctor")
    assert run.returncode == 0
    assert f"{provider_fields['provider']} works\n  A sandbox started" in run.stdout.decode()
    assert b"network hard" in run.stdout


@pytest.mark.local
@pytest.mark.parametrize(("configured", "exit_code"), [("auto", 0), ("docker", 1)])
def test_only_the_configured_provider_decides_the_exit_code(sandyard, monkeypatch, tmp_path, configured, exit_code):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    monkeypatch.setenv("SANDYARD_PROVIDER", configured)
    run = sandyard("doctor")
    assert run.returncode == exit_code
    assert b"docker is not ready" in run.stdout
    assert b"absent.sock" in run.stdout
    assert b'"auto" picks local' in run.stdout


@pytest.mark.parametrize(
    ("pull", "exit_code", "advice"),
    [
        ("true", 0, b"sandyard-python is not there yet, and will be pulled"),
        ("false", 1, b"docker pull sandyard-python"),
    ],
)
def test_a_missing_image_is_named_and_not_pulled(
    sandyard, monkeypatch, requests_to_an_empty_daemon, pull, exit_code, advice
):
    Path("sandyard.toml").write_text(f"providers.docker.pull = {pull}")
    monkeypatch.setenv("SANDYARD_PROVIDER", "docker")
    monkeypatch.setenv("SANDYARD_IMAGE", "sandyard-python")
    run = sandyard("doctor")
    assert run.returncode == exit_code
    assert advice in run.stdout
    assert {request.split()[0] for request in requests_to_an_empty_daemon} == {"GET"}


def test_no_sdk_is_loaded_for_a_provider_that_is_not_set_up(sandyard, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    run = sandyard("doctor")
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in run.stderr.decode().splitlines()}
    assert loaded & {"docker", "kubernetes", "e2b", "modal", "daytona"} <= {"docker"}
    assert "typer" in loaded
    assert b"e2b was not tried\n  It has no settings here, and E2B_API_KEY cannot be found" in run.stdout


def test_a_provider_is_examined_if_it_is_named_or_has_a_key(sandyard, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    Path(".env").write_text("MODAL_TOKEN_ID=half-of-a-token")
    run = sandyard("doctor", "kubernetes")
    assert run.returncode == 1
    assert b"kubernetes is not ready" in run.stdout
    assert b"has no key. Set MODAL_TOKEN_SECRET" in run.stdout


def test_a_provider_is_examined_if_it_has_a_saved_login_or_needs_none(sandyard, monkeypatch, tmp_path):
    for variable in ("KUBECONFIG", "MODAL_CONFIG_PATH"):  # Empty files, which name no server.
        (tmp_path / variable).touch()
        monkeypatch.setenv(variable, str(tmp_path / variable))
    (tmp_path / "acme-1.dist-info").mkdir()
    (tmp_path / "acme-1.dist-info/METADATA").write_text("Name: acme\nVersion: 1\n")
    (tmp_path / "acme-1.dist-info/entry_points.txt").write_text("[sandyard.providers]\nacme = acme:Acme\n")
    (tmp_path / "acme.py").write_text(
        "from sandyard.sandboxes.providers.docker import DockerProvider\nclass Acme(DockerProvider): name = 'acme'"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    said = sandyard("doctor", "auto").stdout.decode()
    assert re.findall(r"(?m)^(\w+) was not tried", said) == ["e2b", "daytona", "remote"]
    assert {"kubernetes", "modal", "acme"} <= set(re.findall(r"(?m)^(\w+) is not ready", said))


def test_a_bad_setting_is_named(sandyard):
    Path("other.toml").write_text("[limits]\nmemroy = 1")
    run = sandyard("doctor", "--config", "other.toml")
    assert run.returncode == 2
    assert b"memroy" in run.stderr
