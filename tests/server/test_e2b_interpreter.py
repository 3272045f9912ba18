"""Python in E2B's code interpreter, through its own SDK."""

import asyncio
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import e2b
import pytest
from e2b_code_interpreter import AsyncSandbox, Sandbox

from sandyard.server.e2b.interpreter.contexts import MAX_CONTEXTS
from sandyard.testing._probes import eventually

pytestmark = pytest.mark.local

ENDLESS = "import time; print('started'); time.sleep(600)"


@pytest.fixture
def sandbox(server):
    return Sandbox.create(envs={"WHO": "sandbox"})


def headers_of(sandbox):
    token = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}
    return {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "49999", **token}


def run_endlessly(pool, sandbox, **options):
    started = threading.Event()
    future = pool.submit(sandbox.run_code, ENDLESS, on_stdout=lambda _: started.set(), **options)
    eventually(started.is_set)
    return future


def test_variables_and_counts_continue_and_nothing_of_ours_shows(sandbox):
    first = sandbox.run_code("x = 1; print('a', 'ü\\u2028'); import sys; print(2, file=sys.stderr); x")
    assert (first.text, first.logs.stdout, first.logs.stderr) == ("1", ["a ü\u2028\n"], ["2\n"])
    assert (first.error, first.execution_count) == (None, 1)
    second = sandbox.run_code("!whoami; pwd\n[name for name in globals() if name[0] != '_']")
    assert (second.results[0].json, "".join(second.logs.stdout)) == (["x", "sys"], "user\n/home/user\n")
    assert second.execution_count == 2
    assert sandbox.run_code("'text'").text == "text"
    assert sandbox.run_code("x;").results == []


def test_an_error_is_structured_and_is_not_in_stderr(sandbox):
    execution = sandbox.run_code("def f():\n    return {}['k']\nf()")
    assert (execution.error.name, execution.error.value, execution.logs.stderr) == ("KeyError", "'k'", [])
    assert [line for line in execution.error.traceback.splitlines() if "File" in line] == [
        '  File "<call 1>", line 3, in <module>',
        '  File "<call 1>", line 2, in f',
    ]
    assert sandbox.run_code("echo 'x'").error.name == "SyntaxError"
    exited = sandbox.run_code("raise SystemExit(3)")
    assert (exited.error.name, exited.error.value, exited.execution_count) == ("SystemExit", "3", 3)
    crashed = sandbox.run_code("import os; os._exit(9)")
    assert (crashed.error.name, "exit code 9" in crashed.error.value) == ("ContextRestarted", True)
    after = sandbox.run_code("f")
    assert (after.error.name, after.execution_count) == ("NameError", 1)


def test_a_result_has_every_form(sandbox):
    code = """
    class Rich:
        def __repr__(self): return 'rich'
        def _repr_html_(self): return '<b>'
        def _repr_markdown_(self): return '*m*'
        def _repr_svg_(self): return '<svg/>'
        def _repr_png_(self): return b'\\x89PNG\\r\\n\\x1a\\n'
        def _repr_pdf_(self): return b'%PDF'
        def _repr_latex_(self): return '$x$'
        def _repr_json_(self): return {'a': 1}
        def _repr_javascript_(self): return 'f()'
        def _repr_mimebundle_(self, **_): return {'text/csv': 'a,b'}
    from IPython.display import display
    display({'image/jpeg': b'\\xff\\xd8\\xff'}, raw=True)
    display(Rich(), {1: float('nan')}, [object], list(range(100_000)))
    Rich()
    """
    execution = sandbox.run_code(code)
    raw, shown, mapping, other, large, final = execution.results
    assert (raw.formats(), raw.jpeg) == (["jpeg"], "/9j/")
    assert (mapping.json, other.formats(), large.formats()) == ({"1": None}, ["text"], ["text"])
    assert (shown.is_main_result, final.is_main_result, execution.logs.stderr) == (False, True, [])
    texts = [final.text, final.html, final.markdown, final.svg, final.latex, final.javascript]
    assert texts == ["rich", "<b>", "*m*", "<svg/>", "$x$", "f()"]
    assert (final.png, final.pdf, final.json) == ("iVBORw0KGgo=", "JVBERg==", {"a": 1})
    assert final.extra == {"text/csv": "a,b"}


