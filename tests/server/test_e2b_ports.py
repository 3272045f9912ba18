"""Requests and WebSockets that the server passes on to a sandbox's own ports."""

import socket
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote

import e2b
import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from sandyard.sandboxes.shared.frames import MAX_TUNNELS
from sandyard.testing._probes import MAX_WAIT, eventually

pytestmark = pytest.mark.local


class Site:
    """A sandbox that runs `port_program.py`, and the ways to reach that."""

    def __init__(self, server, **options):
        self.server, self.sandbox = server, e2b.Sandbox.create(**options)
        self.sandbox.files.write("program.py", Path(__file__).with_name("port_program.py").read_text())
        self.sandbox.commands.run("python3 program.py > port", background=True)
        self.port = int(eventually(lambda: self.sandbox.commands.run("cat port; true").stdout.partition("\n")[0]))
        self.host = self.sandbox.get_host(self.port)
        self.token = {"E2B-Traffic-Access-Token": self.sandbox.traffic_access_token}

    def request(self, path, method="GET", headers=None, **options):
        with self.server.client("") as client:
            return client.request(method, path, headers={"Host": self.host} | self.token | (headers or {}), **options)

    def answering(self, reply, **options):
        return self.request(f"/raw?{quote(reply)}", **options)

    def socket(self):
        return socket.create_connection(("127.0.0.1", self.server.port), MAX_WAIT)

    def begin(self, line, rest=""):
        connection, token = self.socket(), "".join(f"{name}: {value}\r\n" for name, value in self.token.items())
        connection.sendall(f"{line} HTTP/1.1\r\nHost: {self.host}\r\n{token}{rest}\r\n".encode())
        return connection

    def websocket(self, path="/socket?closed", host=None):
        options = {"additional_headers": self.token, "subprotocols": ["one", "two"], "open_timeout": MAX_WAIT}
        return connect(f"ws://{host or self.host}{path}", sock=self.socket(), **options)


@pytest.fixture
def site(server):
    return Site(server)


def read_until(connection, text):
    data = b""
    while text not in data:
        chunk = connection.recv(4096)
        assert chunk, data
        data += chunk
    return data


def test_every_path_goes_to_the_port(site):
    for path in ("/", "/health", "/files?signature=x", "/v2/sandboxes", "/a%2Fb//c?d=%20&d"):
        seen = site.request(path).json()
        assert (seen["path"], seen["headers"]["host"]) == (path, site.host)
    large = bytes(17 << 20)  # more than `max_body`
    assert site.request("/", "POST", content=large).json()["size"] == len(large)
    assert site.request("/", headers={"E2B-Traffic-Access-Token": "wrong"}).status_code == 401


def test_the_sandbox_gets_none_of_the_servers_credentials(site):
    key, access = site.server.key, site.sandbox._envd_access_token
    headers = {"X-API-KEY": key, "X-Access-Token": access, "Referer": f"http://example.com/?{access}", "X-Hop": "1"}
    headers |= {"Connection": "X-Hop", "Proxy-Authorization": "x", "TE": "trailers", "Cookie": "a=1"}
    usual = {"host", "accept", "accept-encoding", "user-agent", "connection", "x-forwarded-host", "x-forwarded-proto"}
    assert site.request("/", headers=headers, auth=(key, "")).json()["headers"].keys() - usual == {"cookie"}
    assert site.request("/", headers={"Authorization": f"Bearer {key}"}).json()["headers"].keys() == usual
    own = {"authorization": "Bearer of-the-app", "x-api-key": "of-the-app"}
    assert own.items() <= site.request("/", headers=own).json()["headers"].items()


def test_a_reply_cannot_reach_beyond_its_own_origin(site):
    reply = (
        "HTTP/1.1 103 Early\r\n\r\nHTTP/1.1 418 Tea\r\nSet-Cookie: domain=1; Path=/;  DoMain = .localhost; Domain=x\r\n"
        'Set-Cookie: b=2\r\nClear-Site-Data: "*"\r\nConnection: X-Hop\r\nX-Hop: 1\r\nContent-Length: 2\r\n\r\nok'
    )
    by_host = site.answering(reply)
    assert (by_host.status_code, by_host.text) == (418, "ok")
    assert set(by_host.headers) == {"date", "content-length", "set-cookie"}
    assert by_host.headers.get_list("set-cookie") == ["domain=1; Path=/", "b=2"]
    named = {"Host": "localhost", "E2b-Sandbox-Id": site.sandbox.sandbox_id, "E2b-Sandbox-Port": str(site.port)}
    by_headers = site.answering(reply, headers=named)
    assert (by_headers.text, by_headers.headers["content-security-policy"]) == ("ok", "sandbox")
    assert "set-cookie" not in by_headers.headers


