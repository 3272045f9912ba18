"""Every setting says what it affects, and the digests and records that are built from the marks do not change."""

from types import SimpleNamespace
from typing import Annotated

import pytest
from pydantic import Field

from sandyard import Config, Limits, Mount
from sandyard.sandboxes.environments.setup import _cache_id
from sandyard.sandboxes.lifecycle.conversation_sandbox import ConversationSandbox
from sandyard.sandboxes.lifecycle.named import _record_of
from sandyard.sandboxes.settings.marks import Mark, dump_marked, marked

EVERY_SETTING = {
    "provider": "e2b",
    "image": "base:1",
    "limits": {"memory": "512m"},
    "accept_unenforced": ["disk"],
    "mounts": {"/data": "/srv/data"},
    "network": {"allow": ["example.com"]},
    "env": {"A": "1"},
    "secrets": {"TOKEN": {"from_env": "MINE", "hosts": ["example.org"]}},
    "setup": ["make"],
    "cache_setup": False,
    "workdir": "/job",
    "ttl": "1h",
    "agent": {"max_steps": 3},
    "providers": {"e2b": {"api_key": "hidden", "template": "mine"}},
}
DEFAULT_LIMITS = {"memory": 1 << 30, "cpus": 1.0, "pids": 256, "disk": 1 << 30, "timeout": 120.0, "output": 1 << 20}


class LaterLimits(Limits):
    files: int = 1024


class LaterMount(Mount):
    owner: str | None = None


class LaterConfig(Config):
    """A `Config` as a later version might declare it, with new settings at the top level and in two tables."""

    plugins: Annotated[tuple[str, ...], Mark.AFFECTS_CONTENTS | Mark.SAVED_WITH_SANDBOX] = ()
    limits: Annotated[LaterLimits, *Config.model_fields["limits"].metadata] = LaterLimits()
    mounts: Annotated[dict[str, LaterMount], *Config.model_fields["mounts"].metadata] = Field(default_factory=dict)


def session_with(config):
    instance = SimpleNamespace(base="base", address={}, binds_mounts=True)
    return SimpleNamespace(
        config=config,
        provider="e2b",
        id="id",
        instance=instance,
        expires=1,
        latest_end=None,
        image=None,
        enforcement={},
        injector=None,
        cache_entries=(),
    )


def digests(config):
    conversation = ConversationSandbox("ann", config)
    return _cache_id(config, "e2b", "base", ()), conversation.name, conversation.memory_key


def recorded(config):
    return _record_of(session_with(config), "name", "key", "location", config).settings


@pytest.mark.parametrize("name", Config.model_fields)
def test_every_setting_is_marked(name):
    marks = [item for item in Config.model_fields[name].metadata if isinstance(item, Mark)]
    assert len(marks) == 1, f"Annotate Config.{name} with the marks that apply to it, or with Mark.NONE"


@pytest.mark.parametrize("kind", [Config, LaterConfig])
def test_digests_are_those_of_released_versions(kind):
    assert digests(kind()) == (
        "setup-fee8592b4bf3b2fe1b9954e7",
        "thread-35cd7ec05c880e5c3a56c9be",
        "ff38a3168359987c2307e1f8",
    )
    assert digests(kind(**EVERY_SETTING)) == (
        "setup-c4e5c7e00ec9a76546c9f4b4",
        "thread-f7d16ffb5fa9d8bbf4822a45",
        "eba2be85e5517d1f134903b5",
    )


@pytest.mark.parametrize("kind", [Config, LaterConfig])
def test_named_sandbox_stores_what_released_versions_stored(kind):
    assert recorded(kind()) == {
        "image": None,
        "limits": DEFAULT_LIMITS,
        "mounts": {},
        "network": {"allow": [], "direct": False},
        "secrets": {},
        "workdir": "/workspace",
        "ttl": None,
        "providers": {"e2b": {}},
    }
    assert recorded(kind(**EVERY_SETTING)) == {
        "image": "base:1",
        "limits": DEFAULT_LIMITS | {"memory": 512 << 20},
        "mounts": {"/data": {"source": "/srv/data", "read_only": False, "exclude": [], "max_size": 1 << 30}},
        "network": {"allow": ["example.com"], "direct": False},
        "secrets": EVERY_SETTING["secrets"],
        "workdir": "/job",
        "ttl": 3600.0,
        "providers": {"e2b": {"template": "mine"}},
    }


@pytest.mark.parametrize("kind", [Config, LaterConfig])
def test_conversation_stores_what_released_versions_stored(kind):
    assert dump_marked(kind(**EVERY_SETTING), Mark.SAVED_WITH_CONVERSATION, exclude_unset=True) == {
        "provider": "e2b",
        "image": "base:1",
        "limits": {"memory": 512 << 20},
        "mounts": {"/data": {"source": "/srv/data"}},
        "network": {"allow": ["example.com"]},
        "workdir": "/job",
        "ttl": 3600.0,
    }


def test_new_setting_counts_once_it_differs_from_its_default():
    config = LaterConfig(plugins=["git"], limits={"files": 64}, mounts={"/data": {"source": "/srv", "owner": "ann"}})
    settings = recorded(config)
    assert settings["plugins"] == ["git"]
    assert settings["limits"]["files"] == 64
    assert settings["mounts"]["/data"]["owner"] == "ann"
    assert set(digests(LaterConfig(plugins=["git"]))[:2]).isdisjoint(digests(Config()))


def test_settings_that_may_contain_secrets_are_never_saved():
    saved = marked(Config, Mark.SAVED_WITH_SANDBOX | Mark.SAVED_WITH_CONVERSATION)
    assert saved.isdisjoint({"env", "setup", "providers", "agent"})
