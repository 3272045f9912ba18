"""Spreads a batch's tasks over more processes, once its own process has become the bottleneck.

Starting and talking to sandboxes costs a few milliseconds of CPU for each task, and one Python process can use only one
core. A batch that is not limited by that never starts a worker.
"""

import asyncio
import itertools
import os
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
from sandyard.sandboxes.settings.config import Config

BUSY_SHARE = 0.7  # of one core, which every process must be using before another is added
CORES_FOR_EACH = 2  # The sandboxes need more CPU than the processes that run them.
WINDOW_SECONDS = 1.0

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
        if is_busy and processes < min(_cores() / CORES_FOR_EACH, running + 1) and worker.can_take_over():
            self._adding = background.start_task(self._add())

    async def _add(self) -> None:
        with suppress(OSError, EOFError):  # The batch can go on without it.
            self._others.append(await _Worker.start(self._config, self._artifacts_root))


class _Worker:
    """A process that runs `worker.py`. It is ours, and not in a sandbox, so its messages are trusted."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin
        self.cpu_time = 0.0
        self._process, self._requests = process, process.stdin
        self._numbers = itertools.count()
        self._inboxes: dict[int, asyncio.Queue[Outcome | None]] = {}
        self._reading = background.start_task(self._read())

    @classmethod
    async def start(cls, config: Config, artifacts_root: Path | None) -> "_Worker":
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", worker.__name__),
            stdin=pipe,
            stdout=pipe,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C reaches only the batch, which then ends its workers.
        )
        assert process.stdin
        assert process.stdout
        try:
            process.stdin.write(worker.encode((config, artifacts_root)))
            await worker.receive(process.stdout)
        except BaseException:
            process.stdin.close()
            await asyncio.shield(process.wait())
            raise
        return cls(process)

    @property
    def is_alive(self) -> bool:
        return not self._reading.done()

    @property
    def running(self) -> int:
        return len(self._inboxes)

    async def run(self, task: Task, report: Report) -> None:
        inbox = self._inboxes[number := next(self._numbers)] = asyncio.Queue()
        try:
            self._requests.write(worker.encode((number, task)))
            if outcome := await inbox.get():
                report(outcome)
                await inbox.get()
            else:
                error = "The batch's worker process that ran it has ended"
                report(Outcome(task.id, error=error, group=task.group, metadata=task.metadata))
        finally:
            del self._inboxes[number]

    async def close(self) -> None:
        """End the process, which first destroys the sandboxes that it still has."""
        self._requests.close()
        await self._reading
        await self._process.wait()

    async def _read(self) -> None:
        assert self._process.stdout
        with suppress(EOFError):
            while True:
                number, content, self.cpu_time = await worker.receive(self._process.stdout)
                if isinstance(content, str):
                    with suppress(Warning):  # A filter may turn it into an error, which nobody awaits.
                        warnings.warn(content, SandyardWarning, stacklevel=1)
                elif number in self._inboxes:
                    self._inboxes[number].put_nowait(content)
        for inbox in self._inboxes.values():
            inbox.put_nowait(None)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
