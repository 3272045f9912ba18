"""`/run_code` answers as SandboxFusion does, within the operator's limits, and leaves no sandbox behind."""

import base64
import http.client
import json
import shutil

import pytest
import requests
from servers.sandyard_server import Server

from sandyard.testing._probes import eventually

DOUBLERS = {
    "python": ("python3", "print(2 * int(input()))"),
    "bash": ("bash", "read n; echo $((2 * n))"),
    "c": (
        "gcc",
        "#include <math.h>\n#include <stdio.h>\n"
        'int main() { double n; scanf("%lf", &n); printf("%g\\n", sqrt(4*n*n)); }',
    ),
    "cpp": ("g++", '#include <iostream>\nint main() { int n; std::cin >> n; std::cout << 2 * n << "\\n"; }'),
    "java": (
        "javac",
        "public class Main { public static void main(String[] a) {"
        " System.out.println(2 * new java.util.Scanner(System.in).nextInt()); } }",
    ),
    "nodejs": ("node", "console.log(2 * require('fs').readFileSync(0, 'utf8'))"),
}


def needs(program):
    return pytest.mark.skipif(not shutil.which(program, path="/usr/bin:/bin"), reason=f"needs {program}")


def post(server, code, language="python", key=None, **fields):
    with server.client(key) as client:
        body = json.dumps({"code": code, "language": language, **fields})
        return client.post("/run_code", content=body, headers={"Content-Type": "application/json"})


def run(server, code, language="python", **fields):
    return post(server, code, language, **fields).raise_for_status().json()


def running(server):
    return list(server.state.glob("unnamed/*.json"))


def encoded(data):
    return base64.b64encode(data).decode()


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    """A server with low limits, whose template has no compilers on its `PATH`, and works in a shared folder."""
    template = {
        "env": {"PATH": "/tmp/bin", "WHICH": "run_code"},
        "setup": ["/bin/mkdir /tmp/bin && /bin/ln -s /bin/bash /bin/sleep /tmp/bin"],
        "workdir": "/data",
        "limits": {"timeout": 9, "memory": "256m", "output": "1k"},
    }
    settings = {"templates": {"run_code": template}, "max_body": "64k"}
    data = tmp_path_factory.mktemp("data")
    with Server(tmp_path_factory.mktemp("server"), "--data", str(data), server=settings) as server:
        server.data = data
        yield server


@pytest.mark.parametrize(
    "language",
    [
        pytest.param(name, marks=[needs(program), *([pytest.mark.slow] if name == "java" else [])])
        for name, (program, _) in DOUBLERS.items()
    ],
)
def test_each_language_reads_its_input(server, language):
    reply = run(server, DOUBLERS[language][1], language, stdin="21\n")
    assert (reply["status"], reply["run_result"]["stdout"]) == ("Success", "42\n"), reply
    assert (reply["compile_result"] is not None) == (language in ("c", "cpp", "java"))
    assert not running(server)


def test_verls_request_works_with_the_key_in_the_url(server):
    fields = {"compile_timeout": 10, "run_timeout": 10, "memory_limit_MB": 1024, "files": {}, "fetch_files": []}
    body = json.dumps({"code": "print(input())", "stdin": "é", "language": "python", **fields})
    headers = {"Content-Type": "application/json", "Accept": "application/json"}
    with requests.Session() as session:
        session.trust_env = False
        reply, wrong = (
            session.post(f"{server.url}/run_code".replace("//", f"//{user}@"), body, headers=headers)
            for user in (f"{server.key}:", "wrong:")
        )
    assert wrong.status_code == 401
    answer = reply.json()
    assert answer["run_result"].pop("execution_time") > 0
    assert answer == {
        "status": "Success",
        "message": "",
        "compile_result": None,
        "run_result": {"status": "Finished", "return_code": 0, "stdout": "é\n", "stderr": ""},
        "executor_pod_name": None,
        "files": {},
    }


def test_no_input_is_an_empty_one_and_an_exception_fails(server):
    reply = run(server, "input()")
    assert (reply["status"], reply["run_result"]["return_code"]) == ("Failed", 1)
    assert "EOFError" in reply["run_result"]["stderr"]


def test_files_go_in_and_come_out_and_the_next_request_sees_none(server):
    files = {"in/a.bin": encoded(b"\xff\0a"), "helper.py": encoded(b"N = 2"), "skipped": None}
    code = (
        "import helper, os; open('out', 'wb').write(open('in/a.bin', 'rb').read() * helper.N); os.mkfifo('pipe'); 1/0"
    )
    reply = run(server, code, files=files, fetch_files=["out", "in", "pipe", "skipped", "/dev/zero"])
    assert (reply["status"], reply["files"]) == ("Failed", {"out": encoded(b"\xff\0a" * 2)})
    assert run(server, "ls", "bash")["run_result"]["stdout"] == "__main__.sh\n"


