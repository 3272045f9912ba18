"""The host's end of the channel: many calls over one stream, to a guest that is not trusted.

A guest that breaks the format, sends past its credit or stops answering loses its sandbox. Until then it can make the
host hold at most one window and one reply for each call.
"""

import asyncio
import os
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Annotated, Any, NoReturn, Protocol, TypeVar

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from sandyard.sandboxes import portal
from sandyard.sandboxes.errors import ConfigError, SandboxLostError, SandyardError
from sandyard.sandboxes.guest import frames
from sandyard.sandboxes.guest.frames import ProtocolError
from sandyard.sandboxes.guest.lean import to_json

T = TypeVar("T")
OnData = Callable[[int, bytes], Awaitable[None]]
Arrival = tuple[int, bytes] | Exception | None  # a frame, a failure of the call's input, or the loss of the sandbox

ON_FIRST_USE = ConfigDict(defer_build=True)  # for a reply's validator, since a short program needs few of them
MAX_CALLS = 1024
PING_SECONDS = 6.0  # how long a guest that is overdue gets to show that it is alive
OVERTIME_SECONDS = 60.0  # and how much longer it gets if it does
_CANCEL_WAIT_SECONDS = 0.5
_SLOWEST_TRANSFER = 16 << 10  # bytes in a second
_SMALLEST_PROGRESS = 1 << 10  # A smaller chunk costs a transfer time, where a larger one earns it.
_MOST_LATE_OUTPUT = 8 << 20  # more than the pipes and buffers of a command that was stopped can hold


class Stream(Protocol):
    async def send(self, data: bytes) -> None: ...
    async def receive(self) -> bytes: ...


@with_config(ON_FIRST_USE)
class _Failure(TypedDict):
    errno: Annotated[int, Field(gt=0, lt=4096)]
    message: Annotated[str, Field(max_length=1000)]


NOTHING: TypeAdapter[None] = TypeAdapter(None, config=ON_FIRST_USE)
_FAILURE = TypeAdapter(_Failure)


