"""`sandyard batch`: many tasks, each in a fresh sandbox."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from pathlib import Path
from typing import Annotated

import typer

from sandyard import ConfigError
from sandyard.cli import options
from sandyard.cli.messages import reporting_failures
from sandyard.sandboxes.batch.results import Outcome, ResultsFile
from sandyard.sandboxes.batch.runner import run_tasks, try_out
from sandyard.sandboxes.batch.tasks import count_tasks, read_tasks


def batch(
    tasks_file: Annotated[Path, typer.Argument(metavar="TASKS.jsonl", help="One JSON task on each line.")],
    out: Annotated[Path, typer.Option("--out", metavar="RESULTS.jsonl", help="Where to write the results.")],
    jobs: Annotated[int, typer.Option("-j", "--jobs", metavar="N", min=1, help="Sandboxes to run at once.")] = 4,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace earlier results.")] = False,
    provider: options.ProviderOption = None,
    image: options.ImageOption = None,
    data: options.DataOption = None,
    mounts: options.MountOption = None,
    timeout: options.TimeoutOption = None,
    memory: options.MemoryOption = None,
    allow: options.AllowOption = None,
    config_file: options.ConfigOption = None,
) -> None:
    """Run many tasks, each in a fresh sandbox.

    A task is {"id": "t1", "command": "python main.py"}, and may have "files", "stdin" and "timeout".
    Exits 0 when every task was run, whatever the tasks' own exit codes.
    """
    from sandyard.cli.batch_display import BatchDisplay

    with reporting_failures():
        config = options.load_config(
            config_file,
            provider=provider,
            image=image,
            data=data,
            mounts=mounts,
            timeout=timeout,
            memory=memory,
            allow=allow,
        )
        total = count_tasks(tasks_file)
        _protect_existing(out, tasks_file, overwrite)
        # Before the results are opened, so that a provider that cannot work costs nobody their earlier results.
        config = try_out(config)
        with ResultsFile(out) as results, BatchDisplay(total, out) as display:
            asyncio.run(_deliver(run_tasks(read_tasks(tasks_file), config, jobs), results.append, display.add))
    raise typer.Exit(0 if display.every_task_ran else 1)


def _protect_existing(out: Path, tasks_file: Path, overwrite: bool) -> None:
    if not out.is_file():
        return
    if out.samefile(tasks_file):
        raise ConfigError(f"{out} is the tasks file. Give --out another name.")
    if out.stat().st_size and not overwrite:
        raise ConfigError(f"{out} already exists. Give --out another name, or add --overwrite to replace it.")


async def _deliver(outcomes: AsyncGenerator[Outcome, None], *receivers: Callable[[Outcome], None]) -> None:
    async with aclosing(outcomes):
        async for outcome in outcomes:
            for receive in receivers:
                receive(outcome)
