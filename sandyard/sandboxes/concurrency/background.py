"""Runs the one background event loop, which owns every stream and starts every process.

With a single loop, the blocking and async APIs share one implementation, and any thread or event loop can use any
sandbox. Child processes also get a parent thread that lives as long as the program, which bubblewrap's
`--die-with-parent` needs.

A method wrapped by `on_loop` or `blocking` passes its coroutine to `arun` or `run`. These start it on the background
loop as a `_Job`, and then wait on a queue. The queue delivers callbacks to run in the caller (see `in_caller`),
followed by `None` when the job is done.
"""

import asyncio
import contextvars
import functools
import importlib
import os
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar

from sandyard.sandboxes.concurrency import thread_pool
from sandyard.sandboxes.concurrency.event_loop import EventLoop

T = TypeVar("T")
P = ParamSpec("P")
Work = Coroutine[Any, Any, T]
Callback = Callable[[], None]
Undo = Callable[[T], Awaitable[object]] | None

_CLEANUP_SECONDS = 30
_SIGNAL_CHECK_SECONDS = 0.2

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
_loop_thread: int | None = None
_background: set[asyncio.Task[Any]] = set()
_called: set[Callable[[], object]] = set()
_once_locks: dict[Callable[[], object], asyncio.Lock] = {}
_caller: contextvars.ContextVar["_Caller"] = contextvars.ContextVar("caller")

# Python delivers signals only to the main thread. To pass Ctrl-C on to a worker thread, give the worker an event here
# and set it: the worker's blocking call then raises `KeyboardInterrupt`.
interruption: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("interruption", default=None)


def loop() -> asyncio.AbstractEventLoop:
    """Return the background loop, starting it on first use."""
    return _loop or _start_loop()


def run(work: Work[T], undo: Undo[T] = None) -> T:
    """Run `work` on the background loop, and block until it returns.

    If the caller is interrupted, cancel `work` and wait for its clean-up. If `work` had already succeeded by then, pass
    its result to `undo`, since the caller will never receive it.
    """
    if _is_on_loop():
        work.close()
        raise RuntimeError("A blocking method cannot be called on Sandyard's own event loop. Await its async version")
    inbox: queue.SimpleQueue[Callback | None] = queue.SimpleQueue()
    job = _Job(work, _Caller(inbox.put, is_async=False), undo)
    try:
        job.start()
        while callback := _wait_interruptibly(inbox):
            callback()
    except BaseException:
        cleaned = threading.Event()
        job.cancel(cleaned.set)
        cleaned.wait(_CLEANUP_SECONDS)
        raise
    return job.result()


async def arun(work: Work[T], undo: Undo[T] = None) -> T:
    """Run `work` on the background loop, and await it from any event loop. Cancellation is handled as in `run`."""
    if _is_on_loop():
        return await work
    inbox: asyncio.Queue[Callback | None] = asyncio.Queue()
    here = asyncio.get_running_loop()
    job = _Job(work, _Caller(functools.partial(_call_on, here, inbox.put_nowait), is_async=True), undo)
    try:
        job.start()
        while callback := await inbox.get():
            callback()
    except GeneratorExit:
        job.cancel(lambda: None)
        raise
    except BaseException:
        cleaned = here.create_future()
        job.cancel(functools.partial(_call_on, here, cleaned.set_result, None))
        await asyncio.wait([cleaned], timeout=_CLEANUP_SECONDS)
        raise
    return job.result()


def on_loop(method: Callable[P, Work[T]]) -> Callable[P, Work[T]]:
    """Wrap an async function so that it runs on the background loop, whichever loop awaits it."""

    @functools.wraps(method)
    async def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        return await arun(method(*args, **kwargs))

    return wrapper


