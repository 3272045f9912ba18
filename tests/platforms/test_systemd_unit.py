"""Installs deploy/sandyard.service as the manual says, and uses it with E2B's SDK.

These tests change the system, so they run only in the virtual machine of `make test-vm`.
"""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from tenacity import retry, stop_after_delay, wait_fixed

from sandyard.testing._probes import eventually

pytestmark = pytest.mark.skipif(socket.gethostname() != "sandyard-vm", reason="runs only in `make test-vm`")

ROOT = Path(__file__).parents[2]
URL = "http://127.0.0.1:7600"


def shell(command):
    return subprocess.run(command, shell=True, check=True, cwd=ROOT, stdout=subprocess.PIPE, text=True).stdout.strip()


@retry(stop=stop_after_delay(120), wait=wait_fixed(1), reraise=True)
def wait_until_serving():
    httpx.get(f"{URL}/health", timeout=60).raise_for_status()


@pytest.fixture(scope="module")
def sandbox():
    """A sandbox of the installed service. No admin key is made first, so the server makes one."""
    import e2b

    program = Path("/usr/local/bin/sandyard")
    program.write_text(f'#!/bin/sh\nexec {sys.executable} -m sandyard "$@"\n')
    program.chmod(0o755)
    shell(f"{sys.executable} -m compileall -q sandyard/server sandyard/cli")
    shell("sudo useradd --system --create-home --home-dir /var/lib/sandyard --shell /usr/sbin/nologin sandyard")
    shell("sudo install -D -m 644 deploy/sandyard.toml /etc/sandyard/sandyard.toml")
    shell("sudo install -m 644 deploy/sandyard.service /etc/systemd/system/")
    key = shell("cd /root && sudo -H -u sandyard sandyard keys create client")
    shell("systemd-analyze verify --recursive-errors=no deploy/sandyard.service")
    shell("sudo systemctl enable --now sandyard")
    try:
        wait_until_serving()
        with pytest.MonkeyPatch.context() as patch:
            for name, value in {"E2B_API_URL": URL, "E2B_SANDBOX_URL": URL, "E2B_API_KEY": key}.items():
                patch.setenv(name, value)
            yield e2b.Sandbox.create(timeout=3600)
    finally:
        os.system("journalctl --no-pager --unit sandyard")


def test_limits_are_those_of_a_cgroup(sandbox):
    limits = sandbox.commands.run("cd /sys/fs/cgroup && cat cpu.max memory.max").stdout
    assert limits.split() == ["100000", "100000", str(1 << 30)]
    assert sandbox.commands.run("cat /sys/fs/cgroup/pids.max").stdout.strip().isdigit()


def test_restart_finishes_a_request_and_keeps_the_sandbox(sandbox):
    sandbox.commands.run("echo kept > note")
    command = sandbox.commands.run("sleep 5; echo drained", background=True)
    with ThreadPoolExecutor() as threads:
        output = threads.submit(command.wait)
        shell("systemctl restart sandyard")
    assert output.result().stdout == "drained\n"
    wait_until_serving()
    assert sandbox.commands.run("cat note").stdout == "kept\n"
    assert "Failed with result" not in shell("journalctl --unit sandyard")


def test_killed_server_is_started_again_and_keeps_the_sandbox(sandbox):
    sandbox.commands.run("echo kept > other")
    shell("systemctl kill --signal KILL --kill-whom main sandyard")
    eventually(lambda: shell("systemctl show --value --property NRestarts sandyard") == "1")
    wait_until_serving()
    assert sandbox.commands.run("cat other").stdout == "kept\n"


def test_stop_cuts_an_endless_request_before_systemd_would_kill_the_server(sandbox):
    command = sandbox.commands.run("sleep 1000", background=True, timeout=0)
    shell("systemctl stop sandyard")
    command.disconnect()
    assert "graceful shutdown exceeded" in shell("journalctl --unit sandyard")
    assert shell("systemctl show --value --property Result sandyard") == "success"


def test_journal_has_no_key(sandbox):
    journal = shell("journalctl --unit sandyard")
    assert "new admin key" in journal
    assert "e2b_" not in journal
