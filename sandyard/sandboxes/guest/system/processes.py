"""Finds, measures, reaps and kills the processes of a sandbox."""

from __future__ import annotations

import os
import time

from sandyard.sandboxes.guest.system import kernel
from sandyard.sandboxes.shared.fast_imports import partial, signal, suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from contextlib import AbstractContextManager
    from resource import struct_rusage
    from typing import NoReturn

    from sandyard.sandboxes.guest.event_loop import EventLoop

PAGE = os.sysconf("SC_PAGE_SIZE")
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_KILL_TIMEOUT = 2.0

_proc = -1
_loadavg: int | None = None

# Set only in a sandbox whose processes can have different users. It makes the caller act as the user of a process.
as_owner_of: Callable[[int], AbstractContextManager[None]] | None = None


def open_proc() -> None:
    """Open `/proc`, and hold it open, since a command can make `/` unsearchable. Call this first."""
    global _proc, _loadavg
    _proc = os.open("/proc", os.O_RDONLY)
    _loadavg = os.open("/proc/loadavg", os.O_RDONLY) if os.access("/proc/loadavg", os.R_OK) else None


def pids() -> list[int]:
    """List the sandbox's processes, except the guest. A cloud vendor's own processes have no tag and are left out."""
    return _others() if kernel.IS_INIT else [pid for pid in _others() if tag_of(pid) not in (None, kernel.NO_TAG)]


def foreign_tasks() -> int:
    """Count the processes and threads that a cloud vendor runs as our user, which `RLIMIT_NPROC` also counts."""
    return sum(read_number(f"{pid}/status", b"Threads:") or 0 for pid in _others() if tag_of(pid) == kernel.NO_TAG)


def _others() -> list[int]:
    guest = os.getpid()
    listing = _open(".", os.O_RDONLY)
    try:
        return [pid for pid in map(int, filter(str.isdigit, os.listdir(listing))) if pid != guest]
    finally:
        os.close(listing)


def read(path: str) -> bytes:
    """Return the content of a small file under `/proc`, or `b""` if it is missing or unreadable."""
    try:
        with open(path, "rb", buffering=0, opener=_open) as file:
            return file.read(64 << 10)
    except OSError:
        return b""


def read_number(path: str, label: bytes) -> int | None:
    """Return the number that follows `label` in a file under `/proc`, not counting its first line, or else `None`."""
    # Match only at the start of a line, because a process chooses its own name, and that could be the label.
    words = read(path).partition(b"\n" + label)[2].split(None, 1)
    return int(words[0]) if words else None


def read_private_number(pid: int, name: str, label: bytes) -> int | None:
    """Do the same as `read_number`, for a file in `/proc/PID` that only the user of the process can read."""
    with inspecting(pid):
        return read_number(f"{pid}/{name}", label)


def inspecting(pid: int) -> AbstractContextManager[None]:
    """Return a context manager in which the calling thread can read the private files in `/proc/PID`."""
    return as_owner_of(pid) if as_owner_of else suppress()


def _open(path: str, flags: int) -> int:
    return os.open(path, flags, dir_fd=_proc)


def process_stats() -> Iterator[tuple[int, int, int]]:
    """Yield the id, number of threads and resident bytes of each process."""
    for pid in pids():
        fields = _stat_fields(pid)
        if fields:
            yield pid, max(int(fields[17]), 1), int(fields[21]) * PAGE


def _stat_fields(pid: int | str) -> list[bytes]:
    """Return the fields of `/proc/PID/stat` that follow the program's name."""
    return read(f"{pid}/stat").rpartition(b")")[2].split()


def is_runnable(pid: int) -> bool:
    """Return whether any thread of a process is running, or is waiting for a CPU."""
    try:
        listing = _open(f"{pid}/task", os.O_RDONLY)
        try:
            threads = os.listdir(listing)
        finally:
            os.close(listing)
    except OSError:
        return False
    return any(_stat_fields(f"{pid}/task/{thread}")[:1] == [b"R"] for thread in threads)


def cpu_time_of(pid: int) -> float | None:
    """Return the CPU time of all the threads that a process has or had, or `None` if it is gone."""
    try:
        return time.clock_gettime(~pid << 3 | 2)  # This is the clock that `clock_getcpuclockid` returns.
    except OSError:
        return None


def children_time_and_size(pid: int) -> tuple[float, int] | None:
    """Return the CPU time of the children that a process has waited for, and its resident bytes. `None` if gone."""
    fields = _stat_fields(pid)
    if not fields or fields[0] == b"X":
        return None
    return (int(fields[13]) + int(fields[14])) / _TICKS_PER_SECOND, int(fields[21]) * PAGE


def resident_size(pid: int) -> int:
    pages = read(f"{pid}/statm").split()
    return int(pages[1]) * PAGE if pages else 0


def peak_size(pid: int) -> int:
    """Return the most bytes that a process has had resident since its last `exec`. gVisor always gives 0."""
    return (read_number(f"{pid}/status", b"VmHWM:") or 0) * 1024


