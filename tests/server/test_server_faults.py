"""The server's limits, clients that stall or vanish, and a server that is stopped or killed."""

import asyncio
import json
import signal
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import e2b
import pytest
from e2b import Sandbox, SandboxState

from sandyard import Config
from sandyard.server.context import Context
from sandyard.server.e2b.records import Environment, SandboxRecord
from sandyard.server.e2b.table import SandboxTable
from sandyard.testing._probes import eventually

pytestmark = pytest.mark.local


def connection(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=60)


def start_without_reading(server, sandbox, command):
    """Start a command on a raw connection, and return that connection."""
    with server.client() as client:
        token = client.get(f"/sandboxes/{sandbox.sandbox_id}").json()["envdAccessToken"]
    message = json.dumps({"process": {"cmd": "/bin/sh", "args": ["-c", command]}}).encode()
    head = "POST /process.Process/Start HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/connect+json\r\n"
    head += f"E2b-Sandbox-Id: {sandbox.sandbox_id}\r\nX-Access-Token: {token}\r\nContent-Length: {len(message) + 5}"
    raw = connection(server)
    raw.sendall(f"{head}\r\n\r\n".encode() + struct.pack("!BI", 0, len(message)) + message)
    return raw


def resident_mib(server):
    with open(f"/proc/{server.process.pid}/statm") as file:
        return int(file.read().split()[1]) >> 8


def test_a_large_body_is_refused_before_it_is_sent(server):
    with connection(server) as raw:
        head = f"POST /v2/sandboxes HTTP/1.1\r\nHost: a\r\nX-API-KEY: {server.key}\r\nContent-Length: {1 << 40}\r\n\r\n"
        raw.sendall(head.encode())
        assert raw.recv(100).startswith(b"HTTP/1.1 413")
    with server.client() as client:
        assert client.post("/v2/sandboxes", content=(b" " * (1 << 20) for _ in range(17))).status_code == 413
        deep = client.post("/v2/sandboxes", content="[" * 10_000, headers={"Content-Type": "application/json"})
        assert deep.status_code == 400


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"envVars": dict.fromkeys(map(str, range(20_000)), ())}, 413),
        ({"metadata": {"a": "x" * (300 << 10)}}, 413),
        ({"metadata": {"a": "\udc80"}}, 400),
    ],
    ids=["many values", "large metadata", "not text"],
)
def test_a_sandbox_that_would_burden_the_server_is_not_started(server, body, status):
    with server.client() as client:
        reply = client.post("/v2/sandboxes", content=json.dumps(body), headers={"Content-Type": "application/json"})
        assert (reply.status_code, client.get("/v2/sandboxes").json()) == (status, [])


async def test_a_resume_that_is_cancelled_as_it_is_recorded_keeps_the_files(tmp_path, monkeypatch):
    monkeypatch.setenv("SANDYARD_HOME", str(tmp_path))
    context, loop, save = Context(Config(provider="local"), "localhost"), asyncio.get_running_loop(), SandboxRecord.save
    fields = {"owner": "key", "template": "base", "alias": None, "environment": Environment(base="base")}
    sandbox = await SandboxTable(context).create(60, fields)
    await (await sandbox.running()).box.awrite_text("file", "kept")
    await sandbox.pause()

    def cancel_and_save(record, path):
        loop.call_soon_threadsafe(resuming.cancel)
        eventually(resuming.cancelling)
        save(record, path)

    with monkeypatch.context() as patch:
        patch.setattr(SandboxRecord, "save", cancel_and_save)
        resuming = asyncio.create_task(sandbox.connect(60, {}))
        await asyncio.wait([resuming])
    assert resuming.cancelled()
    await sandbox.disconnect()
    await (table := SandboxTable(context)).recover()
    [found] = table.of("key")
    assert await (await found.running()).box.aread_text("file") == "kept"
    await found.kill()
    await context.close()


def test_a_reader_that_stalls_holds_up_only_its_own_command(server, sandbox):
    before = resident_mib(server)
    with start_without_reading(server, sandbox, "head -c 200M /dev/zero; touch done"):
        eventually(sandbox.commands.list)
        for _ in range(20):
            assert sandbox.commands.run("ls").stdout == ""
        assert resident_mib(server) - before < 100
    eventually(lambda: sandbox.commands.run("ls").stdout == "done\n")


