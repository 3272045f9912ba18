"""Builds the MCP server, and runs it on standard input and output until the client disconnects."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from typing import Any, TextIO

import anyio
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server
from mcp.types import CallToolRequestParams, CallToolResult, ListToolsResult, PaginatedRequestParams

from sandyard import __version__
from sandyard.mcp_server.handlers import ToolHandlers
from sandyard.mcp_server.tools import Call, describe_tools, failure, parse_call
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import ConfigError
from sandyard.sandboxes.settings.config import Config
from sandyard.toolkit.prompts import describe_sandbox
from sandyard.toolkit.restarting_scope import RestartingScope

CarryOut = Callable[[ServerRequestContext[Any], Call], Awaitable[CallToolResult]]

_ENDING = "this connection ends"


async def serve(config: Config, stdout: TextIO) -> None:
    """Serve one client until it closes standard input. On a signal, close the sandbox and then exit."""
    scope = RestartingScope(config)
    handlers = ToolHandlers(scope)
    server = build_server(config, lambda _context, call: handlers.carry_out(call))
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, _exit_on_signal, scope, number)
    with open(stdout.fileno(), "w", encoding="utf-8", closefd=False) as output:
        try:
            async with stdio_server(stdout=anyio.wrap_file(output)) as (incoming, outgoing):
                try:
                    await server.run(incoming, outgoing, server.create_initialization_options())
                finally:
                    background.run(scope.aclose())  # Block, because an await here could be cancelled.
        except* (ConnectionError, anyio.BrokenResourceError):
            raise BrokenPipeError from None


def _exit_on_signal(scope: RestartingScope, number: int) -> None:
    """Close the sandbox, then let the signal kill the process.

    An ordinary exit would wait for the client, because the SDK reads and writes in threads that cannot be cancelled.
    """
    try:
        background.run(scope.aclose())
    finally:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def build_server(config: Config, carry_out: CarryOut, ending: str = _ENDING) -> Server[Any]:
    """Build a server that can run on any of the SDK's transports. `ending` tells the model when its sandbox ends."""

    async def list_tools(_context: ServerRequestContext[Any], _page: PaginatedRequestParams | None) -> ListToolsResult:
        return ListToolsResult(tools=describe_tools(config))

    async def call_tool(context: ServerRequestContext[Any], call: CallToolRequestParams) -> CallToolResult:
        try:
            return await carry_out(context, parse_call(call.name, call.arguments or {}))
        except ConfigError as error:
            return failure(str(error))

    return Server(
        "sandyard",
        version=__version__,
        instructions=_instructions(config, ending),
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


def _instructions(config: Config, ending: str = _ENDING) -> str:
    expiry = f", or the sandbox is {config.ttl:g} s old" if config.ttl else ""
    lifetime = f"Files and installed packages last until you call reset, or {ending}{expiry}."
    if copies := config._copied_mounts():
        # Most clients hide a server's stderr, so the user may learn this only from the model.
        lifetime += f" Your edits in {', '.join(copies)} are then lost. Tell the user so, and give them a patch."
    return describe_sandbox(config, lifetime, is_timeout_capped=True)
