"""Commands and terminals, through E2B's own SDK."""

import asyncio
import time

import e2b
import pytest
from e2b import CommandExitException, PtySize

from sandyard.testing._probes import eventually

pytestmark = pytest.mark.local


def test_a_command_runs_as_user_in_its_home(sandbox):
    result = sandbox.commands.run("whoami; echo $HOME; pwd; umask; echo ünï >&2")
    assert (result.stdout, result.stderr, result.exit_code) == ("user\n/home/user\n/home/user\n0022\n", "ünï\n", 0)
    assert sandbox.commands.run("pwd", cwd="~/.local", user="user").stdout == "/home/user/.local\n"


def test_failures_have_the_sdks_own_errors(sandbox):
    with pytest.raises(CommandExitException) as failure:
        sandbox.commands.run("echo out; exit 3")
    assert (failure.value.exit_code, failure.value.stdout, failure.value.error) == (3, "out\n", "exit status 3")
    with pytest.raises(e2b.InvalidArgumentException, match="does not exist"):
        sandbox.commands.run("true", cwd="/missing")
    with pytest.raises(e2b.InvalidArgumentException, match=r"server\.allow_root"):
        sandbox.commands.run("true", user="root")
    with pytest.raises(e2b.NotFoundException):
        sandbox.commands.connect(99999)
    assert sandbox.commands.kill(99999) is False


def test_a_timeout_ends_every_process_of_the_command(sandbox):
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("setsid sleep 100 & sleep 100", timeout=1)
    eventually(lambda: sandbox.commands.list() == [])
    assert "sleep" not in sandbox.commands.run("cat /proc/[0-9]*/comm").stdout


def test_variables_of_a_command_override_the_sandboxs(server):
    sandbox = e2b.Sandbox.create(envs={"A": "sandbox", "B": "kept"})
    assert sandbox.commands.run("echo $A $B", envs={"A": "command"}).stdout == "command kept\n"
    assert sandbox.commands.run("echo $A").stdout == "sandbox\n"


def test_a_clients_variables_cannot_hide_its_command_in_the_audit_log(server):
    e2b.Sandbox.create(envs={"A": "printenv"}).commands.run("printenv marker-1234 || true", envs={"B": "marker-1234"})
    eventually(lambda: "printenv marker-1234" in server.command("log"))


def test_a_background_command_is_listed_and_killed(sandbox):
    command = sandbox.commands.run("sleep 100", background=True, envs={"A": "1"})
    [listed] = sandbox.commands.list()
    assert (listed.pid, listed.args[-1], listed.envs) == (command.pid, "sleep 100", {"A": "1"})
    sandbox.commands.run(f"kill -0 {command.pid}")
    assert command.kill()
    with pytest.raises(CommandExitException):
        command.wait()
    with pytest.raises(CommandExitException):
        sandbox.commands.run(f"kill -0 {command.pid}")


def test_input_reaches_a_command_and_every_reader_gets_its_output(sandbox):
    first = sandbox.commands.run("cat", background=True, stdin=True)
    second = sandbox.commands.connect(first.pid)
    first.send_stdin("one\n")
    sandbox.commands.stream_input(first.pid, ["two\n", b"three\n"])
    first.close_stdin()
    assert first.wait().stdout == second.wait().stdout == "one\ntwo\nthree\n"
    assert sandbox.commands.run("cat").stdout == ""


def test_a_command_outlives_its_stream_and_its_output_keeps_draining(sandbox):
    command = sandbox.commands.run("read; head -c 50M /dev/zero; touch done", background=True, stdin=True)
    command.disconnect()
    sandbox.commands.send_stdin(command.pid, "\n")
    eventually(lambda: sandbox.commands.run("ls").stdout == "done\n")


def test_output_is_whole_beyond_the_output_limit(sandbox):
    assert sandbox.commands.run("seq 1000000").stdout.split() == [str(number) for number in range(1, 1000001)]


def test_a_terminal_takes_input_and_changes_size(sandbox):
    terminal, shown = sandbox.pty.create(PtySize(rows=24, cols=80), envs={"A": "123"}), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    sandbox.pty.send_stdin(terminal.pid, b"echo $A-$(stty size)\nexit\n")
    assert terminal.wait(on_pty=shown.append).exit_code == 0
    assert b"123-30 100" in b"".join(shown)


def test_killing_the_sandbox_ends_a_commands_stream(sandbox):
    command = sandbox.commands.run("sleep 100", background=True)
    sandbox.kill()
    with pytest.raises(e2b.TimeoutException, match="was not found"):
        command.wait()
    with pytest.raises(e2b.TimeoutException, match="was not found"):
        sandbox.commands.run("true")


async def test_the_async_sdk_runs_commands_at_once(server):
    sandbox, began = await e2b.AsyncSandbox.create(), time.time()
    wait_for_all = "touch {}; until [ $(ls | wc -l) = 8 ]; do sleep 0.05; done; echo {}"
    results = await asyncio.gather(*(sandbox.commands.run(wait_for_all.format(n, n)) for n in range(8)))
    assert [result.stdout for result in results] == [f"{n}\n" for n in range(8)]
    assert (await sandbox.get_info()).started_at.timestamp() <= began


@pytest.mark.slow
def test_with_allow_root_a_command_can_name_root(own_server, provider_fields):
    if not provider_fields.get("image"):
        provider_fields = {**provider_fields, "image": "sandyard-python", "providers": {"local": {"pull": False}}}
    own_server(**provider_fields, server={"allow_root": True})
    sandbox = e2b.Sandbox.create()
    for _ in range(2):
        assert sandbox.commands.run("whoami; pwd; stat -c %U .; date > mine").stdout == "user\n/home/user\nuser\n"
        assert sandbox.commands.run("whoami; pwd; date > /etc/x", user="root").stdout == "root\n/root\n"
        sandbox.commands.run("head -c 40M /dev/urandom > large")  # It is large enough for a layer.
        sandbox.pause()
        sandbox = sandbox.connect()
