"""Tests how the `remote` provider reaches its server, and the features that the conformance suite leaves out."""

import asyncio
import subprocess
import sys

import pytest
from servers import package_index

from sandyard import Config, ConfigError, ProviderError, Sandbox
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.providers.registry import load_provider
from sandyard.sandboxes.providers.remote import protocol
from sandyard.sandboxes.providers.remote.connection import Server
from sandyard.sandboxes.providers.remote.options import RemoteOptions
from sandyard.testing._owners import state_in
from sandyard.testing._probes import eventually
from sandyard.testing._secrets import files_holding

pytestmark = pytest.mark.local


@pytest.fixture
def config(server):
    return Config(provider="remote", providers={"remote": {"url": server.url, "api_key": server.key}})


@pytest.mark.parametrize("url", ["http://example.com", "ws://192.0.2.1:7600", "http://localhost.example.com"])
def test_the_key_goes_to_another_machine_only_with_tls_or_permission(url):
    with pytest.raises(ConfigError, match="has no TLS"):
        Server.of(RemoteOptions(url=url, api_key="key"))
    assert Server.of(RemoteOptions(url=url, api_key="key", allow_insecure=True)).url == url


def test_a_missing_or_wrong_option_is_named(config):
    for options, kind, reason in (
        ({"url": None}, ConfigError, "providers.remote.url: set it"),
        ({"url": "https://key@example.com"}, ConfigError, "with no key in it"),
        ({"api_key": None}, ConfigError, "SANDYARD_API_KEY"),
        ({"api_key": "e2b_00"}, ProviderError, "does not accept this key"),
    ):
        with pytest.raises(kind, match=reason):
            Sandbox.start(config, providers={"remote": options})


@pytest.mark.parametrize(("version", "advice"), [(0, "this machine"), (2, "the server")])
def test_another_version_of_the_protocol_says_what_to_upgrade(config, monkeypatch, version, advice):
    monkeypatch.setattr(protocol, "VERSION", version)
    with pytest.raises(ProviderError, match=f"runs Sandyard .* version 1 of the remote protocol.* Upgrade {advice}"):
        Sandbox.start(config)


@pytest.mark.slow
async def test_a_start_that_is_cancelled_during_the_operators_setup_leaves_nothing(own_server):
    server = own_server(setup=["sleep 600"])
    config = Config(provider="remote", providers={"remote": {"url": server.url, "api_key": server.key}})
    provider = load_provider("remote", config)
    starting = asyncio.create_task(Sandbox.astart(config))
    await asyncio.to_thread(eventually, lambda: [*server.state.glob("unnamed/*.json")])
    starting.cancel()
    await asyncio.wait([starting])
    assert await background.arun(provider.list()) == []
    assert [*server.state.glob("unnamed/*.json")] == []


def test_the_key_is_not_stored(config, server, tmp_path, monkeypatch):
    monkeypatch.setenv("SANDYARD_API_KEY", server.key)
    with state_in(tmp_path), Sandbox.start(config, name="kept", setup=["true"]):
        assert files_holding(server.url, tmp_path)
        assert files_holding(server.key, tmp_path) == []


def test_the_provider_loads_without_websockets_and_names_the_extra():
    program = """
import sys
sys.modules["websockets"] = None
import sandyard
sandyard.Sandbox.start(provider="remote", providers={"remote": {"url": "http://127.0.0.1:1", "api_key": "key"}})
"""
    assert (
        "pip install 'sandyard[remote]'"
        in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    )


@pytest.mark.slow
def test_a_private_authority_is_trusted_only_if_it_is_named(own_server, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -days 1 -addext"
    subprocess.run([*request.split(), "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key], check=True)
    server = own_server("--tls-cert", str(certificate), "--tls-key", str(key))
    config = Config(provider="remote", providers={"remote": {"url": server.url, "api_key": server.key}})
    with pytest.raises(ProviderError, match=r"not trusted.*ca_file"):
        Sandbox.start(config)
    with Sandbox.start(config, providers={"remote": {"ca_file": certificate}}) as box:
        assert box.run("echo over TLS").stdout == "over TLS\n"


@pytest.mark.slow
def test_packages_are_built_by_the_client_and_reach_a_fork(config, tmp_path):
    package_index.repack_with_dependencies(tmp_path, "idna")
    with Sandbox.start(config, packages=["idna"], build={"find_links": [tmp_path]}) as box, box.fork() as fork:
        for each in (box, fork):
            assert each.python("import idna; idna.__file__").value.startswith("'/.packages/")
            assert each.run("python -c 'import idna; print(idna.__file__)'").stdout.startswith("/.packages/")
