"""The QuickJS interpreter of `langchain-quickjs`, as middleware beside the sandbox's tools."""

import pytest
from agent_runs import APPROVE, agent, answer, both_ways, delegate, offered, run, shell, subagent, waiting
from deepagents.backends import StateBackend
from deepagents.middleware.filesystem import FilesystemPermission
from deepagents.middleware.subagents import SubAgentMiddleware
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langchain_quickjs import CodeInterpreterMiddleware as Interpreter
from stand_ins.model import call, last_result

from sandyard import ConfigError

pytestmark = [pytest.mark.local, pytest.mark.filterwarnings("ignore:.*is in beta")]

HELPER = {"name": "helper", "description": "Helps.", "system_prompt": "You are the helper."}
TASK = 'await task({subagentType: "general-purpose", description: "the subtask"})'


@tool
def pay() -> str:
    """Pay the bill."""
    return "paid"


class OwnReview(HumanInTheLoopMiddleware):
    pass


def script(code):
    return call("eval", code=code)


def refusal(scripted, settings=None, **arguments):
    with pytest.raises(ConfigError) as caught, agent(scripted, settings, **arguments):
        pass
    return str(caught.value)


@pytest.mark.slow
@both_ways
def test_a_script_uses_the_conversations_sandbox(scripted, way):
    code = "for (const n of [21, 42]) await tools.execute({command: `echo ${n} >> sums`}); typeof fetch + typeof std"
    scripted.script(script(code), shell("cat sums"), script(TASK), "Done.")
    scripted.script(shell("tail -1 sums"), last_result, when="the subtask")
    with agent(scripted, middleware=[Interpreter(ptc=["execute"], timeout=60)]) as graph:
        run(graph, thread="scripted", way=way)
    assert {"eval", "execute", "python"} <= offered(scripted.requests[0]).keys()
    host, sums, delegated = scripted.results()
    assert "undefinedundefined" in host
    assert sums.startswith("21\n42")
    assert "42" in delegated


@pytest.mark.slow
@both_ways
def test_a_script_cannot_reach_a_tool_that_needs_approval(scripted, way):
    scripted.script(script("[Object.keys(tools), typeof task].join()"), delegate("general-purpose"), last_result)
    scripted.script(call("pay"), last_result, when="the subtask")
    middleware = [Interpreter(ptc=["read_file"], subagents=False, timeout=60)]
    with agent(scripted, {"approve": ["pay"]}, tools=[pay], middleware=middleware) as graph:
        assert waiting(run(graph, way=way)) == ["pay"]
        assert answer(run(graph, APPROVE, way=way)) == "paid"
    assert "readFile,undefined" in scripted.results()[0]


@pytest.mark.slow
def test_a_script_cannot_reach_a_tool_that_is_turned_off(scripted):
    scripted.script(script("Object.keys(tools).join()"), last_result)
    middleware = [Interpreter(ptc=["execute", "ls"], subagents=False, timeout=60)]
    with agent(scripted, {"builtin_tools": ["ls"]}, middleware=middleware) as graph:
        assert answer(run(graph)) == "<result>ls</result>"


@pytest.mark.slow
def test_a_script_can_itself_need_approval_and_obeys_denials(scripted):
    scripted.script(script('await tools.writeFile({file_path: "/memories/a", content: "x"})'), last_result)
    denied = [FilesystemPermission(["write"], ["/memories/**"], "deny")]
    middleware = [Interpreter(ptc=["write_file"], timeout=60)]
    with agent(scripted, {"approve": ["eval"]}, middleware=middleware, permissions=denied) as graph:
        assert waiting(run(graph)) == ["eval"]
        assert "permission denied" in answer(run(graph, APPROVE))


@pytest.mark.parametrize(
    ("exposed", "settings", "arguments"),
    [
        ("execute", {"approve": ["execute"]}, {}),
        ("python", {"approve": ["execute"]}, {}),
        ("start_job", {"approve": ["execute", "eval"]}, {}),
        (pay, {}, {"interrupt_on": {"pay": True}}),
        ("write_file", {}, {"permissions": [FilesystemPermission(["write"], ["/memories/**"], "interrupt")]}),
        ("ls", {}, {"middleware": [HumanInTheLoopMiddleware({"ls": True})]}),
        ("ls", {}, {"middleware": [HumanInTheLoopMiddleware({"ls": True}, interrupt_mode="per_call")]}),
        ("ls", {}, {"middleware": [OwnReview({"ls": True})]}),
        ("ls", {}, {"subagents": [{**HELPER, "mode": "fork", "interrupt_on": {"ls": True}}]}),
    ],
)
def test_exposing_a_tool_that_needs_approval_is_refused(scripted, exposed, settings, arguments):
    middleware = [Interpreter(ptc=[exposed], subagents=False), *arguments.get("middleware", ())]
    message = refusal(scripted, settings, **{**arguments, "middleware": middleware})
    assert f"Remove {getattr(exposed, 'name', exposed)} from its ptc list" in message


def test_a_subagents_own_interpreter_is_checked(scripted):
    helper = {**HELPER, "middleware": [Interpreter(ptc=["execute"])]}
    assert "'helper': the interpreter would run execute" in refusal(
        scripted, {"approve": ["execute"]}, subagents=[helper]
    )
    inner = {"name": "inner", "description": "Echoes.", "runnable": RunnableLambda(lambda state: state)}
    helper["middleware"] = [Interpreter(), SubAgentMiddleware(backend=StateBackend(), subagents=[inner])]
    assert "subagents=False" in refusal(scripted, {"approve": ["task"]}, subagents=[helper])


@pytest.mark.parametrize(
    ("settings", "arguments", "reason"),
    [
        ({"approve": ["task"]}, {}, "approval of task"),
        ({"approve": ["write_file"]}, {}, "approval of write_file"),
        ({}, {"subagents": [{**HELPER, "interrupt_on": {"ls": True}}]}, "approval of ls"),
        ({"approve": ["eval"]}, {"subagents": [{**HELPER, "mode": "fork"}]}, "approval of eval"),
        ({"subagents": [subagent("tester", isolated=True)]}, {}, "isolated sub-agents (tester)"),
        ({"general_purpose": False}, {}, "general_purpose = false"),
        ({"builtin_tools": ["execute"]}, {}, "builtin_tools list without task"),
    ],
)
def test_task_is_refused_where_it_would_skip_a_rule(scripted, settings, arguments, reason):
    message = refusal(scripted, settings, middleware=[Interpreter()], **arguments)
    assert f"{reason}. Pass subagents=False" in message


def test_a_subagent_cannot_list_the_tool_without_its_middleware(scripted):
    settings = {"subagents": [subagent("coder", tools=["eval"])]}
    assert "works only with its middleware" in refusal(scripted, settings, middleware=[Interpreter()])
