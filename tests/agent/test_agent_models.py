import os

import pytest
from agent_runs import agent, answer, run, shell, subagent, system_prompt
from stand_ins.model import KEY, KEY_VARIABLE, last_result

from sandyard import Config, ConfigError
from sandyard.agent import create_sandbox_agent
from sandyard.agent.models import load_model
from sandyard.sandboxes.settings.agent import AgentSettings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "none is set"),
        ({"model": "gpt"}, "provider:name"),
        ({"model": "openai:gpt"}, "Set OPENAI_API_KEY"),
        ({"model": "anthropic:claude", "api_key_env": "TEAM_KEY"}, "Set TEAM_KEY"),
        ({"model": "qwen", "base_url": "http://127.0.0.1:1", "api_key_env": "QWEN_KEY"}, "Set QWEN_KEY"),
        ({"model": "qwen", "base_url": "127.0.0.1:1"}, "must start with http"),
        ({"model": "qwen", "base_url": "http://127.0.0.1:port/v1"}, "valid host and port"),
        ({"model": "nobody:model"}, "cannot load"),
        (
            {"model": "openai:gpt", "api_key_env": KEY_VARIABLE, "subagents": [subagent("a", model="anthropic:c")]},
            "Set ANTHROPIC_API_KEY",
        ),
    ],
)
def test_a_model_that_cannot_work_is_named_on_entry(scripted, settings, message):
    with pytest.raises(ConfigError, match=message), create_sandbox_agent(config=Config(agent=settings)):
        pass


@pytest.mark.parametrize("key", ["secret\nline", "secret\u201d"])
def test_a_key_that_cannot_be_sent_is_refused_and_not_shown(scripted, monkeypatch, key):
    monkeypatch.setenv(KEY_VARIABLE, key)
    with pytest.raises(ConfigError, match=KEY_VARIABLE) as refusal:
        load_model(None, AgentSettings(**scripted.settings))
    assert "secret" not in str(refusal.value)


def test_an_endpoint_is_not_given_the_openai_key(scripted, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)  # which the server would accept
    model = load_model(None, AgentSettings(model="qwen3:8b", base_url=scripted.settings["base_url"]))
    with pytest.raises(Exception, match="401"):
        model.invoke("hello")
    assert model.model_name == "qwen3:8b"


def test_openai_base_url_leads_to_chat_completions(scripted, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_BASE_URL", scripted.settings["base_url"])
    scripted.script("hi")
    assert load_model("openai:name", AgentSettings()).invoke("hello").text == "hi"


@pytest.mark.local
def test_a_key_in_dotenv_reaches_the_model_alone_and_rate_limits_are_retried(scripted, monkeypatch, tmp_path):
    monkeypatch.delenv(KEY_VARIABLE)
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".env").write_text(f"{KEY_VARIABLE}={KEY}\n")
    scripted.script(429, 429, 429, shell("env"), last_result)
    with agent(scripted) as graph:
        environment = answer(run(graph))
    assert "PATH=" in environment
    assert KEY not in environment
    assert KEY_VARIABLE not in os.environ


@pytest.mark.parametrize("direct", [False, True])
def test_the_prompt_describes_these_settings(scripted, tmp_path, direct):
    fields = {
        "limits": {"memory": "256m", "timeout": 7},
        "mounts": {"/in": {"source": tmp_path, "read_only": True}, "/data": tmp_path / "data"},
        "network": {"direct": direct},
        "workdir": "/job",
        "ttl": "2h",
    }
    scripted.script("done")
    with agent(scripted, {"system_prompt": "Be brief."}, fields, system_prompt="Be kind.") as graph:
        run(graph)
    prompt = system_prompt(scripted.requests[0])
    for fact in (
        "256 MiB",
        "after 7 s",
        "shell in /job",
        "2 hours",
        "/in is a shared folder that you can only read",
        "/data is a shared folder:",
        "/memories/",
        "Be brief.",
        "Be kind.",
    ):
        assert fact in prompt
    assert ("no network" in prompt) != direct
    assert "host shell" not in prompt
    assert str(tmp_path) not in prompt
