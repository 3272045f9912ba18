"""Each way in which a model fails gives a true error, and leaves a conversation that can go on."""

import json
import threading

import pytest
import typer
from agent_runs import agent, answer, both_ways, delegate, run, shell
from langchain_core.exceptions import ContextOverflowError
from stand_ins.model import Ending, Refusal, call, last_result
from vendor_apis import anthropic_call, anthropic_text, vendor_server

from sandyard import Config, SandyardError
from sandyard.agent import create_sandbox_agent
from sandyard.cli.agent import agent as agent_command

pytestmark = pytest.mark.local

LLAMA = {"message": "the request exceeds the available context size", "n_prompt_tokens": 5280, "n_ctx": 4096}
OPENAI = {"message": "The maximum context length is 4096 tokens, not 5280.", "code": "context_length_exceeded"}
ANTHROPIC = {"type": "invalid_request_error", "message": "prompt is too long: 5280 tokens > 4096 maximum"}
CALL = json.dumps({"name": "execute", "arguments": {"command": "ls"}})
CUT = ["The answer is", Ending("length")]
LIST, MISSING = call("ls", path="/memories"), call("read_file", file_path="/memories/none")
UNUSABLE = [
    ("", "empty"),
    (" \n", "empty"),
    (CUT, "cut off"),
    ([Ending("length")], "cut off"),
    (CALL, "as text"),
    (f"```json\n{CALL}\n```", "as text"),
    (f"I will look.\n<tool_call>\n{CALL}\n</tool_call>", "as text"),
    ("<function=execute><parameter=command>ls</parameter></function>", "as text"),
]


@pytest.fixture
def stall():
    """A reply that does not come until the test is over."""
    over = threading.Event()
    yield lambda _request: over.wait() and "late"
    over.set()


@pytest.mark.slow
@both_ways
def test_an_unusable_reply_is_pointed_out_once_and_then_fails(scripted, way):
    with agent(scripted) as graph:
        for reply, fault in UNUSABLE:
            scripted.script(reply, reply, reply, "mended")
            with pytest.raises(SandyardError, match=fault):
                run(graph, way=way)
            state = run(graph, way=way)
            assert fault in last_result(scripted.requests[-1])
            assert state["events"][0]["type"] == "retry"
    assert [message.text for message in state["messages"]] == ["go", "go", "mended"] * len(UNUSABLE)


def test_an_answer_that_only_resembles_a_call_is_accepted(scripted):
    with agent(scripted) as graph:
        for reply in (
            f"A call looks like this:\n```\n<tool_call>{CALL}</tool_call>\n```",
            CALL.replace("execute", "get_weather"),
            json.dumps({"name": "python", "version": 3}),
            json.dumps([{"name": "ls", "arguments": ["-l"]}]),
            '```json\n{"name": "python"}\n```\nand\n```json\n{"parameters": {"x": 1}}\n```',
            json.dumps({"name": "execute", "parameters": {"type": "object"}}),
        ):
            scripted.script(reply)
            assert answer(run(graph)) == reply


def test_an_empty_reply_is_harmless_only_after_words_and_work_that_succeeded(scripted):
    with agent(scripted) as graph:
        scripted.script(["Looking.", LIST], "")
        assert answer(run(graph)) == ""
        scripted.script(LIST, "", "")
        with pytest.raises(SandyardError, match="empty"):
            run(graph)
        scripted.script(["Looking.", MISSING], "", "")
        with pytest.raises(SandyardError, match="empty"):
            run(graph)


def test_a_filtered_reply_is_not_asked_for_again(scripted):
    scripted.script(["The", Ending("content_filter")])
    with agent(scripted) as graph, pytest.raises(SandyardError, match=r"stopped the reply.*content_filter"):
        run(graph)


@both_ways
def test_the_main_agent_is_told_of_a_subagents_failure(scripted, way):
    scripted.script(delegate("general-purpose"), last_result)
    scripted.script(CUT, CUT, when="the subtask")
    with agent(scripted) as graph:
        assert "sub-agent failed. The model's reply was cut off" in answer(run(graph, way=way))


@pytest.mark.parametrize("failing", [MISSING, shell("cat none"), call("python", code="import sys; sys.exit(3)")])
def test_a_loop_of_failing_calls_is_pointed_out_and_then_ended(scripted, failing):
    scripted.script(*[failing] * 6, failing, "gave up")
    with agent(scripted) as graph:
        with pytest.raises(SandyardError, match=f"same failing call to {failing['name']} 6 times"):
            run(graph)
        assert ["Do not repeat" in last_result(request) for request in scripted.requests] == [False] * 3 + [True] * 3
        assert answer(run(graph)) == "gave up"


