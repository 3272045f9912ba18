"""Helpers that observe a sandbox. Those that run commands in it need only a POSIX shell."""

import os
import re
import shlex
import sys
import tempfile
import threading
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from deepagents.backends.protocol import BackendProtocol

from sandyard import Chunk, Sandbox

T = TypeVar("T")

# The cases do not test speed. Anything that should happen immediately is allowed MAX_WAIT seconds. Anything that it
# must not wait for, such as LINGER, takes far longer, so that the two differ clearly even on a busy machine.
MAX_WAIT = 30
LINGER = "sleep 600"
# The printed pid proves that the process started.
REPORT_AND_LINGER = f"echo pid=$$; exec {LINGER}"
# A shell prefix for absolute paths: empty if / is writable, and otherwise /tmp. Case L6 reports a read-only root.
ROOT_OR_TMP = "$([ -w / ] || echo /tmp)"
# Matches an `emptyDir` volume, which Kubernetes creates for one pod and removes with it.
_POD_SCRATCH_FOLDER = re.compile(r"/pods/[0-9a-f-]{36}/volumes/kubernetes\.io~empty-dir/[^/]+")

MIB = 1024**2
ODD_NAMES = ["two words", 'it\'s "quoted"', "line\nbreak", "数据.txt", "-rf", "$(id);`id`*", "back\\slash"]


def output_of(box: Sandbox, command: str) -> str:
    """Run a command that must succeed, and return its standard output without the last line break."""
    result = box.run(command)
    assert result.exit_code == 0, f"{command!r} failed: {result.output}"
    return result.stdout.removesuffix("\n")


def python(source: str) -> str:
    """Return the shell command that runs this Python source."""
    return f"python -c {shlex.quote(source)}"


def text_of(backend: BackendProtocol, path: str) -> str:
    """Read a file with the file tool, which must succeed, and return its text without the last line break."""
    result = backend.read(path)
    assert result.error is None
    assert result.file_data is not None
    return result.file_data["content"].removesuffix("\n")


def eventually(condition: Callable[[], T]) -> T:
    """Poll `condition` until it returns a true value, and return that value. Fail after `MAX_WAIT` seconds."""
    deadline = time.monotonic() + MAX_WAIT
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {MAX_WAIT} s"
        time.sleep(0.05)
    return value


def on_free_port(ports: Sequence[int], listen: Callable[[tuple[str, int]], T]) -> T:
    """Call `listen` with a loopback address that has the first of `ports` that is free, and return its result."""
    for port in ports[:-1]:
        with suppress(OSError):
            return listen(("127.0.0.1", port))
    return listen(("127.0.0.1", ports[-1]))


def in_background(call: Callable[[], T]) -> Future[T]:
    """Call a function in a daemon thread, so that pytest can still exit if it hangs."""
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return outcome


def promptly(call: Callable[[], T]) -> T:
    """Call a function and return its result or raise its exception. Fail if it takes over `MAX_WAIT` seconds."""
    outcome = in_background(call)
    eventually(outcome.done)
    return outcome.result()


def reported_pid(output: str) -> int:
    """Return the pid that a process printed as `pid=N`."""
    match = re.search(r"pid=(\d+)", output)
    assert match, f"the process never reported that it was alive: {output!r}"
    return int(match[1])


def is_running(box: Sandbox, pid: int) -> bool:
    """Return whether the process exists, even as a zombie."""
    return output_of(box, f"if [ -d /proc/{pid} ]; then echo yes; fi") == "yes"


def process_status(box: Sandbox) -> dict[str, str]:
    """Return the fields of a command's `/proc/self/status`."""
    lines = output_of(box, "cat /proc/self/status").splitlines()
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def network_interfaces(box: Sandbox) -> list[str]:
    return [line.partition(":")[0].strip() for line in output_of(box, "cat /proc/net/dev").splitlines()[2:]]


def start_daemon(box: Sandbox) -> int:
    """Leave a process running in the background, and return its id."""
    pid = reported_pid(output_of(box, f"{LINGER} & echo pid=$!"))
    assert is_running(box, pid)
    return pid


def assert_killed_or_refused(box: Sandbox, victim: int, said: str) -> None:
    """Assert that `kill -9 -1` killed `victim`, or else that its output, `said`, shows that it was refused.

    The call must be refused if the guest is not PID 1, because it would kill the guest too.
    """
    if output_of(box, "echo $PPID") == "1":
        eventually(lambda: not is_running(box, victim))
    else:
        assert "not permitted" in said


def exists(box: Sandbox, path: str | Path) -> bool:
    """Return whether anything, even a dangling link, exists at this path in the sandbox."""
    quoted = shlex.quote(str(path))
    return output_of(box, f"if [ -e {quoted} ] || [ -L {quoted} ]; then echo yes; fi") == "yes"


class Listener:
    """An `on_output` callback that other threads can wait on."""

    def __init__(self) -> None:
        self.chunks: list[Chunk] = []

    def __call__(self, chunk: Chunk) -> None:
        self.chunks.append(chunk)

    def first_line(self) -> str:
        eventually(lambda: any("\n" in chunk.text for chunk in self.chunks))
        return "".join(chunk.text for chunk in self.chunks).partition("\n")[0]


@contextmanager
def host_grows_by_under(size: int) -> Iterator[None]:
    """Assert that Python's allocations in the block, on all threads, peak below `size` bytes.

    This uses `tracemalloc` because the peak of resident memory cannot be reset.
    """
    tracemalloc.start()
    try:
        yield
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < size


@contextmanager
def host_input(data: bytes) -> Iterator[int]:
    """Put data on this process's standard input, and yield a descriptor from which to read what is left."""
    reader, writer = os.pipe()
    os.write(writer, data)
    os.close(writer)
    original = os.dup(0)
    os.dup2(reader, 0)
    try:
        yield reader
    finally:
        os.dup2(original, 0)
        os.close(original)
        os.close(reader)


def require_isolation(box: Sandbox) -> Sandbox:
    """Assert that code in the sandbox cannot reach the host's processes or files, and return the sandbox."""
    assert not box.config.mounts, "destructive cases need a sandbox without mounts"
    with tempfile.NamedTemporaryFile() as canary:
        assert not exists(box, canary.name), "the sandbox sees the host's files"
    if _shares_host_kernel(box):
        own_namespace = output_of(box, "readlink /proc/self/ns/pid")
        assert own_namespace != os.readlink("/proc/self/ns/pid"), "the sandbox sees the host's processes"
        assert not _writable_host_folders(box), "the sandbox can write to the host's disks"
    return box


def _shares_host_kernel(box: Sandbox) -> bool:
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    return boot_id.exists() and box.run(["cat", str(boot_id)]).stdout == boot_id.read_text()


def _writable_host_folders(box: Sandbox) -> list[str]:
    host_folders = ("/", "/usr", sys.base_prefix, sys.prefix, os.getcwd(), tempfile.gettempdir(), Path.home())
    devices = (os.stat(folder).st_dev for folder in host_folders if os.path.exists(folder))
    host_disks = {f"{os.major(device)}:{os.minor(device)}" for device in devices}
    mounts = (line.split()[2:6] for line in output_of(box, "cat /proc/self/mountinfo").splitlines())
    return [
        path
        for device, source, path, options in mounts
        if device in host_disks
        and options.startswith("rw")
        and not _POD_SCRATCH_FOLDER.search(source)
        and box.run(["test", "-d", path]).exit_code == 0
    ]
