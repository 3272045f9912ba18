"""Runs tasks on a provider, and detects a provider that has stopped working."""

from collections.abc import Callable
from pathlib import Path

from sandyard.sandboxes.batch.grading.privacy import PrivateFiles
from sandyard.sandboxes.batch.results import Outcome
from sandyard.sandboxes.batch.tasks import Task
from sandyard.sandboxes.batch.workers import Workers
from sandyard.sandboxes.concurrency.background import on_loop
from sandyard.sandboxes.errors import ConfigError, ProviderError, SandyardError, printable
from sandyard.sandboxes.lifecycle.launch import retried
from sandyard.sandboxes.sandbox import Sandbox
from sandyard.sandboxes.settings.config import Config

MAX_FAILED_STARTS = 5


@on_loop
async def try_out(config: Config, private: PrivateFiles | None = None) -> Config:
    """Start and close one sandbox, and return `config` with the provider that "auto" chose.

    This way the image is pulled only once, all tasks use the same provider, and a provider or a `preload` that does not
    work fails before the first task.
    """
    async with await retried(lambda: Sandbox.astart(config)) as box:
        if private:
            await private.look_from(box)
        if config.preload and (exception := (await box.apython("")).exception):
            raise ConfigError(printable(exception.value))
        return config.merge(provider=box.provider)


class Executor:
    """Runs tasks and reports their outcomes, and counts the tasks in a row that did not start."""

    def __init__(self, config: Config, artifacts_root: Path | None) -> None:
        self._config = config
        self._workers = Workers(config, artifacts_root)
        self._failed_starts = 0

    @on_loop
    async def run(self, task: Task, report: Callable[[Outcome], object]) -> None:
        """Run a task, pass its outcome to `report`, and return once its sandboxes have been removed."""

        def count_and_report(outcome: Outcome) -> None:
            self._failed_starts = 0 if outcome.started else self._failed_starts + 1
            report(outcome)

        await self._workers.run(task, count_and_report)

    @on_loop
    async def close(self) -> None:
        await self._workers.close()

    async def check_provider(self) -> None:
        """Raise `ProviderError` if several tasks in a row failed to start, and a test sandbox fails to start too."""
        if self._failed_starts < MAX_FAILED_STARTS:
            return
        try:
            await try_out(self._config)
        except (SandyardError, OSError) as cause:
            raise ProviderError(f"Stopped, since {MAX_FAILED_STARTS} tasks in a row did not start: {cause}") from cause
        self._failed_starts = 0
