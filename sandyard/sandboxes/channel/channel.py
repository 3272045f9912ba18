"""The host's end of the channel, which multiplexes many calls to an untrusted guest over one byte stream.

`Channel.call` queues a request in the outbox, `_feed` queues the call's input, and `_write` sends the outbox. `_read`
passes each frame from the guest to its `_Call`, which validates the frame and wakes `_receive`. A reply or an error
frame ends the call.

Flow control uses credit: on each call, a side may send one window of bytes, and must then wait for the other side to
grant more. The host therefore buffers at most one window and one reply per call.

The channel is closed if the guest sends an invalid frame, exceeds its credit or stops answering. If `on_silence` is
set, it can keep the channel to an unresponsive guest open, so that only the overdue calls fail.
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

from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import ConfigError, SandboxLostError, SandyardError, printable
from sandyard.sandboxes.shared import frames, protocol
from sandyard.sandboxes.shared.fast_imports import to_json
from sandyard.sandboxes.shared.frames import ProtocolError

T = TypeVar("T")
OnData = Callable[[int, bytes], Awaitable[None]]
Arrival = tuple[int, bytes] | Exception | None  # a frame, an error from the call's input, or None if the channel closed

ON_FIRST_USE = ConfigDict(defer_build=True)  # Build validators lazily, since a short program needs few of them.
MAX_CALLS = 1024
PING_SECONDS = 6.0  # how long the guest has to answer a ping, once a call is overdue
GRACE_SECONDS = 60.0  # the extra time that the call gets if the guest answers
REFUSED = 4095  # the error number with which a server refuses a call. No system uses it.
_MOST_CUTS = 5  # how many cuts of the stream can excuse one unanswered ping
_CANCEL_WAIT_SECONDS = 0.5
_NO_LIMIT = 1e9
_ENDINGS = (frames.REPLY, frames.ERROR)
_SLOWEST_TRANSFER = 16 << 10  # bytes per second
_SMALLEST_PROGRESS = 1 << 10  # A larger chunk extends a transfer's timeout, and a smaller one shortens it.
_MAX_LATE_OUTPUT = 8 << 20  # more than can remain in the pipes and buffers of a killed command


class Stream(Protocol):
    async def send(self, data: bytes) -> None: ...
    async def receive(self) -> bytes: ...


@with_config(ON_FIRST_USE)
class _Failure(TypedDict):
    errno: Annotated[int, Field(gt=0, lt=4096)]
    message: Annotated[str, Field(max_length=1000)]


NOTHING: TypeAdapter[None] = TypeAdapter(None, config=ON_FIRST_USE)
_FAILURE = TypeAdapter(_Failure)
_VERSION = TypeAdapter(int, config=ON_FIRST_USE)


class _Waker:
    """Wakes a single waiting task, if there is one. This is much cheaper per call than an `Event` or a `Queue`."""

    _waiter: asyncio.Future[None] | None = None

    def wait(self) -> asyncio.Future[None]:
        self._waiter = background.loop().create_future()
        return self._waiter

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class _Call:
    """The state of one call: its unread frames, each side's credit, and the time left for the guest to reply."""

    number: int  # assigned by `Channel._open`
    takes_messages = False

    def __init__(self, reply_timeout: float, is_transfer: bool = False, window: int = frames.WINDOW) -> None:
        self.inbox: deque[Arrival] = deque()
        self.window = self.credit = self.guest_credit = window
        self.got_credit, self._got_arrival = _Waker(), _Waker()
        self.reply_timeout = reply_timeout  # seconds left, counted down only while waiting for the guest
        self.in_grace_period = self.is_cancelled = False
        self.max_reply = frames.MAX_REPLY if is_transfer else frames.MAX_CHUNK
        self._is_transfer, self._longest_reply_timeout = is_transfer, reply_timeout
        self._deadline = time.monotonic() + reply_timeout + GRACE_SECONDS
        self._late_output = 0

    def accept(self, kind: int, body: bytes) -> None:
        """Validate and record a frame from the guest. Raises `ProtocolError` if the protocol does not allow it."""
        if kind == frames.CREDIT:
            credit = int.from_bytes(body, "big")
            if not self.window // 2 <= credit <= self.window - self.credit:
                raise ProtocolError("an invalid amount of flow-control credit")
            self.credit += credit
            self.got_credit.wake()
            return
        if kind in (frames.DATA, frames.STDERR) or (kind == frames.MESSAGES and self.takes_messages):
            self._count_output(body)
        elif kind not in _ENDINGS:
            raise ProtocolError("a frame that only the host may send")
        elif len(body) > self.max_reply:
            raise ProtocolError(f"a reply of {len(body)} bytes, over the limit of {self.max_reply}")
        self.put((kind, body))

    def put(self, arrival: Arrival) -> None:
        self.inbox.append(arrival)
        self._got_arrival.wake()

    async def wait(self) -> None:
        """Wait until something is added to the inbox or `reply_timeout` runs out."""
        started = time.monotonic()
        alarm = background.loop().call_later(self.reply_timeout, self._got_arrival.wake)
        try:
            await self._got_arrival.wait()
        finally:
            alarm.cancel()
            self.reply_timeout -= time.monotonic() - started

    def note_progress(self, size: int) -> None:
        """Extend a transfer's timeout in proportion to the bytes moved.

        A large transfer can take as long as it needs, but one slower than 16 KiB/s times out.
        """
        if self._is_transfer:
            earned = (size - _SMALLEST_PROGRESS) / _SLOWEST_TRANSFER
            self.reply_timeout = min(self.reply_timeout + earned, max(self.reply_timeout, self._longest_reply_timeout))

    def _count_output(self, chunk: bytes) -> None:
        size = len(chunk)
        if not 0 < size <= self.window // frames.CHUNKS_IN_WINDOW:
            raise ProtocolError(f"a chunk of {size} bytes, over the limit" if size else "an empty chunk")
        self.guest_credit -= frames.cost(chunk)
        if self.guest_credit < 0:
            raise ProtocolError("more data than flow control allows")
        self.note_progress(size)
        # `reply_timeout` runs down only while the host waits, and the host never waits for a guest that sends faster
        # than the caller reads. So also limit the output that may arrive after the wall-clock deadline.
        if not self._is_transfer and time.monotonic() > self._deadline:
            self._late_output += size
            if self._late_output > _MAX_LATE_OUTPUT:
                raise ProtocolError("output long after the timeout")


