"""Enforces the disk limit by measuring, where the root file system has no size of its own."""

from __future__ import annotations

import os
import stat
import time

from . import processes
from .changes import SealedFolders, changed_files
from .lean import Lock, SimpleQueue, partial, start_new_thread, suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from .layout import Layout
    from .reactor import Callback, Reactor

_BLOCK = 4096
_SLACK = 256 << 10  # growth that is overlooked while over the limit, so that a command can clean up
_RUNAWAY = 4 << 30  # so far past the limit that the sandbox is ended
_REST_FACTOR = 50  # routine measurements take at most one part in this many of the time
_MIN_REST = 5.0


class DiskWatch:
    """Usage is the size of every file outside the mounts that was made or changed since the start.

    Measuring walks all that commands could have written, so it is put off until the underlying disk, which the host
    shares, has changed by enough for the limit to be within reach.
    """

    def __init__(self, reactor: Reactor, limit: int, layout: Layout, stop: Callback) -> None:
        self._reactor, self._limit, self._stop = reactor, limit, stop
        self._layout = layout
        self._sealed = SealedFolders(layout)
        self._usage = 0
        self._free = _free_bytes()
        self._churn = 0  # all change of the underlying disk so far, in either direction
        self._churn_when_measured = 0
        self._routine_due = time.monotonic() + _MIN_REST
        self._measuring = Lock()
        self._requests: SimpleQueue[Callback | None] = SimpleQueue()
        start_new_thread(self._serve, ())

    def poll(self) -> None:
        if self._requests.empty() and self._is_due():
            self._requests.put(None)

    def settle(self, then: Callback) -> None:
        """Call `then` once it is known whether the limit has been passed."""
        if self._usage + self._unseen() > self._ceiling():
            self._requests.put(then)
        else:
            then()

    def admit(self, size: int) -> bool:
        if self._usage + self._unseen() + size > self._limit:
            self._measure()
        return self._usage + size <= self._limit

    def _is_due(self) -> bool:
        unseen = self._unseen()
        return self._usage + unseen > self._ceiling() or (unseen > 0 and time.monotonic() > self._routine_due)

    def _unseen(self) -> int:
        free = _free_bytes()
        self._churn += abs(free - self._free)
        self._free = free
        return self._churn - self._churn_when_measured

    def _ceiling(self) -> int:
        return self._limit if self._usage <= self._limit else self._usage + _SLACK

    def _serve(self) -> None:
        while True:
            then = self._requests.get()
            if self._is_due():
                self._measure()
            if then:
                self._reactor.soon(then)

    def _measure(self) -> None:
        with self._measuring:
            started = time.monotonic()
            if not self._count(up_to=self._ceiling()):
                self._stop_writers()
                if not self._count(up_to=2 * self._limit + _RUNAWAY):
                    processes.end_sandbox("it went far past its disk limit, or nested folders too deep to be measured")
            self._routine_due = time.monotonic() + max(_MIN_REST, (time.monotonic() - started) * _REST_FACTOR)

    def _count(self, up_to: int) -> bool:
        """Record the usage, unless it is more than `up_to`."""
        self._unseen()
        churn, total = self._churn, 0
        linked = set()
        try:
            for info in self._changed_files():
                if info.st_ino not in linked:
                    total += max(info.st_blocks * 512, _BLOCK)
                if info.st_nlink != 1:
                    linked.add(info.st_ino)
                if total > up_to:
                    return False
        except (OSError, RecursionError):
            return False  # A tree too deep to walk could hide any amount.
        self._usage, self._churn_when_measured = total, churn
        return True

    def _stop_writers(self) -> None:
        stopped: SimpleQueue[None] = SimpleQueue()
        self._reactor.soon(self._stop)
        self._reactor.soon(partial(stopped.put, None))
        stopped.get()

    def _changed_files(self) -> Iterator[os.stat_result]:
        yield from _deleted_but_open(self._layout)
        for path, info in changed_files(self._layout, sealed=self._sealed):
            yield _with_current_blocks(path, info)


def _with_current_blocks(path: str, info: os.stat_result) -> os.stat_result:
    """FUSE, which rootless engines store on, counts the blocks of a growing file only when someone closes it."""
    if stat.S_ISREG(info.st_mode) and info.st_size > info.st_blocks * 512 + _SLACK:
        with suppress(OSError):
            os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW))
            return os.lstat(path)
    return info


def _deleted_but_open(layout: Layout) -> Iterator[os.stat_result]:
    devices = {os.stat(folder).st_dev for folder in ("/", *layout.volumes[:1])}
    for pid in processes.pids():
        with suppress(OSError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                info = os.stat(f"/proc/{pid}/fd/{fd}")
                if info.st_nlink == 0 and info.st_dev in devices:
                    yield info


def _free_bytes() -> int:
    disk = os.statvfs("/")
    return disk.f_bfree * disk.f_frsize
