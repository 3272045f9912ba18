"""Runs tasks, each in a fresh sandbox, a bounded number at once."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from itertools import islice

from sandyard.sandboxes.batch.results import Outcome
from sandyard.sandboxes.batch.tasks import Task
from sandyard.sandboxes.config import Config
from sandyard.sandboxes.errors import ProviderError, SandyardError
from sandyard.sandboxes.sandbox import Sandbox

MAX_FAILED_STARTS = 5


def try_out(config: Config) -> Config:
    """Start and close one sandbox, and return `config` with the provider that "auto" chose.

    So an image is pulled once, all tasks run on one provider, and one that cannot work fails before the first task.
    """
    with Sandbox.start(config) as box:
        return config.merge(provider=box.provider)


async def run_tasks(tasks: Iterable[Task], config: Config, jobs: int) -> AsyncGenerator[Outcome, None]:
    """Yield each task's outcome as it finishes. A task is taken from `tasks` only when there is room for it.

    Closing or cancelling the generator destroys the sandboxes in flight. Raises `ProviderError` once
    `MAX_FAILED_STARTS` sandboxes in a row have failed to start.
    """
    runner = _TaskRunner(config)
    waiting = iter(tasks)
    running: set[asyncio.Task[Outcome]] = set()
    try:
        while True:
            running.update(asyncio.create_task(runner.run(task)) for task in islice(waiting, jobs - len(running)))
            if not running:
                return
            finished, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            for job in finished:
                yield job.result()
            runner.check_provider()
    finally:
        for job in running:
            job.cancel()
        await asyncio.gather(*running, return_exceptions=True)


class _TaskRunner:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._failed_starts: list[Exception] = []

    async def run(self, task: Task) -> Outcome:
        try:
            async with await self._start() as box:
                for name, content in task.files.items():
                    await box.awrite_text(name, content)
                return Outcome(task.id, await box.arun(task.command, stdin=task.stdin, timeout=task.timeout))
        except (SandyardError, OSError) as error:
            return Outcome(task.id, error=str(error))

    def check_provider(self) -> None:
        if len(self._failed_starts) >= MAX_FAILED_STARTS:
            cause = self._failed_starts[-1]
            raise ProviderError(f"Stopped, since {MAX_FAILED_STARTS} sandboxes in a row did not start: {cause}")

    async def _start(self) -> Sandbox:
        try:
            box = await Sandbox.astart(self._config)
        except (SandyardError, OSError) as error:
            self._failed_starts.append(error)
            raise
        self._failed_starts.clear()
        return box
