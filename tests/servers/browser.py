"""Drives headless Chromium over its DevTools protocol. The browser can resolve no name but localhost's."""

import base64
import itertools
import json
import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress

from websockets.sync.client import connect

from sandyard.testing._probes import eventually

PATIENCE = 60
FLAGS = [
    "--headless",
    "--no-sandbox",  # Chromium's own sandbox does not start as root, nor in most containers.
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-background-timer-throttling",
    "--disable-renderer-backgrounding",
    "--disable-component-update",
    "--disable-extensions",
    "--disable-popup-blocking",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE *.localhost, EXCLUDE 127.0.0.1",
    "--remote-debugging-port=0",
]
KEY_CODES = {"Tab": 9, "Enter": 13}


@contextmanager
def chromium(folder):
    command = ["chromium", *FLAGS, f"--user-data-dir={folder}", "about:blank"]
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder)}
    with ExitStack() as stack:
        log = stack.enter_context((folder / "chromium.log").open("wb"))
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        stack.callback(process.wait)
        stack.callback(_kill_group, process.pid)
        address = folder / "DevToolsActivePort"
        eventually(lambda: address.exists() and len(address.read_text().split()) == 2)
        port, path = address.read_text().split()
        url = f"ws://127.0.0.1:{port}{path}"
        yield Browser(stack.enter_context(connect(url, proxy=None, max_size=None, max_queue=None, ping_interval=None)))


def sign_in(tab, origin, key):
    """Open the operator's page as http://KEY@host:port/, and wait until it has shown the server's state."""
    tab.open(origin.replace("//", f"//{key}@"))
    tab.wait_for("#connection", "Live")


def _kill_group(pid):
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


class Browser:
    def __init__(self, socket):
        self._socket, self._ids, self.events = socket, itertools.count(1), []

    def call(self, method, session=None, **params):
        message = {"id": next(self._ids), "method": method, "params": params}
        self._socket.send(json.dumps(message | ({"sessionId": session} if session else {})))
        while (reply := json.loads(self._socket.recv(PATIENCE))).get("id") != message["id"]:
            self.events.append(reply)
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply["result"]

    @contextmanager
    def tab(self):
        """Open a tab that shares no credentials with earlier ones."""
        context = self.call("Target.createBrowserContext")
        try:
            yield Tab(self, context)
        finally:
            self.call("Target.disposeBrowserContext", **context)


class Tab:
    def __init__(self, browser, context):
        self.browser, self.context = browser, context
        target = browser.call("Target.createTarget", url="about:blank", **context)
        self._session = browser.call("Target.attachToTarget", flatten=True, **target)["sessionId"]
        for domain in ("Log", "Network", "Page", "Runtime"):
            self.call(f"{domain}.enable")
        self.resize(1280, 900)

    def call(self, method, **params):
        return self.browser.call(method, self._session, **params)

    def open(self, url):
        return self.call("Page.navigate", url=url)

    def follow_link(self, url):
        """Go to `url` from the present page, which sends a referrer if that page allows one."""
        self.evaluate(f"setTimeout(() => location = {json.dumps(url)})")
        eventually(lambda: any(each["frame"]["url"] == url for each in self.events("Page.frameNavigated")))

    def resize(self, width, height):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)

    def prefer(self, scheme):
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])

    def evaluate(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def texts(self, selector):
        """Return the text of each visible element that matches."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.filter(each => each.checkVisibility()).map(each => each.textContent)")

    def wait_for(self, selector, text=""):
        eventually(lambda: any(text in each for each in self.texts(selector)))

    def focus(self, selector):
        self.evaluate(f"document.querySelector({json.dumps(selector)}).focus()")

    def press(self, *keys):
        for key, kind in itertools.product(keys, ("keyDown", "keyUp")):
            text = "\r" if (key, kind) == ("Enter", "keyDown") else ""
            self.call("Input.dispatchKeyEvent", type=kind, key=key, text=text, windowsVirtualKeyCode=KEY_CODES[key])

    def activate(self, selector):
        self.focus(selector)
        self.press("Enter")

    def type(self, selector, text):
        self.evaluate(f"document.querySelector({json.dumps(selector)}).select()")
        self.focus(selector)
        self.call("Input.insertText", text=text)

    def events(self, method):
        self.browser.call("Browser.getVersion")  # Its reply comes after the events that are waiting to be read.
        mine = (each for each in self.browser.events if each.get("sessionId") == self._session)
        return [each["params"] for each in mine if each.get("method") == method]

    def errors(self):
        """Return what the browser's console would show in red."""
        logged = [each["entry"] for each in self.events("Log.entryAdded")]
        return [each for each in logged if each["level"] == "error"] + self.events("Runtime.exceptionThrown")

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])
