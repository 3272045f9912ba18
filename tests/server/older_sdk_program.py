"""Uses the server with whichever versions of E2B's SDKs are first on the path, and prints the version of `e2b`."""

import asyncio
import importlib.metadata
import importlib.util

import e2b
import httpx


def use_sync():
    sandbox = e2b.Sandbox.create(metadata={"a": "b"}, envs={"A": "1"})
    assert [each.metadata for each in e2b.Sandbox.list().next_items()] == [{"a": "b"}]
    watcher = sandbox.files.watch_dir(".")
    sandbox.files.write("file", "text")
    assert "file" in {event.name for event in watcher.get_new_events()}
    assert httpx.get(sandbox.download_url("file"), trust_env=False).text == "text"
    assert sandbox.files.get_info("file").owner == "user"
    command = sandbox.commands.run("read line; echo $line $A", background=True, stdin=True)
    sandbox.commands.send_stdin(command.pid, "typed\n")
    assert command.wait().stdout == "typed 1\n"
    terminal = sandbox.pty.create(e2b.PtySize(rows=24, cols=80))
    sandbox.pty.send_stdin(terminal.pid, b"exit\n")
    assert terminal.wait().exit_code == 0
    assert sandbox.get_metrics()[0].mem_total == 1 << 30
    snapshot = sandbox.create_snapshot()
    sandbox.pause()
    for each in (sandbox.connect(), e2b.Sandbox.create(snapshot.snapshot_id)):
        assert (each.files.read("file"), each.kill(), each.is_running()) == ("text", True, False)
    assert e2b.Sandbox.delete_snapshot(snapshot.snapshot_id)


async def use_async(kind):
    async with await kind.create() as sandbox:
        await sandbox.files.write("file", "text")
        assert (await sandbox.commands.run("cat file")).stdout == "text"
        if kind is not e2b.AsyncSandbox:
            assert (await sandbox.run_code("6 * 7")).text == "42"
            context = await sandbox.create_code_context()
            assert (await sandbox.run_code("1 / 0", context=context)).error.name == "ZeroDivisionError"


use_sync()
asyncio.run(use_async(e2b.AsyncSandbox))
if importlib.util.find_spec("e2b_code_interpreter"):
    from e2b_code_interpreter import AsyncSandbox

    asyncio.run(use_async(AsyncSandbox))
    print("with the interpreter")
print(importlib.metadata.version("e2b"))
