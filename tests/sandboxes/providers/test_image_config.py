"""What `Sandbox.image_config` reports."""

import pytest

from sandyard import Sandbox


@pytest.mark.docker
@pytest.mark.parametrize("provider", ["docker", pytest.param("local", marks=pytest.mark.local("skopeo"))])
def test_an_image_reports_its_own_settings_and_not_the_sandboxs(provider):
    options = {provider: {"pull": False}}
    with Sandbox.start(provider=provider, image="sandyard-python", user="root", providers=options) as box:
        assert box.image_config == {"User": "", "WorkingDir": "", "Entrypoint": (), "Cmd": ("bash",)}


@pytest.mark.docker
@pytest.mark.local("skopeo")
def test_a_server_passes_it_on(remote_server, monkeypatch):
    monkeypatch.setenv("SANDYARD_API_KEY", remote_server.key)
    options = {"remote": {"url": remote_server.url}}
    with Sandbox.start(provider="remote", image="sandyard-python", providers=options) as box:
        assert box.image_config == {"User": "", "WorkingDir": "", "Entrypoint": (), "Cmd": ("bash",)}


@pytest.mark.local
def test_the_hosts_system_has_none():
    with Sandbox.start(provider="local") as box:
        assert box.image_config is None