class ForwardedCall(_Call):
    """A call that a server makes for its client. Frames pass through unchanged, and the client keeps the time."""

    takes_messages = True

    def __init__(self, channel: "Channel", window: int, on_frame: Callable[[int, bytes], object]) -> None:
        super().__init__(_NO_LIMIT, is_transfer=True, window=window)
        self._channel, self._on_frame = channel, on_frame
        self._input_has_ended = False

    def accept(self, kind: int, body: bytes) -> None:
        super().accept(kind, body)
        self._on_frame(kind, body)

    def put(self, arrival: Arrival) -> None:
        """Keep nothing, because `accept` passes each frame on."""

    def send(self, kind: int, body: bytes = b"") -> None:
        """Send one of the client's frames to the guest. Raises `ProtocolError` if the protocol does not allow it."""
        if kind == frames.CANCEL:
            if self.is_cancelled:
                return
            self.is_cancelled = True
        elif kind == frames.CREDIT:
            if not self.window // 2 <= (credit := int.from_bytes(body, "big")) <= self.window - self.guest_credit:
                raise ProtocolError("an invalid amount of flow-control credit")
            self.guest_credit += credit
        elif kind not in (frames.DATA, frames.END):
            raise ProtocolError("a frame that only the guest may send")
        elif self._input_has_ended:
            raise ProtocolError("input after its end")
        elif kind == frames.END:
            self._input_has_ended = True
        elif not body or frames.cost(body) > self.credit:
            raise ProtocolError("more data than flow control allows" if body else "an empty chunk")
        else:
            self.credit -= frames.cost(body)
        self._channel._post(kind, self, body)


