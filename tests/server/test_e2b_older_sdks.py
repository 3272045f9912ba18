"""The server works with older SDKs, which `make test-slow` installs beside the current one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.local, pytest.mark.slow]


@pytest.mark.parametrize(("version", "note"), [("2.31.0", ""), ("2.45.1", "with the interpreter\n")])
def test_an_older_sdk_works(server, version, note):
    if not (folder := Path(sys.prefix, "older-e2b", version)).is_dir():
        (pytest.fail if os.environ.get("REQUIRE_ENGINES") else pytest.skip)("`make test-slow` installs this SDK")
    program = [sys.executable, "-S", Path(__file__).with_name("older_sdk_program.py")]
    done = subprocess.run(program, env=os.environ | {"PYTHONPATH": str(folder)}, capture_output=True, text=True)
    assert done.stdout == f"{note}{version}\n", done.stderr
