"""Tests that a sandbox with an allow-list can reach the listed hosts through the proxy, and nothing else."""

import hashlib
import random
import socket
import threading
from collections.abc import Iterator, Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sandyard import Config, Sandbox, SandyardWarning
from sandyard.sandboxes.state import audit
from sandyard.testing._fixtures import Cases
from sandyard.testing._probes import network_interfaces, on_free_port, output_of, python

_PRELUDE = """
import hashlib, http.client, os, urllib.parse, urllib.request
proxy = urllib.parse.urlsplit(os.environ["HTTPS_PROXY"])
"""
_BODY = random.Random(0).randbytes(1 << 10) * 1024


class _Origin(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        answer = self.rfile.read(int(self.headers["Content-Length"])) + _BODY
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, format: str, *args: object) -> None:
        pass


class NetworkCases(Cases):
    @pytest.fixture(scope="class")
    @classmethod
    def listed_port(cls, host_ports: Sequence[int]) -> Iterator[int]:
        """Yield the port of a host server that answers a POST with the request's body and one more megabyte."""
        with on_free_port(host_ports, lambda address: ThreadingHTTPServer(address, _Origin)) as server:
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            yield server.server_port
            server.shutdown()

    @pytest.fixture(scope="class")
    @classmethod
    def unlisted_server(cls, host_ports: Sequence[int]) -> Iterator[socket.socket]:
        with on_free_port(host_ports, socket.create_server) as server:
            server.setblocking(False)
            yield server

    @pytest.fixture(scope="class")
    @classmethod
    def fenced(cls, sandbox_config: Config, listed_port: int, unlisted_server: socket.socket) -> Iterator[Sandbox]:
        """Yield a shared sandbox whose allow-list has one server by IP address, and the other only by host name."""
        allow = [f"127.0.0.1:{listed_port}", f"localhost:{unlisted_server.getsockname()[1]}"]
        with pytest.warns(SandyardWarning, match=r'localhost is the sandbox itself. Write "127.0.0.1:\d+"'):
            box = Sandbox.start(sandbox_config, network={"allow": allow})
        with box:
            yield box

    def test_allow_listed_host_is_reached_by_http_and_connect(self, fenced: Sandbox, listed_port: int) -> None:
        program = f"""{_PRELUDE}
sent = b"up" * 100_000
print(hashlib.sha256(urllib.request.urlopen("http://127.0.0.1:{listed_port}/", sent).read()).hexdigest())
tunnel = http.client.HTTPConnection(proxy.hostname, proxy.port)
tunnel.set_tunnel("127.0.0.1", {listed_port})
tunnel.request("POST", "/", sent)
print(hashlib.sha256(tunnel.getresponse().read()).hexdigest())
"""
        assert output_of(fenced, python(program)).split() == [hashlib.sha256(b"up" * 100_000 + _BODY).hexdigest()] * 2
        assert [event["port"] for event in _events(fenced, "connect")] == [listed_port]

    def test_allow_refusal_names_the_setting_and_is_logged(
        self, fenced: Sandbox, unlisted_server: socket.socket
    ) -> None:
        port = unlisted_server.getsockname()[1]
        program = f"""{_PRELUDE}
for method, target in ("GET", "http://127.0.0.1:{port}/"), ("CONNECT", "localhost:{port}"):
    connection = http.client.HTTPConnection(proxy.hostname, proxy.port)
    connection.request(method, target)
    response = connection.getresponse()
    print(response.status, b"network.allow" in response.read())
"""
        assert output_of(fenced, python(program)).splitlines() == ["403 True"] * 2
        refused = [(event["host"], event["reason"]) for event in _events(fenced, "refuse")]
        assert refused == [("127.0.0.1", "unlisted"), ("localhost", "private")]
        with pytest.raises(BlockingIOError):
            unlisted_server.accept()

    def test_o6_own_server_is_reached_by_any_of_its_names(self, fenced: Sandbox) -> None:
        program = """
import http.server, socket, threading, urllib.request
server = http.server.HTTPServer(("", 0), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
for host in "localhost", "0.0.0.0", socket.gethostname():
    print(urllib.request.urlopen(f"http://{host}:{server.server_port}/").status)
"""
        assert output_of(fenced, python(program)).split() == ["200"] * 3

    def test_allow_leaves_no_way_round_the_proxy(self, fenced: Sandbox, listed_port: int) -> None:
        assert network_interfaces(fenced) == ["lo"]
        assert fenced.enforcement["network"] == "hard"
        result = fenced.run(python(f"import socket; socket.create_connection(('127.0.0.1', {listed_port}), 5)"))
        assert "ConnectionRefusedError" in result.stderr


def _events(box: Sandbox, kind: str) -> list[dict[str, object]]:
    return [event for event in audit.events() if (event["sandbox"], event["event"]) == (box.id, kind)]
