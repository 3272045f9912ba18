"""Runs one piece of code in a context, and streams its events as lines of JSON."""

import asyncio
import functools
import json
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from importlib import resources

from starlette.types import Receive, Scope, Send

from sandyard.sandboxes.errors import ProviderError, SandboxLostError
from sandyard.sandboxes.results import Chunk
from sandyard.sandboxes.session.python.extensions import run_extended
from sandyard.sandboxes.session.python.scripts import as_script
from sandyard.server import errors
from sandyard.server.e2b import processes
from sandyard.server.e2b.interpreter import program
from sandyard.server.e2b.interpreter.contexts import CodeContext, Contexts
from sandyard.server.e2b.interpreter.results import COUNT, Event, error_event, events_of
from sandyard.server.e2b.running import Running
from sandyard.server.errors import Refusal
from sandyard.server.streams import Stream

MEDIA_TYPE = "application/x-ndjson"

_UNREAD_CHUNKS = 8
_KEEPALIVE_SECONDS = 50
_REST_OF_LINE_SECONDS = 0.25
_LONGEST_TEXT = 1 << 16


class Execution:
    """One call of `/execute`. Closing `lines` before its end interrupts the code."""

    def __init__(self, running: Running, context: CodeContext, code: str, env: dict[str, str]) -> None:
        self._running, self._context, self._code, self._env = running, context, code, env
        self._output = asyncio.Queue[Chunk | None](_UNREAD_CHUNKS)  # `None` follows the last chunk.

    async def lines(self) -> AsyncGenerator[bytes, None]:
        call = asyncio.create_task(self._run())
        try:
            async for event in self._live_events():
                yield _line(event)
            for event in await call:
                yield _line(event)
            yield _line({"type": "end_of_execution"})
        finally:
            call.cancel()
            await asyncio.gather(call, return_exceptions=True)

    async def _live_events(self) -> AsyncGenerator[Event, None]:
        """Yield the output. The pieces of a line are joined if they come close together, as those of a `print` do."""
        stream, text, deadline = "stdout", "", 0.0
        clock = asyncio.get_running_loop().time
        while True:
            try:
                async with asyncio.timeout_at(deadline if text else clock() + _KEEPALIVE_SECONDS):
                    chunk = await self._output.get()
            except TimeoutError:
                yield _output_event(stream, text) if text else {"type": "keepalive"}
                text = ""
                continue
            if text and (not chunk or chunk.stream != stream):
                yield _output_event(stream, text)
                text = ""
            if not chunk:
                return
            deadline = deadline if text else clock() + _REST_OF_LINE_SECONDS
            stream, text = chunk.stream, text + chunk.text
            if text.endswith("\n") or len(text) >= _LONGEST_TEXT:
                yield _output_event(stream, text)
                text = ""

    async def _run(self) -> list[Event]:
        """Run the code, and return the events that follow its output."""
        try:
            async with self._running.part(Contexts).turn(self._context):
                return await self._call()
        except (SandboxLostError, ProviderError):
            raise
        except errors.EXPECTED as error:
            return [error_event("InterpreterError", str(errors.error_body(error)["message"]))]
        finally:
            if not ((task := asyncio.current_task()) and task.cancelling()):
                await self._output.put(None)

    async def _call(self) -> list[Event]:
        running, context = self._running, self._context
        script, node_program = await asyncio.to_thread(_sources)
        arguments = {
            "language": context.language,
            "cwd": context.cwd,
            "env": self._env,
            "count_type": COUNT,
            "node_program": node_program if context.language == "javascript" else "",
        }
        result = await run_extended(
            running.box,
            self._code,
            running.longest_timeout,
            session=context.session,
            extension=(script, arguments),
            user=running.user(None),
            env=running.env,
            on_output=self._take,
        )
        return list(events_of(result, context.language, running.box, running.longest_timeout))

    async def _take(self, chunk: Chunk) -> None:
        """Queue a chunk. A slow client slows its code, and one that has stopped reading must give up the context."""
        try:
            async with asyncio.timeout(processes.SLOW_READER_SECONDS):
                await self._output.put(chunk)
        except TimeoutError:
            raise Refusal(429, "The code was interrupted, because its output was not read for too long") from None


class ExecutionStream(Stream):
    """Drops the connection if the sandbox ends. Only then do the SDKs ask whether it was killed, and say so."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(SandboxLostError, ProviderError):
            await super().__call__(scope, receive, send)


@functools.cache
def _sources() -> tuple[str, str]:
    return f"{as_script(program, 'cells')}.Cells", resources.files(program).joinpath("context.js").read_text("utf-8")


def _output_event(stream: str, text: str) -> Event:
    return {"type": stream, "text": text, "timestamp": time.time_ns()}


def _line(event: Event) -> bytes:
    return json.dumps(event).encode() + b"\n"  # It is ASCII, since the SDKs also split lines at U+2028 and the like.
