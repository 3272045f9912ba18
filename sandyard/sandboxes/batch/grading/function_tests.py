"""Runs a task's `tests` in one sandbox and its candidate in another, and passes the calls between them.

The host never decodes a call or an answer. Only a message from the tests' sandbox can give the verdict `passed`.
"""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from sandyard.sandboxes.batch.commands import CommandRun, TaskCommand, arguments_to_run
from sandyard.sandboxes.batch.grading.grades import Grade, describe_ending, verdict_of_ending
from sandyard.sandboxes.batch.programs import messages
from sandyard.sandboxes.batch.results import TaskFailure, Verdict
from sandyard.sandboxes.batch.tasks import Task
from sandyard.sandboxes.errors import SandyardError, printable
from sandyard.sandboxes.results import Result
from sandyard.sandboxes.session.session import Session
from sandyard.sandboxes.settings.units import format_size

_Text = Annotated[str, Field(max_length=5000)]
_DECODING_SECONDS = 10  # of CPU time, after which an answer counts as unreadable
_MAX_MESSAGE = format_size(messages.MAX_MESSAGE)


class BrokenTestsError(SandyardError):
    """Raised when a task's tests fail for a reason of their own, so that there is no verdict."""

    def __init__(self, reason: str) -> None:
        super().__init__("\n".join(map(printable, f"The task's tests are broken. {reason}".splitlines())))


class _Report(BaseModel, defer_build=True):
    verdict: Literal["passed", "wrong_answer", "runtime_error"] | None
    message: _Text
    input: _Text | None = None
    actual: _Text | None = None


class _Program:
    """A running program that answers each line of input with one line."""

    def __init__(self, session: Session, command: TaskCommand) -> None:
        self.said_too_much = False
        self._run = CommandRun(session, command)
        self._unsent: list[bytes] = []  # An empty item ends the input.
        self._unread, self._unread_lines = bytearray(), 0
        self._can_send, self._changed = asyncio.Event(), asyncio.Event()
        self._other: asyncio.Task[Result] | None = None
        self.ended = asyncio.create_task(self._run.result(self._input(), None, self._receive))
        self.ended.add_done_callback(lambda _: self._changed.set())

    async def ask(self, line: bytes) -> bytes | None:
        """Send a line, and return the answer with its newline, or `None` if the program will give none."""
        self._send(line)
        while self._unsent or not self._unread_lines:
            if self.ended.done() or self.said_too_much:
                return None
            await self._wait()
        end = self._unread.index(b"\n") + 1
        answer = bytes(self._unread[:end])
        del self._unread[:end]
        self._unread_lines -= 1
        return answer

    async def finish(self) -> Result:
        """End the program's input, and wait for it to exit."""
        self._send(b"")
        while not (self.ended.done() or self.said_too_much):
            await self._wait()
        if not self.ended.done():
            await self._run.kill()
        return await self.ended

    def fail_with(self, other: "_Program") -> None:
        """Stop waiting for this program, and raise the error, as soon as the other one's sandbox is lost."""
        self._other = other.ended
        other.ended.add_done_callback(lambda _: self._changed.set())

    async def _wait(self) -> None:
        if self._other and self._other.done():
            self._other.result()
        self._changed.clear()
        await self._changed.wait()

    def _send(self, line: bytes) -> None:
        self._unsent.append(line)
        self._can_send.set()

    async def _input(self) -> AsyncIterator[bytes]:
        while True:
            while not self._unsent:
                self._can_send.clear()
                await self._can_send.wait()
            if not (line := self._unsent.pop(0)):
                return
            self._changed.set()
            yield line

    def _receive(self, data: bytes) -> None:
        self.said_too_much |= len(self._unread) + len(data) > messages.MAX_MESSAGE
        if not self.said_too_much:
            self._unread += data
            self._unread_lines += data.count(b"\n")
        self._changed.set()


@asynccontextmanager
async def _running(session: Session, command: TaskCommand) -> AsyncIterator[_Program]:
    program = _Program(session, command)
    try:
        yield program
    finally:
        program.ended.cancel()
        await asyncio.gather(program.ended, return_exceptions=True)


async def grade_function(session: Session, command: TaskCommand, tests_session: Session, task: Task) -> Grade:
    """Grade the candidate that `command` serves. Raises `BrokenTestsError` if the tests cannot give a verdict."""
    timeout = task.timeout or session.config.limits.timeout
    checker = TaskCommand(
        ["python"],
        {},
        timeout,
        math.inf,
        await arguments_to_run("checker", task.entry_point, min(timeout / 2, _DECODING_SECONDS)),
    )
    async with _running(tests_session, checker) as tests, _running(session, command) as candidate:
        tests.fail_with(candidate)
        candidate.fail_with(tests)
        report = await _relay(tests, candidate, task)
        result = await candidate.finish()
        if report:
            await tests.finish()

    def failed(verdict: Verdict, message: str) -> Grade:
        return Grade(verdict, result, TaskFailure(message, 0))

    if candidate.said_too_much:
        return failed("other_limit", f"The candidate's answer is larger than {_MAX_MESSAGE}")
    if verdict := verdict_of_ending(result):
        return failed(verdict, describe_ending("The candidate", result))
    if not (report and report.verdict):
        return failed("runtime_error", "The candidate exited before its tests had finished")
    if report.verdict == "passed":
        return Grade("passed", result)
    return Grade(report.verdict, result, TaskFailure(report.message, 0, report.input, None, report.actual))


async def _relay(tests: _Program, candidate: _Program, task: Task) -> _Report | None:
    """Pass messages both ways until the tests report, or return `None` once the candidate fails to answer."""
    answer: bytes | None = messages.encode(task.tests) + b"\n"
    while answer:
        line = await tests.ask(answer)
        if line is None:
            raise BrokenTestsError(await _why_silent(tests))
        if not line.startswith(messages.CALL):
            return _report_in(line)
        answer = await candidate.ask(line.removeprefix(messages.CALL))
    return None


def _report_in(line: bytes) -> _Report:
    try:
        report = _Report.model_validate_json(line.removeprefix(messages.REPORT))
    except ValidationError:
        raise BrokenTestsError("They wrote to a descriptor that is not theirs") from None
    if report.verdict is None:
        raise BrokenTestsError(report.message)
    return report


async def _why_silent(tests: _Program) -> str:
    result = await tests.finish()
    if tests.said_too_much:
        return f"They called the candidate with more than {_MAX_MESSAGE} of arguments"
    return f"{describe_ending('They', result)} before giving a verdict. {result.stderr[-1000:]}".strip()
