"""Fuzzes what a `remote` client sends, and the link that carries it."""

import asyncio
import json
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from websockets.sync.client import connect

from sandyard import Config, Sandbox, SandboxLostError
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import ConfigError
from sandyard.sandboxes.hosting import requests
from sandyard.sandboxes.providers.remote import protocol
from sandyard.sandboxes.providers.remote.link import Link
from sandyard.sandboxes.shared import frames
from sandyard.server.remote.terms import terms_for

WITH_A_SERVER = settings(suppress_health_check=list(HealthCheck))
TEXT = st.sampled_from(["", "/", "/data", "true", "\ud800", "\0", "a" * 40, '{"code": "1", "max_value": 1}'])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | TEXT
VALUES = (
    SCALARS
    | st.lists(SCALARS, max_size=2)
    | st.dictionaries(TEXT | st.sampled_from(["disk", "cls"]), SCALARS, max_size=2)
)
VALID = [
    {"op": "run", "command": "true", "timeout": 5, "keep": 1},
    {"op": "run", "command": ["true"], "timeout": None, "keep": None, "handle": "a"},
    {"op": "run_task", "command": ["true"], "timeout": 5, "keep": 1, "python": ["-c", ""]},
    {"op": "python_call", "request": '{"code": "1", "max_value": 1}', "session": "a", "timeout": 5, "keep": 1},
    {"op": "restore", "room": None},
]
ARGUMENTS = st.sampled_from(sorted({key for each in VALID for key in each} | {"env", "cpu_time", "window", "user"}))


@settings(max_examples=400)
@given(st.sampled_from(VALID), st.dictionaries(ARGUMENTS, VALUES, max_size=2))
def test_a_request_is_refused_or_within_the_ceiling(valid, changes):
    terms = terms_for(Config(limits={"timeout": 9, "cpu_time": 8}), protocol.Settings(env={"PATH": "/a"}), "key")
    with suppress(ConfigError):
        request = requests.checked(json.dumps({"window": frames.WINDOW, **valid, **changes}).encode(), terms, True)
        if request.operation == "restore":
            assert request.arguments["room"] <= terms.config.limits.disk
        else:
            assert 0 < request.arguments["timeout"] <= 9
            assert 0 < request.arguments["cpu_time"] <= 8
            assert request.logged
        return
    assert changes


@settings(max_examples=60)
@given(st.lists(st.binary(min_size=1, max_size=50), max_size=12), st.lists(st.integers(0, 5), max_size=6))
def test_a_link_delivers_each_byte_once_however_it_is_cut(pieces, lines_before_each_cut):
    async def connection(ends, lines):
        queues = asyncio.Queue(), asyncio.Queue()

        def writer(queue):
            async def write(line):
                nonlocal lines
                if (lines := lines - 1) < 0:
                    raise ConnectionError
                await queue.put(line)

            return write

        tasks = [asyncio.create_task(end.carry(queues[n].get, writer(queues[1 - n]))) for n, end in enumerate(ends)]
        for _ in range(20):
            if unsent:
                ends[0].put(unsent[0])
                ends[1].put(unsent.pop(0))
            if (await asyncio.wait(tasks, timeout=0))[0]:
                break
        return tasks

    async def collect(end):
        received = b""
        while len(received) < len(expected):
            received += await end.receive()
        return received

    async def main():
        ends = Link(), Link()
        collecting = asyncio.gather(*map(collect, ends))
        for lines in lines_before_each_cut:
            tasks = await connection(ends, lines)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        last = await connection(ends, 10**6)
        assert await asyncio.wait_for(collecting, 30) == [expected] * 2
        assert not any(task.done() for task in last)

    unsent, expected = list(pieces), b"".join(pieces)
    asyncio.run(main())


@pytest.mark.local
@settings(WITH_A_SERVER, max_examples=100)
@given(st.dictionaries(st.sampled_from(list(protocol.Settings.model_fields)), VALUES, max_size=2) | VALUES)
def test_any_settings_get_a_reply(server, asked):
    body = {"action": "describe", "settings": asked}
    url = server.url.replace("http", "ws") + protocol.PATH
    with connect(url, additional_headers={"X-API-KEY": server.key}, proxy=None) as websocket:
        websocket.send(json.dumps({"version": protocol.VERSION, "release": "1", "body": body}))
        reply = protocol.Envelope.decode(websocket.recv(30)).body
    assert "enforcement" in reply or reply["error"] == "config"


@pytest.mark.local
@settings(WITH_A_SERVER, max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 10), st.integers(1, 2), st.binary(max_size=6)), min_size=1, max_size=4))
def test_stray_frames_end_at_most_their_own_sandbox(server, stray):
    config = Config(provider="remote", providers={"remote": {"url": server.url, "api_key": server.key}})
    with Sandbox.start(config) as box, suppress(SandboxLostError):
        box.spawn("cat")  # This is call 1.
        background.run(box._session.instance.send(b"".join(frames.encode(*each) for each in stray)))
        assert box.run("echo answered").stdout == "answered\n"
    assert "Traceback" not in server.log


@pytest.mark.local
@pytest.mark.parametrize(
    ("stray", "reason"),
    [
        (frames.encode(frames.DATA, 1, bytes(frames.MAX_CHUNK)) * 16, "more data than flow control allows"),
        (frames.encode(frames.CREDIT, 1, b"\xff" * 4), "an invalid amount of flow-control credit"),
        (frames.encode(frames.REPLY, 1, b"null"), "a frame that only the guest may send"),
        (frames.encode(frames.REQUEST, 1, b"{}"), "a request for a call that is open"),
    ],
    ids=["data", "credit", "reply", "request"],
)
def test_a_client_that_breaks_the_protocol_is_told_why(server, stray, reason):
    with Sandbox.start(provider="remote", providers={"remote": {"url": server.url, "api_key": server.key}}) as box:
        process = box.spawn("sleep 600")
        with suppress(OSError):
            background.run(box._session.instance.send(stray))
        with pytest.raises(SandboxLostError, match=f"the server received {reason}"):
            process.wait(30)
