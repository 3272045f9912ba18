"""`/mcp`, with the real client: each session has its own sandbox, which ends with it."""

import asyncio
from contextlib import asynccontextmanager

import httpx
import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.server import Server as McpServer

from sandyard import Config
from sandyard.server.context import Context
from sandyard.server.errors import Refusal
from sandyard.server.mcp_http import sessions
from sandyard.testing._probes import eventually

SESSIONLESS = "2026-07-28"
OPENING = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
SLEEPERS = "grep -lx sleep /proc/[0-9]*/comm | wc -l"


@asynccontextmanager
async def connect(server, key=None, query="", mode="auto"):
    headers = {"Authorization": f"Bearer {key or server.key}"}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False) as http,
        Client(streamable_http_client(f"{server.url}/mcp{query}", http_client=http), mode=mode) as client,
    ):
        yield client


async def call(client, tool, **arguments):
    return (await client.call_tool(tool, arguments)).content[0].text


async def until_output(client, command, start):
    async with asyncio.timeout(60):
        while not (await call(client, "run", command=command)).startswith(start):
            await asyncio.sleep(0.05)


def running(server):
    return set(server.state.glob("unnamed/*.json"))


def send(http, method, params, session=None, id=1, **options):
    headers = {"Accept": "application/json, text/event-stream", **({"Mcp-Session-Id": session} if session else {})}
    message = {"jsonrpc": "2.0", "method": method, "params": params, **({"id": id} if id else {})}
    return http.post("/mcp", json=message, headers=headers, **options)


def open_session(http):
    session = send(http, "initialize", OPENING).headers["mcp-session-id"]
    assert send(http, "notifications/initialized", {}, session, None).status_code == 202
    return session


def run(http, session, command, **options):
    return send(http, "tools/call", {"name": "run", "arguments": {"command": command}}, session, **options)


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_each_session_keeps_its_own_state_until_it_ends(server, mode):
    async with connect(server, mode=mode) as first, connect(server, mode=mode) as second:
        assert "make no call for 1800 s" in first.instructions
        assert "python" in [tool.name for tool in (await first.list_tools()).tools]
        assert not running(server)
        await call(first, "write_file", path="a.txt", content="mine")
        await call(first, "python", code="text = open('a.txt').read()")
        assert "MINE" in await call(first, "python", code="text.upper()")
        assert (await second.call_tool("read_file", {"path": "a.txt"})).is_error
        assert len(running(server)) == 2
    assert not running(server)


async def test_clients_without_sessions_share_their_keys_sandbox_or_one_that_they_name(server):
    async def add_line(**options):
        async with connect(server, **options) as client:
            return int((await call(client, "run", command="echo >> lines; wc -l < lines")).split()[0])

    clients = [{"mode": SESSIONLESS}, {"query": "?sandbox=a"}, {"query": "?sandbox=a", "key": server.admin_key}]
    assert [await add_line(**each) for each in clients * 2] == [1, 1, 1, 2, 2, 2]
    assert await add_line(query="?sandbox=a", mode="legacy") == 3
    for each in clients:
        async with connect(server, **each) as client:
            await call(client, "reset")
    assert not running(server)


@pytest.mark.parametrize("mode", ["auto", SESSIONLESS])
async def test_cancelling_a_call_stops_its_command(server, mode):
    async with connect(server, mode=mode) as client:
        sleeping = asyncio.create_task(call(client, "run", command="touch kept; sleep 100"))
        await until_output(client, SLEEPERS, "1")
        sleeping.cancel()
        await until_output(client, SLEEPERS, "0")
        assert "kept" in await call(client, "ls")
        await call(client, "reset")


async def test_hanging_up_stops_a_command_and_ending_the_session_answers_another(server):
    with server.client() as http:
        session = open_session(http)

        def sleepers():
            return run(http, session, SLEEPERS, id=2).json()["result"]["content"][0]["text"][0]

        async with httpx.AsyncClient(base_url=server.url, headers=http.headers, timeout=60, trust_env=False) as leaving:
            abandoned = asyncio.create_task(run(leaving, session, "sleep 100"))
            await asyncio.to_thread(eventually, lambda: sleepers() == "1")
            abandoned.cancel()
            await asyncio.wait([abandoned])
        eventually(lambda: sleepers() == "0")
        waiting = asyncio.get_running_loop().run_in_executor(None, lambda: run(http, session, "sleep 100", id=3))
        eventually(lambda: sleepers() == "1")
        assert http.delete("/mcp", headers={"Mcp-Session-Id": session}).is_success
        assert "error" in (await waiting).json()
    assert not running(server)


def test_a_session_is_only_its_keys(server):
    with server.client() as http, server.client(server.admin_key) as other, server.client("") as nobody:
        session = open_session(http)
        ending = {"url": "/mcp", "headers": {"Mcp-Session-Id": session}}
        assert [run(each, session, "true").status_code for each in (nobody, other, http)] == [401, 404, 200]
        assert [each.delete(**ending).status_code for each in (nobody, other, http, http)] == [401, 404, 204, 404]
        assert run(http, session, "true").status_code == 404


def test_what_is_not_mcp_is_refused(server):
    with server.client() as http:
        assert http.get("/mcp").status_code == 405
        assert run(http, None, "true").status_code == 400
        assert http.post("/mcp", content="{", headers={"Content-Type": "application/json"}).status_code == 400
        assert http.post("/mcp", content=bytes(17 << 20)).status_code == 413
        assert send(http, "initialize", OPENING, "named:default").status_code == 404


@pytest.mark.slow
async def test_a_sandbox_holds_its_quota_until_a_reset_or_the_sessions_end(own_server):
    server = own_server(server={"sandboxes_per_key": 1})
    async with connect(server) as second:
        async with connect(server) as first:
            await call(first, "ls")
            assert "which is its limit" in await call(second, "ls")
            await call(first, "reset")
            assert "empty" in await call(second, "ls")
            await call(second, "reset")
            assert "empty" in await call(first, "ls")
        assert "empty" in await call(second, "ls")
        assert await asyncio.to_thread(server.stop) == 0
        assert not running(server)


@pytest.mark.slow
async def test_an_idle_sandbox_ends_and_the_model_is_told(own_server):
    server = own_server(server={"max_ttl": 0.5, "sandboxes_per_key": 1})
    async with connect(server) as client:
        assert "survived" in await call(client, "run", command="touch a; sleep 1; echo survived")
        eventually(lambda: not running(server))
        text = await call(client, "run", command="ls a")
        assert "previous sandbox was lost" in text
        assert "No such file" in text


async def test_abandoned_sessions_are_limited_in_number_and_in_age(monkeypatch):
    monkeypatch.setattr(sessions, "MAX_WITHOUT_SANDBOX", 2)
    context, sdk = Context(Config(), "localhost"), McpServer("test")
    table = sessions.Sessions(context, context.config, "key")
    first, second = await table.open(sdk), await table.open(sdk)
    table.require(first.id)
    monkeypatch.setattr(sessions, "_UNUSED_SECONDS", 0.01)
    third = await table.open(sdk)
    await asyncio.wait_for(asyncio.gather(second.task, third.task), 60)
    assert table.require(first.id) is first
    with pytest.raises(Refusal, match="has ended"):
        table.require(second.id)
    await context.close()
