"""Spreads a batch's tasks over more processes, once its own process has become the bottleneck.

Starting and talking to sandboxes costs a few milliseconds of CPU for each task, and one Python process can use only one
core. A batch that is not limited by that never starts a worker.
"""

import asyncio
import itertools
import os
import socket
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sandyard.sandboxes.batch import worker
from sandyard.sandboxes.batch.results import Outcome
from sandyard.sandboxes.batch.task_run import run_task
from sandyard.sandboxes.batch.tasks import Task
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import SandyardWarning
from sandyard.sandboxes.mounts.checks import can_change
from sandyard.sandboxes.settings.config import Config

BUSY_SHARE = 0.7  # of one core, which every process must be using before another is added
CORES_FOR_EACH = 2  # The sandboxes need more CPU than the processes that run them.
WINDOW_SECONDS = 1.0

_START = f"import sys; sys.path[:] = sys.argv[1:]; import {worker.__name__} as worker; worker.main()"

Report = Callable[[Outcome], object]


class Workers:
    """Runs each task in whichever process has the fewest, this one included. Use it only on the background loop."""

    def __init__(self, config: Config, artifacts_root: Path | None) -> None:
        self._config, self._artifacts_root = config, artifacts_root
        self._others: list[_Worker] = []
        self._adding: asyncio.Task[None] | None = None
        self._running_here = 0
        self._measured, self._cpu_time = time.monotonic(), time.process_time()

    async def run(self, task: Task, report: Report) -> None:
        """Run a task, pass its outcome to `report`, and return once its sandboxes have been removed."""
        self._grow_if_busy()
        other = min((each for each in self._others if each.is_alive), key=lambda each: each.running, default=None)
        if other and other.running <= self._running_here:  # This process also reads the tasks, and stores the results.
            await other.run(task, report)
            return
        self._running_here += 1
        try:
            await run_task(task, self._config, self._artifacts_root, report)
        finally:
            self._running_here -= 1

    async def close(self) -> None:
        if self._adding:
            self._adding.cancel()
            await asyncio.wait([self._adding])
        await asyncio.gather(*(each.close() for each in self._others))

    def _grow_if_busy(self) -> None:
        seconds = time.monotonic() - self._measured
        if seconds < WINDOW_SECONDS or (self._adding and not self._adding.done()):
            return
        cpu_time = time.process_time() + sum(each.cpu_time for each in self._others)
        processes = 1 + len(self._others)
        is_busy = cpu_time - self._cpu_time >= BUSY_SHARE * seconds * processes
        self._measured, self._cpu_time = time.monotonic(), cpu_time
        running = self._running_here + sum(each.running for each in self._others)
        if is_busy and processes < min(_cores() // CORES_FOR_EACH, running + 1):
            self._adding = background.start_task(self._add())

    async def _add(self) -> None:
        with suppress(OSError, EOFError):  # The batch can go on without it.
            if await background.in_thread(lambda: _can_use_workers(self._config)):
                self._others.append(await _Worker.start(self._config, self._artifacts_root))


class _Worker:
    """A process that runs `worker.py`."""

    def __init__(self, process: subprocess.Popen[bytes], connection: worker.Connection) -> None:
        self.cpu_time = 0.0
        self._process, self._connection = process, connection
        self._numbers = itertools.count()
        self._inboxes: dict[int, asyncio.Queue[Outcome | Exception | None]] = {}
        self._reading = background.start_task(self._read())

    @classmethod
    async def start(cls, config: Config, artifacts_root: Path | None) -> "_Worker":
        ours, theirs = socket.socketpair()
        connection, process = worker.Connection(ours), None
        try:
            with theirs:
                # In a session of its own, it does not get Ctrl-C. The batch does, and then ends its workers.
                command = [sys.executable, "-I", "-c", _START, *sys.path]
                process = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
            await connection.send((config, artifacts_root))
            await connection.receive()
        except BaseException:
            connection.close()
            if process:
                await background.in_thread(process.wait)
            raise
        return cls(process, connection)

    @property
    def is_alive(self) -> bool:
        return not self._reading.done()

    @property
    def running(self) -> int:
        return len(self._inboxes)

    async def run(self, task: Task, report: Report) -> None:
        inbox = self._inboxes[number := next(self._numbers)] = asyncio.Queue()
        try:
            with suppress(OSError):  # `_read` reports that the worker is gone.
                await self._connection.send((number, task))
            if isinstance(outcome := await inbox.get(), Exception):
                raise outcome
            if outcome:
                report(outcome)
                await inbox.get()
            else:
                error = "The batch's worker process that ran it has ended"
                report(Outcome(task.id, error=error, group=task.group, metadata=task.metadata))
        finally:
            del self._inboxes[number]

    async def close(self) -> None:
        """End the process, which first destroys the sandboxes that it still has."""
        self._connection.close()
        await self._reading
        await background.in_thread(self._process.wait)

    async def _read(self) -> None:
        with suppress(EOFError):
            while True:
                number, content, self.cpu_time = await self._connection.receive()
                if isinstance(content, str):
                    with suppress(Warning):  # A filter may turn it into an error, which nobody awaits.
                        warnings.warn(content, SandyardWarning, stacklevel=1)
                elif number in self._inboxes:
                    self._inboxes[number].put_nowait(content)
        for inbox in self._inboxes.values():
            inbox.put_nowait(None)


def _can_use_workers(config: Config) -> bool:
    """Return whether a new process would import the code that this one runs, and lose none of its traces."""
    tracing = sys.modules.get("opentelemetry.trace")
    is_tracing = tracing and not isinstance(tracing.get_tracer_provider(), tracing.ProxyTracerProvider)
    code = [Path(folder or ".") for folder in (*sys.path, sys.prefix, sys.executable)]
    is_code_writable = any(can_change(path, config) for path in code)
    return sys.platform == "linux" and not (is_tracing or is_code_writable or getattr(sys, "frozen", False))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