def test_a_model_that_tries_another_call_is_not_told_to_stop(scripted):
    scripted.script(*[MISSING] * 3, call("read_file", file_path="/memories/other"), "done")
    with agent(scripted) as graph:
        run(graph)
    assert ["Do not repeat" in last_result(request) for request in scripted.requests] == [False] * 3 + [True, False]


def test_polling_and_failures_with_progress_between_them_are_not_a_loop(scripted):
    scripted.script(*[shell("true\nsleep 0; false")] * 6, *[MISSING, LIST] * 6, "done")
    with agent(scripted) as graph:
        assert answer(run(graph)) == "done"
    assert "Do not repeat" not in str(scripted.requests)


@both_ways
@pytest.mark.parametrize("error", [LLAMA, OPENAI])
def test_an_overflow_gives_the_servers_figures(scripted, error, way):
    scripted.script(Refusal({"error": error}), "fits")
    with agent(scripted) as graph:
        with pytest.raises(SandyardError, match=r"(5280.*4096|4096.*5280).*set context_window") as failure:
            run(graph, way=way)
        assert answer(run(graph, way=way)) == "fits"
    assert isinstance(failure.value, ContextOverflowError)


def test_a_conversation_with_a_message_that_overflowed_goes_on_once_context_window_is_set(scripted):
    scripted.script(*[lambda request: Refusal({"error": LLAMA}) if len(str(request)) > 16_000 else "fits"] * 4)
    settings = {"builtin_tools": ["execute"]}
    with agent(scripted, settings) as graph, pytest.raises(SandyardError, match="set context_window"):
        run(graph, "a line\n" * 4000, thread="long")
    with agent(scripted, {**settings, "context_window": 4096}) as graph:
        assert answer(run(graph, thread="long")) == "fits"


def test_a_request_that_cannot_fit_context_window_is_not_sent(scripted):
    with agent(scripted, {"context_window": 1024}) as graph, pytest.raises(SandyardError, match="is 1024 tokens"):
        run(graph)
    assert not scripted.requests


@both_ways
def test_a_timeout_is_not_retried(scripted, stall, way):
    scripted.script(*[stall] * 7)
    with agent(scripted, {"timeout": 0.3}) as graph, pytest.raises(SandyardError, match=r"within 0\.3 s"):
        run(graph, way=way)
    assert len(scripted.requests) <= 1


@both_ways
def test_a_summary_has_the_same_timeout(scripted, stall, way):
    scripted.script(stall, when="Context Extraction")
    history = {"messages": [("user", "word " * 400), ("ai", "word " * 400)] * 2 + [("user", "go")]}
    settings = {"timeout": 0.3, "context_window": 2048, "builtin_tools": []}
    with agent(scripted, settings) as graph, pytest.raises(SandyardError, match=r"within 0\.3 s"):
        run(graph, history, way=way)


@pytest.mark.slow
def test_the_command_exits_with_a_failure(scripted, stall, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    app = typer.Typer()
    app.command()(agent_command)
    for setting, replies, message in [
        ("", ["", ""], "reply was empty. Asking again."),
        ("", [CUT, CUT], "cut off"),
        ("", [CALL, CALL], "as text"),
        ("", [MISSING] * 6, "same failing call"),
        ("", [Refusal({"error": LLAMA})], "5280 tokens"),
        ("timeout = 0.3", [stall], "within 0.3 s"),
    ]:
        (tmp_path / "sandyard.toml").write_text(f'provider = "local"\n[agent]\n{scripted.toml}{setting}')
        scripted.script(*replies)
        assert typer.main.get_command(app).main(["go"], standalone_mode=False) == 1
        assert message in capfd.readouterr().err


@pytest.mark.parametrize("stream_mode", ["values", "messages"])
def test_anthropics_wire_format(monkeypatch, stream_mode):
    def turn():
        list(graph.stream({"messages": "go"}, stream_mode=stream_mode))

    empty, cut = anthropic_text(""), anthropic_text("The", "max_tokens")
    working = [empty, anthropic_call("execute", {"command": "echo $((6 * 7))"}), anthropic_text("It is 42")]
    settings = {"builtin_tools": ["execute"], "context_window": 8000, "temperature": 0.5, "timeout": "5m"}
    with vendor_server(*working, cut, cut, Refusal({"type": "error", "error": ANTHROPIC})) as (url, requests):
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "none")
        with create_sandbox_agent("anthropic:claude-sonnet-4-5", Config(provider="local", agent=settings)) as graph:
            turn()
            for message in ("cut off", "5280 tokens > 4096"):
                with pytest.raises(SandyardError, match=message):
                    turn()
    assert (requests[0]["temperature"], requests[0]["max_tokens"]) == (0.5, 2000)
    assert [tool["name"] for tool in requests[0]["tools"]] == ["execute"]
    assert "42" in str(requests[2]["messages"][-1]["content"][0]["content"])
    assert "It is 42" in str(requests[3]["messages"])
