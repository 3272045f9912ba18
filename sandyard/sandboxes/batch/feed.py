"""Takes items from a blocking iterable without holding up an event loop."""

import asyncio
import contextvars
import queue
import threading
from collections.abc import AsyncGenerator, Iterable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


async def on_demand(items: Iterable[T]) -> AsyncGenerator[T, None]:
    """Yield the items, none of which may be `None`. Each is taken only when it is asked for, all in one thread.

    That is a daemon thread, not an executor's: a producer that stays silent must not keep Python from exiting.
    """
    requests: queue.SimpleQueue[Future[T | None] | None] = queue.SimpleQueue()
    iterator = iter(items)

    def serve() -> None:
        while (request := requests.get()) and request.set_running_or_notify_cancel():
            try:
                request.set_result(next(iterator, None))
            except Exception as error:
                request.set_exception(error)
            except BaseException as error:  # which would end the event loop that it was raised in
                request.set_exception(RuntimeError(f"The iterable of tasks raised {error!r}"))

    threading.Thread(target=contextvars.copy_context().run, args=[serve], name="sandyard-tasks", daemon=True).start()
    try:
        while True:
            request: Future[T | None] = Future()
            requests.put(request)
            if (item := await asyncio.wrap_future(request)) is None:
                return
            yield item
    finally:
        requests.put(None)
