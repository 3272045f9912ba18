"""Tests the routes behind the operator's page, and the metrics."""

import time
from types import SimpleNamespace

import e2b
import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from servers.app_in_thread import app_in_thread

from sandyard import Sandbox, SandyardError
from sandyard.sandboxes.settings.server import ServerSettings
from sandyard.server import activity
from sandyard.server.activity import Activity, Sample, Slot
from sandyard.server.errors import Refusal
from sandyard.testing._probes import eventually, in_background

pytestmark = pytest.mark.local

PAGES = ["/", "/metrics", "/operator/overview", "/operator/static/page.js", "/operator/static/page.css"]


@pytest.fixture
def admin(server):
    with server.client(server.admin_key) as client:
        yield client


@pytest.fixture
def app(tmp_path, monkeypatch):
    monkeypatch.setenv("SANDYARD_HOME", str(tmp_path))
    monkeypatch.setattr(activity, "SAMPLE_SECONDS", 0.05)
    with app_in_thread(sandboxes_per_key=60) as app:
        options = {"auth": (app.admin_key, ""), "headers": {"Origin": app.url}, "timeout": 60, "trust_env": False}
        with httpx.Client(base_url=app.url, **options) as app.client:
            yield app


def overview(client, **params):
    return client.get("/operator/overview", params=params).raise_for_status().json()


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").raise_for_status().text)
    [value] = [each.value for family in families for each in family.samples if (name, labels) == each[:2]]
    return value


@pytest.mark.parametrize("path", PAGES)
def test_only_an_admin_key_opens_it_and_nothing_is_cached_or_framed(server, admin, path):
    with server.client("") as nobody, server.client() as client:
        assert nobody.get(path).status_code == 401
        assert client.get(path).status_code == 403
        assert nobody.get(path, auth=(server.admin_key, "")).status_code == 200
    headers = admin.get(path).headers
    assert headers["cache-control"] == "no-store"
    assert {"default-src 'none'", "frame-ancestors 'none'"} <= set(headers["content-security-policy"].split("; "))


@pytest.mark.parametrize("name", ["none.js", "%2e%2e", "..%2froutes.py"])
def test_no_other_file_is_served(admin, name):
    assert admin.get(f"/operator/static/{name}").status_code == 404


def test_ending_needs_an_admin_key_and_the_servers_own_origin(server, admin, sandbox):
    path, own = f"/operator/sandboxes/{sandbox.sandbox_id}", {"Origin": server.url}
    assert admin.delete(path).status_code == 403
    for origin in ("null", "http://example.com", f"{server.url}0", server.url.replace("http", "ftp")):
        assert admin.delete(path, headers={"Origin": origin}).status_code == 403
    with server.client() as owner:
        assert owner.delete(path, headers=own).status_code == 403
    assert sandbox.is_running()

    assert admin.delete(path, headers=own).status_code == 204
    assert not sandbox.is_running()
    assert admin.delete(path, headers=own).status_code == 404
    events = [each["text"] for each in overview(admin)["events"] if each["sandbox"] == sandbox.sandbox_id]
    assert events == ["was ended by the operator", "started"]


def test_a_paused_sandbox_is_listed_last_counted_and_can_be_ended(server, admin, sandbox):
    paused = e2b.Sandbox.create(metadata={"job": "a\u202eb\n" + "c" * 1000})
    paused.pause()
    shown = overview(admin)
    rows = shown["sandboxes"]["rows"]
    assert [(row["id"], row["key"], row["kind"], row["template"], row["state"]) for row in rows] == [
        (sandbox.sandbox_id, "client", "e2b", "base", "running"),
        (paused.sandbox_id, "client", "e2b", "base", "paused"),
    ]
    assert rows[1]["labels"] == ["job=a\ufffdb " + "c" * 76 + "…"]
    [use] = [each for each in shown["keys"] if each["name"] == "client"]
    assert (use["running"], use["paused"]) == (1, 1)
    assert metric(admin, "sandyard_sandboxes_running", key="client", kind="e2b") == 1
    assert metric(admin, "sandyard_sandboxes_paused", key="client") == 1

    admin.delete(f"/operator/sandboxes/{paused.sandbox_id}", headers={"Origin": server.url}).raise_for_status()
    assert metric(admin, "sandyard_stored", key="client") == use["stored"] - 1
    with pytest.raises(e2b.NotFoundException):
        paused.connect()


