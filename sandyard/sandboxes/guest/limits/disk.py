"""Enforces the disk limit by measuring files, on providers whose root file system has no size limit."""

from __future__ import annotations

import os
import stat
import time

from sandyard.sandboxes.guest.limits.disk_estimate import Activity
from sandyard.sandboxes.guest.system import processes
from sandyard.sandboxes.guest.system.changed_files import UnwritableFolders, changed_files
from sandyard.sandboxes.shared.fast_imports import Lock, SimpleQueue, partial, start_new_thread, suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from sandyard.sandboxes.guest.event_loop import Callback, EventLoop
    from sandyard.sandboxes.guest.system.root_setup import RootSetup

_BLOCK = 4096
_SLACK = 256 << 10  # growth allowed while over the limit, so that a command can still clean up
_RUNAWAY = 4 << 30  # The sandbox is ended if its usage exceeds twice the limit plus this much.
_REST_FACTOR = 50  # Between routine measurements, wait this many times as long as the last one took.
_MIN_REST = 5.0


class DiskWatch:
    """Measures disk usage on a thread, and calls `stop` when usage exceeds the limit.

    Usage is the total size of the files outside the mounts that were created or changed since the sandbox started.
    Measuring it means walking every folder that commands could have written to. That is slow, so apart from occasional
    routine checks it is done only when a cheap estimate says that the limit may have been reached.
    """

    def __init__(self, loop: EventLoop, limits: dict[str, Any], root_setup: RootSetup, stop: Callback) -> None:
        self._loop, self._stop = loop, stop
        self._limit: int = limits["disk"]
        # A `remote` client's mounts are on the server's disk, so what they hold beyond `mount_room` counts too.
        self._mounts: list[str] = limits.get("counted_mounts", [])
        self._mount_room: int = limits.get("mount_room", 0)
        self._root_setup = root_setup
        self._unwritable = UnwritableFolders(root_setup)
        self._file_systems = _open_file_systems(root_setup)
        self._activity = Activity(self._file_systems, root_setup.engine_files)
        # Usage and activity are in one tuple, so that no thread sees one updated without the other.
        self._measured = root_setup.layer_space, self._activity.totals()
        self._routine_due = time.monotonic() + _MIN_REST
        self._measuring = Lock()
        self._requests: SimpleQueue[tuple[bool, Callback | None]] = SimpleQueue()  # (must measure, callback)
        start_new_thread(self._serve, ())

    def poll(self) -> None:
        # Call `_is_due` first, so that free space is sampled even while a measurement is queued.
        if self._is_due() and self._requests.empty():
            self._requests.put((False, None))

    def settle(self, then: Callback) -> None:
        """Call `then` once it is known whether usage has exceeded the limit."""
        self._activity.add_writes_of_processes()
        usage, unseen = self._estimate()
        if usage + unseen > self._ceiling(usage):
            self._requests.put((False, then))
        else:
            then()

    def report(self, then: Callable[[int], object]) -> None:
        """Measure the usage, and call `then` with it."""
        self._requests.put((True, lambda: then(self._measured[0])))

    def admit(self, size: int) -> bool:
        """Return whether there is room for the guest to write `size` more bytes, and count them if there is."""
        if sum(self._estimate()) + size > self._limit:
            self._measure()
        has_room = self._measured[0] + size <= self._limit
        if has_room:
            self._activity.add_own_write(size)
        return has_room

    def _is_due(self) -> bool:
        usage, unseen = self._estimate()
        return usage + unseen > self._ceiling(usage) or (unseen > 0 and time.monotonic() > self._routine_due)

    def _estimate(self) -> tuple[int, int]:
        """Return the last measured usage, and an estimate of the most that it can have grown since."""
        usage, activity = self._measured
        return usage, self._activity.growth_since(activity)

    def _ceiling(self, usage: int) -> int:
        return self._limit if usage <= self._limit else usage + _SLACK

    def _serve(self) -> None:
        while True:
            must_measure, then = self._requests.get()
            if must_measure or self._is_due():
                self._measure()
            if then:
                self._loop.soon(then)

    def _measure(self) -> None:
        with self._measuring:
            started = time.monotonic()
            if not self._count(up_to=self._ceiling(self._measured[0])):
                self._stop_writers()
                if not self._count(up_to=2 * self._limit + _RUNAWAY):
                    processes.end_sandbox("it far exceeded its disk limit, or its folders were too deep to measure")
            self._routine_due = time.monotonic() + max(_MIN_REST, (time.monotonic() - started) * _REST_FACTOR)

    def _count(self, up_to: int) -> bool:
        """Measure and record the usage. Return `False`, recording nothing, if it exceeds `up_to` or is unknown."""
        total, linked, room = 0, set(), self._mount_room
        try:
            self._activity.add_writes_of_processes()
            activity = self._activity.totals()
            for info, is_in_mount in self._changed_files():
                identity = info.st_dev, info.st_ino
                if identity not in linked:
                    size = max(info.st_blocks * 512, _BLOCK)
                    free = min(size, room) if is_in_mount else 0
                    total, room = total + size - free, room - free
                if info.st_nlink != 1:
                    linked.add(identity)
                if total > up_to:
                    return False
        except (OSError, RecursionError):
            return False  # A tree that is too deep to walk could hide any amount of data.
        self._measured = total, activity
        return True

    def _stop_writers(self) -> None:
        stopped: SimpleQueue[None] = SimpleQueue()
        self._loop.soon(self._stop)
        self._loop.soon(partial(stopped.put, None))
        stopped.get()

    def _changed_files(self) -> Iterator[tuple[os.stat_result, bool]]:
        """Yield the status of each file that counts, and whether it is in a mount."""
        yield from ((info, False) for info in _deleted_but_open(self._file_systems))
        if self._root_setup.root:  # Root can also fill the files that the engine mounts, such as /etc/hosts.
            yield from ((info, False) for info in _changed_engine_files(self._root_setup))
        for path, info in changed_files(self._root_setup, unwritable=self._unwritable, with_mounts=self._mounts):
            yield _with_current_blocks(path, info), bool(self._mounts) and self._root_setup.is_mounted(path)


