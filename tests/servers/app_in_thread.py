"""Runs the server's application in a thread, so that a test can put made-up sandboxes in its `Activity`."""

import asyncio
import socket
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import uvicorn

from sandyard import Config
from sandyard.sandboxes.concurrency import background
from sandyard.server import keys
from sandyard.server.app import build_app
from sandyard.server.context import Context
from sandyard.testing._probes import eventually


@contextmanager
def app_in_thread(**settings):
    """Give the server's `url`, its `admin_key` and its `activity`. The state folder must be the test's own."""
    admin_key = background.run(keys.create("admin", is_admin=True))
    context = Context(Config(provider="local", server=settings), "localhost")
    server = uvicorn.Server(uvicorn.Config(build_app(context), log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=asyncio.run, args=[server.serve([listener])], daemon=True)
        thread.start()
        try:
            eventually(lambda: server.started)
            yield SimpleNamespace(url=url, admin_key=admin_key, activity=context.activity)
        finally:
            server.should_exit = True
            thread.join()