def test_ending_the_sandbox_of_a_program_ends_its_request(server, admin):
    program = {"language": "bash", "code": "sleep 100", "run_timeout": 100}
    with server.client() as client:
        reply = in_background(lambda: client.post("/run_code", json=program))
        [row] = eventually(lambda: overview(admin, search="run_code running")["sandboxes"]["rows"])
        admin.delete(f"/operator/sandboxes/{row['id']}", headers={"Origin": server.url}).raise_for_status()
        assert reply.result(60).json()["status"] != "Success"
    assert not overview(admin, search="run_code")["sandboxes"]["rows"]


def test_a_sandbox_is_sampled_and_is_destroyed_if_its_slot_has_no_other_way_to_end(app):
    slot = app.activity.take(Slot("one", "ci", "run_code", "base"))
    assert app.client.delete("/operator/sandboxes/one").status_code == 409
    with Sandbox.start(provider="local") as slot.box:
        slot.box.python("import time\nheld = b'x' * (40 << 20)\nwhile time.process_time() < 0.3: pass").check()
        eventually(lambda: metric(app.client, "sandyard_cpu_seconds_total", key="ci") >= 0.2)
        eventually(lambda: metric(app.client, "sandyard_memory_bytes", key="ci") >= 40 << 20)
        eventually(lambda: any(memory >= 40 << 20 for *_, memory in overview(app.client)["totals"][:-1]))
        assert any(cpus for _, cpus, _ in overview(app.client)["sandboxes"]["rows"][0]["history"])

        assert app.client.delete("/operator/sandboxes/one").status_code == 204
        with pytest.raises(SandyardError):
            slot.box.run("true")
    assert [each["text"] for each in overview(app.client)["events"]] == ["was ended by the operator"]


def test_sandboxes_are_searched_sorted_and_sent_a_page_at_a_time(app):
    for number in range(60):
        slot = app.activity.take(Slot(f"s{number}", "ci", "remote", "Odd" if number % 2 else "even"))
        slot.samples.extend([Sample(time.time(), 0, number)] * bool(number))
    with pytest.raises(Refusal):
        app.activity.take(Slot("extra", "ci", "remote", "base"))

    def ids(**params):
        return [int(row["id"][1:]) for row in overview(app.client, **params)["sandboxes"]["rows"]]

    assert ids(order="memory", descending=True) == list(range(59, 9, -1))
    assert ids(order="memory", descending=True, page=7) == list(range(9, -1, -1))
    assert ids(order="memory", search="oDD s5") == [5, 51, 53, 55, 57, 59]
    assert app.client.get("/operator/overview?order=samples").status_code == 400
    assert metric(app.client, "sandyard_sandbox_starts_total", key="ci", kind="remote") == 60
    assert metric(app.client, "sandyard_refusals_total", key="ci") == 1
    assert metric(app.client, "sandyard_quota", setting="sandboxes_per_key") == 60


async def test_cpu_time_from_before_a_restart_is_not_counted_as_new(monkeypatch):
    readings = iter([100, 103])

    async def usage(_):
        return SimpleNamespace(cpu_time=next(readings), memory=1)

    monkeypatch.setattr(activity.internal, "usage_without_disk", usage)
    counts = Activity(ServerSettings())
    slot = counts.take(Slot("old", "ci", "e2b", "base", box=object()), is_new=False)
    await counts.sample(slot)
    await counts.sample(slot)
    assert (slot.samples[0].cpus, counts.cpu_time) == (0, {"ci": 3})
