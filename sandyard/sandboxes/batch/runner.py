"""Runs a stream of tasks, a bounded number at once."""

import asyncio
from collections.abc import AsyncGenerator
from pathlib import Path

from sandyard.sandboxes.batch.execution import Executor
from sandyard.sandboxes.batch.results import Outcome
from sandyard.sandboxes.batch.tasks import Task
from sandyard.sandboxes.config import Config
from sandyard.sandboxes.errors import ProviderError


async def run_tasks(
    tasks: AsyncGenerator[Task, None], config: Config, jobs: int, artifacts_root: Path | None = None
) -> AsyncGenerator[Outcome, None]:
    """Yield each task's outcome as it finishes. A task is taken from `tasks` only when there is room for it.

    If `tasks` raises or the provider keeps failing, the running tasks finish first, since their commands have begun.
    Closing or cancelling the generator destroys the sandboxes in flight.
    """
    executor = Executor(config, artifacts_root)
    running: set[asyncio.Task[Outcome]] = set()
    taking: asyncio.Task[Task | None] | None = None
    has_more = True
    failure: BaseException | None = None

    async def take() -> Task | None:
        return await anext(tasks, None)

    try:
        while running or has_more:
            if has_more and not taking and len(running) < jobs:
                taking = asyncio.create_task(take())
            await asyncio.wait([*running, taking] if has_more and taking else running, return_when="FIRST_COMPLETED")
            if has_more and taking and taking.done():
                if not (failure := taking.exception()) and (task := taking.result()):
                    running.add(asyncio.create_task(executor.run(task)))
                else:
                    has_more = False
                taking = None
            for job in [job for job in running if job.done()]:
                running.remove(job)
                yield job.result()
            try:
                if has_more:
                    await executor.check_provider()
            except ProviderError as error:
                failure, has_more = error, False
        if failure:
            raise failure
    finally:
        unfinished = [*running, taking] if taking else [*running]
        for work in unfinished:
            work.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)
        await tasks.aclose()
