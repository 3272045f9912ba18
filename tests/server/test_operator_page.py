"""Uses the operator's page in headless Chromium."""

import time

import e2b
import pytest
from servers.app_in_thread import app_in_thread
from servers.browser import chromium, sign_in

from sandyard.server.activity import SAMPLE_SECONDS, SAMPLES_KEPT, Sample, Slot
from sandyard.server.errors import Refusal
from sandyard.testing._probes import eventually

pytestmark = [pytest.mark.slow, pytest.mark.local("chromium")]

MARKUP = "<img src=x onerror=\"document.title='ran'\"></td><script>alert(1)</script>"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("chromium")) as browser:
        yield browser


@pytest.fixture
def tab(browser):
    with browser.tab() as tab:
        yield tab


@pytest.fixture
def app(tmp_path, monkeypatch):
    monkeypatch.setenv("SANDYARD_HOME", str(tmp_path))
    with app_in_thread() as app:
        yield app


def test_a_sandbox_appears_and_is_ended_by_keyboard_after_a_confirmation(tab, server):
    sign_in(tab, server.url, server.admin_key)
    assert tab.texts("#no-sandboxes") == ["No sandbox is running."]
    sandbox = e2b.Sandbox.create(metadata={"note": MARKUP})
    tab.wait_for("#sandboxes .id", sandbox.sandbox_id)
    assert tab.texts("#sandboxes :is(.labels, .key, .kind, .template)") == [f"note={MARKUP}", "client", "E2B", "base"]

    tab.focus("[data-order=memory]")
    tab.press("Tab", "Enter")
    assert tab.texts("#confirm-id, #confirm-key") == [sandbox.sandbox_id, "client"]
    tab.press("Enter")
    assert not tab.texts("dialog")
    assert sandbox.is_running()

    tab.press("Enter", "Tab", "Enter")
    tab.wait_for("#no-sandboxes", "No sandbox is running.")
    tab.wait_for("#events li", f"client {sandbox.sandbox_id} was ended by the operator")
    assert not sandbox.is_running()
    assert not tab.texts("dialog")
    assert not tab.errors()
    assert all(
        f"127.0.0.1:{server.port}/" in each["request"]["url"] for each in tab.events("Network.requestWillBeSent")
    )


def test_a_clients_text_stays_text_and_a_failure_to_end_is_shown(tab, app):
    async def fail():
        raise Refusal(500, MARKUP)

    app.activity.take(Slot("one", "ci", "remote", MARKUP, fail))
    app.activity.record("ci", "one", MARKUP)
    sign_in(tab, app.url, app.admin_key)
    tab.activate(".action button")
    tab.activate("#confirm")
    tab.wait_for("#confirm-problem", MARKUP)
    assert tab.texts(".template, #events .text") == [MARKUP, MARKUP]
    assert tab.evaluate("document.querySelectorAll('body :is(img[src=x], script)').length") == 0
    assert tab.evaluate("try { document.body.innerHTML = '<b>'; 'parsed' } catch { 'refused' }") == "refused"


def test_500_sandboxes_can_be_paged_sorted_and_searched_at_any_width(tab, app):
    times = [time.time() - SAMPLE_SECONDS * age for age in reversed(range(SAMPLES_KEPT))]
    for number in range(500):
        slot = app.activity.take(Slot(f"s{number:03}", f"{'k' * 62}{number % 5}", "remote", "t" * 200))
        slot.samples.extend(Sample(each, number / 100, number << 20) for each in times)
    app.activity.record(slot.key, slot.id, "e" * 1000)
    sign_in(tab, app.url, app.admin_key)
    tab.activate("[data-order=memory]")
    tab.wait_for("[aria-sort=descending]", "Memory")
    tab.activate("#next")
    tab.wait_for("#range", "51 to 100 of 500")
    assert tab.texts("#sandboxes .id") == [f"s{number}" for number in range(449, 399, -1)]
    assert tab.texts("[data-id=s449] :is(.cpus, .memory)") == ["4.49", "449 MiB"]
    assert tab.evaluate("document.querySelector('[data-id=s449] polyline').points.length") > 10
    assert len(tab.texts("#keys .nearly-full")) == 5

    tab.focus("[data-id=s410] button")
    app.activity.slots["s410"].samples.append(Sample(time.time(), 0, (449 << 20) + 1))
    tab.wait_for("#sandboxes tr:first-child .id", "s410")
    assert tab.evaluate("document.activeElement.ariaLabel") == "End s410"

    for width in (320, 700, 1010, 1280):
        tab.resize(width, 800)
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
    colours = set()
    for scheme in ("dark", "light"):
        tab.prefer(scheme)
        colours.add(tab.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(colours) == 2

    tab.type("#search", "s007")
    eventually(lambda: tab.texts("#sandboxes .id") == ["s007"])
    tab.type("#search", "nothing")
    tab.wait_for("#no-sandboxes", "No sandbox matches")
    assert not tab.errors()


def test_the_page_says_when_the_server_cannot_be_reached_and_recovers(tab, own_server):
    server = own_server()
    sign_in(tab, server.url, server.admin_key)
    server.stop()
    tab.wait_for("#problem", "The server cannot be reached.")
    server.start()
    tab.wait_for("#connection", "Live")
    assert not tab.texts("#problem")
