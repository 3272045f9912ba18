"""The program of a batch's worker process, which runs the tasks that it is sent until its input ends.

It answers each task with its `Outcome`, and then with `None` once its sandboxes are gone. Text is a warning.
"""

import asyncio
import os
import pickle
import sys
import time
import warnings
from pathlib import Path
from typing import Any

from sandyard.sandboxes.batch.task_run import run_task
from sandyard.sandboxes.batch.tasks import Task
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.settings.config import Config


def can_take_over() -> bool:
    """Return whether a new process would run a task as this one does. It would not record this one's traces."""
    tracing = sys.modules.get("opentelemetry.trace")
    is_tracing = tracing and not isinstance(tracing.get_tracer_provider(), tracing.ProxyTracerProvider)
    return sys.platform == "linux" and not is_tracing and not getattr(sys, "frozen", False)


def encode(message: object) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(8) + data


async def receive(stream: asyncio.StreamReader) -> Any:
    """Return the next message. Raises `EOFError` if there is none."""
    return pickle.loads(await stream.readexactly(int.from_bytes(await stream.readexactly(8))))


async def _serve() -> None:
    loop, requests = background.loop(), asyncio.StreamReader()
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(requests), sys.stdin.buffer)
    replies, _ = await loop.connect_write_pipe(asyncio.Protocol, os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # An SDK may print.

    def reply(number: int | None, content: object) -> None:
        replies.write(encode((number, content, time.process_time() - started)))

    async def run(number: int, task: Task, config: Config, artifacts_root: Path | None) -> None:
        await run_task(task, config, artifacts_root, lambda outcome: reply(number, outcome))
        reply(number, None)

    started = time.process_time()
    warnings.showwarning = lambda message, *_, **__: loop.call_soon_threadsafe(reply, None, str(message))  # type: ignore[assignment]
    try:
        async with asyncio.TaskGroup() as tasks:  # The end of the input cancels the tasks that are still running.
            settings = await receive(requests)
            reply(None, None)
            while True:
                tasks.create_task(run(*await receive(requests), *settings))
    except* EOFError:
        pass


if __name__ == "__main__":
    background.run(_serve())
