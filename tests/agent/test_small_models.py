"""The settings that fit the agent to a small model."""

import json

import pytest
from agent_runs import agent, answer, both_ways, delegate, offered, run, shell, subagent, system_prompt
from stand_ins.model import call, last_result

from sandyard import ConfigError

pytestmark = pytest.mark.local

SMALL = {"builtin_tools": ["execute"], "context_window": 2048}


def test_with_execute_alone_the_first_request_is_short_and_names_no_other_tool(scripted):
    scripted.script("done")
    with agent(scripted, {**SMALL, "temperature": 0, "max_tokens": 200}) as graph:
        run(graph)
    (request,) = scripted.requests
    assert (list(offered(request)), request["temperature"], request["max_tokens"]) == (["execute"], 0, 200)
    text = json.dumps([request["messages"], request["tools"]])
    assert len(text) < 2200  # At 3.2 characters a token, this leaves 100 of 800 tokens for the chat template.
    for word in ("read_file", "file tools", "glob", "grep", "todo", "/memories", "start_job"):
        assert word not in text


def test_a_tool_that_is_off_does_not_run_for_the_agent_or_a_subagent(scripted, tmp_path):
    write = call("write_file", file_path="/data/a", content="a")
    scripted.script(write, delegate("general-purpose"), "done")
    scripted.script(write, last_result, when="the subtask")
    with agent(scripted, {"builtin_tools": ["task", "ls"]}, {"mounts": {"/data": tmp_path}}) as graph:
        run(graph)
    assert ["do not have the tool write_file" in result for result in scripted.results()] == [True, True]
    assert {name for request in scripted.requests for name in offered(request)} == {"task", "ls"}
    assert "shell" not in system_prompt(scripted.requests[0])
    assert not (tmp_path / "a").exists()


def test_with_no_builtin_tools_the_callers_own_remain(scripted):
    def greet() -> str:
        """Say hello."""
        return "hello"

    scripted.script(call("greet"), last_result)
    with agent(scripted, {"builtin_tools": []}, tools=[greet]) as graph:
        assert answer(run(graph)) == "hello"
    assert [message["role"] for message in scripted.requests[0]["messages"]] == ["user"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"builtin_tools": ["exec"]}, "no tool named 'exec'.*execute"),
        ({"builtin_tools": [], "subagents": [subagent("a")]}, "without task"),
        ({"builtin_tools": ["task"], "subagents": [subagent("a", tools=["ls"])]}, "without ls"),
        ({"max_tokens": 4096, "context_window": 4096}, "less than context_window"),
        ({"temperature": -1}, "temperature"),
    ],
)
def test_settings_that_cannot_work_are_refused(scripted, settings, message):
    with pytest.raises(ConfigError, match=message), agent(scripted, settings):
        pass


def test_a_result_that_would_crowd_the_window_is_moved_to_a_file(scripted):
    def count_its_lines(request):
        return shell(f"grep -c '^[0-9]' {last_result(request).splitlines()[0].split()[-1]}")

    scripted.script(shell("seq 600"), count_its_lines, "done")
    with agent(scripted, SMALL) as graph:
        run(graph)
    note, count = scripted.results()
    assert len(note) < 1000
    assert "read_file" not in note
    assert count.startswith("600")


@both_ways
def test_the_history_is_summarised_before_it_fills_the_window(scripted, way):
    scripted.script(*["word " * 400] * 4)
    scripted.script("the gist", when="Context Extraction")
    with agent(scripted, SMALL) as graph:
        for _ in range(4):
            run(graph, way=way)
    assert "the gist" in str(scripted.requests[-1]["messages"])
