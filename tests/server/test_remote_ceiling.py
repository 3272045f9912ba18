"""Tests that a `remote` client stays within the operator's settings, whatever it sends."""

import json
import math
import signal
import socket

import pytest
from pydantic import TypeAdapter
from servers.sandyard_server import Server

from sandyard import Config, ConfigError, Mount, ProviderError, Sandbox, SandboxLostError, SandyardWarning
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.providers.registry import load_provider
from sandyard.testing._owners import state_in
from sandyard.testing._probes import eventually, python
from sandyard.testing._secrets import fetch, files_holding, recording

pytestmark = pytest.mark.local

GET = "import sys, urllib.request; print(urllib.request.urlopen(urllib.request.Request(sys.argv[1], headers={'Authorization': 'x'})).read().decode())"  # noqa: E501


@pytest.fixture(scope="module")
def site():
    with recording() as site:
        yield site


@pytest.fixture(scope="module")
def strict_server(tmp_path_factory, site):
    templates = {
        "prepared": {
            "setup": ['echo "[$GIVEN$TOKEN] $OWN" > /tmp/seen', f"{python(GET)} {site.url} >> /tmp/seen"],
            "env": {"OWN": "operator"},
            "workdir": "/job",
            "preload": ["decimal"],
        }
    }
    server = Server(
        tmp_path_factory.mktemp("server"),
        limits={"memory": "256m", "disk": "32m", "timeout": 60, "cpu_time": 50},
        network={"allow": [site.host]},
        server={"max_ttl": 600, "sandboxes_per_key": 3, "templates": templates},
    )
    server.environment["SERVERS_OWN"] = "a value of the server's"
    with server:
        yield server


