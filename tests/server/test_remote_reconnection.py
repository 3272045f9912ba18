"""Tests the `remote` provider through a relay that cuts its connections."""

import random

import pytest
from servers.cutting_relay import CuttingRelay

from sandyard import Config, ProviderError, Sandbox, SandboxLostError
from sandyard.sandboxes.channel import channel
from sandyard.sandboxes.providers.remote import connection
from sandyard.testing._owners import state_in
from sandyard.testing._probes import MAX_WAIT, Listener, eventually, in_background

pytestmark = pytest.mark.local

COUNTED = "echo ran >> runs; echo started; while [ ! -e go ]; do sleep 0.05; done; echo ended"


@pytest.fixture
def relay(server):
    with CuttingRelay(server.port) as relay:
        yield relay


@pytest.fixture
def config(server, relay, monkeypatch):
    monkeypatch.setenv("SANDYARD_API_KEY", server.key)
    return Config(provider="remote", providers={"remote": {"url": relay.url, "reconnect_timeout": 120}})


def test_a_command_survives_an_outage_that_outlasts_the_channels_patience(config, relay, monkeypatch):
    monkeypatch.setattr(channel, "PING_SECONDS", 0.3)
    with Sandbox.start(config) as box:
        heard = Listener()
        running = in_background(lambda: box.run(COUNTED, on_output=heard))
        heard.first_line()
        relay.is_down = True
        relay.cut()
        quick_call = in_background(lambda: box.extend("5m"))
        eventually(lambda: relay.refusals > 6)  # The pauses before these add up to over 2 s.
        relay.is_down = False
        quick_call.result(MAX_WAIT)
        box.write_text("go", "")
        assert running.result(MAX_WAIT).stdout == "started\nended\n"
        assert box.read_text("runs") == "ran\n"


def test_input_and_output_are_exact_through_many_cuts(config, relay):
    data = random.Random(0).randbytes(4 << 20)
    with Sandbox.start(config) as box:
        relay.cut_after, heard = 900_000, Listener()
        assert box.run("echo ran >> runs; cat", stdin=data, on_output=heard).ok
        assert b"".join(chunk.data for chunk in heard.chunks) == data
        assert relay.cuts >= 5
        assert box.read_text("runs") == "ran\n"


def test_a_connection_that_goes_silent_is_replaced(config, relay, monkeypatch):
    monkeypatch.setattr(connection, "_PING_SECONDS", 0.5)
    with Sandbox.start(config) as box:
        relay.silence()
        assert box.run("echo ran >> runs; cat runs").stdout == "ran\n"


def test_an_unnamed_sandbox_ends_if_its_client_stays_away(config, relay, server):
    direct = config.merge(providers={"remote": {"url": server.url}})
    with Sandbox.start(config, providers={"remote": {"reconnect_timeout": 0.3}}) as box:
        assert box.id in [each.id for each in Sandbox.list(config=direct)]
        relay.is_down = True
        relay.cut()
        with pytest.raises(SandboxLostError, match="connection was cut, and could not be made again"):
            box.run("true")
    eventually(lambda: box.id not in [each.id for each in Sandbox.list(config=direct)])


def test_a_named_sandbox_outlives_such_an_outage_but_its_command_does_not(config, relay, tmp_path):
    with (
        state_in(tmp_path),
        Sandbox.start(config, name="kept", providers={"remote": {"reconnect_timeout": 0.3}}) as box,
    ):
        process = box.spawn("exec sleep 600")
        relay.is_down = True
        relay.cut()
        with pytest.raises(ProviderError, match="may still be running"):
            process.wait(MAX_WAIT)
        relay.is_down = False
        with Sandbox.attach("kept") as again:
            eventually(lambda: not again.exists(f"/proc/{process.pid}"))