class _Bell:
    """Wakes the one task that waits for it, if one does. It costs a call much less than an `Event` or a `Queue`."""

    _waiter: asyncio.Future[None] | None = None

    def wait(self) -> asyncio.Future[None]:
        self._waiter = portal.loop().create_future()
        return self._waiter

    def ring(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class _Call:
    """What has arrived for one call, the credit of both sides, and how long the guest may still take."""

    def __init__(self, number: int, patience: float, is_transfer: bool, window: int) -> None:
        self.number, self.window = number, window
        self.inbox: deque[Arrival] = deque()
        self.credit = self.guest_credit = window
        self.got_mail, self.got_credit = _Bell(), _Bell()
        self.patience = patience  # seconds that are left of waiting for the guest
        self.in_overtime = False
        self.max_reply = frames.MAX_REPLY if is_transfer else frames.MAX_CHUNK
        self._is_transfer, self._most_patience = is_transfer, patience
        self._deadline = time.monotonic() + patience + OVERTIME_SECONDS
        self._late_output = 0

    def put(self, arrival: Arrival) -> None:
        self.inbox.append(arrival)
        self.got_mail.ring()

    async def wait(self) -> None:
        """Return when something has arrived or the patience has run out."""
        started = time.monotonic()
        alarm = portal.loop().call_later(self.patience, self.got_mail.ring)
        try:
            await self.got_mail.wait()
        finally:
            alarm.cancel()
            self.patience -= time.monotonic() - started

    def note_progress(self, size: int) -> None:
        """A transfer earns time by moving bytes, so a long one is fine and a trickle is not."""
        if self._is_transfer:
            earned = (size - _SMALLEST_PROGRESS) / _SLOWEST_TRANSFER
            self.patience = min(self.patience + earned, max(self.patience, self._most_patience))

    def note_output(self, size: int) -> None:
        """A guest that sends faster than the caller takes is never waited for, so patience alone would not end it."""
        self.note_progress(size)
        if not self._is_transfer and time.monotonic() > self._deadline:
            self._late_output += size
            if self._late_output > _MOST_LATE_OUTPUT:
                raise ProtocolError("output long after the timeout")


class Channel:
    """Lives on the background loop. `on_break` ends the sandbox, and returns what callers are told."""

    def __init__(self, stream: Stream, on_break: Callable[[str | None], Awaitable[str]]) -> None:
        self._stream, self._on_break = stream, on_break
        self._calls: dict[int, _Call] = {}
        self._last_number = 0
        self._outbox: list[bytes | memoryview] = []
        self._has_mail, self._mail_taken = _Bell(), asyncio.Event()
        self._ending: asyncio.Task[str] | None = None
        self._pid = os.getpid()
        self._pumps = [portal.in_background(self._read()), portal.in_background(self._write())]

    @property
    def is_open(self) -> bool:
        return self._ending is None

    async def call(
        self,
        operation: str,
        arguments: Mapping[str, Any],
        reply: TypeAdapter[T],
        *,
        patience: float,
        is_transfer: bool = False,
        send: AsyncIterator[bytes] | None = None,
        on_data: OnData | None = None,
        max_reply: int | None = None,
        window: int = frames.WINDOW,
    ) -> T:
        """Make one request, and return its validated reply. Cancelling it stops the work in the guest.

        `patience` counts only time spent waiting for the guest. Raises `OSError` as the guest reports it.
        """
        if self._pid != os.getpid():
            raise SandyardError("This sandbox belongs to the process that started it. Start another after a fork")
        if self._ending:
            await self._give_up()
        call = self._open(operation, arguments, patience, is_transfer, window)
        call.max_reply = max_reply or call.max_reply
        # The feeder runs before the writer, so input that is ready leaves in one piece with the request.
        feeder = asyncio.create_task(self._feed(call, send)) if send else None
        self._has_mail.ring()
        try:
            kind, body = await self._receive(call, on_data)
        finally:
            if feeder:
                feeder.cancel()
            if call.number in self._calls:
                await asyncio.wait([portal.in_background(self._cancel(call))], timeout=_CANCEL_WAIT_SECONDS)
        try:
            frames.require_few_values(body)
            if kind == frames.REPLY:
                return reply.validate_json(body, strict=True)
            failure = _FAILURE.validate_json(body, strict=True)
        except (ProtocolError, ValidationError):
            await self._give_up("its guest sent a malformed reply")
        raise OSError(failure["errno"], failure["message"])

    async def drain(self) -> None:
        """Wait until the stream has taken what has been posted so far."""
        if self._outbox:
            self._mail_taken.clear()
            await self._mail_taken.wait()

    def end(self, reason: str | None) -> asyncio.Task[str]:
        """Fail every call, now and later. The first reason stands; `None` means that the stream ended."""
        if not self._ending:
            self._ending = portal.in_background(self._shut_down(reason))
            for call in self._calls.values():
                call.put(None)
            self._calls.clear()
        return self._ending

    async def _shut_down(self, reason: str | None) -> str:
        for pump in self._pumps:
            pump.cancel()
        await asyncio.wait(self._pumps)
        self._outbox.clear()
        return await self._on_break(reason)

    async def _give_up(self, reason: str | None = None) -> NoReturn:
        raise SandboxLostError(await asyncio.shield(self.end(reason))) from None

    def _open(
        self, operation: str, arguments: Mapping[str, Any], patience: float, is_transfer: bool, window: int
    ) -> _Call:
        request = to_json({"op": operation, "window": window, **arguments})
        if len(request) > frames.MAX_REQUEST:
            raise ConfigError(
                f"The request is over the limit of {frames.MAX_REQUEST >> 20} MiB. Put the text in a file"
            )
        if len(self._calls) >= MAX_CALLS and operation != "ping":
            raise SandyardError(
                f"The sandbox has {MAX_CALLS} calls under way, which is the limit. Wait for some to end"
            )
        self._last_number = self._last_number % 0xFFFFFFFF + 1
        call = self._calls[self._last_number] = _Call(self._last_number, patience, is_transfer, window)
        self._outbox.append(frames.encode(frames.REQUEST, call.number, request))
        return call

    async def _receive(self, call: _Call, on_data: OnData | None) -> tuple[int, bytes]:
        receipts = frames.Receipts(call.window)
        while True:
            kind, body = await self._next(call)
            if kind in (frames.REPLY, frames.ERROR):
                return kind, body
            if not on_data:
                await self._give_up("its guest sent data that was not asked for")
            await on_data(kind, body)
            if credit := receipts.add(body):
                call.guest_credit += credit
                self._post(frames.CREDIT, call, credit.to_bytes(4, "big"))

    async def _next(self, call: _Call) -> tuple[int, bytes]:
        while True:
            if call.patience <= 0:
                await self._grant_overtime(call)
            if call.inbox:
                break
            await call.wait()
        item = call.inbox.popleft()
        if item is None:
            await self._give_up()
        if isinstance(item, Exception):
            raise item
        return item

    async def _grant_overtime(self, call: _Call) -> None:
        if call.number in self._calls:  # Otherwise its end is in its inbox already.
            if call.in_overtime:
                await self._give_up("it stopped answering")
            ping = self._open("ping", {}, PING_SECONDS, is_transfer=False, window=frames.WINDOW)
            ping.in_overtime = True
            self._has_mail.ring()
            await self._receive(ping, None)
        call.in_overtime, call.patience = True, OVERTIME_SECONDS

    async def _cancel(self, call: _Call) -> None:
        """Stop means stop: a guest that does not confirm it loses its sandbox."""
        self._post(frames.CANCEL, call)
        call.patience, call.in_overtime = 1.0, False
        while call.number in self._calls:
            with suppress(Exception):
                await self._next(call)

    async def _feed(self, call: _Call, source: AsyncIterator[bytes]) -> None:
        try:
            async for data in source:
                for chunk in frames.chunks(memoryview(data).cast("B"), call.window):
                    while call.credit < frames.cost(chunk):
                        await call.got_credit.wait()
                    call.credit -= frames.cost(chunk)
                    call.note_progress(len(chunk))
                    self._post(frames.DATA, call, chunk)
                    if len(self._outbox) > 4:  # Credit alone would let a guest that never reads fill the outbox.
                        await self.drain()
            self._post(frames.END, call)
        except Exception as error:
            call.put(error)

    def _post(self, kind: int, call: _Call, body: bytes | memoryview = b"") -> None:
        if call.number in self._calls:
            self._outbox += frames.prefix(kind, call.number, body), body
            self._has_mail.ring()

    async def _write(self) -> None:
        with suppress(OSError):  # The reader sees the end too, after whatever the guest said last.
            while True:
                if not self._outbox:
                    await self._has_mail.wait()
                mail, self._outbox = b"".join(self._outbox), []
                self._mail_taken.set()
                await self._stream.send(mail)

    async def _read(self) -> None:
        decoder = frames.Decoder(frames.MAX_REPLY)
        try:
            while data := await self._stream.receive():
                for frame in decoder.feed(data):
                    self._deliver(*frame)
        except ProtocolError as error:
            self.end(f"its guest sent {error}")
        except Exception as error:
            self.end(f"its connection failed: {error}")
        else:
            self.end(None)

    def _deliver(self, kind: int, number: int, body: bytes) -> None:
        call = self._calls.get(number)
        if call is None:
            raise ProtocolError("a frame for a call that is not open")
        if kind == frames.CREDIT:
            credit = int.from_bytes(body, "big")
            if not call.window // 2 <= credit <= call.window - call.credit:
                raise ProtocolError("credit that it does not owe")
            call.credit += credit
            call.got_credit.ring()
            return
        if kind in (frames.DATA, frames.STDERR):
            call.guest_credit -= frames.cost(body)
            if call.guest_credit < 0:
                raise ProtocolError("more data than it has credit for")
            if not body:
                raise ProtocolError("an empty chunk")
            call.note_output(len(body))
        elif kind in (frames.REPLY, frames.ERROR):
            if len(body) > call.max_reply:
                raise ProtocolError(f"a reply of {len(body)} bytes, over the limit of {call.max_reply}")
            del self._calls[number]
        else:
            raise ProtocolError("a frame that only the host may send")
        call.put((kind, body))
