"""Who may use the server: keys, sandboxes' tokens, other sites' pages, and TLS."""

import json
import re
import ssl
import subprocess
import sys

import e2b
import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from sandyard import Config
from sandyard.server.app import build_app
from sandyard.server.context import Context

pytestmark = pytest.mark.local

WRONG_KEY = "e2b_" + "0" * 40
SANDBOX_PATHS = ("/process.", "/filesystem.", "/files", "/execute", "/contexts")


def routes():
    """Return the method and a path of every route. A WebSocket's method is `None`."""

    def walk(routes):
        for route in routes:
            inner = getattr(route, "original_router", None)
            yield from walk(inner.routes) if inner else [route]

    return sorted(
        {
            (method, re.sub(r"\{.*?\}", "x", route.path))
            for route in walk(build_app(Context(Config(), "localhost")).routes)
            for method in getattr(route, "methods", None)
            or ["GET" if "WebSocket" not in type(route).__name__ else None]
        },
        key=str,
    )


def status(server, client, method, path, headers):
    if method:
        return client.request(method, path, headers=headers, json={}).status_code
    with pytest.raises(InvalidStatus) as refusal:
        connect(f"ws://127.0.0.1:{server.port}{path}", additional_headers=headers, proxy=None)
    return refusal.value.response.status_code


def test_the_route_table_is_walked_whole():
    assert {("POST", "/v2/sandboxes"), ("POST", "/process.Process/Start"), ("GET", "/openapi.json")} <= set(routes())


def test_every_route_but_health_refuses_a_request_without_credentials(server, sandbox):
    named = {"E2b-Sandbox-Id": sandbox.sandbox_id}
    attempts = [{}, {"X-API-KEY": WRONG_KEY}, named, named | {"X-Access-Token": "0" * 64}]
    attempts += [named | {"X-API-KEY": server.admin_key}, named | {"E2b-Sandbox-Port": "49999"}]
    attempts += [{"Host": f"8000-{sandbox.sandbox_id}.localhost"}]
    with server.client("") as client:
        for index, headers in enumerate(attempts):
            found = {
                route: status(server, client, *route, headers)
                for route in routes()
                if route[0] or "Host" not in headers
            }
            assert {route: code for route, code in found.items() if code != 401} == (
                {("GET", "/health"): 200} if index < 2 else {}
            )


def test_a_sandboxs_token_opens_only_its_own_routes(server, sandbox):
    with server.client() as client:
        token = client.get(f"/sandboxes/{sandbox.sandbox_id}").json()["envdAccessToken"]
    other = e2b.Sandbox.create()
    with server.client("") as client:
        headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": token}
        assert client.get("/health", headers=headers).status_code == 200
        assert client.get("/health", headers=headers | {"E2b-Sandbox-Id": other.sandbox_id}).status_code == 401
        for method, path in routes():
            if not path.startswith((*SANDBOX_PATHS, "/health")):
                assert status(server, client, method, path, headers) == 401, (method, path)


def test_a_key_does_not_open_a_sandboxs_routes(server):
    with server.client() as client:
        found = {
            client.request(*route, json={}).status_code for route in routes() if route[1].startswith(SANDBOX_PATHS)
        }
    assert found == {401}


def test_a_key_is_accepted_in_three_forms(server):
    with server.client("") as client:
        forms = [{"headers": {"X-API-KEY": server.key}}, {"headers": {"Authorization": f"bearer {server.key}"}}]
        forms.append({"auth": (server.key, "")})
        assert [client.get("/v2/sandboxes", **form).status_code for form in forms] == [200] * 3
        assert client.get("/v2/sandboxes", headers={"Authorization": b"Basic \xff"}).status_code == 401


def test_a_key_sees_only_what_it_made(server, sandbox):
    snapshot = sandbox.create_snapshot(name="private")
    with server.client(server.admin_key) as other:
        assert other.get("/v2/sandboxes").json() == other.get("/snapshots").json() == []
        assert other.post("/v2/sandboxes", json={"templateID": snapshot.snapshot_id}).status_code == 404
        assert other.delete(f"/templates/{snapshot.snapshot_id}").status_code == 404
        for method, path in routes():
            if re.match("(/v2)?/sandboxes/x", path):
                reply = other.request(method, path.replace("/x", f"/{sandbox.sandbox_id}", 1), json={"timeout": 1})
                assert reply.status_code == 404 or "does not support" in reply.text, (method, path)
    assert sandbox.is_running()
    assert e2b.Sandbox.delete_snapshot(snapshot.snapshot_id)


def test_a_removed_key_and_its_tokens_stop_working_at_once(server):
    key = server.new_key("temporary")
    sandbox = e2b.Sandbox.create(api_key=key)
    assert re.fullmatch("e2b_[0-9a-f]{40}", key)
    assert not any(key in path.read_text(errors="replace") for path in server.state.rglob("*.json*"))
    assert {"name": "temporary", "admin": False}.items() <= json.loads(server.command("keys", "ls", "--json"))[
        -1
    ].items()
    server.command("keys", "rm", "temporary")
    for use in (sandbox.get_info, lambda: sandbox.commands.run("true")):
        with pytest.raises(e2b.AuthenticationException):
            use()
    assert e2b.Sandbox.kill(sandbox.sandbox_id, api_key=server.new_key("temporary"))


@pytest.mark.parametrize(
    "headers",
    [{"Origin": "http://example.com"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "script"}],
)
def test_another_sites_page_cannot_use_a_remembered_key(server, headers):
    with server.client() as client:
        assert client.get("/v2/sandboxes", headers=headers).status_code == 403
        assert client.get("/v2/sandboxes", headers={"Origin": server.url}).status_code == 200


def sandyard(*arguments):
    return subprocess.run([sys.executable, "-m", "sandyard", *arguments], capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serve", "--host", "0.0.0.0"], "--behind-tls-proxy"),
        (["serve", "--tls-cert", "missing.pem"], "as PEM"),
        (["serve", "--tls-key", "key.pem"], "--tls-cert"),
        (["keys", "create", "../name"], "letters"),
        (["keys", "rm", "missing"], "no key named"),
    ],
)
def test_a_mistake_on_the_command_line_is_explained(arguments, message):
    done = sandyard(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_a_second_server_cannot_share_the_state_folder(server, monkeypatch):
    monkeypatch.setenv("SANDYARD_HOME", str(server.state))
    assert "Another server is using" in sandyard("serve", "--port", "0").stderr


@pytest.mark.slow
def test_the_server_speaks_tls(own_server, tmp_path):
    certificate, key = str(tmp_path / "certificate.pem"), str(tmp_path / "key.pem")
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1", "-nodes", "-newkey", "ed25519"]
    subprocess.run(["openssl", "req", "-x509", *subject, "-out", certificate, "-keyout", key], check=True)
    server = own_server("--tls-cert", certificate, "--tls-key", key)
    assert server.url.startswith("https://")
    with server.client(verify=ssl.create_default_context(cafile=certificate)) as client:
        assert client.post("/v2/sandboxes", json={}).status_code == 201
    with pytest.raises(httpx.TransportError):
        httpx.get(server.url.replace("https", "http") + "/health", trust_env=False)
