"""Defines `run_batch` and its async version, `arun_batch`."""

import os
import sys
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Mapping
from contextlib import aclosing
from pathlib import Path
from typing import Any, Unpack

from sandyard.sandboxes.batch.results import Outcome
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import ConfigError
from sandyard.sandboxes.settings.config import Config, resolve_config
from sandyard.sandboxes.settings.fields import ConfigFields

Tasks = str | os.PathLike[str] | Iterable[Mapping[str, Any]]


def run_batch(
    tasks: Tasks,
    config: Config | None = None,
    *,
    jobs: int = 4,
    artifacts: str | os.PathLike[str] | None = None,
    **fields: Unpack[ConfigFields],
) -> Generator[Outcome, None, None]:
    """Run each task in a fresh sandbox, `jobs` at a time, and yield the outcomes in the order that they finish.

    `tasks` is either the path of a tasks file or an iterable of dicts with the same keys. A file is validated in full
    before any task runs. An iterable is read in a separate thread, at most `jobs` tasks ahead of the outcomes that you
    have received. `artifacts` is the host folder that receives the files that tasks name in `collect`. `config` and
    `fields` are the same as for `Sandbox.start`.

    A task with `cases` or `tests` is graded, and its outcome has a `verdict`.

    Closing the generator, or letting it be garbage collected, destroys the sandboxes that are still running.

    Raises `ConfigError` for an invalid task, `ProviderError` if the provider keeps failing, and any exception that
    `tasks` raises. The outcomes of the tasks that were already running are yielded first.
    """
    outcomes = arun_batch(tasks, config, jobs=jobs, artifacts=artifacts, **fields)

    async def take() -> Outcome | None:
        return await anext(outcomes, None)

    async def close() -> None:
        await outcomes.aclose()

    try:
        while outcome := background.run(take()):
            yield outcome
    finally:
        # At interpreter shutdown, the sandboxes are already closed and the background loop would never answer.
        if not sys.is_finalizing():
            background.run(close())


async def arun_batch(
    tasks: Tasks | AsyncIterable[Mapping[str, Any]],
    config: Config | None = None,
    *,
    jobs: int = 4,
    artifacts: str | os.PathLike[str] | None = None,
    **fields: Unpack[ConfigFields],
) -> AsyncGenerator[Outcome, None]:
    """Run a batch from async code. This works like `run_batch`, and `tasks` may also be an async iterable.

    If you may leave the loop early, wrap the generator in `contextlib.aclosing` to wait for the sandboxes to be
    removed.
    """
    # These are imported here to keep `import sandyard` fast.
    from sandyard.sandboxes.batch.artifacts import prepare_root
    from sandyard.sandboxes.batch.execution import try_out
    from sandyard.sandboxes.batch.feed import on_demand
    from sandyard.sandboxes.batch.grading.privacy import PrivateFiles
    from sandyard.sandboxes.batch.runner import run_tasks
    from sandyard.sandboxes.batch.sources import (
        Rules,
        acheck_tasks,
        check_tasks,
        count_tasks,
        read_tasks,
        require_trusted,
    )

    if type(jobs) is not int or jobs < 1:
        raise ConfigError(f"jobs: must be a whole number, 1 or more, not {jobs!r:.80}")
    path = Path(tasks) if isinstance(tasks, str | os.PathLike) else None

    def settle() -> tuple[Config, Rules, Path | None]:
        settings = resolve_config(config, fields)
        rules = Rules(artifacts is not None, PrivateFiles(settings, {f"The tasks file {path}": path} if path else {}))
        if path:
            require_trusted(path, settings)
            count_tasks(path, rules)
        return settings, rules, None if artifacts is None else prepare_root(Path(artifacts), settings)

    settings, rules, root = await background.arun(background.in_thread(settle))
    if isinstance(tasks, str | os.PathLike):
        source = on_demand(read_tasks(Path(tasks), rules))
    elif isinstance(tasks, AsyncIterable):
        source = acheck_tasks(tasks, rules)
    else:
        source = on_demand(check_tasks(iter(tasks), rules))
    async with aclosing(run_tasks(source, await try_out(settings, rules.private), jobs, root)) as outcomes:
        async for outcome in outcomes:
            yield outcome
