"""The parameter types through which E2B's routes get their sandbox."""

from typing import Annotated

from fastapi import Depends, Path
from starlette.requests import HTTPConnection

from sandyard.server.dependencies import require_key
from sandyard.server.e2b.running import Running
from sandyard.server.e2b.sandbox import E2BSandbox
from sandyard.server.e2b.table import SandboxTable
from sandyard.server.e2b.targets import ENVD_PORT, INTERPRETER_PORT, Target
from sandyard.server.errors import Refusal


async def _table(request: HTTPConnection) -> SandboxTable:
    table: SandboxTable = request.app.state.table
    return table


async def _own_sandbox(request: HTTPConnection, id: Annotated[str, Path()]) -> E2BSandbox:
    return (await _table(request)).require((await require_key(request)).name, id)


async def _envd(request: HTTPConnection) -> Running:
    return await _running(request, ENVD_PORT)


async def _interpreter(request: HTTPConnection) -> Running:
    return await _running(request, INTERPRETER_PORT)


async def _running(request: HTTPConnection, port: int) -> Running:
    target: Target | None = request.state.target
    if not target or target.port != port:
        raise Refusal(401, f"This route needs a sandbox's access token, its id in E2b-Sandbox-Id, and the port {port}")
    return await target.sandbox.running()


Table = Annotated[SandboxTable, Depends(_table)]
OwnSandbox = Annotated[E2BSandbox, Depends(_own_sandbox)]
Envd = Annotated[Running, Depends(_envd)]
Interpreter = Annotated[Running, Depends(_interpreter)]