def test_a_closed_port_and_a_broken_reply(site):
    closed = site.request("/", headers={"Host": site.sandbox.get_host(9)})
    assert closed.status_code == 502
    message = "The sandbox is running but port is not open"
    assert closed.json() == {"code": 502, "message": message, "sandboxId": site.sandbox.sandbox_id, "port": 9}
    for reply in ("", "nonsense\r\n\r\n", "HTTP/1.1 999 X\r\n\r\n", "HTTP/1.1 101 X\r\n\r\n"):
        assert site.answering(reply).status_code == 502
    for framing in ("Content-Length: 9", "Transfer-Encoding: chunked"):
        with pytest.raises(httpx.RemoteProtocolError):
            site.answering(f"HTTP/1.1 200 OK\r\n{framing}\r\n\r\n1\r\na\r\n")
    with site.begin("GET http://example.com/") as connection:
        assert b" 400 " in read_until(connection, b"as a proxy")
    site.sandbox.kill()
    assert "was not found" in site.request("/").json()["message"]


def test_bodies_stream_in_both_directions_at_once(site):
    with site.begin("PUT /", "Transfer-Encoding: chunked\r\n") as connection:
        for word in (b"first", b"later"):
            connection.sendall(b"5\r\n%s\r\n" % word)
            read_until(connection, word)
        connection.sendall(b"0\r\n\r\n")
        read_until(connection, b"0\r\n\r\n")


def test_connections_are_limited_and_end_with_their_clients(site):
    with ExitStack() as connections:
        for _ in range(MAX_TUNNELS):
            read_until(connections.enter_context(site.begin("GET /wait?ended")), b"waiting")
        assert site.request("/").status_code == 429
        assert not site.sandbox.files.exists("ended")
    eventually(lambda: site.sandbox.files.exists("ended") and site.request("/").status_code == 200)


def test_a_websocket_carries_messages_and_the_clients_close(site):
    with site.websocket() as websocket:
        assert (websocket.subprotocol, websocket.response.headers["set-cookie"]) == ("two", "a=1")
        assert websocket.recv(MAX_WAIT) == "hello"
        for sent, expected in [("ünï", "ünï"), (b"\xff", b"\xff"), ("", ""), ("two", "ab")]:
            websocket.send(sent)
            assert websocket.recv(MAX_WAIT) == expected
        websocket.close(4002)
    eventually(lambda: site.sandbox.commands.run("cat closed; true").stdout == "4002")


def test_a_websocket_ends_or_is_refused_as_the_sandbox_says(site):
    for word, code in {"bye": 4001, "cut": 1011, "bad": 1011}.items():
        with site.websocket() as websocket:
            websocket.recv(MAX_WAIT)
            websocket.send(word)
            with pytest.raises(ConnectionClosed) as end:
                websocket.recv(MAX_WAIT)
        assert end.value.rcvd.code == code
    with pytest.raises(InvalidStatus) as refusal:
        site.websocket("/raw?" + quote("HTTP/1.1 403 No\r\nX-Odd: \x01\r\n\r\nnot you"))
    assert (refusal.value.response.status_code, refusal.value.response.body) == (403, b"not you")
    with pytest.raises(InvalidStatus) as refusal:
        site.websocket(host=site.sandbox.get_host(9))
    assert b"port is not open" in refusal.value.response.body


def test_the_host_can_be_masked(server):
    site = Site(server, network={"mask_request_host": "app.example.com:${PORT}"})
    headers = site.request("/").json()["headers"]
    assert (headers["host"], headers["x-forwarded-host"]) == (f"app.example.com:{site.port}", site.host)
    with pytest.raises(e2b.SandboxException, match="maskRequestHost"):
        e2b.Sandbox.create(network={"mask_request_host": "example.com\r\nX-Other: 1"})


@pytest.mark.slow
def test_public_traffic_needs_no_token_unless_the_ports_are_the_hosts(own_server):
    server = own_server(network={"direct": True}, server={"allow_public_traffic": True})
    public = Site(server, allow_internet_access=False)
    private = Site(server, allow_internet_access=False, network={"allow_public_traffic": False})
    on_the_host = Site(server)
    assert on_the_host.request("/").status_code == 200
    public.token = private.token = on_the_host.token = {}
    assert [each.request("/").status_code for each in (public, private, on_the_host)] == [200, 401, 401]
