"""Provides the agent as a graph factory for LangGraph's server."""

import asyncio
import atexit
import functools
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import ExitStack, aclosing
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.config import get_store
from langgraph.store.base import BaseStore, Op, Result

from sandyard.agent.async_tasks import clean_up_if_cancelled
from sandyard.agent.factory import OpenAgent, open_agent
from sandyard.agent.graph import Graph
from sandyard.agent.interrupts import InterruptibleGraph

_building = threading.Lock()


async def make_graph() -> Graph:
    """Return the agent that the settings in the current folder describe. Name this function in `langgraph.json`.

    The server calls this function for every request. The graph is built only once, in a thread so that the server's
    event loop is not blocked. Its MCP sessions and backend stay open until the process exits. The server supplies its
    own checkpointer and store.
    """
    return await asyncio.to_thread(_shared_graph)


def _shared_graph() -> Graph:
    with _building:
        return _build().graph


@functools.cache
def _build() -> OpenAgent:
    lifetime = ExitStack()
    agent = lifetime.enter_context(open_agent(None, None, {"checkpointer": False, "store": _ServerStore()}))
    atexit.register(lifetime.close)
    agent.graph.__class__ = _ServedGraph
    return agent


class _ServedGraph(InterruptibleGraph):
    """A graph that cleans up after an async sub-agent's task when the server cancels it."""

    async def astream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> AsyncIterator[Any]:
        parts = super().astream(input, config, **options)
        assert isinstance(parts, AsyncGenerator)
        try:
            async with aclosing(parts):
                async for part in parts:
                    yield part
        except (asyncio.CancelledError, GeneratorExit):
            clean_up_if_cancelled(config or {}, _build().config)
            raise


class _ServerStore(BaseStore):
    """A store that forwards each operation to the store that LangGraph's server gave to the current run."""

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        return get_store().batch(ops)

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await get_store().abatch(ops)