@pytest.fixture
def config(strict_server, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("SANDYARD_API_KEY", strict_server.key)
    with state_in(tmp_path_factory.mktemp("state")):
        yield Config(provider="remote", providers={"remote": {"url": strict_server.url}})


def raw_call(box, operation, **arguments):
    return background.run(box._session.channel.call(operation, arguments, TypeAdapter(object), reply_timeout=30))


def logged(server):
    return [json.loads(line) for line in (server.state / "audit" / "audit.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"limits": {"memory": "1g"}}, "limits.memory: this server allows at most 256"),
        ({"limits": {"timeout": "inf"}}, "limits.timeout: this server allows at most 60"),
        ({"network": {"allow": ["example.com"]}}, "does not let sandboxes reach example.com"),
        ({"network": {"direct": True}}, "network.direct"),
        ({"secrets": {"TOKEN": {"from_env": "SANDYARD_API_KEY", "hosts": ["example.com"]}}}, "reach example.com"),
        ({"user": "root"}, "server.allow_root"),
        ({"user": "0"}, "server.allow_root"),
        ({"image": "sandyard-python"}, "server.allow_images"),
        ({"ttl": 601}, "at most 600 seconds"),
        ({"workdir": "/usr/lib"}, "keeps /usr/lib for the system"),
        ({"mounts": {"/opt/python": Mount(__file__.rpartition("/")[0], mode="copy")}}, "keeps /opt/python"),
        ({"providers": {"remote": {"template": "absent"}}}, "This server has: base, .*prepared"),
        ({"preload": ["json"]}, "preload: .*template"),
        ({"system_packages": ["git"]}, "system_packages: .*template"),
    ],
)
def test_a_setting_above_the_ceiling_is_refused(config, fields, reason):
    with pytest.raises(ConfigError, match=reason):
        Sandbox.start(config, **fields)


def test_a_call_above_the_ceiling_is_refused_and_the_sandbox_goes_on(config):
    with Sandbox.start(config) as box:
        assert (box.config.limits.memory, box.config.limits.timeout) == (256 << 20, 60)
        for call, reason in (
            (lambda: box.run("touch ran", timeout=61), "timeout: this server allows at most 60 s"),
            (lambda: box.run("touch ran", timeout=math.inf), "timeout: this server allows"),
            (lambda: box.run("touch ran", cpu_time=51), "cpu_time: this server allows at most 50 s"),
            (lambda: box.python("open('ran', 'w')", timeout=61), "timeout: this server allows"),
            (lambda: box.extend(601), "at most 600 s"),
            (lambda: raw_call(box, "run", command="touch ran", timeout=0, keep=1), "timeout: "),
            (lambda: raw_call(box, "run", command="touch ran", timeout=math.nan, keep=1), "timeout: "),
            (lambda: raw_call(box, "run", command="touch ran", timeout=1, keep=1, later=1), "runs Sandyard .*later"),
            (lambda: raw_call(box, "stay"), "started with a name"),
            (lambda: raw_call(box, "run", command=[0] * 30_000), "more than 20000 values"),
        ):
            with pytest.raises(ConfigError, match=reason):
                call()
        for operation in ("accept", "hello", "fill_layer", "python", "unheard_of"):
            with pytest.raises(ConfigError, match=f"does not allow the operation '{operation}'"):
                raw_call(box, operation)
        assert box.spawn("ls").wait().stdout == ""


def test_the_server_supplies_the_python_sessions_program(config):
    with Sandbox.start(config) as box:
        request = json.dumps({"code": "open('code', 'w')", "max_value": 10})
        program = "open('program', 'w')"
        raw_call(box, "python_call", request=request, program=program, session="default", timeout=30, keep=100)
        assert [entry.name for entry in box.listdir()] == ["code"]


def test_the_operators_setup_gets_its_own_network_and_none_of_the_clients_variables(
    config, strict_server, site, monkeypatch
):
    monkeypatch.setenv("TOKEN", "the-clients-value")
    config = config.merge(providers={"remote": {"template": "prepared"}}, env={"GIVEN": "client", "PATH": "/a:$PATH"})
    with Sandbox.start(config) as box:
        assert box.run('cat /tmp/seen; echo "$GIVEN $OWN $PWD"').stdout == "[] operator\nok\nclient operator /job\n"
        assert box.run('echo "$PATH"', env={"PATH": "/b:$PATH"}).stdout.startswith("/b:/a:/")
        assert box.python("import os, sys; os.environ['GIVEN'], 'decimal' in sys.modules").value == "('client', True)"
        assert "403" in box.run(f"{python(GET)} {site.url}").stderr
        snapshot = box.snapshot()
    with Sandbox.start(config, snapshot=snapshot, providers={"remote": {"template": None}}) as fork:
        assert fork.run("echo $OWN").stdout == "operator\n"
    with Sandbox.start(config, secrets={"TOKEN": {"from_env": "TOKEN", "hosts": [site.host]}}) as box:
        assert box.read_text("/tmp/seen") == "[] operator\nok\n"
    Sandbox.start(config, workdir="/elsewhere").close()
    assert len([*strict_server.state.glob("snapshots/setup-*.json")]) == 1


def test_a_client_cannot_hide_anything_in_the_servers_log(config, strict_server, site, monkeypatch):
    monkeypatch.setenv("TOKEN", "second-word")
    secrets = {"TOKEN": {"from_env": "TOKEN", "hosts": [site.host]}}
    with Sandbox.start(config, env={"A": "first-word"}, secrets=secrets) as box:
        box.run("echo first-word second-word third-word; exit 3", env={"B": "third-word"})
        box.python("'first-word'")
        box.write_text("first-word", "")
    command, code, file = [each for each in logged(strict_server) if "first-word" in str(each)]
    assert (command["command"], command["exit_code"]) == ("echo first-word second-word third-word; exit 3", 3)
    assert (code["code"], file["path"]) == ("'first-word'", "/workspace/first-word")


@pytest.mark.slow
def test_a_named_sandbox_outlives_the_server_which_stores_no_secret(config, strict_server, site, monkeypatch):
    monkeypatch.setenv("SERVERS_OWN", "sent-by-the-client")
    secrets = {"TOKEN": {"from_env": "SERVERS_OWN", "hosts": [site.host]}}
    with pytest.warns(SandyardWarning, match="will end this sandbox in (5..|600) s"):
        Sandbox.start(config, name="kept", ttl="1h", env={"GIVEN": "a-private-variable"}, secrets=secrets).close()
    with Sandbox.start(config, providers={"remote": {"reconnect_timeout": 120}}) as unnamed:
        strict_server.stop(signal.SIGKILL)
        strict_server.start()
        with pytest.raises(SandboxLostError, match="has been restarted"):
            unnamed.run("true")
    with Sandbox.attach("kept") as box:
        assert box.run(f"echo $GIVEN; {fetch(site)}").stdout == "a-private-variable\nok\n"
        assert site.requests[-1][1] == "Bearer sent-by-the-client"
        for value in ("sent-by-the-client", "a-private-variable", strict_server.key):
            assert files_holding(value, strict_server.folder) == []
        box.destroy()
    assert [*strict_server.state.glob("s*/remote-*.json")] == []


@pytest.mark.slow
def test_a_key_has_a_quota_and_only_its_own_sandboxes_until_it_is_removed(config, strict_server):
    other = config.merge(providers={"remote": {"api_key": strict_server.new_key("other")}})
    with Sandbox.start(other) as first, Sandbox.start(other), Sandbox.start(other):
        with pytest.raises(ProviderError, match="This key has 3 sandboxes running"):
            Sandbox.start(other)
        stranger = load_provider("remote", config)
        assert background.run(stranger.list()) == []
        background.run(stranger.destroy(first.id))
        running = first.spawn("sleep 50")
        strict_server.command("keys", "rm", "other")
        with pytest.raises(SandboxLostError, match="removed its key"):
            running.wait()
        eventually(lambda: not [*strict_server.state.glob("unnamed/*.json")])


def test_mounts_must_fit_the_operators_disk_limit(config, tmp_path):
    with Sandbox.start(config, limits={"disk": "4m"}, mounts={"/data": tmp_path}) as box:
        assert box.run("head -c 16000000 /dev/zero > /data/fill && rm /data/fill").ok
        assert not box.run("head -c 40000000 /dev/zero > /data/fill; status=$?; rm /data/fill; exit $status").ok
        assert box.run("head -c 8000000 /dev/zero > fill").limit == "disk"


@pytest.mark.slow
@pytest.mark.docker
def test_mounts_must_fit_where_the_disk_limit_is_only_watched(own_server, tmp_path):
    server = own_server(provider="docker", image="sandyard-python", limits={"disk": "16m"})
    options = {"remote": {"url": server.url, "api_key": server.key}}
    mounts = {"/srv/data": Mount(tmp_path, exclude=["fill"])}
    with Sandbox.start(provider="remote", providers=options, limits={"disk": "4m"}, mounts=mounts) as box:
        assert box.run("head -c 8000000 /dev/zero > /srv/data/fill").ok
        assert box.run("head -c 24000000 /dev/zero > /srv/data/fill").limit == "disk"
        with pytest.raises(SandboxLostError, match="far larger"):  # noqa: PT012
            box.write_bytes("/srv/data/fill", bytes(64 << 20))
            box.run("true")


def test_a_server_refuses_to_be_its_own_provider(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = Server(tmp_path, provider="remote", providers={"remote": {"url": f"http://127.0.0.1:{port}"}})
    server.port = port
    with pytest.raises(AssertionError, match='a server cannot use "remote"'):
        server.start()
