"""Detects which limit a sandbox has hit, and enforces by polling the limits that the kernel does not enforce."""

from __future__ import annotations

import os
import resource
import time

from sandyard.sandboxes.guest.limits.accounting import Accounting
from sandyard.sandboxes.guest.limits.disk_writers import Writers
from sandyard.sandboxes.guest.system import kernel, processes
from sandyard.sandboxes.shared.fast_imports import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from sandyard.sandboxes.guest.event_loop import Callback, EventLoop
    from sandyard.sandboxes.guest.system.processes import Reaper
    from sandyard.sandboxes.guest.system.root_setup import RootSetup
    from sandyard.sandboxes.shared.protocol import GuestSettings

_POLL_SECONDS = 0.05
_FAST_SAMPLE_SECONDS = 0.002
_FASTEST_GROWTH = 2 << 30  # bytes of memory in a second
_REST_FACTOR = 20  # Between checks of memory, wait at least this many times as long as the last one took.
_MEMORY_FOR_EACH_FILE = 4096  # four times the kernel memory that an empty file uses
_NEARLY_FULL = 16 << 10
_FORK_ERRORS = (b"temporarily unavailable", b"start new thread", b"annot fork")

_CGROUPS = "/sys/fs/cgroup"
# Where cgroup v1 and v2 count the times that a limit was hit.
_KERNEL_COUNTERS = {
    "memory": (b"oom_kill", ("memory/memory.oom_control", "memory.events")),
    "pids": (b"max", ("pids/pids.events", "pids.events")),
}


