"""Starts `sandyard serve` for the tests, and points E2B's SDKs at it."""

from contextlib import ExitStack

import e2b
import pytest
from servers.sandyard_server import Server

# Without this, the default interpreter template would ask a package index for pandas.
NO_PACKAGES = {"code-interpreter-v1": {}}


def use(server, monkeypatch):
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    return server


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), server={"templates": NO_PACKAGES}) as server:
        yield server


@pytest.fixture
def server(shared_server, monkeypatch):
    """A server with the default settings, on `local`. The sandboxes of its client's key end with the test."""
    yield use(shared_server, monkeypatch)
    with shared_server.client() as client:
        for each in client.get("/v2/sandboxes", params={"limit": 1000}).json():
            client.delete(f"/sandboxes/{each['sandboxID']}")
    assert "Traceback" not in shared_server.log, shared_server.log


@pytest.fixture
def own_server(tmp_path_factory, monkeypatch):
    """Call it with flags and settings to start a server for this test alone."""
    with ExitStack() as servers:

        def start(*arguments, **settings):
            settings["server"] = {"templates": NO_PACKAGES, **settings.get("server", {})}
            server = Server(tmp_path_factory.mktemp("server"), *arguments, **settings)
            return use(servers.enter_context(server), monkeypatch)

        yield start


@pytest.fixture
def sandbox(server):
    return e2b.Sandbox.create()
