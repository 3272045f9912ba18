"""Reads tasks from a file, standard input or an iterable, and reports the position of an invalid one."""

import itertools
import reprlib
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from sandyard.sandboxes.batch.grading.privacy import PrivateFiles
from sandyard.sandboxes.batch.tasks import MAX_LINE_BYTES, Task, parse_line, parse_task
from sandyard.sandboxes.errors import ConfigError
from sandyard.sandboxes.mounts.checks import require_out_of_reach
from sandyard.sandboxes.settings.config import Config


@dataclass(frozen=True)
class Rules:
    """What a batch requires of its tasks, besides that each is valid."""

    can_collect: bool = False
    private: PrivateFiles | None = None


_NO_RULES = Rules()


def require_trusted(path: Path, config: Config) -> None:
    """Raise `ConfigError` if a sandbox could write to the tasks file.

    The file is read while the batch runs, so a task could otherwise add tasks, with limits of its own choosing.
    """
    require_out_of_reach(path, config, f"The tasks file {path}", "a task could add tasks")


def count_tasks(path: Path, rules: Rules = _NO_RULES) -> int:
    """Validate the whole file as `read_tasks` does, and return the number of tasks in it."""
    if not path.exists():
        raise ConfigError(f"The tasks file {path} does not exist.")
    if not path.is_file():
        raise ConfigError(
            f"The tasks file {path} is not a regular file, so it cannot be checked before it is run. "
            "To stream tasks, pipe them to `sandyard batch -`."
        )
    return sum(1 for _ in read_tasks(path, rules))


def read_tasks(path: Path, rules: Rules = _NO_RULES) -> Iterator[Task]:
    """Yield a file's tasks one by one, keeping only their ids in memory.

    Raises `ConfigError` for an invalid task, with its line number and the cause.
    """
    with path.open("rb") as file:
        yield from _read_lines(file, str(path), rules)


def read_stdin(rules: Rules) -> Iterator[Task]:
    """Yield tasks from standard input, each as soon as its line is complete. Errors are as for `read_tasks`."""
    # Open the descriptor separately, because Python aborts at exit if a thread is blocked on `sys.stdin`.
    with open(0, "rb", closefd=False) as file:
        yield from _read_lines(file, "stdin", rules)


def check_tasks(records: Iterable[object], rules: Rules) -> Iterator[Task]:
    """Validate dicts and yield them as tasks. The `ConfigError` for an invalid one names it as `task N`."""
    checker = _Checker("", "task", rules)
    for number, record in enumerate(records, 1):
        with checker.at(number):
            task = checker.admit(parse_task(record), number)
        yield task


async def acheck_tasks(records: AsyncIterable[object], rules: Rules) -> AsyncGenerator[Task, None]:
    checker = _Checker("", "task", rules)
    numbers = itertools.count(1)
    async for record in records:
        with checker.at(number := next(numbers)):
            task = checker.admit(parse_task(record), number)
        yield task


def _read_lines(file: BinaryIO, origin: str, rules: Rules) -> Iterator[Task]:
    checker = _Checker(f"{origin}, ", "line", rules)
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
        with checker.at(number):
            if (task := parse_line(line)) is None:
                continue
            checker.admit(task, number)
        yield task


class _Checker:
    """Checks that ids are unique and that tasks meet the `Rules`, and adds a task's position to its errors."""

    def __init__(self, origin: str, unit: str, rules: Rules) -> None:
        self._origin, self._unit, self._rules = origin, unit, rules
        self._position_of_id: dict[str, int] = {}

    @contextmanager
    def at(self, number: int) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ConfigError(f"{self._origin}{self._unit} {number}: {error}") from None

    def admit(self, task: Task, number: int) -> Task:
        # 7 and "7" count as the same id, because they would look the same in a table or a file name.
        if (first := self._position_of_id.setdefault(str(task.id), number)) != number:
            raise ValueError(f"the id {reprlib.repr(task.id)} is already used on {self._unit} {first}")
        if task.collect and not self._rules.can_collect:
            raise ValueError("'collect' needs a folder to collect into; give --artifacts, or artifacts= in Python")
        if task.is_graded and self._rules.private:
            self._rules.private.require_hidden()
        return task
