"""The program of a batch's worker process, which runs the tasks that it is sent until its input ends.

It answers each task with its `Outcome`, and then with `None` once its sandboxes are gone. Text is a warning, and an
exception is a bug.
"""

import asyncio
import os
import pickle
import socket
import time
import traceback
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandyard.sandboxes.batch.task_run import run_task
from sandyard.sandboxes.batch.tasks import Task
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.concurrency.socket_stream import SocketStream
from sandyard.sandboxes.settings.config import Config


class Connection:
    """Carries objects between a batch and its worker. Neither is in a sandbox, so each trusts the other's pickles."""

    def __init__(self, connected: socket.socket) -> None:
        self._stream, self._unread, self._sending = SocketStream(connected), bytearray(), asyncio.Lock()

    async def send(self, message: object) -> None:
        data = pickle.dumps(message)
        async with self._sending:
            await self._stream.send(len(data).to_bytes(8) + data)

    async def receive(self) -> Any:
        """Return the next message. Raises `EOFError` if there is none."""
        return pickle.loads(await self._read(int.from_bytes(await self._read(8))))

    def close(self) -> None:
        self._stream.close()

    async def _read(self, size: int) -> bytearray:
        while len(self._unread) < size:
            if not (data := await self._stream.receive()):
                raise EOFError
            self._unread += data
        data_read = self._unread[:size]
        del self._unread[:size]
        return data_read


def main() -> None:
    background.run(_serve())


async def _serve() -> None:
    batch, started = Connection(socket.socket(fileno=os.dup(0))), time.process_time()
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)

    async def send(message: object) -> None:
        with suppress(OSError):
            await batch.send(message)

    def reply(number: int | None, content: object) -> None:
        background.start_task(send((number, content, time.process_time() - started)))

    def warn(message: Warning | str, *_origin: object, **_details: object) -> None:
        background.loop().call_soon_threadsafe(reply, None, str(message))

    async def run(number: int, task: Task, config: Config, artifacts_root: Path | None) -> None:
        try:
            await run_task(task, config, artifacts_root, lambda outcome: reply(number, outcome))
        except Exception:
            reply(number, RuntimeError(f"A batch's worker failed:\n{traceback.format_exc()}"))
        reply(number, None)

    warnings.showwarning = warn
    try:
        async with asyncio.TaskGroup() as tasks:  # The end of the input cancels the tasks that are still running.
            settings = await batch.receive()
            reply(None, None)
            while True:
                tasks.create_task(run(*await batch.receive(), *settings))
    except* EOFError:
        batch.close()
