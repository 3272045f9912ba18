"""Runs the commands of a task, with a timeout that does not count the time that they spend waiting for a CPU."""

import asyncio
import functools
import math
import posixpath
import secrets
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from sandyard.sandboxes.batch import programs
from sandyard.sandboxes.batch.tasks import PROGRAM_FILE, Task
from sandyard.sandboxes.channel.channel import OnData, once
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import SandyardError
from sandyard.sandboxes.results import Result
from sandyard.sandboxes.sandbox import Sandbox
from sandyard.sandboxes.session.commands import build_request, kept_in_guest, send_command, time_limits
from sandyard.sandboxes.session.output import CommandOutput
from sandyard.sandboxes.session.python.scripts import as_script
from sandyard.sandboxes.session.session import Session
from sandyard.sandboxes.settings.config import Config
from sandyard.sandboxes.shared.posix_paths import innermost


@dataclass(frozen=True)
class TaskCommand:
    """A command, with its variables and its time limits. A limit of `None` is the sandbox's own."""

    command: str | list[str]
    env: Mapping[str, str]
    timeout: float | None
    cpu_time: float | None = None
    python: list[str] | None = None
    """If given, the sandbox's Python and these arguments replace the command's first word."""


async def command_of(task: Task, config: Config) -> TaskCommand:
    """Return the task's `command`, or the one that runs its `python`."""
    if task.command is not None:
        return TaskCommand(task.command, task.env, task.timeout)
    if task.tests is not None:
        python = await arguments_to_run("candidate", task.entry_point, config.preload)
    else:
        python = await arguments_to_run("script", config.preload) if config.preload else []
    return TaskCommand(["python", program_path(config)], task.env, task.timeout, python=python)


async def arguments_to_run(module: str, *arguments: object) -> list[str]:
    """Return the arguments with which Python calls `main(*arguments)` in a module of `programs`."""
    await background.once(_scripts)
    return ["-c", f"{_scripts()[module]}.main(*{arguments!a})"]


def program_path(config: Config) -> str:
    """Return where a task's `python` is written. In a shared mount, tasks would overwrite each other's."""
    return posixpath.join("/tmp", PROGRAM_FILE) if innermost(config._shared_mounts(), config.workdir) else PROGRAM_FILE


@functools.cache
def _scripts() -> dict[str, str]:
    modules = ("script", "candidate", "checker")
    return {module: as_script(programs, module, only={"script", "messages", module}) for module in modules}


async def run_in(box: Sandbox, command: TaskCommand, stdin: str | None = None) -> Result:
    """Run a command to its end. Await this on the background loop."""
    return await CommandRun(box._session, command).result(None if stdin is None else once(stdin.encode()))


class CommandRun:
    """One run of a `TaskCommand`. Use it only on the background loop."""

    def __init__(self, session: Session, command: TaskCommand) -> None:
        self._session, self._command = session, command
        self._handle = secrets.token_hex(8)

    async def result(
        self,
        stdin: AsyncIterator[bytes] | None = None,
        on_output: OnData | None = None,
        on_messages: Callable[[bytes], object] | None = None,
    ) -> Result:
        """Run the command to its end. `on_messages` gets what it writes to descriptor 3."""
        session, command = self._session, self._command
        output_limit = session.config.limits.output
        arguments = build_request(session, command.command, None, command.env)
        arguments |= time_limits(session, command.timeout, command.cpu_time)
        arguments |= {
            "handle": self._handle,
            "python": command.python,
            "stdin": stdin is not None,
            "messages": on_messages is not None,
            "keep": None if on_output or on_messages else kept_in_guest(output_limit),
        }
        await session.sync.push()
        async with session.sync.then_pull():
            watching = asyncio.create_task(self._ping_every(arguments["timeout"] or math.inf))
            try:
                output = CommandOutput(output_limit)
                return await send_command(
                    session, arguments, output, stdin, on_output, is_task=True, on_messages=on_messages
                )
            finally:
                watching.cancel()

    async def kill(self) -> None:
        await self._session.request("kill", handle=self._handle)

    async def _ping_every(self, seconds: float) -> None:
        """Notice a sandbox that has stopped answering, since the command may rightly take far longer than `seconds`."""
        with suppress(SandyardError):  # The command's own call reports the loss.
            while True:
                await asyncio.sleep(seconds + 1)
                await self._session.request("ping")
