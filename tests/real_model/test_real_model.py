"""Runs `sandyard agent` with a real, small model behind llama.cpp. `make test-model` installs both.

These tests check what passes between Sandyard and the server. They do not judge the model's answers.
"""

import json
import re
import subprocess
import sys

import pytest
from servers.llama_server import MODEL, LlamaServer

from sandyard.testing._probes import eventually

pytestmark = [
    pytest.mark.local,
    pytest.mark.slow,
    pytest.mark.skipif(not MODEL.exists(), reason="the model is missing: run `make test-model`"),
]

TASK = 'Call the execute tool with the command "cat /data/word.txt".'
# Only a command in the sandbox finds this at /data, and no prompt has it until that command has run.
WORD = "marmalade"
SETTINGS = """\
provider = "local"
mounts = { "/data" = "./data" }

[agent]
model = "smollm2"
temperature = 0
max_tokens = 100
max_steps = 2
timeout = "10m"
"""


def run_agent(folder, server, *flags, settings=""):
    (folder / "data").mkdir()
    (folder / "data/word.txt").write_text(f"{WORD}\n")
    (folder / "sandyard.toml").write_text(SETTINGS + settings)
    command = [sys.executable, "-m", "sandyard", "agent", "--base-url", server.base_url, *flags, TASK]
    ran = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=1500)
    print(ran.stdout, ran.stderr, f"Tokens in each request: {server.prompt_sizes()}", sep="\n")
    return ran


@pytest.fixture(scope="module")
def turn(tmp_path_factory):
    """The events of one turn with only `execute`, and its server. The tests share them because the model is slow."""
    folder = tmp_path_factory.mktemp("turn")
    with LlamaServer(folder, context=4096) as server:
        ran = run_agent(folder, server, "--json", settings='builtin_tools = ["execute"]\ncontext_window = 4096\n')
        assert ran.returncode == 0
        eventually(lambda: len(server.prompts()) == len(server.prompt_sizes()))
    return [json.loads(line) for line in ran.stdout.splitlines()], server


def test_the_models_call_runs_in_a_sandbox(turn):
    events, _ = turn
    [call] = [event for event in events if event["type"] == "tool_call"]
    [result] = [event for event in events if event["type"] == "tool_result"]
    assert (call["name"], result["id"], result["is_error"]) == ("execute", call["id"], False)
    assert WORD in result["text"]


def test_the_result_returns_to_the_model(turn):
    _, server = turn
    first, second = server.prompts()
    assert WORD not in first
    assert f"<tool_response>\n{WORD}" in second


def test_the_first_request_with_only_execute_is_under_800_tokens(turn):
    _, server = turn
    system_prompt, _, tools = server.prompts()[0].partition("<tools>")
    # A chat template that dropped either of these would make the count too low.
    assert "/data is a shared folder" in system_prompt
    assert '"execute"' in tools
    assert server.prompt_sizes()[0] < 800


def test_an_overflow_fails_with_the_servers_figures(tmp_path):
    with LlamaServer(tmp_path, context=512) as server:
        ran = run_agent(tmp_path, server)
        sizes = eventually(server.prompt_sizes)
    assert ran.returncode == 1
    figures = set(map(int, re.findall(r"\d+", ran.stderr.replace(",", ""))))
    assert 512 in figures
    assert figures & set(sizes)
    assert "builtin_tools" in ran.stderr
    assert "key" not in ran.stderr
