"""Starts sandboxes in every way, and prints each blocking call and each import that ran on the background loop.

It runs as a process of its own, so that nothing has been imported or cached yet. Settings come from the current folder.
"""

import json
import os
import selectors
import ssl
import sys
import threading
import traceback

from blockbuster import BlockBuster, BlockBusterFunction

# The functions, as (file, name), that are allowed to block the loop. This covers everything that they call.
ALLOWED = {
    ("state/audit.py", "record"),  # One short append, which keeps the events in order.
    ("providers/local/instances.py", "_spawn"),  # `--die-with-parent` needs a long-lived parent thread.
    ("daytona/v2/_events.py", "attach_hub"),  # Daytona's SDK must run this on the loop, once per API key.
}
NEVER_WAIT = {"os.getcwd", "os.path.abspath"}  # The kernel has the current folder's name in memory.
AUDITED = {"open", "os.chmod", "os.listdir", "os.scandir", "subprocess.Popen", "socket.getaddrinfo"}

# For a secret's host, the proxy terminates TLS itself, and connects to that host only after a request arrives.
ASK_FOR_CERTIFICATE = """
import http.client, os, sys, urllib.parse
connection = http.client.HTTPSConnection(urllib.parse.urlsplit(os.environ["HTTPS_PROXY"]).netloc)
connection.set_tunnel(sys.argv[1])
connection.connect()
print(bool(connection.sock.getpeercert()))
"""

found = {}
_noting = threading.local()


def note(what, allowed=ALLOWED):
    if threading.current_thread().name != "sandyard" or getattr(_noting, "is_busy", False):
        return
    _noting.is_busy = True
    try:
        frames = [(frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe(1))]
        # During an import, record only the outermost import, and ignore what the imported module does.
        if sum(code.co_name == "_find_and_load" for code, _ in frames) > what.startswith("import") or any(
            code.co_filename.endswith(file) and code.co_name == name for code, _ in frames for file, name in allowed
        ):
            return
        ours = [
            f"{code.co_filename.rpartition('/sandyard/')[2]}:{line} {code.co_name}"
            for code, line in frames
            if "/sandyard/sandboxes/" in code.co_filename and not code.co_filename.endswith("background.py")
        ]
        found.setdefault(" < ".join(ours[:3]) or f"{frames[-1][0].co_filename}", set()).add(what)
    finally:
        _noting.is_busy = False


class ImportWatcher:
    def find_spec(self, name, path=None, target=None):
        note(f"import {name}", allowed=())


def watch():
    """Record blocking calls, instead of raising as blockbuster does, so that one run shows them all."""

    def noting(function):
        is_harmless = function.can_block_predicate
        allowed = ALLOWED | {(file, name) for file, names in function.can_block_functions for name in names}
        return lambda *args, **kwargs: is_harmless(*args, **kwargs) or note(function.full_name, allowed) or True

    certificates = ("load_cert_chain", "load_verify_locations", "set_default_verify_paths")
    functions = [function for name, function in BlockBuster().functions.items() if name not in NEVER_WAIT]
    functions += [BlockBusterFunction(os, "lstat"), *(BlockBusterFunction(ssl.SSLContext, n) for n in certificates)]
    for function in functions:
        function.can_block_predicate = noting(function)
        function.activate()
    sys.addaudithook(lambda event, _: event in AUDITED and note(event))
    sys.meta_path.insert(0, ImportWatcher())

    from sandyard.sandboxes.concurrency import event_loop

    event_loop._Selector.select = selectors.DefaultSelector.select  # Sandyard's version would turn blockbuster off.


def start_in_every_way():
    from sandyard import Sandbox, SandboxManager

    with Sandbox.start() as box:
        assert box.run("cat made /data/given").stdout == "made\ngiven\n"
        assert box.run(["python", "-c", ASK_FOR_CERTIFICATE, box.config.secrets["TOKEN"].hosts[0]]).stdout == "True\n"
        snapshot = box.snapshot()
    with SandboxManager() as manager, manager.lease() as leased:  # from the cached setup
        assert leased.read_text("made") == "made\n"
    Sandbox.start(name="watched", snapshot=snapshot, ttl="2m").close()


def attach_and_destroy():
    from sandyard import Sandbox

    box = Sandbox.attach("watched")
    try:
        assert box.run("cat made").stdout == "made\n"
    finally:
        box.destroy()


def block_on_purpose():
    from sandyard.sandboxes.concurrency import background

    async def block():
        import colorsys  # noqa: F401

        ssl.create_default_context()
        with open(__file__) as file:
            file.read()

    background.run(block())


if __name__ == "__main__":
    watch()
    globals()[sys.argv[1]]()
    print(json.dumps({place: sorted(calls) for place, calls in found.items()}))
