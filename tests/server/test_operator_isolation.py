"""Checks in Chromium that a sandbox's page cannot use the admin key that the browser remembers."""

import base64
import json
from pathlib import Path

import e2b
import pytest
from servers.browser import chromium, sign_in

from sandyard.testing._probes import eventually

pytestmark = [pytest.mark.slow, pytest.mark.local("chromium")]

PROBE = Path(__file__).with_name("operator_probe.html").read_text()
# This site notes every request's headers. At /login it asks for credentials in the server's own words.
SITE = """
import http.server

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        with open("requests.txt", "a") as log:
            print(self.path, self.headers, file=log)
        path, _, query = self.path.partition("?")
        self.send_response({"/redirect": 307, "/login": 401}.get(path, 200))
        self.send_header("Location", query)
        self.send_header("WWW-Authenticate", open("challenge.txt").read())
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(open("probe.html", "rb").read())

    do_DELETE = do_GET

http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
"""


def probe(tab, origin, sandbox, left_out=None):
    eventually(lambda: tab.evaluate("typeof probe") == "function")
    return tab.evaluate(f"probe(...{json.dumps([origin, sandbox.sandbox_id, left_out])})")


def test_a_sandboxs_page_or_download_can_neither_read_nor_act_nor_get_the_key(own_server, tmp_path):
    server = own_server(server={"allow_public_traffic": True})
    admins, clients = e2b.Sandbox.create(api_key=server.admin_key), e2b.Sandbox.create()
    with server.client("") as client:
        clients.files.write("challenge.txt", client.get("/").headers["www-authenticate"])
        clients.files.write("probe.html", PROBE)
        clients.files.write("serve.py", SITE)
        clients.commands.run("python3 serve.py", background=True).disconnect()
        host = clients.get_host(8000)
        eventually(lambda: client.get("/", headers={"Host": host}).status_code == 200)
    # As with a real `server.domain`, the second pair of hosts are one site, to which a browser gives the key freely.
    same_site = f"http://team.localhost:{server.port}"
    pages = {server.url: f"http://{host}/", same_site: f"http://{host.replace('.', '.team.')}/"}

    def check_that_all_is_blocked(origin):
        outcomes = probe(tab, origin, admins)
        assert outcomes == dict.fromkeys(outcomes, "blocked")
        assert admins.is_running()

    with chromium(tmp_path) as browser, browser.tab() as tab:
        for origin, page in pages.items():
            sign_in(tab, origin, server.admin_key)
            tab.follow_link(page)
            check_that_all_is_blocked(origin)
            assert tab.evaluate("document.referrer") == ""
        tab.evaluate("void fetch('/login')")
        eventually(lambda: "/login" in clients.files.read("requests.txt"))

        # A signed URL has the origin of the operator's page, so it must be saved and not shown.
        downloads, url = tmp_path / "downloads", clients.download_url("probe.html")
        assert url.startswith(f"{server.url}/")
        browser.call("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(downloads), **tab.context)
        assert tab.open(url)["isDownload"]
        eventually((downloads / "probe.html").exists)
        tab.open((downloads / "probe.html").as_uri())
        check_that_all_is_blocked(server.url)

        received = clients.files.read("requests.txt")
        assert server.admin_key not in received
        assert base64.b64encode(f"{server.admin_key}:".encode()).decode() not in received

        # The browser has remembered the key all along: the same script succeeds from the server's own origin.
        tab.open(f"{server.url}/health")
        eventually(lambda: tab.evaluate("location.pathname + document.readyState") == "/healthcomplete")
        tab.evaluate(PROBE.partition("<script>")[2].partition("</script>")[0])
        outcomes = probe(tab, server.url, admins, left_out="form")  # A reply of 204 loads no page.
        assert admins.sandbox_id in outcomes["overview"]
        assert "blocked" not in [outcomes[name] for name in ("page", "metrics", "image")]
        with pytest.raises(e2b.NotFoundException):
            admins.get_info()