def _with_current_blocks(path: str, info: os.stat_result) -> os.stat_result:
    """Return the file's status with an up-to-date block count.

    Rootless container engines store files on FUSE, which updates the block count of a growing file only when someone
    closes the file. So open and close it.
    """
    if stat.S_ISREG(info.st_mode) and info.st_size > info.st_blocks * 512 + _SLACK:
        with suppress(OSError):
            os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW))
            return os.lstat(path)
    return info


def _open_file_systems(root_setup: RootSetup) -> list[int]:
    """Return a descriptor for each file system that holds the sandbox's own files. gVisor has a second one for /tmp."""
    folders: dict[int, str] = {}
    for folder in ("/", *(root_setup.volumes[:1] or ["/tmp"])):
        if not root_setup.is_mounted(folder):
            with suppress(OSError):
                folders.setdefault(os.stat(folder).st_dev, folder)
    return [os.open(folder, os.O_RDONLY) for folder in folders.values()]


def _deleted_but_open(file_systems: list[int]) -> Iterator[os.stat_result]:
    devices = {os.fstat(fd).st_dev for fd in file_systems}
    for pid in processes.pids():
        opened = []
        with suppress(OSError), processes.inspecting(pid):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                opened.append(os.stat(f"/proc/{pid}/fd/{fd}"))
        yield from (info for info in opened if info.st_nlink == 0 and info.st_dev in devices)


def _changed_engine_files(root_setup: RootSetup) -> Iterator[os.stat_result]:
    for fd in root_setup.engine_files:
        if (info := os.fstat(fd)).st_ctime_ns >= root_setup.started:
            yield info
