"""Runs one task: its build, and then its command, its cases or its tests, each in a fresh sandbox."""

import asyncio
import dataclasses
import errno
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from sandyard.sandboxes.batch import artifacts
from sandyard.sandboxes.batch.commands import TaskCommand, command_of, program_path, run_in
from sandyard.sandboxes.batch.grading.cases import grade_case
from sandyard.sandboxes.batch.grading.function_tests import grade_function
from sandyard.sandboxes.batch.grading.grades import Grade, describe_ending
from sandyard.sandboxes.batch.results import CaseResult, Outcome, TaskFailure
from sandyard.sandboxes.batch.task_sandboxes import close_sandbox, start_with_files, with_spare_python
from sandyard.sandboxes.batch.tasks import Task
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.environments import snapshots
from sandyard.sandboxes.errors import ProviderError, SandyardError
from sandyard.sandboxes.mounts.checks import can_change
from sandyard.sandboxes.results import Result
from sandyard.sandboxes.sandbox import Sandbox
from sandyard.sandboxes.settings.config import Config

_SNAPSHOT_SECONDS = 86400  # If this process is killed, `sandyard gc` removes a build's snapshot after this long.
_LIMITS_A_TASK_CAN_RAISE = ("memory", "cpus", "pids", "disk", "output")
_MODULES_FOR_TESTS = ("json", "threading")


async def run_task(
    task: Task, config: Config, artifacts_root: Path | None, report: Callable[[Outcome], object]
) -> None:
    """Run a task, pass its outcome to `report`, and return once its sandboxes have been removed.

    The outcome is reported first, because a failing provider can take a long time to remove a sandbox.
    """
    run = _TaskRun(task, config, artifacts_root)
    try:
        report(await run.outcome())
    finally:
        await run.close()