class Limits:
    """Counts how often each limit has been hit. A command compares the counts from before and after it ran."""

    def __init__(self, loop: EventLoop, reaper: Reaper, root_setup: RootSetup, settings: GuestSettings) -> None:
        self.running: set[int] = set()  # the tags of the commands that are still running
        self._loop, self._reaper, self._root = loop, reaper, root_setup.root
        self._memory: int = settings["limits"]["memory"]
        self.pids: int = settings["limits"]["pids"]
        self._enforced_here: list[str] = settings["enforce"]
        self._in_memory = [os.open(path, os.O_RDONLY) for path in settings["in_memory"]]  # file systems held in RAM
        # Processes and threads of the same user in another pid namespace, which the rlimit counts too.
        self._tasks_outside: int = settings.get("tasks_outside", 0)
        self.accounting = Accounting(self._memory_of_files)
        reaper.on_reaped = self.accounting.add_reaped
        self._files_seen = 0
        self._writers = Writers(reaper, self.running, settings["limits"]["disk"])
        self._hits = {"memory": 0, "pids": 0, "disk": 0}
        self._counters = _open_counters()
        self._known: set[int] = set()
        self._pids_hits_seen = self._newest_pid = 0
        self._is_busy: Callable[[], bool] = bool
        self._disk = None
        if "disk" in self._enforced_here:
            from sandyard.sandboxes.guest.limits.disk import DiskWatch

            self._disk = DiskWatch(loop, settings["limits"], root_setup, self._stop_writers)
        self._guest_threads = 0
        self._was_full = False

    def finish_setup(self) -> None:
        """Count the guest's own threads and apply the process limit. Call this once, after they have all started."""
        self._guest_threads = len(os.listdir("/proc/self/task"))
        if "pids" in self._enforced_here:
            _lower_rlimit(resource.RLIMIT_NPROC, self.pids + self._tasks_outside + processes.foreign_tasks())

    def hits(self) -> dict[str, int]:
        counts = self._hits.copy()
        for name, fd in self._counters.items():
            words = os.pread(fd, 4096, 0).split()
            counts[name] += int(dict(zip(words[::2], words[1::2])).get(_KERNEL_COUNTERS[name][0], 0))
        return counts

    def record(self, limit: str) -> None:
        self._hits[limit] += 1

    def watch(self, is_busy: Callable[[], bool]) -> None:
        """Keep polling the limits until `is_busy` returns false and no new process has appeared."""
        self._is_busy = is_busy
        self._loop.later(_POLL_SECONDS, self._poll)

    def settle(self, pid: int, failed: bool, peak_memory: int, last_output: bytes, then: Callback) -> None:
        """Update the counts of limit hits at the end of a command, and then call `then`."""
        # A command can hit the process limit and exit between two polls. Believe its error message, but only if enough
        # process ids were used since it started for the message to be plausible.
        reported_limit = (
            "pids" in self._enforced_here and failed and any(words in last_output for words in _FORK_ERRORS)
        )
        if reported_limit and not pid <= processes.newest_pid() < pid + self.pids // 2:
            self.record("pids")
        if "memory" in self._enforced_here and peak_memory > self._memory:
            self.record("memory")
        self._check_tasks()
        if self._root:
            self._root.oom_score.restore()
        if not (self._disk and kernel.IS_INIT):  # A cloud machine's disk may be smaller than the limit.
            self._check_full(again=failed and b"No space left" in last_output)
        if self._disk:
            self._disk.settle(then)
        else:
            then()

    def admit(self, size: int) -> bool:
        """Return whether the guest itself may write `size` more bytes outside the mounts. Thread-safe."""
        return self._disk.admit(size) if self._disk else True

    def measure_disk(self, then: Callable[[int], object]) -> None:
        """Call `then` with the number of bytes that count towards the disk limit."""
        if self._disk:
            self._disk.report(then)
        else:
            then(_bytes_used(self._in_memory[0] if self._in_memory else "/"))

    def free_memory(self) -> None:
        """Remove System V shared memory that no process uses, such as that of processes killed at the memory limit."""
        for row in map(bytes.split, processes.read("sysvipc/shm").splitlines()[1:]):
            if row[6:7] == [b"0"]:  # nothing is attached
                kernel.remove_shared_memory(int(row[1]))

    def make_room(self, tag: int) -> None:
        """Kill the background processes of a finished command that hit the pids limit, if they are a main cause.

        They are killed if they use a third of the limit or more, or if the sandbox is still over three quarters full
        and no other command has more processes and threads.
        """
        tasks = _tasks_by_tag()
        is_crowded = self._guest_threads + sum(tasks.values()) > self.pids * 3 // 4
        its_own = tasks.get(tag, 0)
        if its_own >= self.pids // 3 or (is_crowded and its_own == max(tasks.values(), default=0)):
            self._reaper.kill_tagged({tag})

    def kill_largest_leftover(self) -> bool:
        """Kill what a finished command left running, such as a fork bomb, and return whether anything was killed.

        Only the command with the most processes and threads is considered, and only if it uses a third of the limit.
        """
        tag, count = processes.largest(_tasks_by_tag())
        if tag in self.running or count < self.pids // 3:
            return False
        self._reaper.kill_tagged({tag})
        return True

    def _poll(self) -> None:
        pids = processes.pids()
        for pid in set(pids) - self._known:
            processes.offer_to_oom_killer(pid)
        self._known = set(pids)
        self._sample(pids)
        if self._root:
            self._root.oom_score.restore()
        if "memory" in self._enforced_here:
            self._check_memory()
        self._check_tasks()
        pids_hits = self.hits()["pids"]
        if pids_hits > self._pids_hits_seen:
            self._pids_hits_seen = pids_hits
            self.kill_largest_leftover()
        if self._disk:
            self._disk.poll()
        else:
            self._check_full(again=False)
        # A process that keeps forking and exiting can be missing from a listing. It does use up process ids, so keep
        # polling while the newest id changes.
        newest, self._newest_pid = self._newest_pid, processes.newest_pid()
        if newest != self._newest_pid or self._is_busy():
            self.watch(self._is_busy)

    def _sample(self, pids: list[int] | None = None) -> None:
        self.accounting.sample(pids or processes.pids())
        if self.accounting.needs_fast_sampling():
            self._loop.later(_FAST_SAMPLE_SECONDS, self._sample)

    def _memory_of_files(self) -> int:
        return sum(map(_bytes_used, self._in_memory))

    def _check_memory(self) -> None:
        """Enforce the memory limit, and check again before the next poll if a command could pass it by then."""
        started = time.thread_time()
        free = self._enforce_memory()
        wait = max(free / _FASTEST_GROWTH, (time.thread_time() - started) * _REST_FACTOR, _FAST_SAMPLE_SECONDS)
        if wait < _POLL_SECONDS and self.running:
            self._loop.later(wait, self._check_memory)

    def _enforce_memory(self) -> int:
        """Kill the largest processes while usage is over the limit, and return how many bytes are left."""
        resident = {pid: size for pid, _, size in processes.process_stats()}
        room = self._memory - self._memory_of_files()
        if sum(resident.values()) <= room:
            return room - sum(resident.values())
        # Resident sizes count a shared page once for each process, so they overestimate. Proportional sizes are exact
        # but slow to read, so read them only now. Skip a process that has most of the memory. It can share little, and
        # if it is still growing, it may allocate tens of megabytes more during the read.
        most = sum(resident.values()) * 3 // 4
        exact = sorted(
            (size if size > most else processes.proportional_size(pid, size), pid) for pid, size in resident.items()
        )
        while exact and sum(size for size, _ in exact) > room:
            processes.kill(exact.pop()[1])
            self.record("memory")
        return room - sum(size for size, _ in exact)

    def _check_tasks(self) -> None:
        # The kernel does not count the forks that an rlimit refused, so infer them from the number of tasks. Allow a
        # margin, because the process that was refused may have exited since.
        if "pids" in self._enforced_here:
            tasks = self._guest_threads + sum(threads for _, threads, _ in processes.process_stats())
            if tasks >= self.pids - 2:
                self.record("pids")
            if tasks > self.pids:  # The rlimit does not apply to root.
                tag, _ = processes.largest(_tasks_by_tag())
                self._reaper.kill_tagged({tag})

    def _check_full(self, again: bool) -> None:
        """Record a hit of the disk limit when the root file system becomes full.

        While it stays full, record another only if `again` is true, which means that a command failed for lack of
        space.
        """
        root = os.statvfs("/")
        is_full = root.f_bavail * root.f_frsize < _NEARLY_FULL
        if is_full and (again or not self._was_full):
            self.record("disk")
        self._was_full = is_full
        # On an in-memory file system, an empty file uses no space but does use kernel memory, which killing a process
        # would not free. So limit the number of files too.
        before, self._files_seen = self._files_seen, sum(map(_files_on, self._in_memory))
        if self._files_seen > max(before, self._memory // _MEMORY_FOR_EACH_FILE):
            self._stop_writers()

    def _stop_writers(self) -> None:
        self.record("disk")
        self._writers.stop()


def _tasks_by_tag() -> dict[int | None, int]:
    return processes.totals_by_tag((pid, threads) for pid, threads, _ in processes.process_stats())


def _open_counters() -> dict[str, int]:
    counters = {}
    for name, (_, paths) in _KERNEL_COUNTERS.items():
        for path in paths:
            with suppress(OSError):
                counters[name] = os.open(f"{_CGROUPS}/{path}", os.O_RDONLY)
    if "memory" not in counters:
        # A virtual machine's root cgroup has no limit and no counter. E2B puts the limit on a cgroup below it.
        for line in os.fsdecode(processes.read("self/cgroup")).splitlines():
            if line.startswith("0::"):
                with suppress(OSError):
                    counters["memory"] = os.open(f"{_CGROUPS}{line[3:]}/memory.events", os.O_RDONLY)
    return counters


def _lower_rlimit(which: int, value: int) -> None:
    hard = resource.getrlimit(which)[1]
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(which, (value, value))


def _bytes_used(filesystem: int | str) -> int:
    usage = os.statvfs(filesystem)
    return (usage.f_blocks - usage.f_bfree) * usage.f_frsize


def _files_on(filesystem: int) -> int:
    usage = os.fstatvfs(filesystem)
    return usage.f_files - usage.f_ffree
