"""The providers that `deepagents-code` finds, called as it calls them."""

import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
from deepagents.backends.protocol import SandboxBackendProtocol, execute_accepts_timeout

from sandyard import ConfigError, SandboxLostError

GROUP = "deepagents_code.sandbox_providers"
ENTRY_POINTS = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["entry-points"]


def load(name):
    return EntryPoint(name, ENTRY_POINTS[GROUP][name], GROUP).load()()


def test_each_provider_has_a_name_that_hides_no_built_in_one():
    found = {name: load(name).provider for name in ENTRY_POINTS[GROUP]}
    assert found == {f"sandyard-{name}": name for name in ("local", "docker", "kubernetes", "e2b", "modal", "daytona")}


@pytest.mark.local
async def test_a_sandbox_is_created_found_again_and_deleted_by_its_id(tmp_path, monkeypatch):
    (tmp_path / "sandyard.toml").write_text('ttl = "2m"\nmounts = { "/data" = "./data" }')
    monkeypatch.setenv("DEEPAGENTS_CODE_SERVER_CWD", str(tmp_path))
    provider = load("sandyard-local")
    backend = provider.get_or_create(sandbox_id=None, env={"GREETING": "hello"})
    try:
        assert isinstance(backend, SandboxBackendProtocol)
        assert execute_accepts_timeout(type(backend))
        assert (await backend.aexecute("echo $GREETING | tee note > /data/note", timeout=60)).exit_code == 0
        assert (tmp_path / "data/note").read_text() == "hello\n"
        again = await load("sandyard-local").aget_or_create(sandbox_id=backend.id)
        assert again.id == backend.id
        found = await again.agrep("hello", max_count=5)
        assert [match["path"] for match in found.matches] == ["/data/note", "/workspace/note"]
        monkeypatch.setattr(provider, "provider", "docker")
        with pytest.raises(ConfigError, match="Choose sandyard-local"):
            provider.get_or_create(sandbox_id=backend.id)
    finally:
        provider.delete(sandbox_id=backend.id)
    assert "Error" in backend.execute("true").output
    with pytest.raises(SandboxLostError, match="no sandbox named"):
        provider.get_or_create(sandbox_id=backend.id)
    await provider.adelete(sandbox_id=backend.id)
