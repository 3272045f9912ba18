"""Async sub-agents, whose tasks run on a real `langgraph dev` server on loopback."""

import json
import os
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from agent_runs import agent, both_ways, run, shell
from langgraph_sdk import get_sync_client
from stand_ins import model
from stand_ins.model import call, last_result

from sandyard.sandboxes.lifecycle import named
from sandyard.testing._owners import state_in
from sandyard.testing._probes import eventually

LANGGRAPH = Path(__file__).parents[2] / ".langgraph_cache/venv/bin/langgraph"
# The server inherits no other variable but PATH, so it has no LangSmith key with which to report its usage.
OFFLINE = {"LANGGRAPH_CLI_NO_ANALYTICS": "1", "LANGGRAPH_NO_VERSION_CHECK": "true", "LANGSMITH_TRACING": "false"}

pytestmark = [
    pytest.mark.local,
    pytest.mark.slow,
    pytest.mark.skipif(not LANGGRAPH.exists(), reason="needs scripts/install_langgraph_server.sh to have been run"),
]


@pytest.fixture(scope="module")
def own_state(tmp_path_factory):
    """The tests share the server's state folder, so that they can see its sandboxes."""
    with state_in(tmp_path_factory.mktemp("state")) as folder:
        yield folder


@pytest.fixture(scope="module")
def server(tmp_path_factory, own_state):
    folder = tmp_path_factory.mktemp("server")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with model.ScriptedServer() as scripted, (folder / "log").open("w") as log:
        (folder / "sandyard.toml").write_text(
            f'provider = "local"\nmounts = {{ "/data" = "data" }}\n[agent]\napprove = ["write_file"]\n{scripted.toml}'
        )
        graphs = {"agent": "sandyard.agent.server:make_graph"}
        (folder / "langgraph.json").write_text(json.dumps({"dependencies": ["."], "graphs": graphs}))
        variables = {"PATH": os.environ["PATH"], "SANDYARD_HOME": str(own_state), model.KEY_VARIABLE: model.KEY}
        process = subprocess.Popen(
            [LANGGRAPH, "dev", "--no-browser", "--no-reload", f"--port={port}", "--n-jobs-per-worker=4"],
            cwd=folder,
            env={**OFFLINE, **variables},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

        def is_listening():
            assert process.poll() is None, (folder / "log").read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            with suppress(AssertionError):  # On a crowded machine, the server can need more than one wait to start.
                eventually(is_listening)
            eventually(is_listening)
            url = f"http://127.0.0.1:{port}"
            with get_sync_client(url=url, api_key=None) as client:
                yield SimpleNamespace(url=url, client=client, model=scripted, data=folder / "data")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            scripted.shutdown()


@pytest.fixture
def ask(scripted, server):
    """A function that has the main agent make one tool call, and returns the result."""
    worker = {"name": "worker", "description": "Works.", "graph_id": "agent", "url": server.url}
    with agent(scripted, subagents=[worker]) as graph:

        def ask(tool_call, way="sync"):
            scripted.script(tool_call, last_result)
            return run(graph, way=way)["messages"][-1].text

        yield ask


def start(ask, server, task, *replies):
    server.model.script(*replies, when=task)
    return ask(call("start_async_task", subagent_type="worker", description=task)).split()[-1]


def report(ask, server, task_id):
    """Wait until the task has stopped, and return what `check_async_task` says."""
    eventually(lambda: server.client.threads.get(task_id)["status"] != "busy")
    return ask(call("check_async_task", task_id=task_id))


def sandboxes():
    return {record.name for record in named.records()}


def until_stopped(mark):
    return shell(f"echo {mark} > mine; echo $$ > pid; touch /data/{mark}; exec sleep 600")


def test_tasks_run_at_once_and_each_has_its_own_sandbox(ask, server):
    ask(shell("touch of-main"))
    tasks = {}
    for name, other in (("first", "second"), ("second", "first")):
        command = f"touch of-{name} /data/{name}; until [ -e /data/{other} ]; do sleep 0.05; done; echo saw of-* only"
        tasks[name] = start(ask, server, f"the {name} job", shell(command), last_result)
    for name, task in tasks.items():
        assert f"saw of-{name} only" in report(ask, server, task)
    assert "saw of-main only" in ask(shell("echo saw of-* only"))


@both_ways
def test_cancelling_a_task_destroys_its_sandbox_and_no_other(ask, server, way):
    ask(shell("true"))
    before = sandboxes()
    task = start(ask, server, f"cancelled {way} job", until_stopped(way))
    eventually((server.data / way).exists)
    assert len(sandboxes() - before) == 1
    assert "Cancelled" in ask(call("cancel_async_task", task_id=task), way)
    eventually(lambda: sandboxes() == before)


def test_an_update_kills_the_command_and_keeps_the_files(ask, server):
    look = shell("while [ -d /proc/$(cat pid) ]; do sleep 0.05; done; sleep 1; echo kept $(cat mine)")
    task = start(ask, server, "updated job", until_stopped("draft"), look, last_result)
    eventually((server.data / "draft").exists)
    ask(call("update_async_task", task_id=task, message="Change of plan."))
    assert "kept draft" in report(ask, server, task)


def test_cancelling_an_ordinary_run_keeps_its_sandbox(server):
    server.model.script(until_stopped("chat"), shell("sleep 1; echo kept $(cat mine)"), last_result, when="a chat")
    runs, thread = server.client.runs, server.client.threads.create()["thread_id"]
    first = runs.create(thread, "agent", input={"messages": "a chat"})
    eventually((server.data / "chat").exists)
    runs.cancel(thread, first["run_id"], wait=True)
    assert "kept chat" in runs.wait(thread, "agent", input={"messages": "Again."})["messages"][-1]["content"]


def test_a_task_waits_for_the_approvals_in_the_servers_settings(ask, server):
    task = start(ask, server, "approved job", call("write_file", file_path="/data/approved", content="x"), "Written.")
    assert "waiting" in report(ask, server, task)
    assert not (server.data / "approved").exists()
    server.client.runs.wait(task, "agent", command={"resume": {"decisions": [{"type": "approve"}]}})
    assert "Written." in report(ask, server, task)
    assert (server.data / "approved").exists()
