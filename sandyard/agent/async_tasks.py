"""Destroys the sandbox of an async sub-agent's task when the task is cancelled. This runs in LangGraph's server."""

import asyncio
import warnings
from collections.abc import Mapping
from typing import Any

from langgraph_sdk import get_client

from sandyard.agent.scope import destroy_forks
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import SandyardWarning
from sandyard.sandboxes.lifecycle import named
from sandyard.sandboxes.lifecycle.conversation_sandbox import ConversationSandbox
from sandyard.sandboxes.settings.config import Config

_cleanups: set[asyncio.Task[None]] = set()  # The event loop keeps only weak references to its tasks.


def clean_up_if_cancelled(run_config: Mapping[str, Any], config: Config) -> None:
    """Start the clean-up for a run that is being stopped. Do nothing unless the run is an async sub-agent's.

    The clean-up is a separate asyncio task, because it waits for the server to record how the run ended.
    """
    metadata = run_config.get("metadata") or {}
    # deepagents gives `subagent_name` to each task's thread, and the server copies it to the thread's runs.
    if "subagent_name" in metadata and "run_id" in metadata:
        thread = str(run_config["configurable"]["thread_id"])
        cleanup = asyncio.create_task(_clean_up(thread, str(metadata["run_id"]), config))
        _cleanups.add(cleanup)
        cleanup.add_done_callback(_cleanups.discard)


async def _clean_up(thread: str, run: str, config: Config) -> None:
    try:
        if await _was_cancelled(thread, run):
            await background.arun(_destroy(thread, config))
    except Exception as error:
        message = f"The sandbox of task {thread} could not be removed, and will run until its ttl ends. {error}"
        warnings.warn(message, SandyardWarning, stacklevel=1)


async def _was_cancelled(thread: str, run: str) -> bool:
    """Wait for a run to end, and return whether it was cancelled and no other run has followed it.

    `update_async_task` also cancels the run, but first creates another, which needs the sandbox's files.
    """
    async with get_client(api_key=None) as client:  # Without a URL, the client calls the server in this process.
        await client.runs.join(thread, run)
        newest = await client.runs.list(thread, limit=1)
    return any(each["run_id"] == run and each["status"] == "interrupted" for each in newest)


async def _destroy(thread: str, config: Config) -> None:
    name = ConversationSandbox(thread, config).name
    await named.destroy(name, config=config)
    await destroy_forks(name, config)
