"""Runs a candidate on one case. The expected output stays on the host, where it is compared with the real one."""

from sandyard.sandboxes.batch.commands import CommandRun, TaskCommand
from sandyard.sandboxes.batch.grading.comparison import excerpt, first_difference
from sandyard.sandboxes.batch.grading.grades import Grade, describe_ending, verdict_of_ending
from sandyard.sandboxes.batch.results import TaskFailure, Verdict
from sandyard.sandboxes.batch.tasks import Task
from sandyard.sandboxes.channel.channel import once
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.session.session import Session
from sandyard.sandboxes.settings.units import format_size
from sandyard.sandboxes.shared.frames import DATA

# Correct output can be longer than the expected one, with more decimal places or more space.
_MOST_GROWTH = 4


async def grade_case(session: Session, command: TaskCommand, task: Task, index: int) -> Grade:
    case = task.cases[index]
    stdin, expected = case.stdin.encode(), case.expected.encode()
    most_output = session.config.limits.output + _MOST_GROWTH * len(expected)
    run, stdout = CommandRun(session, command), bytearray()

    async def keep(stream: int, data: bytes) -> None:
        if stream == DATA and len(stdout) <= most_output:
            stdout.extend(data)
            if len(stdout) > most_output:
                await run.kill()

    def failed(verdict: Verdict, message: str, wanted: str | None = None, given: str | None = None) -> Grade:
        return Grade(verdict, result, TaskFailure(message, index, excerpt(stdin), wanted, given))

    result = await run.result(once(stdin), keep)
    if len(stdout) > most_output:
        return failed("other_limit", f"The program wrote more than {format_size(most_output)} of output")
    if verdict := verdict_of_ending(result):
        return failed(verdict, describe_ending("The program", result))
    difference = await background.in_thread(
        lambda: first_difference(expected, bytes(stdout), task.compare, task.tolerance)
    )
    return failed("wrong_answer", *difference) if difference else Grade("passed", result)