def test_a_file_that_cannot_be_written_is_named(server):
    reply = run(server, "", files={"/usr/new": ""})
    assert (reply["status"], reply["run_result"]) == ("SandboxError", None)
    assert "/usr/new" in reply["message"]
    assert not running(server)


def test_the_run_timeout_keeps_the_output(server):
    reply = run(server, "echo begun; sleep 600", "bash", run_timeout=0.5)
    result = reply["run_result"]
    assert reply["status"] == "Failed"
    assert (result["status"], result["return_code"], result["stdout"]) == ("TimeLimitExceeded", None, "begun\n")


@needs("gcc")
@pytest.mark.parametrize(
    ("code", "seconds", "status"), [("not C", 10, "Finished"), ('#include "/dev/ptmx"', 0.3, "TimeLimitExceeded")]
)
def test_a_program_that_did_not_compile_is_not_run(server, code, seconds, status):
    reply = run(server, code, "c", compile_timeout=seconds)
    assert (reply["status"], reply["compile_result"]["status"], reply["run_result"]) == ("Failed", status, None)


def test_the_memory_limit_applies_to_its_request_only(server):
    code = "import time; data = b'x' * (150 << 20); time.sleep(0.5)"
    reply = run(server, code, memory_limit_MB=64)
    assert (reply["status"], reply["message"]) == ("Failed", "The program hit the memory limit")
    assert run(server, code)["status"] == "Success"


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"language": "rust"}, 400, "'rust'. It has: bash, c, cpp, java, js, nodejs, python"),
        ({"run_timeout": 10}, 400, "run_timeout: this server allows at most 9"),
        ({"language": "c", "compile_timeout": 10}, 400, "compile_timeout: this server allows at most 9"),
        ({"run_timeout": 0}, 400, "run_timeout"),
        ({"memory_limit_MB": 257}, 400, "at most 256"),
        ({"memory_limit_MB": 10**400}, 400, "memory"),
        ({"memory_limit_MB": 1}, 400, "too little"),
        ({"files": {"a": "not base64!"}}, 400, "files.a"),
        ({"files": {"a\0": ""}}, 400, "files"),
        ({"fetch_files": ["a"] * 1001}, 400, "1000"),
        ({"stdin": "\ud800"}, 400, "not valid JSON"),
        ({"stdin": "x" * 70_000}, 413, "64"),
    ],
)
def test_a_refusal_gives_its_reason(strict, fields, status, words):
    reply = post(strict, "", **fields)
    assert reply.status_code == status
    assert words in reply.json()["message"]


def test_the_operators_template_is_used_and_its_mount_is_left_alone(strict):
    assert run(strict, "echo $WHICH $PWD", "bash")["run_result"]["stdout"] == "run_code /tmp\n"
    assert not list(strict.data.glob("__main__*"))


@pytest.mark.parametrize(("language", "words"), [("cpp", "has no g++"), ("js", "has no node"), ("python", "no Python")])
def test_a_missing_compiler_is_not_the_programs_fault(strict, language, words):
    reply = run(strict, "", language)
    assert reply["status"] == "SandboxError"
    assert words in reply["message"]


def test_a_command_that_a_script_lacks_is_its_own_fault(strict):
    reply = run(strict, "nothing", "bash")
    assert (reply["status"], reply["run_result"]["return_code"]) == ("Failed", 127)


def test_the_reply_says_what_was_too_large_for_it(strict):
    code = 'printf %40000s | { read -N 40000 x; echo "$x" > a; echo "$x" > b; echo "$x"; }'
    reply = run(strict, code, "bash", fetch_files=["a", "a"])
    assert reply["status"] == "Success"
    assert "middle of its output" in reply["message"]
    reply = run(strict, code, "bash", fetch_files=["a", "b"])
    assert (reply["status"], list(reply["files"]), reply["run_result"]["return_code"]) == ("SandboxError", ["a"], 0)
    assert "b takes the total over 64" in reply["message"]


@pytest.mark.slow
def test_a_request_holds_its_quota_until_its_client_hangs_up(own_server, tmp_path):
    server = own_server("--data", str(tmp_path), server={"sandboxes_per_key": 1})
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    body = json.dumps({"code": "touch /data/begun; sleep 600", "language": "bash", "run_timeout": 600})
    connection.request("POST", "/run_code", body, {"X-API-KEY": server.key, "Content-Type": "application/json"})
    eventually((tmp_path / "begun").exists)
    assert running(server)
    assert post(server, "").status_code == 429
    assert post(server, "", key=server.admin_key).status_code == 200
    connection.close()
    eventually(lambda: post(server, "").status_code == 200)
    assert not running(server)