@pytest.mark.slow
def test_headers_that_never_end_lose_their_connection(server):
    with connection(server) as silent, connection(server) as slow:
        slow.sendall(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")
        assert slow.recv(1000).startswith(b"HTTP/1.1 200")
        slow.sendall(b"GET /health HTTP/1.1\r\n")
        assert silent.recv(1000) == b""
        while slow.recv(1000):
            pass


@pytest.mark.slow
def test_each_quota_gives_429_and_frees_up_again(own_server):
    server = own_server(
        server={"sandboxes_per_key": 2, "max_sandboxes": 3, "snapshots_per_key": 1, "requests_per_key": 6}
    )
    with server.client() as client, server.client(server.admin_key) as other, ThreadPoolExecutor(5) as threads:
        replies = list(threads.map(lambda _: client.post("/v2/sandboxes", json={}), range(5)))
        assert sorted(reply.status_code for reply in replies) == [201, 201, 429, 429, 429]
        assert [other.post("/v2/sandboxes", json={}).status_code for _ in range(2)] == [201, 429]
        first, second = (reply.json()["sandboxID"] for reply in replies if reply.is_success)
        assert [client.post(f"/sandboxes/{id}/pause").status_code for id in (first, second)] == [204, 429]
        assert client.post(f"/sandboxes/{second}/snapshots", json={}).status_code == 429
        assert client.post("/v2/sandboxes", json={}).status_code == 201
        assert client.post(f"/v2/sandboxes/{first}/connect", json={}).status_code == 429

        sandbox = Sandbox.connect(second)
        with ExitStack() as streams:
            for _ in range(6):
                streams.enter_context(start_without_reading(server, sandbox, "sleep 100")).recv(1)
            assert (client.get("/v2/sandboxes").status_code, other.get("/v2/sandboxes").status_code) == (429, 200)
        eventually(lambda: client.get("/v2/sandboxes").status_code == 200)
        deaf = sandbox.commands.run("sleep 100", background=True, stdin=True)
        deaf.send_stdin(bytes(2 << 20))
        for _ in range(6):  # Input that its sender has given up on must not keep its place.
            with pytest.raises(e2b.TimeoutException):
                deaf.send_stdin("more", request_timeout=0.3)
        eventually(lambda: client.get("/v2/sandboxes").status_code == 200)


@pytest.mark.slow
def test_a_connection_past_the_limit_gets_429(own_server):
    server = own_server(server={"max_connections": 3})
    with ExitStack() as held:
        for _ in range(3):
            held.enter_context(connection(server))
        with server.client() as client:
            assert client.get("/health").status_code == 429
    with server.client() as client:
        eventually(lambda: client.get("/health").status_code == 200)


@pytest.mark.slow
def test_a_killed_server_finds_its_sandboxes_again(own_server, provider_fields):
    server = own_server(**provider_fields)
    running, paused, removed, expiring = (Sandbox.create(envs={"A": "kept"}, metadata={"n": str(n)}) for n in range(4))
    for sandbox in (running, paused):
        sandbox.commands.run("echo text > file")
    running.commands.run("nohup sleep 100 > /dev/null 2>&1 & echo $! > pid")
    paused.pause()
    snapshot = running.create_snapshot()
    expiring.set_timeout(2)
    server.stop(signal.SIGKILL)
    server.command("rm", f"e2b-{removed.sandbox_id}")
    server.start()
    assert server.log.count("E2B_API_KEY") == 1
    assert running.commands.run("cat file; echo $A; kill -0 $(cat pid)").stdout == "text\nkept\n"
    assert paused.get_info().state == SandboxState.PAUSED
    for sandbox in (paused.connect(), Sandbox.create(snapshot.snapshot_id)):
        assert sandbox.commands.run("cat file").stdout == "text\n"
    assert not removed.is_running()
    eventually(lambda: not expiring.is_running())


def test_a_sandbox_that_the_operator_removes_is_forgotten(server, sandbox):
    server.command("rm", f"e2b-{sandbox.sandbox_id}")
    eventually(lambda: Sandbox.list().next_items() == [])
    with pytest.raises(e2b.TimeoutException, match="was not found"):
        sandbox.commands.run("true")


@pytest.mark.slow
def test_sigterm_lets_a_command_finish_and_leaves_the_sandbox_running(own_server):
    server = own_server(server={"drain_timeout": 5})
    sandbox = Sandbox.create()
    finishing = sandbox.commands.run("sleep 1; echo done | tee file", background=True)
    endless = sandbox.commands.run("sleep 100", background=True)
    assert server.stop() == 0
    assert finishing.wait().stdout == "done\n"
    with pytest.raises(e2b.SandboxException):
        endless.wait()
    server.start()
    assert sandbox.commands.run("cat file").stdout == "done\n"
