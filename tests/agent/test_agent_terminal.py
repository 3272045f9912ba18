"""`sandyard agent` and `sandyard chat`, on a real sandbox with a scripted model."""

import io
import json
import os
import pty
import select
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer
from stand_ins import model
from stand_ins.model import Ending, call, half_call, last_result

from sandyard import Config, Mount
from sandyard.agent import changes
from sandyard.agent.conversations.api import Conversations
from sandyard.agent.storage import open_storage
from sandyard.cli.agent import agent
from sandyard.cli.chat import chat

pytestmark = pytest.mark.local

PATIENCE = 120
TRICKS = "[red]\x1b]0;title\x07\x1b[2J\x9b1A"
HELPERS = """
[[agent.subagents]]
name = "left"
description = "Helps."
prompt = "You are LEFT."
[[agent.subagents]]
name = "right"
description = "Helps."
prompt = "You are RIGHT."
"""


@pytest.fixture
def configure(scripted, tmp_path, monkeypatch):
    """Writes sandyard.toml in a folder of the test's own."""
    monkeypatch.chdir(tmp_path)

    def write(extra=""):
        Path("sandyard.toml").write_text(f'provider = "local"\nttl = "5m"\n[agent]\n{scripted.toml}{extra}')

    write()
    return write


def saved():
    config = Config.load()
    with open_storage(config.agent) as storage:
        return [each.name for each in Conversations(config, storage).list()]