def blocking(method: Callable[Concatenate[Any, P], Work[T]], undo: Undo[T] = None) -> Callable[Concatenate[Any, P], T]:
    """Return the blocking version of an async method. Its name is the method's name without the leading `a`."""

    @functools.wraps(method)
    def wrapper(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run(method(self, *args, **kwargs), undo)

    wrapper.__name__ = method.__name__[1:].rstrip("_")
    wrapper.__qualname__ = method.__qualname__.removesuffix(method.__name__) + wrapper.__name__
    return wrapper


def start_task(work: Work[T]) -> asyncio.Task[T]:
    """Start a task that keeps running after its caller returns. Call this only on the background loop."""
    task = loop().create_task(work, context=contextvars.Context())
    _background.add(task)
    task.add_done_callback(_background.discard)
    return task


async def in_caller(function: Callable[[], object]) -> Any:
    """Call a user's function in the thread or event loop that is waiting for the current job, and return its result.

    There the function can block, or call Sandyard again, without stalling the background loop. If it returns an
    awaitable, that is awaited.
    """
    outcome: asyncio.Future[Any] = loop().create_future()

    def callback() -> None:
        try:
            value = function()
        except Exception as error:
            _call_on(loop(), _settle, outcome, None, error)
        else:
            if isinstance(value, Awaitable):
                # Await it on the caller's loop. A blocking caller has no loop, so use the background loop.
                home = asyncio.get_running_loop() if caller.is_async else loop()
                _call_on(home, _await_into, value, outcome)
            else:
                _call_on(loop(), _settle, outcome, value, None)

    caller = _caller.get()
    caller.notify(callback)
    return await outcome


async def in_thread(function: Callable[[], T], on_cancel: Callable[[], object] = lambda: None) -> T:
    """Call a blocking function in another thread, and return its result.

    If the caller is cancelled, call `on_cancel` and still wait for the function to return, so that its work is not left
    half done.
    """
    outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()

    def call() -> None:
        try:
            _call_on(outcome.get_loop(), _settle, outcome, function(), None)
        except BaseException as error:
            _call_on(outcome.get_loop(), _settle, outcome, None, error)

    try:
        thread_pool.submit(functools.partial(contextvars.copy_context().run, call))
    except RuntimeError:
        return function()  # Threads cannot start during interpreter exit, which is when open sandboxes are closed.
    try:
        return await asyncio.shield(outcome)
    except asyncio.CancelledError:
        on_cancel()
        await asyncio.wait([outcome])
        outcome.exception()
        raise


async def once(function: Callable[[], object]) -> None:
    """Call `function` in a thread, unless an earlier call of it succeeded.

    Use this to fill the cache of a slow function, so that code on the loop can then call it without blocking.
    """
    if function not in _called:
        async with _once_locks.setdefault(function, asyncio.Lock()):
            if function not in _called:
                await in_thread(function)
                _called.add(function)


async def load(module: str) -> None:
    """Import a module in a thread, so that a later `import` of it does not block the loop."""
    await once(_importer(module))


@functools.cache
def _importer(module: str) -> Callable[[], object]:
    return functools.partial(importlib.import_module, module)


class _Caller(NamedTuple):
    """The thread or event loop that is waiting for a job."""

    notify: Callable[[Callback | None], object]  # receives each callback to run, then None when the result is ready
    is_async: bool


class _Job(Generic[T]):
    """A coroutine that runs on the background loop for one caller, with its result or exception."""

    _task: asyncio.Task[None] | None = None
    _value: T
    _error: BaseException | None = None

    def __init__(self, work: Work[T], caller: _Caller, undo: Undo[T]) -> None:
        self._work, self._caller, self._undo = work, caller, undo

    def start(self) -> None:
        loop().call_soon_threadsafe(self._begin)

    def cancel(self, then: Callable[[], object]) -> None:
        loop().call_soon_threadsafe(lambda: start_task(self._cancel_and_undo(then)))

    def result(self) -> T:
        try:
            if self._error is not None:
                raise self._error
            return self._value
        finally:
            # The traceback refers to this job. That cycle would delay garbage collection of a sandbox.
            self._error = None

    def _begin(self) -> None:
        self._task = loop().create_task(self._run())

    async def _run(self) -> None:
        """Await the work, then notify the caller. A done callback would do that one loop iteration later."""
        _caller.set(self._caller)
        try:
            self._value = await self._work
        except BaseException as error:
            self._error = error
        self._caller.notify(None)

    async def _cancel_and_undo(self, then: Callable[[], object]) -> None:
        try:
            if self._task:
                self._task.cancel()
                await asyncio.wait([self._task])
                if not self._task.cancelled() and self._error is None and self._undo:
                    await self._undo(self._value)
        finally:
            self._error = None
            then()


def _start_loop() -> asyncio.AbstractEventLoop:
    global _loop, _loop_thread
    with _lock:
        if _loop is None:
            new = EventLoop()
            thread = threading.Thread(target=new.run_forever, name="sandyard", daemon=True)
            thread.start()
            _loop_thread, _loop = thread.ident, new
        return _loop


def _wait_interruptibly(inbox: queue.SimpleQueue[T]) -> T:
    """Return the next item in the queue, waking regularly so that Ctrl-C is noticed.

    Only the main thread runs Python's signal handlers, and it is not woken when the kernel delivers the signal to
    another thread.
    """
    interrupted = interruption.get()
    while not (interrupted and interrupted.is_set()):
        try:
            return inbox.get(timeout=_SIGNAL_CHECK_SECONDS)
        except queue.Empty:
            continue
    raise KeyboardInterrupt


def _is_on_loop() -> bool:
    return threading.get_ident() == _loop_thread


def _call_on(target: asyncio.AbstractEventLoop, function: Callable[..., object], *args: object) -> None:
    with suppress(RuntimeError):  # The caller's loop has closed, so nobody is waiting.
        target.call_soon_threadsafe(function, *args)


def _settle(future: asyncio.Future[T], value: T, error: BaseException | None) -> None:
    if future.done():
        return
    if isinstance(error, StopIteration | SystemExit | KeyboardInterrupt):  # These would hang a task or stop the loop.
        future.set_exception(_wrapped(error))
    elif error:
        future.set_exception(error)
    else:
        future.set_result(value)


def _wrapped(error: BaseException) -> RuntimeError:
    wrapper = RuntimeError(f"A callback raised {error!r}")
    wrapper.__cause__ = error
    return wrapper


def _await_into(awaitable: Awaitable[T], outcome: asyncio.Future[T]) -> None:
    """Await `awaitable` on the current loop, and copy its result to `outcome`, a future of the background loop.

    Cancelling either one cancels the other.
    """

    def report(task: asyncio.Future[T]) -> None:
        if task.cancelled():
            _call_on(loop(), outcome.cancel)
        else:
            _call_on(loop(), _settle, outcome, None if task.exception() else task.result(), task.exception())

    async def contained() -> T:
        try:
            return await awaitable
        except (SystemExit, KeyboardInterrupt) as error:
            if _is_on_loop():
                raise _wrapped(error) from error
            raise

    task = asyncio.ensure_future(contained())
    task.add_done_callback(report)
    _call_on(loop(), outcome.add_done_callback, lambda _: _call_on(task.get_loop(), task.cancel))


def _forget_after_fork() -> None:
    global _loop, _loop_thread, _lock
    _loop, _loop_thread, _lock = None, None, threading.Lock()
    _once_locks.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
