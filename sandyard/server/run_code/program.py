"""Compiles and runs the program of one request, with the code that runs a batch's tasks."""

import base64
import errno

from sandyard.sandboxes import internal
from sandyard.sandboxes.batch.commands import TaskCommand, command_of, run_in
from sandyard.sandboxes.batch.grading.grades import describe_ending
from sandyard.sandboxes.batch.task_sandboxes import close_sandbox, start_with_files
from sandyard.sandboxes.batch.tasks import Task
from sandyard.sandboxes.concurrency.background import on_loop
from sandyard.sandboxes.errors import SandyardError
from sandyard.sandboxes.sandbox import Sandbox
from sandyard.sandboxes.settings.config import Config
from sandyard.sandboxes.settings.units import format_size
from sandyard.server import errors
from sandyard.server.activity import Slot
from sandyard.server.run_code import settings
from sandyard.server.run_code.languages import Language
from sandyard.server.run_code.messages import RunCodeReply, RunCodeRequest, StepResult

_NOT_FOUND = 127


class Program:
    """One request's program. Creating it refuses a timeout that is too long, before any sandbox starts."""

    def __init__(self, wanted: RunCodeRequest, language: Language, config: Config, slot: Slot) -> None:
        self.cpu_time = 0.0
        self._wanted, self._language, self._config, self._slot = wanted, language, config, slot
        self._run_timeout = settings.timeout(config, wanted, "run_timeout")
        self._compile_timeout = settings.timeout(config, wanted, "compile_timeout") if language.compile else None
        self._reply = RunCodeReply()

    @on_loop
    async def run(self) -> RunCodeReply:
        """Run the program in a new sandbox, and return once that is gone. Cancelling this destroys it too."""
        files = {name: content for name, content in self._wanted.files.items() if content is not None}
        try:
            box = await start_with_files(self._config, {**files, self._language.file: self._wanted.code})
            try:
                self._slot.box = box
                internal.audit_log(box).show_variables()
                await self._compile_and_run(box)
                await self._fetch_files(box)
            finally:
                await close_sandbox(box)
        except (SandyardError, OSError) as error:
            self._reply.status, self._reply.message = "SandboxError", str(errors.error_body(error)["message"])
        return self._reply

    async def _compile_and_run(self, box: Sandbox) -> None:
        language, reply = self._language, self._reply
        if language.compile:
            compiler = TaskCommand(language.compile, {}, self._compile_timeout)
            reply.compile_result = await self._step(box, "The compiler", compiler, None)
        if reply.status == "Success":
            task = Task(self._slot.id, language.run, timeout=self._run_timeout)
            command = await command_of(task, self._config)
            reply.run_result = await self._step(box, "The program", command, self._wanted.stdin)

    async def _step(self, box: Sandbox, subject: str, command: TaskCommand, stdin: str | None) -> StepResult:
        result = await run_in(box, command, stdin)
        self.cpu_time += result.cpu_time or 0
        if result.exit_code == _NOT_FOUND and command.python is None and "/" not in command.command[0]:
            await self._require_installed(box, command.command[0])
        step = StepResult.of(result)
        if step.return_code != 0:
            self._reply.status = "Failed"
        if result.limit and step.status == "Finished":
            self._reply.message = describe_ending(subject, result)
        elif result.truncated:
            limit = format_size(self._config.limits.output)
            self._reply.message = f"{subject} wrote more than {limit}, so the middle of its output is left out"
        return step

    async def _require_installed(self, box: Sandbox, name: str) -> None:
        """Tell a missing compiler or interpreter from a program that has exited with the same code."""
        if (await box.arun(f"command -v {name}")).exit_code:
            raise SandyardError(
                f"The template {self._slot.template} has no {name}, which {self._wanted.language} needs. The server's "
                "operator can give [server.templates.run_code] an image or system_packages that have it"
            )

    async def _fetch_files(self, box: Sandbox) -> None:
        """Add the files that were asked for to the reply, and leave out any that is not a readable file."""
        room = most = self._config.server.max_body
        for name in dict.fromkeys(self._wanted.fetch_files):
            try:
                content = await box.aread_bytes(name, max_size=max(room, 1))
            except OSError as error:
                if error.errno == errno.EFBIG:
                    raise SandyardError(f"fetch_files: {name} takes the total over {format_size(most)}") from None
                continue
            room -= len(content)
            self._reply.files[name] = base64.b64encode(content).decode()