class Channel:
    """Makes concurrent calls to one guest. Use it only on the background loop.

    When the channel closes, `on_break` is called with the reason. It must destroy the sandbox or disconnect from it,
    and return the error message for the calls that fail.
    """

    error_type: type[SandyardError] = SandboxLostError  # what calls raise once the channel is closed
    # Called when the guest does not answer a ping. If it raises, only the overdue call fails. If it returns, the
    # channel is closed.
    on_silence: Callable[[], Awaitable[None]] | None = None
    # Called before that, with the time of the ping. It returns whether the stream was down, so that another is due.
    was_cut_since: Callable[[float], Awaitable[bool]] | None = None
    is_behind_server = False

    def __init__(self, stream: Stream, on_break: Callable[[str | None], Awaitable[str]]) -> None:
        self._stream, self._on_break = stream, on_break
        self._calls: dict[int, _Call] = {}
        self._last_number = 0
        self._outbox: list[bytes | memoryview] = []
        self._has_pending, self._pending_taken = _Waker(), asyncio.Event()
        self._ending: asyncio.Task[str] | None = None
        self._ping: asyncio.Task[None] | None = None
        self._pid = os.getpid()
        self._io_tasks = [background.start_task(self._read()), background.start_task(self._write())]

    @property
    def is_open(self) -> bool:
        return self._ending is None

    async def call(
        self,
        operation: str,
        arguments: Mapping[str, Any],
        reply: TypeAdapter[T],
        *,
        reply_timeout: float,
        is_transfer: bool = False,
        send: AsyncIterator[bytes] | None = None,
        on_data: OnData | None = None,
        max_reply: int | None = None,
        window: int = frames.WINDOW,
        takes_messages: bool = False,
    ) -> T:
        """Send one request, and return the reply after validating it with `reply`.

        `send` supplies the call's input, and `on_data` receives its output. `reply_timeout` counts only the time spent
        waiting for the guest; with `is_transfer`, moving data extends it. Cancelling the call stops the work in the
        guest. An error that the guest reports is raised as `OSError`.
        """
        if self._pid != os.getpid():
            raise SandyardError(
                "This sandbox belongs to the process that started it. Start a new sandbox in the forked process"
            )
        if self._ending:
            await self._close_and_raise()
        call = _Call(reply_timeout, is_transfer, window)
        call.max_reply, call.takes_messages = max_reply or call.max_reply, takes_messages
        self._open(call, operation, arguments)
        # Create this task before waking the writer, so that available input is sent in one write with the request.
        feeder = asyncio.create_task(self._feed(call, send)) if send else None
        self._has_pending.wake()
        try:
            kind, body = await self._receive(call, on_data)
        finally:
            if feeder:
                feeder.cancel()
            if call.number in self._calls:
                await asyncio.wait([background.start_task(self._cancel(call))], timeout=_CANCEL_WAIT_SECONDS)
        try:
            frames.require_few_values(body)
            if kind == frames.REPLY:
                return reply.validate_json(body, strict=True)
            failure = _FAILURE.validate_json(body, strict=True)
        except (ProtocolError, ValidationError):
            await self._close_and_raise("its guest sent a malformed reply")
        if self.is_behind_server and failure["errno"] == REFUSED:
            raise ConfigError(printable(failure["message"]))
        if operation in protocol.ADDED_IN and await self.guest_version() < protocol.ADDED_IN[operation]:
            raise SandyardError(
                f"This sandbox was started by an older version of Sandyard, which lacks the operation {operation!r}. "
                "Start a new sandbox, from a snapshot of this one if you need its files"
            )
        raise OSError(failure["errno"], failure["message"])

    def forward(
        self, operation: str, arguments: Mapping[str, Any], window: int, on_frame: Callable[[int, bytes], object]
    ) -> ForwardedCall:
        """Send a client's request, and pass each valid frame that the guest sends for it to `on_frame`."""
        if self._ending:
            raise SandboxLostError("The sandbox is gone")
        self._open(call := ForwardedCall(self, window, on_frame), operation, arguments)
        self._has_pending.wake()
        return call

    async def guest_version(self) -> int:
        """Return the guest's protocol version. A guest of version 1 lacks this operation, so an error means 1."""
        try:
            return await self.call("version", {}, _VERSION, reply_timeout=1)
        except OSError:
            return 1

    async def drain(self) -> None:
        """Wait until the writer task has taken all the frames that are now in the outbox."""
        if self._outbox and not self._ending:
            self._pending_taken.clear()
            await self._pending_taken.wait()

    def end(self, reason: str | None) -> asyncio.Task[str]:
        """Close the channel, so that all current and future calls fail. Return a task that gives their error message.

        Only the first call has an effect. A `reason` of `None` means that the stream reached its end.
        """
        if not self._ending:
            self._ending = background.start_task(self._shut_down(reason))
            for call in self._calls.values():
                call.put(None)
            self._calls.clear()
        return self._ending

    async def _shut_down(self, reason: str | None) -> str:
        for task in self._io_tasks:
            task.cancel()
        await asyncio.wait(self._io_tasks)
        self._outbox.clear()
        self._pending_taken.set()
        return await self._on_break(reason)

    async def _close_and_raise(self, reason: str | None = None) -> NoReturn:
        message = await asyncio.shield(self.end(reason))
        raise self.error_type(message) from None

    def _open(self, call: _Call, operation: str, arguments: Mapping[str, Any]) -> None:
        """Give the call a number, and queue its request. The caller must then wake the writer task."""
        request = to_json({"op": operation, "window": call.window, **arguments})
        if len(request) > frames.MAX_REQUEST:
            raise ConfigError(
                f"The request is over the limit of {frames.MAX_REQUEST >> 20} MiB. "
                "Write large data to a file in the sandbox instead"
            )
        if len(self._calls) >= MAX_CALLS and operation != "ping":
            raise SandyardError(
                f"The sandbox has {MAX_CALLS} calls in progress, which is the limit. Wait for some to finish"
            )
        call.number = self._last_number = self._last_number % 0xFFFFFFFF + 1
        self._calls[call.number] = call
        self._outbox.append(frames.encode(frames.REQUEST, call.number, request))

    async def _receive(self, call: _Call, on_data: OnData | None) -> tuple[int, bytes]:
        receipts = frames.Receipts(call.window)
        while True:
            kind, body = await self._next(call)
            if kind in _ENDINGS:
                return kind, body
            if not on_data:
                await self._close_and_raise("its guest sent data that was not asked for")
            await on_data(kind, body)
            if credit := receipts.add(body):
                call.guest_credit += credit
                self._post(frames.CREDIT, call, credit.to_bytes(4, "big"))

    async def _next(self, call: _Call) -> tuple[int, bytes]:
        while True:
            if call.reply_timeout <= 0:
                await self._grant_grace_period(call)
            if call.inbox:
                break
            await call.wait()
        item = call.inbox.popleft()
        if item is None:
            await self._close_and_raise()
        if isinstance(item, Exception):
            raise item
        return item

    async def _grant_grace_period(self, call: _Call) -> None:
        """Give an overdue call `GRACE_SECONDS` more if the guest answers a ping. Each call gets this only once."""
        # A paused guest confirms a cancellation only when it resumes, so wait for that without a time limit.
        seconds = None if call.is_cancelled and self.on_silence else PING_SECONDS
        for _ in range(1 + _MOST_CUTS):
            asked = time.monotonic()
            answers = call.number in self._calls and await self._answers_ping(seconds)
            if (
                answers
                or call.number not in self._calls
                or not (self.was_cut_since and await self.was_cut_since(asked))
            ):
                break
        if call.number in self._calls:  # If not, its reply or failure is already in its inbox.
            if not answers and self.on_silence:
                await self.on_silence()
            if not answers or call.in_grace_period:
                await self._close_and_raise("it stopped answering")
        call.in_grace_period, call.reply_timeout = True, GRACE_SECONDS

    async def _answers_ping(self, seconds: float | None) -> bool:
        """Return whether the guest answers a ping within `seconds`.

        Overdue calls share one ping, so that pings do not pile up while the guest is paused.
        """

        async def ping() -> None:
            with suppress(SandyardError, OSError):  # If the channel closes, each call is told directly.
                await self.call("ping", {}, NOTHING, reply_timeout=_NO_LIMIT)

        if not self._ping or self._ping.done():
            self._ping = background.start_task(ping())
        answered, _ = await asyncio.wait([self._ping], timeout=seconds)
        return bool(answered)

    async def _cancel(self, call: _Call) -> None:
        """Cancel a call in the guest, and wait for confirmation.

        A guest that does not confirm is treated as unresponsive, since cancelled work must not keep running.
        """
        self._post(frames.CANCEL, call)
        call.reply_timeout, call.in_grace_period, call.is_cancelled = 1.0, False, True
        while call.number in self._calls:
            with suppress(Exception):
                await self._next(call)

    async def _feed(self, call: _Call, source: AsyncIterator[bytes]) -> None:
        """Send the call's input in chunks, as fast as the guest grants credit."""
        try:
            async for data in source:
                frozen = data if isinstance(data, bytes) else bytes(memoryview(data))  # The caller may reuse a buffer.
                for chunk in frames.chunks(memoryview(frozen), call.window):
                    while call.credit < frames.cost(chunk):
                        await call.got_credit.wait()
                    call.credit -= frames.cost(chunk)
                    call.note_progress(len(chunk))
                    self._post(frames.DATA, call, chunk)
                    if len(self._outbox) > 4:  # A guest could grant credit but never read, and so fill the outbox.
                        await self.drain()
            self._post(frames.END, call)
        except Exception as error:
            call.put(error)

    def _post(self, kind: int, call: _Call, body: bytes | memoryview = b"") -> None:
        if call.number in self._calls:
            self._outbox += frames.prefix(kind, call.number, body), body
            self._has_pending.wake()

    async def _write(self) -> None:
        with suppress(OSError):  # `_read` reports the broken stream, after delivering the guest's last frames.
            while True:
                if not self._outbox:
                    await self._has_pending.wait()
                pending, self._outbox = b"".join(self._outbox), []
                self._pending_taken.set()
                await self._stream.send(pending)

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
        call.accept(kind, body)
        if kind in _ENDINGS:
            del self._calls[number]


async def once(data: bytes) -> AsyncIterator[bytes]:
    """Yield `data` as a single chunk, for use as the `send` argument of a call."""
    yield data
