"""Runs the commands of an E2B sandbox, and passes their output to any number of readers."""

import asyncio
import base64
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated

from pydantic import Field

from sandyard.sandboxes.errors import ProviderError, SandyardError
from sandyard.sandboxes.session.process import Process
from sandyard.sandboxes.settings.values import Text, Variables
from sandyard.server import errors
from sandyard.server.e2b.connect import Json
from sandyard.server.e2b.messages import Message
from sandyard.server.e2b.running import Running
from sandyard.server.errors import Refusal

SLOW_READER_SECONDS = 30.0
_UNREAD_EVENTS = 8

Inbox = asyncio.Queue[Json | Exception]


class ProcessConfig(Message):
    cmd: Text
    args: list[Text] = Field(default_factory=list)
    envs: Variables = Field(default_factory=dict)
    cwd: Text | None = None


class TerminalSize(Message):
    rows: Annotated[int, Field(ge=1, lt=1 << 16)]
    cols: Annotated[int, Field(ge=1, lt=1 << 16)]


class Terminal(Message):
    size: TerminalSize


class StartRequest(Message):
    process: ProcessConfig
    pty: Terminal | None = None
    tag: Annotated[str, Field(max_length=1024)] | None = None
    stdin: bool = True


class Selector(Message):
    pid: int | None = None
    tag: str | None = None


class Command:
    """A running process. It outlives the streams that read it, and output that nobody reads is dropped."""

    def __init__(self, pid: int, request: StartRequest, process: Process) -> None:
        self.pid, self.request, self.process = pid, request, process
        self._readers: set[Inbox] = set()

    @contextmanager
    def reading(self) -> Iterator[Inbox]:
        """Yield a queue of the events from now on. The last is the `end` event, or an exception."""
        inbox = Inbox(_UNREAD_EVENTS)
        self._readers.add(inbox)
        try:
            yield inbox
        finally:
            self._readers.discard(inbox)
            _empty(inbox)  # This wakes a `publish` that is waiting for room.

    async def relay_output(self) -> Json | Exception:
        """Pass the output on until the process ends, and return the last event."""
        try:
            async for chunk in self.process:
                stream = "pty" if self.request.pty else chunk.stream
                if chunk.data:
                    await self.publish({"data": {stream: base64.b64encode(chunk.data).decode()}})
            result = await self.process.await_()
        except ProviderError as error:
            return Refusal(503, str(error))
        except (SandyardError, OSError) as error:  # E2B's tests look for these words.
            return errors.sandbox_gone(f"The sandbox was killed or reached its end of life. {error}")
        if result.limit == "timeout":
            return Refusal(408, "The command was killed at its timeout")
        status = f"exit status {result.exit_code}" + (f", at the {result.limit} limit" if result.limit else "")
        ending = {"exitCode": result.exit_code, "exited": True, "status": status}
        return {"end": ending | ({"error": status} if result.exit_code else {})}

    async def publish(self, event: Json | Exception) -> None:
        """Give an event to every reader. A slow one slows the process, and one that has stopped is disconnected."""
        for inbox in list(self._readers):
            try:
                async with asyncio.timeout(SLOW_READER_SECONDS):
                    await inbox.put(event)
            except TimeoutError:
                self._readers.discard(inbox)
                _empty(inbox)
                inbox.put_nowait(Refusal(429, "The output was not read for too long. The command is still running"))


class Commands:
    """The running commands of one sandbox, by process id."""

    def __init__(self, running: Running) -> None:
        self._running = running
        self.by_pid: dict[int, Command] = {}

    async def start(self, request: StartRequest, user: str | None, timeout: float | None) -> Command:
        """Start a command. Its output is kept for a reader that the caller adds before it next awaits."""
        running, config = self._running, request.process
        try:
            process = await running.box.aspawn(
                [config.cmd, *config.args],
                pty=(request.pty.size.rows, request.pty.size.cols) if request.pty else False,
                timeout=min(filter(None, (timeout, running.longest_timeout))),
                cwd=running.path(config.cwd, user),
                env=running.env | config.envs,
                user=running.user(user),
            )
        except OSError as error:
            raise Refusal(
                400, f"cwd {config.cwd or '~'!r:.200} does not exist or cannot be entered: {error.strerror}"
            ) from None
        if process.pid is None:
            raise Refusal(400, f"The process could not be started: {(await process.await_()).output.strip()}")
        if not (request.stdin or request.pty):
            await process.aclose_stdin()
        self.by_pid[process.pid] = command = Command(process.pid, request, process)
        running.context.start_task(self._follow(command))
        return command

    def find(self, selector: Selector) -> Command:
        tagged = (each for each in self.by_pid.values() if selector.tag and each.request.tag == selector.tag)
        if command := self.by_pid.get(selector.pid or 0) or next(tagged, None):
            return command
        raise Refusal(404, f"Process {selector.pid or selector.tag!r:.80} not found")

    async def _follow(self, command: Command) -> None:
        try:
            last = await command.relay_output()
        finally:
            if self.by_pid.get(command.pid) is command:
                del self.by_pid[command.pid]
        await command.publish(last)


def _empty(inbox: Inbox) -> None:
    with suppress(asyncio.QueueEmpty):
        while True:
            inbox.get_nowait()
