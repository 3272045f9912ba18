"""Runs pydantic-ai agents in sandboxes, and checks how long a sandbox lives and which ones a `ref` can reach."""

import asyncio
import contextlib
import subprocess
import time

import pytest
from pydantic_ai import Agent, ModelMessagesTypeAdapter, ModelResponse, RunContext, TextPart, ToolCallPart
from pydantic_ai.exceptions import UserError
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.workspaces import Workspace, WorkspaceRef, WorkspaceTimeoutError, WorkspaceUnavailableError
from pydantic_ai_harness.file_system import FileSystem
from pydantic_ai_harness.shell import Shell

from sandyard import Config, ConfigError, Sandbox
from sandyard.adapters.pydantic_ai import SandyardSandbox
from sandyard.testing._probes import eventually

pytestmark = pytest.mark.local


@pytest.fixture(autouse=True)
def home(tmp_path, project, monkeypatch):
    """A state folder of the test's own, whose sandboxes end with the test."""
    monkeypatch.setenv("SANDYARD_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("SANDYARD_PROVIDER", "local")
    monkeypatch.setenv("PYDANTIC_AI_NO_BANNER", "1")
    yield tmp_path / "state"
    for name in running():
        Sandbox.attach(name).destroy()


def running():
    """Return this test's named sandboxes. Those of other state folders are listed with no name."""
    return {info.name: info for info in Sandbox.list() if info.name}


def seconds_left(ref):
    return running()[ref.id].expires.timestamp() - time.time()


def script(*calls):
    """Return a model that makes these tool calls in turn, and then answers with the last one's result."""
    remaining = list(calls)

    def respond(messages, info):
        if remaining:
            return ModelResponse([ToolCallPart(*remaining.pop(0))])
        return ModelResponse([TextPart(str(messages[-1].parts[-1].content))])

    return FunctionModel(respond)


def shell(command, **options):
    return "run_command", {"command": command, **options}


def agent_with(sandbox):
    return Agent(capabilities=[sandbox, Shell(), FileSystem()])


@pytest.mark.usefixtures("provider_in_environment")
async def test_two_runs_continue_one_conversation(home, project, provider_fields):
    sandbox = SandyardSandbox(limits={"memory": "512m"}, env={"TOKEN": "not-for-the-log"})
    write = "write_file", {"path": "sum.py", "content": "print(6 * 7)\n"}
    first = await agent_with(sandbox).run("Write it", model=script(write, shell("python3 sum.py | tee answer")))
    assert "42" in first.output
    assert running()[first.workspace.ref.id].provider == provider_fields["provider"]

    # A new capability and stored messages are all that another process would have.
    history = ModelMessagesTypeAdapter.validate_json(first.all_messages_json())
    agent = agent_with(SandyardSandbox(env={"TOKEN": "not-for-the-log"}))
    model = script(shell('test "$TOKEN" = not-for-the-log && echo same >> answer'), ("read_file", {"path": "answer"}))
    second = await agent.run("Read it", model=model, message_history=history)
    assert "42" in second.output
    assert "same" in second.output
    assert second.workspace.ref == first.workspace.ref
    assert await first.workspace.read_text("answer") == "42\nsame\n"
    assert list(project.iterdir()) == []
    log = "".join(path.read_text() for path in home.rglob("*.jsonl"))
    assert "echo same" in log
    assert "not-for-the-log" not in log

    other = await agent.run("Look", model=script(shell("test -e answer || echo empty")))
    assert "empty" in other.output
    for result in (first, second, other):
        await sandbox.destroy(result.workspace.ref)
    assert running() == {}

    with pytest.raises(WorkspaceUnavailableError, match='workspace="new"'):
        await agent.run("Again", model=script(shell("true")), message_history=history)
    assert running() == {}
    renewed = await agent.run("Again", model=script(shell("echo back")), message_history=history, workspace="new")
    assert "back" in renewed.output


async def test_a_run_that_never_uses_the_workspace_starts_nothing():
    sandbox = SandyardSandbox()
    result = await Agent(capabilities=[sandbox]).run("Hello", model=script())
    assert (result.workspace.ref, running()) == (None, {})
    await sandbox.destroy(result.workspace.ref)


async def test_the_model_is_told_of_limits():
    agent = agent_with(SandyardSandbox(Config(provider="local"), limits={"output": "64k", "cpu_time": 0.5}))
    flood = await agent.run("Go", model=script(shell("yes | head -c 100000")))
    assert "limits.output" in flood.output
    spin = await agent.run("Go", model=script(shell("while :; do :; done")), workspace=flood.workspace)
    assert "limits.cpu_time" in spin.output


async def test_the_configured_timeout_is_the_default():
    backend = SandyardSandbox(limits={"timeout": 0.2}).backend()
    with pytest.raises(WorkspaceTimeoutError, match=r"0\.2 s"):
        await backend.run(["sleep", "600"])
    assert (await backend.run("sleep 0.4; exit 124", shell=True, timeout=60)).exit_code == 124


async def test_remove_does_not_reach_the_working_folder_through_a_link():
    workspace = Workspace(SandyardSandbox().backend())
    await workspace.run(["ln", "-s", "/", "top"])
    with pytest.raises(ValueError, match="working folder"):
        await workspace.remove("top/workspace")
    await workspace.remove("top")
    assert await workspace.list_dir(".") == []


async def test_only_the_run_that_connected_disconnects(monkeypatch):
    closed, close = [], Sandbox.aclose
    monkeypatch.setattr(Sandbox, "aclose", lambda box: closed.append(box.name) or close(box))
    agent = agent_with(SandyardSandbox())

    @agent.tool
    async def delegate(ctx: RunContext) -> str:
        await agent.run("Help", model=script(shell("true")), workspace=ctx.workspace)
        assert closed == []
        raise KeyError("the run fails")

    with pytest.raises(KeyError):
        await agent.run("Go", model=script(("delegate", {})))
    assert len(closed) == 1
    assert closed == list(running())


async def test_each_use_gives_the_sandbox_another_hour():
    sandbox = SandyardSandbox()
    backend = sandbox.backend()
    await backend.working_dir()
    assert 3000 < seconds_left(backend.ref) <= 3600
    with Sandbox.attach(backend.ref.id) as box:
        box.extend("10m")
    await sandbox.backend(backend.ref).exists("/")
    assert 3000 < seconds_left(backend.ref) <= 3600


async def test_a_configured_ttl_is_never_extended(project):
    (project / "sandyard.toml").write_text('ttl = "10m"')
    sandbox = SandyardSandbox()
    backend = sandbox.backend()
    await backend.working_dir()
    end = running()[backend.ref.id].expires
    await sandbox.backend(backend.ref).exists("/")
    assert running()[backend.ref.id].expires == end
    assert seconds_left(backend.ref) <= 600
    with pytest.raises(WorkspaceUnavailableError, match="ttl=None"):
        await SandyardSandbox(idle_timeout="1m").backend().working_dir()
    await SandyardSandbox(idle_timeout="1m", ttl=None).backend().working_dir()


async def test_a_running_command_postpones_the_end():
    backend = SandyardSandbox(idle_timeout=30).backend()
    await backend.working_dir()
    command = asyncio.create_task(backend.run(["sleep", "600"]))
    ends = set()
    await asyncio.to_thread(eventually, lambda: ends.add(running()[backend.ref.id].expires) or len(ends) > 2)
    command.cancel()
    await asyncio.wait([command])


async def test_an_idle_sandbox_ends():
    backend = SandyardSandbox().backend()
    await backend.working_dir()
    with contextlib.suppress(WorkspaceUnavailableError):  # On a busy machine, the sandbox may end during the call.
        await SandyardSandbox(idle_timeout=1).backend(backend.ref).exists("/")
    await asyncio.to_thread(eventually, lambda: not running())
    with pytest.raises(WorkspaceUnavailableError):
        await SandyardSandbox().backend(backend.ref).exists("/")


async def test_a_cancelled_start_leaves_nothing(tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    setup = "flock /data/lock sh -c 'touch /data/began; sleep 600'"
    backend = SandyardSandbox(mounts={"/data": data}, setup=[setup]).backend()
    start = asyncio.create_task(backend.working_dir())
    await asyncio.to_thread(eventually, (data / "began").exists)
    take_lock = ["flock", "--nonblock", data / "lock", "true"]
    assert subprocess.run(take_lock).returncode == 1
    start.cancel()
    await asyncio.wait([start])
    assert backend.ref is None
    eventually(lambda: subprocess.run(take_lock).returncode == 0)


@pytest.mark.parametrize(
    ("name", "labels"), [("etl", {"framework": "pydantic-ai"}), (f"pydantic-ai-{'0' * 32}", {})], ids=["name", "label"]
)
async def test_a_stored_ref_cannot_reach_another_sandbox(name, labels):
    sandbox, ref = SandyardSandbox(), WorkspaceRef(provider="sandyard", id=name)
    history = [ModelResponse([TextPart("Hello")], workspace_ref=ref)]
    with Sandbox.start(name=name, labels=labels, ttl="10m") as box:
        with pytest.raises(WorkspaceUnavailableError, match="is not a sandbox that"):
            await agent_with(sandbox).run("Go", model=script(shell("touch reached")), message_history=history)
        with pytest.raises(WorkspaceUnavailableError, match="is not a sandbox that"):
            await sandbox.destroy(ref)
        assert box.listdir() == []
        assert seconds_left(ref) <= 600


async def test_labels_keep_users_apart():
    backend = SandyardSandbox(labels={"user": "ann"}).backend()
    await backend.working_dir()
    assert await SandyardSandbox(labels={"user": "ann"}).backend(backend.ref).exists("/")
    with pytest.raises(WorkspaceUnavailableError, match="these labels"):
        await SandyardSandbox(labels={"user": "bob"}).backend(backend.ref).exists("/")


async def test_authority_applies_to_the_files():
    result = await agent_with(SandyardSandbox(authority="none")).run("Go", model=script(shell("touch a")))
    assert await result.workspace.authority_of("a") == "none"


async def test_another_providers_ref_is_declined():
    with pytest.raises(UserError, match="recognized"):
        await agent_with(SandyardSandbox()).run("Go", model=script(), workspace=WorkspaceRef(provider="other", id="a"))


@pytest.mark.parametrize(
    ("fields", "named"),
    [({"name": "etl"}, "name"), ({"idle_timeout": "soon"}, "idle_timeout"), ({"idle_timeout": 5, "ttl": 5}, "ttl")],
)
def test_bad_settings_are_refused_at_once(fields, named):
    with pytest.raises(ConfigError, match=named):
        SandyardSandbox(**fields)
