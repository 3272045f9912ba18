"""Stops the work of a request as soon as its client has gone."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

T = TypeVar("T")


async def disconnection(request: Request) -> None:
    """Return when the client disconnects. The request's body must have been read already."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def unless(is_gone: Coroutine[Any, Any, object], work: Coroutine[Any, Any, T]) -> T:
    """Await `work`. If `is_gone` returns first, cancel it, wait for its clean-up, and raise `ClientDisconnect`."""
    working, watching = asyncio.create_task(work), asyncio.create_task(is_gone)
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        if working.cancel():
            await asyncio.wait([working])
    if working.cancelled():
        raise ClientDisconnect
    return working.result()
