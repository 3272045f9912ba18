"""Forking `local` sandboxes from a template. The conformance suite runs on such forks too."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from forks import FORKING, NOT_FORKING, forked, is_fork, template_of

from sandyard import Mount, Sandbox, SandboxLostError
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.providers.local import host_etc, running
from sandyard.sandboxes.providers.local.fork_server import server, template
from sandyard.testing._probes import eventually

pytestmark = pytest.mark.local


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    """Make this process seem never to have started a sandbox."""
    monkeypatch.setattr(server, "_seen", {})
    monkeypatch.setattr(server, "_servers", {})
    yield
    background.run(server.stop_idle())


def are_forks(config, count=3, **fields):
    found = []
    for _ in range(count):
        with Sandbox.start(config, **fields) as box:
            found.append(is_fork(box))
    return found


def test_the_second_sandbox_of_a_kind_is_forked_unless_that_is_turned_off(tmp_path):
    assert are_forks(NOT_FORKING) == [False] * 3
    assert are_forks(FORKING) == [False, True, True]
    assert are_forks(FORKING, 1, env={"A": "b"}, limits={"timeout": 5, "pids": 50}) == [True]
    assert are_forks(FORKING, 2, mounts={"/data": tmp_path}) == [False, True]
    named = Sandbox.start(FORKING, name="outlives-its-owner", ttl=60)
    try:
        assert not is_fork(named)
    finally:
        named.destroy()


VIEW = """
id; hostname; umask; env | sort; cat /proc/self/limits /proc/net/dev | grep -v locks
grep -E '^(Cap|NoNewPrivs|Seccomp|SigIgn|SigBlk)' /proc/self/status; ls /proc/self/fd; unshare -U true; echo $?
find / -path /proc -prune -o -path /usr -prune -o -path /sys/fs/cgroup -prune -o -maxdepth 3 -printf '%p %M %l\n' | sort
for folder in / /dev /dev/shm /sys /sys/fs/cgroup /usr /etc /data /inputs; do touch $folder/x; echo $folder $?; done
df --output=size / /dev/shm; cat /sys/fs/cgroup/{memory/memory.limit_in_bytes,memory.max,pids/pids.max,pids.max}
cat /proc/sys/net/ipv4/ip_unprivileged_port_start /sys/devices/system/cpu/online; rm /data/x
"""


def test_a_fork_looks_like_any_other_sandbox(tmp_path):
    (tmp_path / "inputs").mkdir()
    fields = {"mounts": {"/data": tmp_path / "data", "/inputs": Mount(tmp_path / "inputs", read_only=True)}}
    with Sandbox.start(NOT_FORKING, **fields) as plain, forked(**fields) as fork:
        views = [box.run(VIEW).stdout for box in (plain, fork)]
        assert views[0] == views[1]
        assert "/inputs 1" in views[1]
        assert fork.run("cat /proc/sys/user/max_user_namespaces").stdout == "0\n"


def test_forks_share_no_namespace_and_no_state():
    leave = "touch /tmp/x /x /dev/shm/x /dev/mqueue/x; ipcmk -M 1; python -m http.server 80 & sleep 100 &"
    look = "ls /tmp/x /x /dev/shm/* /dev/mqueue/* /dev/pts/[0-9]*; "
    look += "tail -qn +2 /proc/sysvipc/shm /proc/net/tcp; pgrep sleep"
    with forked() as one, forked() as other:
        one.run(leave)
        one.spawn("sleep 100", pty=True)
        eventually(lambda: "00000000:0050" in one.run(look).stdout)
        assert len(one.run(look).stdout.splitlines()) == 9
        assert other.run(look).stdout == ""
        own = "cd /proc/self/ns; readlink user mnt pid net ipc uts cgroup; cat /etc/machine-id"
        identities = [*one.run(own).stdout.split(), *other.run(own).stdout.split()]
        identities += [os.readlink(link) for link in (template_of(one) / "ns").iterdir() if "_for_" not in link.name]
        assert len(identities) == len(set(identities)) >= 8 + 8 + 7


def memory_of(process):
    with (process / "mem").open("rb", buffering=0) as memory:
        for start, end in re.findall(r"(?m)^(\w+)-(\w+) rw", (process / "maps").read_text()):
            yield os.pread(memory.fileno(), int(end, 16) - int(start, 16), int(start, 16))


def test_the_template_has_no_privileges_and_holds_nothing_of_its_forks():
    secret = os.urandom(8).hex()
    with forked(env={"SECRET": secret}) as box:
        box.write_text("file", secret)
        process = template_of(box)
        status = dict(line.split(":\t", 1) for line in (process / "status").read_text().splitlines())
        assert (int(status["CapPrm"], 16), int(status["CapBnd"], 16), status["NoNewPrivs"]) == (0, 0, "1")
        assert "0" not in status["Uid"].split()
        assert set(os.listdir(process / "root")) - {".fork"} <= {entry.name for entry in box.listdir("/")}
        assert len(os.listdir(process / "fd")) == 4
        memory = b"".join(memory_of(process))
        assert (b"sandyard.sandboxes.guest" in memory, secret.encode() in memory) == (True, False)
        assert box.id.encode() not in memory


def test_a_folder_that_the_host_replaced_is_seen_afresh(tmp_path):
    mounts = {"/data": (data := tmp_path / "data")}
    forked(mounts=mounts).close()
    shutil.rmtree(data)
    data.mkdir()
    (data / "new").touch()
    with Sandbox.start(FORKING, mounts=mounts) as box:
        assert box.run("ls /data").stdout == "new\n"


def test_a_killed_template_takes_its_forks_with_it_and_is_replaced():
    with forked() as box:
        os.kill(int(template_of(box).name), signal.SIGKILL)
        with pytest.raises(SandboxLostError):
            box.run("sleep 100")
    eventually(lambda: are_forks(FORKING, 1) == [True])


def test_sandboxes_still_start_if_the_kernel_refuses_a_fork(monkeypatch):
    tries = []
    monkeypatch.setattr(template, "root_size_in_memory", lambda config: tries.append(config) or "refused")
    assert (are_forks(FORKING, 4), len(tries)) == ([False] * 4, 1)


def test_a_template_is_replaced_when_a_file_that_it_mounted_is(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        file, arguments = Path(folder, "file"), host_etc.arguments
        monkeypatch.setattr(host_etc, "arguments", lambda points: [*arguments(points), "--ro-bind", str(file), "/f"])
        file.write_text("old")
        file.chmod(0o644)
        with forked() as earlier:
            Path(shutil.copy(file, f"{file}.new")).replace(file)
            assert (are_forks(FORKING), earlier.read_text("/f")) == ([False, True, True], "old")
            retired = template_of(earlier)
        eventually(lambda: not retired.exists())


def test_idle_templates_are_stopped(monkeypatch):
    monkeypatch.setattr(server, "MOST_IDLE", 1)
    with forked() as box:
        oldest = template_of(box)
    monkeypatch.setattr(server, "IDLE_SECONDS", 0.2)
    with forked(limits={"memory": "100m"}) as box:
        newest = template_of(box)
        assert box.run("sleep 0.4").ok
        assert oldest.exists()
    eventually(lambda: not (oldest.exists() or newest.exists()))


def test_the_template_and_its_forks_die_with_their_owner():
    program = (
        "from forks import *; box = forked(); print(template_of(box), box._session.instance._pid, flush=True); input()"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], env=environment, text=True, **pipes) as owner:
        processes = [Path("/proc", word) for word in owner.stdout.readline().split()]
        assert [process.exists() for process in processes] == [True, True]
        owner.kill()
    eventually(lambda: not any(process.exists() for process in processes))


def test_a_sandbox_cannot_pass_for_a_fork_or_a_template():
    fork = "sh -c 'touch /tmp/ready; sleep 100; :' sandyard-fork imitation owner -"
    nested = f"sh -c '\"$@\"; :' sh {fork}"
    with forked() as box:
        box.spawn(f'{fork} & sh -c \'{{ eval "$0"; }}; :\' "$NESTED" sandyard-template', env={"NESTED": nested})
        eventually(lambda: box.run("pgrep -fc 'imitation owner -$'").stdout.strip() >= "3")
        ids = [each.listing.id for each in running.find()]
        assert (ids.count(box.id), "imitation" in ids) == (1, False)


def test_importing_the_guest_opens_no_descriptor_and_chooses_no_password():
    program = """
import os
before = os.listdir("/proc/self/fd")
import sandyard.sandboxes.guest.template.server
from sandyard.sandboxes.guest.system import kernel
print(os.listdir("/proc/self/fd") == before, kernel._password)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "True 0\n"