class _TaskRun:
    """Holds the sandboxes of one task. Preparing a sandbox may be retried, but a command never is."""

    def __init__(self, task: Task, config: Config, artifacts_root: Path | None) -> None:
        self._task, self._batch_config, self._artifacts_root = task, config, artifacts_root
        self._boxes: list[Sandbox] = []  # The last one ran the task's own code.
        self._built: snapshots.Snapshot | None = None
        self._has_started = False

    async def outcome(self) -> Outcome:
        """Run the task. Its last sandboxes stay until `close` is called."""
        task = self._task
        try:
            outcome = await self._run()
            if task.collect and self._artifacts_root and self._boxes:
                folder = self._artifacts_root / artifacts.folder_name(task.id)
                uncollected = await artifacts.collect(self._boxes[-1]._session, task, folder)
                outcome = dataclasses.replace(outcome, artifacts=folder, uncollected=uncollected)
        except (SandyardError, OSError) as error:
            outcome = Outcome(task.id, error=str(error), started=self._has_started)
        return dataclasses.replace(outcome, group=task.group, metadata=task.metadata)

    async def close(self) -> None:
        try:
            await self._close_sandboxes()
        finally:
            if self._built:
                await asyncio.shield(background.start_task(self._built.adelete()))

    async def _run(self) -> Outcome:
        task = self._task
        config = self._batch_config.merge(limits=task.limits) if task.limits else self._batch_config
        if task.build is None:
            return await self._run_program(config)
        build = await self._build(task.build)
        if not build.ok:
            grade = Grade("build_error", build, TaskFailure(describe_ending("The build", build)))
            return self._graded(grade, []) if task.is_graded else Outcome(task.id, build)
        try:
            self._built = await snapshots.take(self._boxes[-1]._session, expires=time.time() + _SNAPSHOT_SECONDS)
            return await self._run_program(config)
        except (OSError, ProviderError) as error:
            if not (task.is_graded and _is_lack_of_room(error)):
                raise
            failure = TaskFailure("The files that the build left do not fit in the task's limits")
            return self._graded(Grade("other_limit", build, failure), [])

    async def _build(self, command: str | list[str]) -> Result:
        """Run the build with the larger of the task's and the batch's limits, since a compiler needs more room."""
        task, config = self._task, self._batch_config
        given = task.limits.model_dump(exclude_unset=True) if task.limits else {}
        raised = {
            name: given[name] for name in _LIMITS_A_TASK_CAN_RAISE if given.get(name, 0) > getattr(config.limits, name)
        }
        box = await self._fresh_sandbox(config.merge(limits=raised) if raised else config)
        build = TaskCommand(command, task.env, task.timeout or given.get("timeout"), cpu_time=math.inf)
        return await run_in(box, build)

    async def _run_program(self, config: Config) -> Outcome:
        task = self._task
        command = await command_of(task, config)
        if task.python is not None:
            config = with_spare_python(config, () if task.tests is None else _MODULES_FOR_TESTS)
        if task.tests is not None:
            grade = await self._run_tests(config, command)
            return self._graded(grade, [_measurements(grade)])
        if task.cases:
            return await self._run_cases(config, command)
        box = await self._fresh_sandbox(config)
        if task.command is not None and not config.limits.cpu_time:
            return Outcome(task.id, await box.arun(task.command, stdin=task.stdin, timeout=task.timeout, env=task.env))
        return Outcome(task.id, await run_in(box, command, task.stdin))

    async def _run_cases(self, config: Config, command: TaskCommand) -> Outcome:
        cases, longest = [], 0.0
        for index in range(len(self._task.cases)):
            grade = await grade_case((await self._fresh_sandbox(config))._session, command, self._task, index)
            cases.append(_measurements(grade))
            longest = max(longest, grade.result.duration)
            if grade.failure:
                break
        highest = dataclasses.replace(
            grade.result,
            duration=longest,
            cpu_time=max(case.cpu_time for case in cases),
            peak_memory=max(case.peak_memory for case in cases),
        )
        return self._graded(dataclasses.replace(grade, result=highest), cases)

    async def _run_tests(self, config: Config, command: TaskCommand) -> Grade:
        await self._close_sandboxes()
        # The tests must not depend on any file that a candidate, of this task or another, could have changed.
        mounts = await background.in_thread(
            lambda: {point: mount for point, mount in config.mounts.items() if not can_change(mount.source, config)}
        )
        tests_box = await self._start(with_spare_python(self._batch_config, _MODULES_FOR_TESTS, mounts=mounts), {})
        box = await self._start_for_task(config)
        return await grade_function(box._session, command, tests_box._session, self._task)

    def _graded(self, last: Grade, cases: list[CaseResult]) -> Outcome:
        return Outcome(self._task.id, last.result, verdict=last.verdict, cases=tuple(cases), failure=last.failure)

    async def _fresh_sandbox(self, config: Config) -> Sandbox:
        await self._close_sandboxes()
        return await self._start_for_task(config)

    async def _start_for_task(self, config: Config) -> Sandbox:
        """Start a sandbox with the files that the build left, or else with the task's own."""
        task = self._task
        files = {**task.files, **({} if task.python is None else {program_path(config): task.python})}
        box = await (self._start(config, {}, self._built) if self._built else self._start(config, files))
        self._has_started = True
        return box

    async def _start(
        self, config: Config, files: Mapping[str, str], snapshot: snapshots.Snapshot | None = None
    ) -> Sandbox:
        self._boxes.append(await start_with_files(config, files, snapshot))
        return self._boxes[-1]

    async def _close_sandboxes(self) -> None:
        await asyncio.gather(*map(close_sandbox, self._boxes))
        self._boxes.clear()


def _measurements(grade: Grade) -> CaseResult:
    return CaseResult(grade.verdict, grade.result.cpu_time or 0.0, grade.result.peak_memory or 0)


def _is_lack_of_room(error: BaseException) -> bool:
    """Return whether a snapshot was too large to take, or to restore. A full disk on the host is neither."""
    if isinstance(error, OSError):
        return error.errno in (errno.EFBIG, errno.ENAMETOOLONG)
    return isinstance(error.__cause__, OSError) and error.__cause__.errno == errno.ENOSPC