def test_a_calls_variables_last_for_that_call(sandbox):
    code = "import os; [os.getenv('WHO'), os.getenv('NEW')]"
    assert sandbox.run_code(code, envs={"WHO": "call", "NEW": "'\n"}).results[0].json == ["call", "'\n"]
    assert sandbox.run_code("1 / 0", envs={"NEW": "failed"}).error
    assert sandbox.run_code(code).results[0].json == ["sandbox", None]
    sandbox.run_code("os.environ['WHO'] = 'code'")
    assert sandbox.run_code("!echo $WHO").logs.stdout == ["code\n"]


def test_output_is_live_also_without_a_newline(server):
    async def main():
        sandbox = await AsyncSandbox.create()

        async def release(message):
            await sandbox.commands.run("touch go")

        code = "import os, time\nprint('wait', end='')\nwhile not os.path.exists('go'): time.sleep(0.01)\n7"
        execution = await sandbox.run_code(code, on_stdout=release)
        assert (execution.logs.stdout, execution.text) == (["wait"], "7")
        context = await sandbox.create_code_context()
        assert (await sandbox.run_code("os", context=context)).error.name == "NameError"
        await sandbox.restart_code_context(context)
        await sandbox.remove_code_context(context)
        assert context not in await sandbox.list_code_contexts()

    asyncio.run(main())


def test_hanging_up_interrupts_the_code_and_keeps_the_variables(sandbox):
    sandbox.run_code("x = 5")
    with pytest.raises(e2b.TimeoutException, match="Execution timed out"):
        sandbox.run_code(ENDLESS, timeout=1, envs={"WHO": "call"})
    assert sandbox.run_code("import os; f\"{x} {os.getenv('WHO')}\"", timeout=60).text == "5 sandbox"


def test_contexts_have_their_own_variables_and_folder(sandbox):
    context = sandbox.create_code_context(cwd="work/a b")
    assert (context.language, context.cwd) == ("python", "/home/user/work/a b")
    listed = sandbox.list_code_contexts()
    assert (listed[0].language, listed[0].cwd, listed[-1]) == ("python", "/home/user", context)
    sandbox.run_code("x = 'default'")
    assert sandbox.run_code("x", context=context).error.value == "name 'x' is not defined"
    assert sandbox.run_code("import os; x = os.getcwd(); os.chdir('/'); x", context=context).text == context.cwd
    assert sandbox.run_code("os.getcwd()", context=context).text == "/"
    sandbox.restart_code_context(context)
    again = sandbox.run_code("import os; ['x' in globals(), os.getcwd()]", context=context)
    assert (again.results[0].json, again.execution_count) == ([False, context.cwd], 1)
    assert sandbox.run_code("x", context=listed[0]).text == "default"
    sandbox.remove_code_context(context)
    with pytest.raises(e2b.NotFoundException):
        sandbox.run_code("1", context=context)
    unusable = sandbox.run_code("print('ran')", context=sandbox.create_code_context(cwd="/dev/null/x"))
    assert ("cannot be entered" in unusable.error.value, unusable.logs.stdout) == (True, [])


def test_what_cannot_be_run_is_refused(server, sandbox):
    with pytest.raises(e2b.SandboxException, match=r"^400.*the language 'r'"):
        sandbox.run_code("1", language="r")
    with pytest.raises(e2b.SandboxException, match=r"^400.*the language 'java'"):
        sandbox.create_code_context(language="java")
    with pytest.raises(e2b.SandboxException, match=r"^400.*env_vars"):
        sandbox.run_code("1", envs={"A=B": ""})
    with pytest.raises(e2b.SandboxException, match=r"^413"):
        sandbox.run_code("#" * (2 << 20))
    with server.client("") as client:
        for path, body in [("/contexts", {"cwd": "\udc80"}), ("/execute", {"code": "1", "context_id": "\ud800"})]:
            headers = {**headers_of(sandbox), "Content-Type": "application/json"}
            assert client.post(path, content=json.dumps(body), headers=headers).status_code in (400, 404)
    contexts = [sandbox.create_code_context() for _ in range(MAX_CONTEXTS)]
    with pytest.raises(e2b.SandboxException, match=r"^429"):
        sandbox.create_code_context()
    sandbox.remove_code_context(contexts[0])
    assert sandbox.run_code("1", context=sandbox.create_code_context()).text == "1"


