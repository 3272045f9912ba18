"""Runs a stream of tasks, with a limit on how many run at once."""

import asyncio
from collections.abc import AsyncGenerator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from sandyard.sandboxes.batch.execution import Executor
from sandyard.sandboxes.batch.results import Outcome
from sandyard.sandboxes.batch.tasks import Task
from sandyard.sandboxes.settings.config import Config


async def run_tasks(
    tasks: AsyncGenerator[Task, None], config: Config, jobs: int, artifacts_root: Path | None = None
) -> AsyncGenerator[Outcome, None]:
    """Yield each task's outcome as it finishes. The next task is read only when fewer than `jobs` are in progress.

    If `tasks` raises or the provider keeps failing, the running tasks finish before the error is raised, because their
    commands have already started. Closing or cancelling the generator destroys the sandboxes that are still running.
    """
    executor = Executor(config, artifacts_root)
    # A task counts against `jobs` until its sandbox has been removed.
    running: dict[asyncio.Task[None], Future[Outcome]] = {}
    awaited: set[asyncio.Future[Outcome]] = set()
    taking: asyncio.Task[Task | None] | None = None
    has_more = True
    failure: BaseException | None = None

    async def take() -> Task | None:
        await executor.check_provider()  # Checking here delays only new tasks, not finished outcomes.
        return await anext(tasks, None)

    def begin(task: Task) -> None:
        # This future is thread-safe, because the background loop sets it and we may be on another loop.
        outcome: Future[Outcome] = Future()
        awaited.add(asyncio.wrap_future(outcome))
        running[asyncio.create_task(executor.run(task, outcome.set_result))] = outcome

    try:
        while running or awaited or has_more:
            if has_more and not taking and max(len(running), len(awaited)) < jobs:
                taking = asyncio.create_task(take())
            pending: list[asyncio.Future[Any]] = [*running, *awaited, *filter(None, [taking])]
            await asyncio.wait(pending, return_when="FIRST_COMPLETED")
            if taking and taking.done():
                if not (failure := taking.exception()) and (task := taking.result()):
                    begin(task)
                else:
                    has_more = False
                taking = None
            for finished in [each for each in awaited if each.done()]:
                awaited.remove(finished)
                yield finished.result()
            for job in [job for job in running if job.done()]:
                del running[job]
                job.result()
        if failure:
            raise failure
    finally:
        for job, outcome in running.items():
            if not outcome.done():  # A task that has an outcome is only removing its sandbox, so let it finish.
                job.cancel()
        if taking:
            taking.cancel()
        await asyncio.gather(*running, *filter(None, [taking]), return_exceptions=True)
        await executor.close()
        await tasks.aclose()
