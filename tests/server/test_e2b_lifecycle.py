"""Starting, listing, pausing and copying sandboxes, through E2B's own SDK."""

import datetime
import time

import e2b
import pytest
from e2b import Sandbox, SandboxQuery, SandboxState

from sandyard.testing._probes import eventually

pytestmark = pytest.mark.local


def seconds_left(sandbox):
    return sandbox.get_info().end_at.timestamp() - time.time()


def listed(**options):
    pages, ids = Sandbox.list(**options), []
    while pages.has_next:
        ids += [each.sandbox_id for each in pages.next_items()]
    return ids


def test_a_sandbox_is_described_and_killed(server):
    sandbox = Sandbox.create(metadata={"a": "b"}, memory_mb=256)
    info = sandbox.get_info()
    assert (info.template_id, info.metadata, info.memory_mb, info.cpu_count) == ("base", {"a": "b"}, 256, 1)
    assert sandbox.get_host(8000) == f"8000-{sandbox.sandbox_id}.localhost:{server.port}"
    assert (sandbox.is_running(), sandbox.kill(), sandbox.is_running(), sandbox.kill()) == (True, True, False, False)
    with pytest.raises(e2b.NotFoundException):
        Sandbox.connect(sandbox.sandbox_id)
    assert not list(server.state.glob("*sandboxes/*.json"))


def test_a_lower_memory_limit_is_enforced(server):
    with pytest.raises(e2b.CommandExitException, match="137"):
        Sandbox.create(memory_mb=64).commands.run("python3 -c 'b = bytearray(200 << 20); b[::4096] = bytes(51200)'")


def test_connecting_lengthens_the_lifetime_and_never_shortens_it(server):
    sandbox = Sandbox.create(timeout=100)
    sandbox.connect(timeout=10)
    assert 50 < seconds_left(sandbox) <= 100
    sandbox.connect(timeout=1000)
    assert 900 < seconds_left(sandbox) <= 1000
    sandbox.set_timeout(1)
    eventually(lambda: not sandbox.is_running())
    eventually(lambda: listed() == [])


def test_listing_filters_and_pages(server):
    odd = {"key with &=%": "välue &=%20+"}
    first, second = Sandbox.create(metadata=odd), Sandbox.create("code-interpreter-v1", metadata={"n": "2"})
    between = datetime.datetime.now(datetime.UTC)
    third = Sandbox.create(metadata=odd)
    third.pause()
    a, b, c = (each.sandbox_id for each in (first, second, third))
    assert (listed(limit=1), listed(limit=2, order="asc")) == ([c, b, a], [a, b, c])
    assert listed(query=SandboxQuery(metadata=odd)) == [c, a]
    assert listed(query=SandboxQuery(state=[SandboxState.PAUSED])) == [c]
    assert listed(query=SandboxQuery(state=list(SandboxState), template="code-interpreter-v1")) == [b]
    assert listed(query=SandboxQuery(started_after=between)) == [c]


def test_a_pause_keeps_files_variables_and_tokens_but_no_process(server):
    sandbox = Sandbox.create(envs={"A": "kept"})
    sandbox.commands.run("echo text > file; head -c 40M /dev/zero > large")
    sandbox.commands.run("sleep 100", background=True)
    assert (sandbox.pause(), sandbox.pause(), sandbox.is_running()) == (True, False, False)
    assert sandbox.get_info().state == SandboxState.PAUSED
    Sandbox.connect(sandbox.sandbox_id)
    assert sandbox.commands.run("cat file; echo $A; wc -c < large").stdout == f"text\nkept\n{40 << 20}\n"
    assert sandbox.commands.list() == []
    sandbox.pause()
    assert sandbox.kill()
    assert not list(server.state.glob("snapshots/*"))


def test_a_sandbox_can_pause_at_its_timeout_and_resume_on_use(server):
    sandbox = Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    sandbox.commands.run("echo text > file")
    sandbox.set_timeout(0)
    eventually(lambda: sandbox.get_info().state == SandboxState.PAUSED)
    assert sandbox.commands.run("cat file").stdout == "text\n"
    assert sandbox.get_info().state == SandboxState.RUNNING


