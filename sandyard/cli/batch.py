"""Implements `sandyard batch`, which runs many tasks, each in a fresh sandbox."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping
from contextlib import aclosing
from pathlib import Path
from typing import Annotated

import typer

from sandyard import ConfigError
from sandyard.cli import options
from sandyard.cli.messages import reporting_failures
from sandyard.sandboxes.batch.artifacts import prepare_root
from sandyard.sandboxes.batch.execution import try_out
from sandyard.sandboxes.batch.feed import on_demand
from sandyard.sandboxes.batch.grading.privacy import PrivateFiles
from sandyard.sandboxes.batch.results import Outcome
from sandyard.sandboxes.batch.results_file import ResultsFile
from sandyard.sandboxes.batch.runner import run_tasks
from sandyard.sandboxes.batch.sources import Rules, count_tasks, read_stdin, read_tasks, require_trusted
from sandyard.sandboxes.batch.tasks import Task
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.mounts.checks import require_out_of_reach


@options.with_flag_options
def batch(
    tasks_file: Annotated[
        str, typer.Argument(metavar="TASKS.jsonl", help="A file with one JSON task per line, or - for stdin.")
    ],
    out: Annotated[Path, typer.Option("--out", metavar="RESULTS.jsonl", help="Where to write the results.")],
    jobs: Annotated[int, typer.Option("-j", "--jobs", metavar="N", min=1, help="How many tasks to run at once.")] = 4,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing results file.")] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Run only the tasks that have no result yet.")] = False,
    artifacts: Annotated[
        Path | None, typer.Option("--artifacts", metavar="DIR", help='Where to put the files that tasks "collect".')
    ] = None,
    *,
    flags: options.SandboxFlags,
) -> None:
    """Run or grade many tasks, each in a fresh sandbox.

    A task is a JSON object such as {"id": "t1", "command": "python main.py"}, with keys such as "files", "stdin" and
    "limits". One with "cases" or "tests" gets a verdict. The exit code is 0 if every task was run, even if some of them
    failed.
    """
    from sandyard.cli.batch_display import BatchDisplay

    with reporting_failures():
        config = flags.load_config()
        if resume and overwrite:
            raise ConfigError("--resume keeps earlier results and --overwrite drops them. Give only one.")
        path = None if tasks_file == "-" else Path(tasks_file)
        if path:
            require_trusted(path, config)
        require_out_of_reach(out, config, f"The results file {out}", "a task could forge it or swap it for a link")
        # Standard input may be redirected from a file, to which /dev/stdin then leads.
        files = {f"The tasks file {path or 'on stdin'}": path or Path("/dev/stdin"), f"The results file {out}": out}
        rules = Rules(artifacts is not None, PrivateFiles(config, files))
        total = count_tasks(path, rules) if path else None
        if out.is_file() and os.path.samestat(out.stat(), os.stat(path or 0)):
            raise ConfigError(f"{out} is the tasks file. Give --out another name.")
        root = prepare_root(artifacts, config) if artifacts else None
        with ResultsFile(out) as results:
            if results.has_content and not (resume or overwrite):
                raise ConfigError(
                    f"{out} already exists. Add --resume to continue it or --overwrite to replace it, "
                    "or give --out another name."
                )
            earlier = results.keep_earlier() if resume else {}
            # Test the provider before changing the results file, so that a broken provider does not destroy earlier
            # results.
            config = background.run(try_out(config, rules.private))
            results.begin()
            with BatchDisplay(total, out) as display:
                tasks = read_tasks(path, rules) if path else read_stdin(rules)
                outcomes = run_tasks(on_demand(_unfinished(tasks, earlier, display.skip)), config, jobs, root)
                asyncio.run(_deliver(outcomes, results.append, display.add))
    raise typer.Exit(0 if display.every_task_ran else 1)


def _unfinished(tasks: Iterable[Task], earlier: Mapping[str, bool], skip: Callable[[bool], None]) -> Iterator[Task]:
    for task in tasks:
        if (is_error := earlier.get(str(task.id))) is None:
            yield task
        else:
            skip(is_error)


async def _deliver(outcomes: AsyncGenerator[Outcome, None], *receivers: Callable[[Outcome], None]) -> None:
    async with aclosing(outcomes):
        async for outcome in outcomes:
            for receive in receivers:
                receive(outcome)