@pytest.fixture
def sandyard(configure, capfd, monkeypatch):
    """Runs a command in this process, which has already paid for importing LangChain."""
    app = typer.Typer()
    app.command()(agent)
    app.command()(chat)

    def run(*arguments, typed=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        code = typer.main.get_command(app).main(list(arguments), standalone_mode=False)
        out, err = capfd.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run


def events(text):
    return [json.loads(line) for line in text.splitlines()]


def how_to_continue(stderr, flag):
    [line] = [line for line in stderr.splitlines() if line.endswith(flag)]
    return shlex.split(line)[1:]


@pytest.mark.parametrize("command", [["agent", "go"], ["chat"]])
def test_d9_half_of_a_command_is_not_run(sandyard, scripted, command):
    Path("data").mkdir()
    scripted.script([half_call("execute", command="touch /data/ran"), Ending("length")], "Sorry.")
    run = sandyard(*command, "--data", "data", "--json", typed="go\n")
    assert not Path("data/ran").exists()
    asked, result = (each for each in events(run.out) if each["type"].startswith("tool_"))
    assert (asked["type"], result["id"], result["is_error"]) == ("tool_call", asked["id"], True)
    assert "token limit" in result["text"]


@pytest.mark.parametrize("flag", ["--approve", "--reject"])
def test_a_decision_holds_after_its_rule_is_lifted(sandyard, configure, scripted, flag):
    Path("data").mkdir()
    scripted.script(call("execute", command="touch /data/ran"), "ok")
    configure('approve = ["execute"]')
    assert sandyard("agent", "--data", "data", "--conversation", "c", "go").code == 3
    configure()
    assert sandyard("agent", "--data", "data", "--conversation", "c", flag).code == 0
    assert Path("data/ran").exists() == (flag == "--approve")
    assert ("User rejected" in scripted.results()[0]) == (flag == "--reject")


def test_a_run_shows_its_work_and_the_changed_files_and_leaves_nothing(sandyard, scripted):
    Path("data").mkdir()
    for name in ("old", "gone", "same"):
        Path("data", name).write_text("x")
    scripted.script(
        call("write_todos", todos=[{"content": f"Count{TRICKS}", "status": "in_progress"}]),
        call("execute", command="cd /data; echo $((6*7)); printf '\\033]0;t\\007'; rm gone; date >old; >$'a\\nb'"),
        call("task", subagent_type="general-purpose", description="HELP OUT"),
        f"The answer is{TRICKS} 42.",
    )
    scripted.script(call("execute", command="echo in$((1+1))"), "Helped.", when="HELP OUT")
    run = sandyard("agent", "--data", "data", "Count")
    assert (run.code, run.out) == (0, "The answer is[red] 42.\n")
    for shown in ("[>] Count[red]\\x1b]0", "● execute cd /data", "│ 42\n", "│ [general-purpose] in2\n", "└ Helped."):
        assert shown in run.err
    assert run.err.endswith("4 tool calls)\nFiles changed:\n  + /data/a\\nb\n  - /data/gone\n  ~ /data/old\n")
    assert not {"\x1b", "\x07", "\x9b"} & set(run.err)
    assert "node model" not in run.err
    assert saved() == []


def test_json_has_every_event_and_debug_adds_the_nodes(sandyard, scripted):
    scripted.script(call("execute", command="echo hi"), f"An answer in pieces{TRICKS}")
    run = sandyard("agent", "--json", "--debug", "Greet")
    seen = events(run.out)
    assert run.out.isascii()
    assert {event["version"] for event in seen} == {1}
    kinds = [event["type"] for event in seen if event["type"] != "node"]
    assert list(dict.fromkeys(kinds)) == ["tool_call", "tool_start", "output", "tool_result", "text", "summary"]
    pieces = [event["text"] for event in seen if event["type"] == "text"]
    assert len(pieces) > 1
    assert "".join(pieces) == f"An answer in pieces{TRICKS}"
    assert {"model", "tools"} <= {event["name"] for event in seen if event["type"] == "node"}
    assert seen[-1]["status"] == "done"


def test_a_tools_own_interrupt_fails_the_turn_and_not_the_conversation(sandyard, scripted, configure):
    Path("asking.py").write_text(
        "from langchain_core.tools import tool\nfrom langgraph.types import interrupt\n"
        "ask = tool('ask', description='Asks.')(lambda: interrupt('Which?'))"
    )
    configure('tools = ["asking"]')
    scripted.script(call("ask"), "Fine.")
    failed = sandyard("agent", "--conversation", "asked", "Ask")
    assert failed.code == 1
    assert "called interrupt()" in failed.err
    assert sandyard("agent", "--conversation", "asked", "Never mind").out == "Fine.\n"


def test_an_unnamed_run_pauses_and_a_new_process_approves(sandyard, scripted, configure, monkeypatch):
    Path("noisy.py").write_text(
        "print('noise')\nfrom langchain_core.tools import tool\nt = tool('t', description='t')(lambda: 1)"
    )
    configure('approve = ["execute"]')
    command = f"cp note /data/copy # {'x' * 500}\r\x1b[2K\u202eend\nsecond=line"
    scripted.script(call("write_file", file_path="/workspace/note", content="kept"), call("execute", command=command))
    paused = sandyard("agent", "--data", "my data", "Copy")
    assert paused.code == 3
    assert f"┃ cp note /data/copy # {'x' * 500}\\r\\x1b[2K\\u202eend\n  ┃ second=line\n" in paused.err
    arguments = how_to_continue(paused.err, "--approve")

    refused = sandyard(*arguments[:-1], "Something else")
    assert refused.code == 2
    assert how_to_continue(refused.err, "--approve") == arguments
    assert not Path("my data/copy").exists()

    scripted.script("Copied.")
    configure('approve = ["execute"]\ntools = ["noisy"]')
    monkeypatch.setenv("PYTHONPATH", os.getcwd())
    process = subprocess.run(
        [sys.executable, "-m", "sandyard", *arguments, "--json"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert process.returncode == 0
    assert "noise" in process.stderr
    assert events(process.stdout)[-1]["files"] == {"/data/copy": "added"}
    assert Path("my data/copy").read_text() == "kept"


def test_a_decision_covers_all_that_waits_in_sub_agents_and_nothing_later(sandyard, scripted, configure):
    configure(f'approve = ["execute"]\n{HELPERS}')
    scripted.script([call("task", subagent_type=name, description="Go") for name in ("left", "right")], "Over.")
    touch = {name: call("execute", command=f"touch /data/{name}") for name in "abcd"}
    scripted.script([touch["a"], touch["b"]], touch["d"], last_result, when="You are LEFT")
    scripted.script(touch["c"], "Did it.", when="You are RIGHT")

    def waiting(argument):
        run = sandyard("agent", "--conversation", "c", "--data", "data", "--json", argument)
        calls = [(each["agent"], each["args"]["command"][-1]) for each in events(run.out) if each["type"] == "approval"]
        return run.code, sorted(calls)

    assert waiting("Delegate") == (3, [("left", "a"), ("left", "b"), ("right", "c")])
    assert waiting("--approve") == (3, [("left", "d")])
    assert waiting("--reject") == (0, [])
    assert sorted(os.listdir("data")) == ["a", "b", "c"]
    assert "rejected" in scripted.results()[0]


def test_ctrl_c_keeps_an_unnamed_conversation(sandyard, scripted):
    has_exited = threading.Event()

    def interrupt(_request):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        has_exited.wait(PATIENCE)
        return "Too late."

    scripted.script(call("execute", command="echo kept >note"), interrupt, call("execute", command="cat note"), "Read.")
    stopped = sandyard("agent", "Write")
    has_exited.set()
    assert stopped.code == 130
    resumed = sandyard(*how_to_continue(stopped.err, "TASK"))
    assert (resumed.code, resumed.out) == (0, "Read.\n")
    assert "│ kept" in resumed.err


def test_base_url_chooses_the_server_and_is_in_the_command_that_continues(sandyard, scripted):
    settings = f'api_key_env = "{scripted.settings["api_key_env"]}"\napprove = ["write_todos"]'
    Path("sandyard.toml").write_text(f'provider = "local"\n[agent]\n{settings}')
    scripted.script(call("write_todos", todos=[]), "Planned.")
    paused = sandyard("agent", "--model", "small", "--base-url", scripted.settings["base_url"], "Plan")
    assert sandyard(*how_to_continue(paused.err, "--approve")).out == "Planned.\n"
    assert [request["model"] for request in scripted.requests] == ["small", "small"]


def test_a_failing_model_is_a_message(sandyard, scripted):
    scripted.script(401)
    run = sandyard("agent", "Try")
    assert run.code == 1
    assert "sandyard: The model failed" in run.err
    assert "status 401: scripted status 401.\nCheck the API key" in run.err
    assert "Traceback" not in run.err


@pytest.mark.parametrize("status", [400, 402, 404, 500])
def test_other_failures_give_the_servers_message_and_do_not_blame_the_key(sandyard, scripted, status):
    scripted.script(*[status] * 7)
    run = sandyard("agent", "Try")
    assert run.code == 1
    assert f"scripted status {status}" in run.err
    assert "{" not in run.err
    assert "key" not in run.err


def test_a_message_from_the_library_is_shown_whole(sandyard, scripted):
    scripted.script(*[[half_call("execute", command="true"), Ending("length")]] * 5)
    run = sandyard("agent", "--json", "Try")
    error = events(run.out)[-1]["error"]
    assert (run.code, run.err) == (1, f"sandyard: {error}\n")
    assert "SandyardError" not in error


def test_tokens_are_totalled_for_each_turn_with_those_of_sub_agents(sandyard, scripted, monkeypatch):
    def with_usage(kind, completion=model._completion, **choice):
        usage = {"prompt_tokens": 1000, "completion_tokens": 7, "total_tokens": 1007}
        body = json.loads(completion(kind, **choice))
        return json.dumps(body | {"usage": usage if choice.get("finish_reason") else None}).encode()

    monkeypatch.setattr(model, "_completion", with_usage)
    scripted.script(call("task", subagent_type="general-purpose", description="HELP OUT"), "One.", "Two.", "Three.")
    scripted.script("Helped.", when="HELP OUT")
    turns = [each for each in events(sandyard("chat", "--json", typed="a\nb\n").out) if each["type"] == "summary"]
    assert [turn["tokens"] for turn in turns] == [{"input": 3000, "output": 21}, {"input": 1000, "output": 7}]
    assert "Tokens: 1,000 in, 7 out\n" in sandyard("agent", "c").err


def test_parallel_calls_are_numbered_and_a_pipe_gets_plain_text(sandyard, scripted):
    calls = [
        call("python", code="print('first')\nimport absent"),
        call("execute", command="sleep 600", timeout=1),
        call("write_file", content="x" * 1000),
    ]
    scripted.script(calls, "# A **b**")
    run = sandyard("agent", "Go")
    assert run.out == "# A **b**\n"
    assert "● #2 execute sleep 600\n" in run.err
    assert "└ #1 ModuleNotFoundError: No module named 'absent'\n" in run.err
    assert "└ #2 Command failed with exit code 124: " in run.err
    assert "└ #3 Invalid arguments: file_path: Field required" in run.err
    assert "Waiting" not in run.err


def test_the_output_of_parallel_commands_has_their_numbers(sandyard, scripted):
    scripted.script([call("execute", command=f"echo {word}") for word in ("one", "two")], "Over.")
    lines = sandyard("agent", "Go").err.splitlines()
    assert sorted(line for line in lines if "│" in line) == ["  │ #1 one", "  │ #2 two"]


def test_a_resumed_run_does_not_start_a_finished_call_again(sandyard, scripted, configure):
    configure('approve = ["execute"]')
    scripted.script([call("ls", path="/"), call("task", subagent_type="general-purpose", description="HELP")], "Over.")
    scripted.script(call("execute", command="true"), "Helped.", when="HELP")
    assert sandyard("agent", "--conversation", "c", "Go").code == 3
    resumed = events(sandyard("agent", "--conversation", "c", "--approve", "--json").out)
    assert [each["name"] for each in resumed if each["type"] == "tool_start"] == ["task", "execute"]


def test_max_steps_has_its_own_exit_code(sandyard, scripted, configure):
    configure("max_steps = 1")
    scripted.script(*[call("write_todos", todos=[])] * 3)
    run = sandyard("agent", "Loop")
    assert run.code == 4
    assert "max_steps" in run.out
    assert "Stopped at max_steps" in run.err


@pytest.mark.parametrize(
    ("arguments", "typed", "complaint"),
    [
        (["agent"], "", "Give exactly one of"),
        (["agent", " "], "", "Give exactly one of"),
        (["agent", "--approve", "--reject", "--conversation", "c"], "", "Give exactly one of"),
        (["agent", "--approve"], "", "Add --conversation"),
        (["agent", "--approve", "--conversation", "c"], "", "Nothing is waiting"),
        (["agent", "--model", "", "Go"], "", "--model: "),
        (["agent", "--base-url", "", "Go"], "", "--base-url: "),
        (["chat", "--base-url", "example.com"], "", "must start with http"),
        (["chat"], "/nonsense\n", "/help"),
        (["chat"], "/rewind soon\n", "number"),
    ],
)
def test_bad_usage_is_refused(sandyard, scripted, arguments, typed, complaint):
    run = sandyard(*arguments, typed=typed)
    assert run.code == 2
    assert complaint in run.err
    assert not scripted.requests


def test_chat_rewinds(sandyard, scripted):
    scripted.script("One.", "Two.", "Three.")
    run = sandyard("chat", typed="first\n\n/data/a is second\n/rewind\n/rewind 1\nthird\n/exit\nunread\n")
    assert (run.code, run.out) == (0, "One.\nTwo.\nThree.\n")
    assert "2  /data/a is second" in run.err
    said = [message["content"] for message in scripted.requests[-1]["messages"] if message["role"] == "user"]
    assert said == ["first", "third"]
    assert saved() == []


def test_chat_lists_and_sends_an_mcp_prompt(sandyard, scripted, configure):
    library = Path(__file__).with_name("mcp_library.py")
    configure(f"[agent.mcp.lib]\ncommand = '{sys.executable}'\nargs = ['{library}']\nstart_timeout = {PATIENCE}")
    scripted.script(last_result)
    run = sandyard("chat", typed="/help\n/lib:review path='a b.py'\n/lib:review a.py\n")
    assert (run.code, run.out) == (2, "Review a b.py.\n")
    assert "/lib:review path=…" in run.err
    assert "key=value" in run.err


class Terminal:
    def __init__(self, *arguments):
        self.screen, terminal = pty.openpty()
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
        environment = {**os.environ, "TERM": "xterm", "NO_COLOR": "1"}
        self.process = subprocess.Popen([sys.executable, "-m", "sandyard", *arguments], env=environment, **streams)
        os.close(terminal)
        self._unread = b""

    def answer(self, prompt, keys=""):
        deadline = time.monotonic() + PATIENCE
        while prompt.encode() not in self._unread:
            assert select.select([self.screen], [], [], max(deadline - time.monotonic(), 0))[0], self._unread
            self._unread += os.read(self.screen, 65536)
        self._unread = self._unread.partition(prompt.encode())[2]
        os.write(self.screen, keys.encode())


def test_chat_on_a_terminal_edits_rejects_and_outlives_ctrl_c(scripted, configure):
    configure('approve = ["execute"]')
    is_waiting = threading.Event()
    scripted.script(
        lambda _: is_waiting.wait(PATIENCE) and [call("execute", command=f"touch /data/{name}") for name in "ab"],
        call("task", subagent_type="general-purpose", description="SLEEP"),
        call("execute", command="while kill -0 $(cat pid); do sleep 0.1; done; echo gone$((1+1))"),
        400,
        "Still **here**.",
    )
    scripted.script(call("execute", command="echo $$ >pid; echo up$((1+1)); exec sleep 600"), when="SLEEP")
    terminal = Terminal("chat", "--data", "data")
    try:
        terminal.answer("> ", "Work\n")
        terminal.answer("Waiting for the model (")
        is_waiting.set()
        terminal.answer("[r]eject? ", "e\n")
        terminal.answer("command: touch /data/a", "2\n")
        terminal.answer("[r]eject? ", "a\n")
        terminal.answer("[r]eject? ", "r\n")
        terminal.answer("(optional): ", "not b\n")
        terminal.answer("[r]eject? ", "a\n")
        terminal.answer("│ [general-purpose] up2")
        terminal.answer("Waiting for execute (")
        terminal.process.send_signal(signal.SIGINT)
        terminal.answer("Interrupted")
        terminal.answer("> ", "Go on\n")
        terminal.answer("[r]eject? ", "a\n")
        terminal.answer("scripted status 400")
        terminal.answer("> ", "Again\n")
        terminal.answer("Still here.")
        terminal.answer("> ", "/exit\n")
        assert terminal.process.wait(PATIENCE) == 0
    finally:
        terminal.process.kill()
        terminal.process.wait()
        os.close(terminal.screen)
    assert os.listdir("data") == ["a2"]
    results = "\n".join(scripted.results())
    assert "not b" in results
    assert "No such process" in results
    assert "gone2" in results


def test_changes_follow_no_link_and_give_up_on_a_huge_mount(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    watch = changes.MountWatch({"/data": Mount(tmp_path / "data"), "/in": Mount(tmp_path, read_only=True)})
    (tmp_path / "data/up").symlink_to(tmp_path)
    assert watch.changes() == {"/data/up": "added"}
    monkeypatch.setattr(changes, "MAX_ENTRIES", 0)
    assert watch.changes() is None


def test_help_lists_the_agent_commands_and_loads_no_langchain():
    command = [sys.executable, "-X", "importtime", "-m", "sandyard", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert {"agent", "chat", "acp", "conversations"} <= {line.split()[0] for line in process.stdout.split("\n") if line}
    assert "typer" in process.stderr
    assert "langchain" not in process.stderr
    assert "langgraph" not in process.stderr


@pytest.mark.parametrize("command", [["agent", "go"], ["chat"]])
def test_an_unnamed_conversation_warns_that_edits_to_a_copy_are_lost(sandyard, scripted, command):
    scripted.script(call("execute", command="echo new >a.txt"), "Done.")
    run = sandyard(*command, "--copy", ".", typed="go\n")
    warning = run.err.splitlines()[0]
    assert "/workspace" in warning
    assert "discarded" in warning
    assert "--conversation NAME" in warning
    assert "sandyard diff thread-" not in run.err


def test_a_named_conversation_prints_the_command_that_gives_its_edits(sandyard, scripted):
    scripted.script(call("execute", command="echo new >a.txt"), "Done.")
    run = sandyard("agent", "--copy", ".", "--conversation", "edits", "go")
    assert "discarded" not in run.err
    command = shlex.split(run.err.splitlines()[-1])
    assert b"+++ b/a.txt\n@@ -0,0 +1,1 @@\n+new\n" in subprocess.check_output([sys.executable, "-m", *command])