def test_a_paused_sandbox_is_removed_after_its_retention(server, sandbox):
    sandbox.pause()
    with server.client() as client:
        client.put(f"/sandboxes/{sandbox.sandbox_id}/paused-retention", json={"pausedRetentionSeconds": 1})
    eventually(lambda: listed() == [] and not list(server.state.glob("snapshots/*")))


def test_a_snapshot_is_a_template_until_it_is_deleted(server, sandbox):
    sandbox.commands.run("echo first > file")
    plain = sandbox.create_snapshot()
    sandbox.commands.run("echo second > file")
    named = sandbox.create_snapshot(name="Mine")
    assert Sandbox.create(plain.snapshot_id).commands.run("cat file").stdout == "first\n"
    assert Sandbox.create("mine").commands.run("cat file").stdout == "second\n"
    assert Sandbox.list_snapshots(sandbox_id=sandbox.sandbox_id).next_items() == [named, plain]
    assert Sandbox.list_snapshots(name="mine").next_items() == [named]
    assert [Sandbox.delete_snapshot(each.snapshot_id) for each in (plain, named, named)] == [True, True, False]
    with pytest.raises(e2b.SandboxException, match="not found"):
        Sandbox.create("mine")
    assert not list(server.state.glob("snapshots/*"))


def test_forks_have_the_files_and_are_independent(server, sandbox):
    sandbox.commands.run("echo parent > file")
    first, second = sandbox.fork(count=2)
    first.commands.run("echo first > file")
    assert [each.commands.run("cat file").stdout for each in (sandbox, second)] == ["parent\n"] * 2
    assert not list(server.state.glob("snapshots/*"))


def test_metrics_have_the_use_and_the_limits(sandbox):
    sandbox.commands.run("head -c 3M /dev/zero > file")
    metric = sandbox.get_metrics()[-1]
    assert (metric.mem_total, metric.disk_total, metric.cpu_count) == (1 << 30, 1 << 30, 1)
    assert metric.disk_used >= 3 << 20
    assert metric.mem_used > 0
    assert sandbox.get_metrics(end=metric.timestamp - datetime.timedelta(hours=1)) == []


def test_a_repeated_request_starts_one_sandbox(server):
    with server.client() as client:
        replies = [client.post("/v2/sandboxes", json={}, headers={"Idempotency-Key": key}) for key in "aab"]
    first, again, other = (reply.json()["sandboxID"] for reply in replies)
    assert first == again != other


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ({"cpuCount": 2}, "at most 1"),
        ({"memoryMB": 2048}, "at most 1"),
        ({"timeout": 86401}, "at most 86400"),
        ({"timeout": -1}, "timeout"),
        ({"envVars": {"A=B": "c"}}, "envVars"),
        ({"network": {"allowOut": ["example.com"]}}, "example.com"),
        ({"network": {"allowPublicTraffic": True}}, "allow_public_traffic"),
        ({"network": {"rules": {"example.com": []}}}, "network.rules"),
        ({"volumeMounts": [{"name": "a", "path": "/a"}]}, "volumes"),
    ],
)
def test_what_cannot_be_honoured_is_refused_and_leaves_nothing(server, body, reason):
    with server.client() as client:
        reply = client.post("/v2/sandboxes", json=body)
    assert (reply.status_code, reply.json()["code"]) == (400, 400)
    assert reason in reply.json()["message"]
    assert listed() == list(server.state.glob("*sandboxes/*.json")) == []


def test_features_that_are_missing_say_so(sandbox):
    for use in (e2b.Volume.list, lambda: sandbox.update_network({"allow_internet_access": False})):
        with pytest.raises(Exception, match="This Sandyard server does not support"):
            use()


def test_asking_for_the_internet_gives_no_network_by_default(server):
    interfaces = Sandbox.create(allow_internet_access=True).commands.run("tail -n +3 /proc/net/dev | cut -d: -f1")
    assert interfaces.stdout.split() == ["lo"]
