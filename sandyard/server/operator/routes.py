"""The routes of the operator's page and of the metrics. All of them need an admin key."""

import asyncio
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse

from sandyard.server.dependencies import require_admin
from sandyard.server.e2b.dependencies import Table
from sandyard.server.errors import Refusal
from sandyard.server.operator import key_use, metrics
from sandyard.server.operator.overview import Overview
from sandyard.server.operator.rows import Listing, Order

router = APIRouter(tags=["operator"], dependencies=[Depends(require_admin)])

_ENDED = "was ended by the operator"
_FILES = {path.name: path for path in (Path(__file__).parent / "static").iterdir()}
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # With the last two directives, the browser refuses every call that would parse a string as HTML.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


async def _require_own_origin(request: Request) -> None:
    """Refuse a request that does not come from this server's page. A proxy may have added TLS without saying so."""
    host = request.headers.get("host")
    if request.headers.get("origin") not in (f"{request.scope['scheme']}://{host}", f"https://{host}"):
        raise Refusal(403, "This request needs an Origin header with the server's own address")


@router.get("/", response_class=HTMLResponse)
async def page() -> Response:
    """Serve the operator's page. A browser gives the admin key as the user name of basic authentication."""
    return await static_file("index.html")


@router.get("/operator/static/{name}", include_in_schema=False)
async def static_file(name: str) -> Response:
    if not (path := _FILES.get(name)):
        raise Refusal(404, "The operator's page has no such file")
    return Response(await asyncio.to_thread(path.read_bytes), headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])


@router.get("/operator/overview")
async def overview(
    table: Table,
    reply: Response,
    search: Annotated[str, Query(max_length=200)] = "",
    order: Order = "age",
    descending: bool = False,
    page: Annotated[int, Query(ge=0)] = 0,
) -> Overview:
    """Give what the operator's page shows. The form of the reply may change in any release."""
    reply.headers.update(_HEADERS)
    return Overview.of(table, await key_use.measure(table), Listing.of(table, search, order, descending, page))


@router.delete("/operator/sandboxes/{id}", status_code=204, dependencies=[Depends(_require_own_origin)])
async def end_sandbox(id: str, table: Table) -> None:
    """Destroy any key's sandbox, running or paused. `Origin` must be the server's own."""
    activity = table.context.activity
    if sandbox := table.sandboxes.get(id):
        await sandbox.kill(_ENDED)
        return
    if not (slot := activity.slots.get(id)):
        raise Refusal(404, "This sandbox has already ended")
    if slot.end:
        await slot.end()
    elif slot.box:
        await slot.box.adestroy()
        activity.record(slot.key, slot.id, _ENDED)
    else:
        raise Refusal(409, "This sandbox is still starting. Try again in a moment")


@router.get("/metrics", response_class=PlainTextResponse)
async def prometheus_metrics(table: Table) -> Response:
    """Give the server's metrics in Prometheus's text format."""
    text = await metrics.render(table.context, await key_use.measure(table))
    return Response(text, headers=_HEADERS, media_type=metrics.MEDIA_TYPE)
