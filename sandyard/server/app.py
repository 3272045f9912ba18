"""Assembles the server's ASGI application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import APIRouter, Depends, FastAPI, Request

from sandyard import __version__
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import SandyardError
from sandyard.sandboxes.lifecycle import inventory
from sandyard.server import errors, mcp_routes
from sandyard.server.access import Authentication
from sandyard.server.context import Context, log
from sandyard.server.dependencies import require_key
from sandyard.server.e2b import (
    control_routes,
    filesystem_routes,
    process_routes,
    snapshot_routes,
    transfer_routes,
    unsupported_routes,
)
from sandyard.server.e2b.builds import routes as build_routes
from sandyard.server.e2b.interpreter import routes as interpreter_routes
from sandyard.server.e2b.ports import PortProxy
from sandyard.server.e2b.table import SandboxTable
from sandyard.server.operator import routes as operator_routes
from sandyard.server.remote import routes as remote_routes
from sandyard.server.run_code import routes as run_code_routes

_SWEEP_SECONDS = 600

_general = APIRouter(tags=["server"])


@_general.get("/health")
async def health(request: Request) -> dict[str, str]:
    """Say that the server is running, or that a sandbox is if the request names one."""
    if request.state.target:
        await request.state.target.sandbox.running()
    return {"status": "ok"}


@_general.get("/openapi.json", dependencies=[Depends(require_key)])
async def openapi(request: Request) -> dict[str, object]:
    """Describe the routes."""
    return dict(request.app.openapi())


_ROUTERS = (
    _general,
    process_routes.router,
    filesystem_routes.router,
    transfer_routes.router,
    interpreter_routes.router,
    run_code_routes.router,
    control_routes.router,
    build_routes.router,
    snapshot_routes.router,
    remote_routes.router,
    mcp_routes.router,
    operator_routes.router,
    unsupported_routes.router,
)


def build_app(context: Context) -> FastAPI:
    table = SandboxTable(context)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        await table.recover()
        context.start_task(context.activity.keep_sampling())
        context.start_task(_keep_sweeping(context))
        try:
            yield
        finally:
            await context.close()
            await table.disconnect()

    app = FastAPI(
        title="Sandyard",
        version=__version__,
        openapi_url=None,
        redirect_slashes=False,
        lifespan=lifespan,
        responses={status: {"model": errors.ErrorReply} for status in ("4XX", "5XX")},
        exception_handlers=dict.fromkeys(errors.EXPECTED, errors.error_reply),
    )
    app.state.context, app.state.table = context, table
    app.add_middleware(PortProxy)  # The middleware that is added last runs first.
    app.add_middleware(Authentication, context=context, table=table)
    for router in _ROUTERS:
        app.include_router(router)
    return app


async def _keep_sweeping(context: Context) -> None:
    """Do what `sandyard gc` does, at intervals. A library's process does it only once, at its first start."""
    while True:
        await asyncio.sleep(_SWEEP_SECONDS)
        try:
            await background.arun(inventory.collect_garbage(context.config))
        except (SandyardError, OSError) as error:
            log.warning("Leftover sandboxes could not be removed: %s", error)
