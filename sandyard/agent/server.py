"""The agent, as a graph factory for LangGraph's server."""

import asyncio
import atexit
import functools
import threading
from collections.abc import Iterable
from contextlib import ExitStack

from langgraph.config import get_store
from langgraph.store.base import BaseStore, Op, Result

from sandyard.agent.factory import create_sandbox_agent
from sandyard.agent.graph import Graph

_building = threading.Lock()


async def make_graph() -> Graph:
    """Return the agent that the working folder's settings describe, for `langgraph.json` to name.

    The server asks at every request. The graph is built once, off the server's loop, and keeps its MCP sessions and
    sandboxes until the process exits. The server adds its own checkpointer and store.
    """
    return await asyncio.to_thread(_shared_graph)


def _shared_graph() -> Graph:
    with _building:
        return _build()


@functools.cache
def _build() -> Graph:
    lifetime = ExitStack()
    graph = lifetime.enter_context(create_sandbox_agent(checkpointer=False, store=_ServersStore()))
    atexit.register(lifetime.close)
    return graph


class _ServersStore(BaseStore):
    """Whichever store the server gave the run that is calling."""

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        return get_store().batch(ops)

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await get_store().abatch(ops)
