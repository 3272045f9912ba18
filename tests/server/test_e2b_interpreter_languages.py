"""Bash and JavaScript in E2B's code interpreter, through its own SDK."""

import functools

import e2b
import pytest
from e2b_code_interpreter import Sandbox

pytestmark = pytest.mark.local


class HangUp(Exception):
    pass


def interrupt(run, code):
    """Run code, and hang up as soon as it has printed something."""

    def hang_up(_):
        raise HangUp

    with pytest.raises(HangUp):
        run(code, on_stdout=hang_up)


def output(execution):
    assert (execution.error, execution.logs.stderr) == (None, [])
    return "".join(execution.logs.stdout)


@pytest.fixture
def bash(server):
    return functools.partial(Sandbox.create(envs={"WHO": "sandbox"}).run_code, language="bash", timeout=60)


@pytest.fixture
def js(server):
    sandbox = Sandbox.create(envs={"WHO": "sandbox"})
    try:
        sandbox.commands.run("command -v node")
    except e2b.CommandExitException:
        pytest.skip("the sandbox has no node")
    assert [each.language for each in sandbox.list_code_contexts()] == ["python", "javascript"]
    return functools.partial(sandbox.run_code, language="js", timeout=60)


def test_bash_keeps_its_state(bash):
    assert output(bash("x='ü !'; f() { echo \"f $1\"; }\ncd /tmp; PS1=prompt; cat")) == ""
    assert output(bash('f "$x"; pwd\ncat <<EOF\n\ta\\\\b\nEOF')) == "f ü !\n/tmp\n\ta\\b\n"
    assert output(bash('echo "$WHO"; printenv NEW', envs={"WHO": "it's $x", "NEW": "1"})) == "it's $x\n1\n"
    assert output(bash('echo "$WHO ${NEW:-unset}"')) == "sandbox unset\n"
    assert output(bash("seq 200000")) == "".join(f"{n + 1}\n" for n in range(200000))
    bash("(exit 7) & job=$!")
    assert bash("wait $job").error.value == "7"


def test_bash_reports_failures(bash):
    failed = bash("x=1; echo bad >&2; false")
    assert (failed.error.name, failed.error.value, failed.logs.stderr) == ("ExitStatus", "1", ["bad\n"])
    assert bash("echo 'unclosed").error.name == "ExitStatus"
    assert output(bash("echo $x")) == "1\n"
    exited = bash("exit 4").error
    assert (exited.name, exited.value) == ("ContextRestarted", "bash exited with 4, so its variables are lost")
    assert output(bash("echo ${x:-gone}")) == "gone\n"


def test_bash_survives_an_interrupt(bash):
    bash("x=1")
    for code in ("f() { echo go; sleep 600; }; while true; do f; done", "echo go; while :; do :; done"):
        interrupt(functools.partial(bash, envs={"WHO": "call"}), code)
        assert output(bash("echo $x $WHO")) == "1 sandbox\n"


def test_javascript_keeps_its_state(js):
    assert js("const x = 1; console.log('a', x)").logs.stdout == ["a 1\n"]
    assert js("const x = await Promise.resolve(2); ({ x, big: 1n })").text == "{ x: 2, big: 1n }"
    assert js("x + ' ' + process.cwd()").text == "2 /home/user"
    assert js("process.env.WHO", envs={"WHO": "call"}).text == "call"
    assert js("process.env.WHO").text == "sandbox"
    assert output(js("new Promise((done) => setTimeout(() => done(console.log('late')), 50))")) == "late\n"
    assert len(output(js("console.log('x'.repeat(1e6))"))) == 1_000_001


def test_javascript_can_import(js):
    code = (
        "import fs, {\n readFileSync as read } from 'fs'\nimport * as os from 'os';\n[fs.readFileSync === read, os.EOL]"
    )
    assert js(code).text == "[ true, '\\n' ]"
    assert js("(await import('path')).sep + require('path').sep").text == "//"
    assert js("`\nimport a from 'b'\nawait import('c')`").text == "\nimport a from 'b'\nawait import('c')"


def test_javascript_reports_failures(js):
    error = js("let x = 1\nthrow new RangeError('far')").error
    assert (error.name, error.value, error.traceback) == (
        "RangeError",
        "far",
        "RangeError: far\n    at <anonymous>:2:7\n",
    )
    assert js("1 +").error.name == "SyntaxError"
    assert js("Promise.reject(new TypeError('no'))").error.name == "TypeError"
    late = js("setTimeout(() => { throw new Error('late') }); await new Promise((done) => setTimeout(done, 50)); x")
    assert (late.text, "Error: late" in "".join(late.logs.stderr)) == ("1", True)
    assert js("process.exit(3)").error.name == "ContextRestarted"


def test_javascript_survives_an_interrupt(js):
    js("let x = 1")
    for code in ("console.log('go'); while (true);", "console.log('go'); await new Promise(() => {})"):
        interrupt(js, code)
        assert js("x").text == "1"
