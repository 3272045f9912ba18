"""Carries a byte stream over one WebSocket after another, so that a cut connection loses and repeats nothing."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from sandyard.sandboxes.providers.cloud.resumable_stream import ResumableStream

_UNREAD_CHUNKS = 8


class Link:
    """One end of the stream. The client and the server both use this class, each on a single event loop."""

    def __init__(self) -> None:
        self.stream = ResumableStream()
        self.has_ended = False
        self._inbox: deque[bytes] = deque()
        self._changed = asyncio.Event()

    def put(self, data: bytes) -> None:
        self.stream.put(data)
        self._notify()

    async def send(self, data: bytes) -> None:
        """Queue `data`, and wait while too much is unconfirmed. Raises `OSError` if the link has ended."""
        self.put(data)
        await self._until(lambda: self.stream.has_room or self.has_ended)
        if self.has_ended:
            raise BrokenPipeError

    async def receive(self) -> bytes:
        """Return the next bytes, or `b""` once the link has ended."""
        await self._until(lambda: self._inbox or self.has_ended)
        self._notify()
        return self._inbox.popleft() if self._inbox else b""

    def finish(self, message: str) -> None:
        """Tell the other end, after all the queued data, that there will be no more."""
        self.stream.finish(message.encode(errors="replace"))
        self._notify()

    def end(self) -> None:
        self.has_ended = True
        self._notify()

    async def carry(self, read: Callable[[], Awaitable[bytes]], write: Callable[[bytes], Awaitable[None]]) -> None:
        """Use one connection until the link has ended, or until `read` or `write` raises. Cancelling loses no data."""
        self.stream.ping()  # This makes both ends send again what the last connection lost.
        jobs = [self._read(read), self._write(write), self._until(lambda: self.has_ended)]
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            failures = [task.exception() for task in tasks if not task.cancel() and not task.cancelled()]
        if failure := next(filter(None, failures), None):
            raise failure

    async def _read(self, read: Callable[[], Awaitable[bytes]]) -> None:
        while self.stream.closing_message is None:
            await self._until(lambda: len(self._inbox) < _UNREAD_CHUNKS)
            if data := self.stream.feed(await read()):
                self._inbox.append(data)
            self._notify()

    async def _write(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        while True:
            while not (line := self.stream.next_line()):
                await self._changed.wait()
            await write(line)

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()

    def _notify(self) -> None:
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()
