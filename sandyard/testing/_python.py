"""`python`: a session that keeps its variables, and says so when it could not."""

from pathlib import Path

from sandyard import Sandbox
from sandyard.testing._fixtures import Backend, Cases, Start
from sandyard.testing._probes import eventually, is_running, output_of, require_isolation


def has_ended(box: Sandbox, pid: str | None) -> bool:
    """A child that the session has not waited for stays as a zombie."""
    return output_of(box, f"cat /proc/{pid}/stat 2>/dev/null || echo ') Z'").rpartition(")")[2].split()[0] == "Z"


class PythonCases(Cases):
    async def test_python_keeps_variables_and_shows_the_users_lines(self, box: Sandbox) -> None:
        first = await box.apython(
            "import os, sys\ndef share(n):\n    return 6 // n\n"
            "print('a'); print('b', file=sys.stderr); os.system('echo c')\nshare(2)"
        )
        assert (first.exit_code, first.output, first.stderr, first.value) == (0, "a\nb\nc\n", "b\n", "3")
        failed = await box.apython("share(0)")
        assert (failed.exit_code, failed.value, failed.restarted) == (1, None, False)
        assert failed.stderr.count('File "') == failed.stderr.count('File "<call ') == 2
        assert "return 6 // n" in failed.stderr

    def test_python_timeout_ends_what_the_call_started_and_keeps_variables(self, box: Sandbox) -> None:
        box.python(
            "import subprocess, time\nstart = lambda: subprocess.Popen(['sleep', '600'], start_new_session=True)"
        )
        earlier = box.python("earlier = start(); later = None; earlier.pid").value

        def started_in_time() -> str | None:
            result = box.python("later = start(); time.sleep(600)", timeout=0.3)
            assert (result.exit_code, result.limit, result.restarted) == (124, "timeout", False)
            return box.python("later and later.pid").value

        later = eventually(started_in_time)
        eventually(lambda: has_ended(box, later))
        assert not has_ended(box, earlier)
        assert box.python("import os; os._exit(3)").restarted
        assert not is_running(box, int(earlier or ""))

    def test_python_sees_mounts_in_step(self, backend: Backend, mounted: str, on_host: Path) -> None:
        for word in ("one", "three"):
            (on_host / "in").write_text(word)
            backend.sandbox.python(f"with open('{mounted}/out', 'w') as out: out.write(open('{mounted}/in').read())")
            assert (on_host / "out").read_text() == word

    def test_python_says_that_it_restarted_at_the_memory_limit(self, start: Start) -> None:
        box = require_isolation(start(limits={"memory": "128m"}))
        result = box.python("import time\nhoard = [b'x' * (8 << 20) for _ in range(64)]\ntime.sleep(30)")
        assert (result.limit, result.restarted) == ("memory", True)
        assert "variables are lost" in result.stderr
        after = box.python("'time' in globals()")
        assert (after.value, after.limit, after.restarted) == ("False", None, False)