def test_running_code_is_told_of_a_restart_a_removal_and_a_kill(sandbox):
    context = sandbox.create_code_context()
    with ThreadPoolExecutor() as pool:
        for end in (sandbox.restart_code_context, sandbox.remove_code_context):
            running = run_endlessly(pool, sandbox, context=context)
            end(context)
            assert running.result().error.name == "ContextRestarted"
        running = run_endlessly(pool, sandbox)
        sandbox.kill()
        with pytest.raises(e2b.TimeoutException, match="sandbox was killed while the request was in progress"):
            running.result()


def test_a_client_that_stops_reading_holds_up_only_its_own_context(server, sandbox):
    other = sandbox.create_code_context()
    flood = {"code": "n = 0\nwhile True: print('x' * 100_000); n += 1; open('n', 'a').write(f'{n}\\n')"}
    with server.client("") as client, client.stream("POST", "/execute", json=flood, headers=headers_of(sandbox)) as r:
        lines = r.iter_lines()
        assert json.loads(next(lines))["type"] == "stdout"
        progress = "import time; a = open('n').read(); time.sleep(0.3); a == open('n').read()"
        eventually(lambda: sandbox.run_code(progress, context=other).text == "True")
    assert sandbox.run_code("0 < n < 1000", timeout=60).text == "True"


@pytest.mark.slow
def test_limits_are_errors_that_say_what_happened(own_server):
    own_server(limits={"timeout": 3, "memory": "200m"})
    sandbox = Sandbox.create()
    error = sandbox.run_code(f"x = 1\n{ENDLESS}").error
    assert (error.name, "timeout of 3 s" in error.value, "line 2" in error.traceback) == ("LimitExceeded", True, True)
    assert sandbox.run_code("x").text == "1"
    error = sandbox.run_code("x = b'x' * (400 << 20); import time; time.sleep(2)").error
    assert (error.name, "memory limit" in error.value) == ("LimitExceeded", True)
    assert "variables are lost" in error.value


@pytest.mark.slow
def test_contexts_outlive_the_server_and_forgotten_sessions_are_ended(own_server):
    server = own_server()
    sandbox, damaged = Sandbox.create(), Sandbox.create()
    context = sandbox.create_code_context(cwd="/tmp")
    sandbox.run_code("x = 'created'", context=context)
    sandbox.run_code("x = 'default'")
    pid = damaged.run_code("import os; os.getpid()", context=damaged.create_code_context()).text
    damaged.commands.run("echo '[{' > /tmp/.e2b-contexts.json")
    with ThreadPoolExecutor() as pool:
        run_endlessly(pool, sandbox)
        server.stop(signal.SIGKILL)
    server.start()
    after = sandbox.run_code("x", timeout=60)
    assert (after.text, after.execution_count) == ("default", 3)
    assert sandbox.run_code("x", context=context).text == "created"
    assert all(each.id.startswith("default") for each in damaged.list_code_contexts())
    eventually(lambda: damaged.run_code(f"import os; os.path.exists('/proc/{pid}')").text == "False")
    sandbox.pause()
    resumed = sandbox.connect().run_code("import os; ['x' in globals(), os.getcwd()]", context=context)
    assert resumed.results[0].json == [False, "/tmp"]


@pytest.mark.slow
def test_with_allow_root_code_runs_as_the_default_user(own_server, provider_fields):
    if not provider_fields.get("image"):
        provider_fields = {**provider_fields, "image": "sandyard-python", "providers": {"local": {"pull": False}}}
    own_server(**provider_fields, server={"allow_root": True})
    sandbox = Sandbox.create()
    for language, code in [("python", "!{}"), ("python", "!{}"), ("bash", "{}")]:
        execution = sandbox.run_code(code.format("echo $(whoami) $HOME $(pwd) > /dev/stderr"), language=language)
        assert execution.logs.stderr == ["user /home/user /home/user\n"]
    with pytest.raises(e2b.SandboxException, match=r"^400.*node is not on its PATH"):
        sandbox.run_code("1", language="js")
