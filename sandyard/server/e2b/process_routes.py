"""The routes of envd's process service: commands, their input, and terminals."""

import math
import signal
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Literal

from fastapi import APIRouter, Request
from pydantic import Base64Bytes

from sandyard.server import disconnects
from sandyard.server.bodies import LimitedBody
from sandyard.server.credentials import basic_user
from sandyard.server.e2b import connect
from sandyard.server.e2b.connect import Json
from sandyard.server.e2b.dependencies import Envd
from sandyard.server.e2b.messages import Message
from sandyard.server.e2b.processes import Command, Commands, ProcessConfig, Selector, StartRequest, Terminal
from sandyard.server.errors import Refusal
from sandyard.server.streams import Stream

router = APIRouter(prefix="/process.Process", tags=["E2B: processes"])


class Selection(Message):
    process: Selector


class Input(Message):
    stdin: Base64Bytes = b""
    pty: Base64Bytes = b""


class InputData(Message):
    input: Input


class SendInput(Selection, InputData):
    pass


class StreamedInput(Message):
    start: Selection | None = None
    data: InputData | None = None


class SendSignal(Selection):
    signal: Literal["SIGNAL_SIGKILL", "SIGNAL_SIGTERM", 9, 15]


class Update(Selection):
    pty: Terminal | None = None


class Listed(Message):
    pid: int
    tag: str | None
    config: ProcessConfig


class Empty(Message):
    pass


async def _events(request: Request, command: Command) -> AsyncGenerator[Json, None]:
    with command.reading() as inbox:
        event: Json | Exception = {"start": {"pid": command.pid}}
        while not isinstance(event, Exception):
            yield {"event": event}
            if "end" in event:
                return
            event = await connect.next_or_keepalive(request, inbox, {"keepalive": {}})
        raise event


@router.post("/Start", response_class=Stream, openapi_extra=connect.OPENAPI, status_code=200)
async def start(request: Request, running: Envd) -> Stream:
    """Start a command, and stream its id, its output and its end. It is killed after `Connect-Timeout-Ms`."""
    wanted, timeout = await connect.only_message(request, StartRequest), connect.timeout(request)

    async def events() -> AsyncGenerator[Json, None]:
        command = await running.part(Commands).start(wanted, basic_user(request.headers), timeout)
        async with aclosing(_events(request, command)) as following:
            async for event in following:
                yield event

    return connect.reply(events())


@router.post("/Connect", response_class=Stream, openapi_extra=connect.OPENAPI, status_code=200)
async def connect_to(request: Request, running: Envd) -> Stream:
    """Stream a running command's output from now on."""
    wanted = await connect.only_message(request, Selection)

    async def events() -> AsyncGenerator[Json, None]:
        async with aclosing(_events(request, running.part(Commands).find(wanted.process))) as following:
            async for event in following:
                yield event

    return connect.reply(events())


@router.post("/List")
async def list_processes(running: Envd) -> dict[str, list[Listed]]:
    """List the commands that are running."""
    commands = running.part(Commands).by_pid.values()
    return {"processes": [Listed(pid=each.pid, tag=each.request.tag, config=each.request.process) for each in commands]}


@router.post("/SendInput")
async def send_input(request: Request, wanted: SendInput, running: Envd) -> Empty:
    """Write to a command's standard input, or to its terminal."""
    command = running.part(Commands).find(wanted.process)
    await disconnects.unless(disconnects.disconnection(request), _write(command, wanted.input))
    return Empty()


@router.post("/StreamInput", response_class=Stream, openapi_extra=connect.OPENAPI, status_code=200)
async def stream_input(request: Request, running: Envd) -> Stream:
    """Write a stream of input to the command that its first message selects."""
    body, command = LimitedBody.of(request), None
    body.max_size, body.stall_seconds = math.inf, None  # Each message has a limit, and a person may be typing.
    async for message in connect.messages(request, StreamedInput):
        if message.start:
            command = running.part(Commands).find(message.start.process)
        elif message.data and command:
            await _write(command, message.data.input)
        elif message.data:
            raise Refusal(400, "The stream must first select a process")

    async def answer() -> AsyncGenerator[Json, None]:
        yield {}

    return connect.reply(answer())


@router.post("/CloseStdin")
async def close_stdin(wanted: Selection, running: Envd) -> Empty:
    """End a command's input."""
    await running.part(Commands).find(wanted.process).process.aclose_stdin()
    return Empty()


@router.post("/SendSignal")
async def send_signal(wanted: SendSignal, running: Envd) -> Empty:
    """Send SIGTERM to a command's first process, or kill all of its processes."""
    process = running.part(Commands).find(wanted.process).process
    await (process.akill() if wanted.signal in ("SIGNAL_SIGKILL", 9) else process.asend_signal(signal.SIGTERM))
    return Empty()


@router.post("/Update")
async def update(wanted: Update, running: Envd) -> Empty:
    """Resize a command's terminal."""
    process = running.part(Commands).find(wanted.process).process
    if wanted.pty:
        await process.aresize(wanted.pty.size.rows, wanted.pty.size.cols)
    return Empty()


async def _write(command: Command, input: Input) -> None:
    if bool(input.pty) != bool(command.request.pty) and (input.pty or input.stdin):
        raise Refusal(400, f"This process has {'a' if command.request.pty else 'no'} terminal")
    await command.process.awrite(input.pty or input.stdin)
