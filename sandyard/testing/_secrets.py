"""Tests secrets: a listed server receives the value, and it never appears in a sandbox, snapshot, record or log."""

import ssl
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import pytest

from sandyard import Config, Sandbox
from sandyard.sandboxes.network.certificates import Authority
from sandyard.sandboxes.state import paths
from sandyard.testing._fixtures import Cases
from sandyard.testing._owners import let_exit, owner_process
from sandyard.testing._probes import on_free_port, output_of, python

VARIABLE = "CONFORMANCE_TOKEN"

# This script sends the token from its standard input. It checks certificates as strictly as Python 3.13 does.
_FETCH = """
import ssl, sys, urllib.request
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT
token = sys.stdin.read().strip()
request = urllib.request.Request(sys.argv[1] + "/" + token, token.encode(), {"Authorization": "Bearer " + token})
print(urllib.request.urlopen(request, context=context).read().decode())
"""


class Recorder(ThreadingHTTPServer):
    """A server on the host's loopback that records each request's path, authorization and body, and answers `ok`."""

    def __init__(self, tls: ssl.SSLContext | None, address: tuple[str, int] = ("127.0.0.1", 0)) -> None:
        super().__init__(address, _Recording)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"{'https' if tls else 'http'}://{self.host}"
        self.requests: list[tuple[str, str | None, str]] = []


class _Recording(BaseHTTPRequestHandler):
    server: Recorder

    def do_GET(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        self.send_response(200 if self.headers["Authorization"] else 401)
        self.send_header("WWW-Authenticate", 'Basic realm="test"')  # git sends credentials only after a challenge.
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"ok")

    do_POST = do_GET

    def log_message(self, format: str, *arguments: Any) -> None:
        """Print nothing, since the requests are recorded instead."""


@contextmanager
def recording(authority: Authority | None = None, ports: Sequence[int] = (0,)) -> Iterator[Recorder]:
    tls = authority.server_context("127.0.0.1") if authority else None
    with on_free_port(ports, lambda address: Recorder(tls, address)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def trusted_by_the_host(folder: Path) -> Iterator[Authority]:
    """Yield a certificate authority for loopback servers, which this process and its children trust."""
    authority = Authority.create(["127.0.0.1"])
    (folder / "roots.pem").write_text(authority.certificate)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", str(folder / "roots.pem"))
        yield authority


def fetch(server: Recorder, token: str = 'echo "$TOKEN"') -> str:
    """Return a command that sends the output of `token` as the path, authorization and body of one request."""
    return f"{token} | {python(_FETCH)} {server.url}"


def files_holding(text: str, folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


class SecretCases(Cases):
    @pytest.fixture
    def secret_value(self, monkeypatch: pytest.MonkeyPatch) -> str:
        monkeypatch.setenv(VARIABLE, value := uuid.uuid4().hex)
        return value

    @pytest.fixture
    def trust_folder(self, tmp_path: Path) -> Path:
        """Return the folder for `roots.pem`. A proxy that runs in another process must have that as SSL_CERT_FILE."""
        return tmp_path

    @pytest.fixture
    def secret_server(self, trust_folder: Path, host_ports: Sequence[int]) -> Iterator[Recorder]:
        with trusted_by_the_host(trust_folder) as authority, recording(authority, host_ports) as server:
            yield server

    def test_secret_reaches_only_its_host_from_a_setup_a_later_process_and_a_fork(
        self, lasting: Config, secret_server: Recorder, secret_value: str, host_ports: Sequence[int]
    ) -> None:
        with recording(ports=host_ports) as other:
            config = lasting.merge(
                secrets={"TOKEN": {"from_env": VARIABLE, "hosts": [secret_server.host]}},
                network={"allow": [other.host]},
                setup=['echo "$TOKEN" > token', fetch(secret_server)],
            )
            with owner_process(config, "Sandbox.start(config, name='keeper'); print(flush=True)") as creator:
                let_exit(creator)
            with Sandbox.attach("keeper") as box:
                placeholder = output_of(box, "cat token")
                assert output_of(box, fetch(secret_server)) == output_of(box, fetch(other)) == "ok"
                visible = box.run(
                    "env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; head -n 30 $SSL_CERT_FILE"
                ).stdout
                snapshot = box.snapshot()
        with Sandbox.start(config, snapshot=snapshot) as fork:
            assert output_of(fork, fetch(secret_server, "cat token")) == "ok"

        assert secret_server.requests == [(f"/{placeholder}", f"Bearer {secret_value}", placeholder)] * 3
        assert other.requests == [(f"/{placeholder}", f"Bearer {placeholder}", placeholder)]
        assert f"TOKEN={placeholder}" in visible
        assert secret_value not in visible
        assert paths.state_folder() / "snapshots" / f"{snapshot.id}.tar" in files_holding(
            placeholder, paths.state_folder()
        )
        assert files_holding(secret_value, paths.state_folder()) == []