def proportional_size(pid: int, otherwise: int) -> int:
    """Return the resident bytes of a process, with each shared page divided among those who share it. This is slow."""
    kibibytes = read_private_number(pid, "smaps_rollup", b"Pss:")
    return otherwise if kibibytes is None else kibibytes * 1024


def totals_by_tag(amounts: Iterable[tuple[int, int]]) -> dict[int | None, int]:
    """Add up `(pid, amount)` pairs by the tag of each process, which gives a total for each command."""
    totals: dict[int | None, int] = {}
    for pid, amount in amounts:
        tag = tag_of(pid)
        totals[tag] = totals.get(tag, 0) + amount
    return totals


def largest(totals: dict[int | None, int]) -> tuple[int | None, int]:
    """Return the tag with the largest total and that total, or `(None, 0)` if there are no totals."""
    return max(totals.items(), key=lambda total: total[1], default=(None, 0))


def end_sandbox(reason: str = "") -> NoReturn:
    """Kill every process in the sandbox and exit. `reason` is written to stderr for the host to report."""
    with suppress(OSError):
        os.write(2, reason.encode())
    if not kernel.IS_INIT:  # When PID 1 exits, the kernel kills the other processes itself.
        kill_all(lambda pid: True)
    os._exit(0)


def newest_pid() -> int:
    """Return the id most recently given to a process or a thread. gVisor always reports 0."""
    return 0 if _loadavg is None else int(os.pread(_loadavg, 128, 0).split()[-1])


def tag_of(pid: int) -> int | None:
    try:
        return kernel.tag_of(pid)
    except PermissionError:  # `prlimit` refuses a process of another user, but anyone can read this file.
        return kernel.tag_in(read(f"{pid}/limits")) if as_owner_of else None
    except OSError:
        return None


def kill(pid: int) -> None:
    with suppress(OSError):
        os.kill(pid, signal.SIGKILL)


def kill_all(is_wanted: Callable[[int], bool]) -> None:
    _kill_until_none_left(is_wanted, time.monotonic() + _KILL_TIMEOUT)


def _kill_until_none_left(is_wanted: Callable[[int], bool], deadline: float) -> set[int]:
    """Kill matching processes until no new one appears or `deadline` passes, and return the ids of those killed.

    Nothing is reaped meanwhile. A process that keeps forking and exiting therefore leaves zombies, which show up as new
    matches and keep the loop going until the live process is caught.
    """
    killed: set[int] = set()
    while time.monotonic() < deadline:
        found = set(filter(is_wanted, pids())) - killed
        if not found:
            break
        for pid in found:
            kill(pid)
        killed |= found
    return killed


def offer_to_oom_killer(pid: int) -> None:
    """Make the kernel pick this process, and not the guest, when memory runs out."""
    set_oom_score(pid, b"1000")


def set_oom_score(pid: int, score: bytes) -> None:
    with suppress(OSError), open(f"{pid}/oom_score_adj", "wb", buffering=0, opener=_open) as file:
        file.write(score)


class Reaper:
    """Reaps every child process that exits, including orphans, and runs the callback registered for it."""

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._waiting: dict[int, Callable[[int, int], None]] = {}
        # This is called for every process, with its id, its tag, what it used, and whether it was expected.
        self.on_reaped: Callable[[int, int | None, struct_rusage, bool], None] = lambda *_: None
        self._signals, wake = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        loop.on_readable(self._signals, self._on_signal)

    def expect(self, pid: int, on_exit: Callable[[int, int], None]) -> None:
        """Call `on_exit` when `pid` exits, with its exit code (as a shell reports it) and its peak resident bytes."""
        self._waiting[pid] = on_exit

    def kill_tagged(self, tags: Iterable[int | None]) -> None:
        """Kill every process that has one of `tags`, and wait up to `_KILL_TIMEOUT` seconds for them to disappear."""
        tags = set(tags) - {None}
        deadline = time.monotonic() + _KILL_TIMEOUT
        killed = _kill_until_none_left(lambda pid: tag_of(pid) in tags, deadline)
        while killed and time.monotonic() < deadline:
            time.sleep(0.001)
            self._reap(self._loop.soon)
            killed = {pid for pid in killed if tag_of(pid) in tags}

    def _on_signal(self) -> None:
        os.read(self._signals, 4096)
        self._reap(lambda tell: tell())

    def _reap(self, schedule: Callable[[Callable[[], None]], None]) -> None:
        while True:
            try:
                exited = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            except ChildProcessError:
                return
            if not exited:
                return
            tag = tag_of(exited.si_pid)  # The tag can be read only until the process is reaped.
            pid, status, usage = os.wait4(exited.si_pid, 0)
            self.on_reaped(pid, tag, usage, pid in self._waiting)
            if pid in self._waiting:
                code = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
                schedule(partial(self._waiting.pop(pid), code, usage.ru_maxrss * 1024))
