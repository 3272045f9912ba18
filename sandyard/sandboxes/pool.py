"""Hands out fresh sandboxes in order of asking, within a cap, and keeps some warm."""

import asyncio
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from sandyard.sandboxes import portal
from sandyard.sandboxes.errors import SandyardError, SandyardWarning
from sandyard.sandboxes.launch import may_pass
from sandyard.sandboxes.session import Session

_REFILL_DELAY = 0.05  # A start takes CPU from the caller who has just been handed a sandbox, so it waits a little.
_REFILL_DELAY_AFTER_FAILURE = 30.0


class Pool:
    """Lives on the background loop. A sandbox counts against `cap` from before its start until it is destroyed."""

    def __init__(self, start: Callable[[], portal.Work[Session]], cap: float, warm: int) -> None:
        self._start, self._cap, self._warm = start, cap, warm
        self._waiting: deque[asyncio.Future[Session]] = deque()
        self._ready: deque[Session] = deque()
        self._starting: set[asyncio.Task[Session]] = set()
        self._alive: set[Session] = set()
        self._refill: asyncio.TimerHandle | None = None
        self._is_failing = self._is_closed = False

    async def take(self) -> Session:
        """Return a sandbox that answers and that nobody has used. Closing it, in any way, frees its place."""
        session = await self._wait_in_line(self._waiting.append)
        try:
            while not await session.is_healthy():
                session = await self._wait_in_line(self._waiting.appendleft)
        except BaseException:
            session.abandon()
            raise
        session.touch()
        return session

    def fill(self) -> None:
        self._refill = None
        self._start_up_to(len(self._waiting) + self._warm)

    async def check_health(self) -> None:
        """One that fails its ping is ended by that, and so replaced. A busy one is watched by its own calls."""
        idle = [session for session in self._alive if session.idle_seconds]
        await asyncio.gather(*(session.is_healthy() for session in idle), return_exceptions=True)

    async def close(self) -> None:
        if not self._is_closed:  # A second cancellation would cut a start's clean-up short.
            for task in self._starting:
                task.cancel()
        self._is_closed = True
        while self._waiting:
            self._fail_first(_closed())
        while self._starting:
            await asyncio.wait(self._starting)
        outcomes = await asyncio.gather(*(session.close() for session in self._alive), return_exceptions=True)
        if failure := next(filter(None, outcomes), None):
            raise failure

    async def _wait_in_line(self, join: Callable[[asyncio.Future[Session]], None]) -> Session:
        if self._is_closed:
            raise _closed()
        turn: asyncio.Future[Session] = portal.loop().create_future()
        join(turn)
        self._serve()
        try:
            return await asyncio.shield(turn)
        except asyncio.CancelledError:
            if not turn.done():
                self._waiting.remove(turn)
            elif not turn.exception():
                self._ready.appendleft(turn.result())
                self._serve()
            raise

    def _serve(self) -> None:
        while self._waiting and self._ready:
            self._waiting.popleft().set_result(self._ready.popleft())
        while len(self._ready) > self._warm:  # Whoever these were started for has given up, or was served otherwise.
            self._ready.pop().abandon()
        self._start_up_to(len(self._waiting))
        if not self._is_failing:
            self._refill_after(_REFILL_DELAY)

    def _refill_after(self, seconds: float) -> None:
        if self._warm and not self._refill:
            self._refill = portal.loop().call_later(seconds, self.fill)

    def _call_off_refill(self) -> None:
        if self._refill:
            self._refill.cancel()
            self._refill = None

    def _start_up_to(self, wanted: int) -> None:
        while not self._is_closed and len(self._ready) + len(self._starting) < wanted:
            if len(self._alive) + len(self._starting) >= self._cap:
                return
            task = portal.in_background(self._start())
            self._starting.add(task)
            task.add_done_callback(self._on_started)

    def _on_started(self, task: asyncio.Task[Session]) -> None:
        self._starting.remove(task)
        if task.cancelled():
            return
        error = task.exception()
        if error or self._is_failing:
            self._call_off_refill()
        self._is_failing = error is not None
        if error:
            self._on_failure(error)
        else:
            session = task.result()
            self._alive.add(session)
            self._ready.append(session)
            session.when_ended(lambda: self._on_end(session))
        self._serve()

    def _on_failure(self, error: BaseException) -> None:
        """Warming resumes when a caller's start succeeds or, if the error may pass, after a long pause."""
        if may_pass(error):
            self._refill_after(_REFILL_DELAY_AFTER_FAILURE)
        if self._waiting:
            self._fail_first(error)
        elif not self._is_closed:
            warnings.warn(f"A spare sandbox did not start: {error}", SandyardWarning, stacklevel=1)

    def _fail_first(self, error: BaseException) -> None:
        self._waiting.popleft().set_exception(error)

    def _on_end(self, session: Session) -> None:
        self._alive.discard(session)
        with suppress(ValueError):
            self._ready.remove(session)
        self._serve()


def _closed() -> SandyardError:
    return SandyardError("The manager is closed")
