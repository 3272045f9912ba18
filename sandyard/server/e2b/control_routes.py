"""The routes of E2B's control plane that create, list, change and end sandboxes."""

import math
from contextlib import nullcontext
from typing import Annotated, Literal
from urllib.parse import parse_qsl, unquote

from fastapi import APIRouter, Header, Query, Response
from pydantic import AwareDatetime

from sandyard.sandboxes.errors import SandboxLostError
from sandyard.server import policy
from sandyard.server.context import Context
from sandyard.server.dependencies import AnyKey, ServerContext
from sandyard.server.e2b import control_messages as messages
from sandyard.server.e2b.control_messages import Described
from sandyard.server.e2b.dependencies import OwnSandbox, Table
from sandyard.server.e2b.messages import PageSize, PageToken, as_datetime, page
from sandyard.server.e2b.sandbox import DEFAULT_SECONDS
from sandyard.server.errors import Refusal, unsupported

router = APIRouter(tags=["E2B: sandboxes"])


def lifetime(context: Context, asked: int | None) -> float:
    default = min(DEFAULT_SECONDS, context.settings.max_ttl)
    return default if asked is None else policy.checked_ttl(context.config, asked)


@router.post("/sandboxes", status_code=201)
@router.post("/v2/sandboxes", status_code=201)
async def create_sandbox(
    wanted: messages.NewSandbox,
    key: AnyKey,
    table: Table,
    idempotency_key: Annotated[str | None, Header(max_length=255)] = None,
) -> Described:
    """Start a sandbox. Repeating a request with the same `Idempotency-Key` gives the same sandbox."""
    context = table.context
    for sandbox in table.of(key.name) if idempotency_key else ():
        if sandbox.record.idempotency_key == idempotency_key:
            await sandbox.wait_for_start()
            return Described.of(context, sandbox.record)
    for feature, value in {"volumes": wanted.volume_mounts, "an MCP gateway": wanted.mcp, "iam": wanted.iam}.items():
        if value:
            raise unsupported(feature)
    template = table.templates.resolve(key.name, wanted.template_id)
    given = template.environment
    changes = {"env": given.env | (wanted.env_vars or {}), "limits": given.limits | wanted.limits()}
    fields = {
        "owner": key.name,
        "template": template.template_id,
        "alias": template.name,
        "environment": given.model_copy(update=changes),
        "auto_pause": wanted.auto_pause,
        "auto_resume": bool(wanted.auto_resume and wanted.auto_resume.enabled),
        "paused_retention": wanted.paused_retention_seconds,
        "metadata": wanted.metadata or {},
        "allow_internet_access": wanted.allow_internet_access,
        "network": wanted.network and wanted.network.model_dump(exclude_none=True),
        "idempotency_key": idempotency_key,
    }
    with table.templates.using(given):
        return Described.of(context, (await table.create(lifetime(context, wanted.timeout), fields)).record)


@router.get("/v2/sandboxes", response_model=list[messages.Listed])
async def list_sandboxes(
    key: AnyKey,
    table: Table,
    reply: Response,
    metadata: str = "",
    state: Annotated[list[str] | None, Query()] = None,
    template: str | None = None,
    order: Literal["asc", "desc"] = "desc",
    started_after: Annotated[AwareDatetime | None, Query(alias="startedAfter")] = None,
    limit: PageSize = 100,
    token: PageToken = None,
) -> list[Described]:
    """List the key's sandboxes, running and paused."""
    wanted = {unquote(name): unquote(value) for name, value in parse_qsl(metadata, keep_blank_values=True)}
    states = ",".join(state or ["running", "paused"]).split(",")
    records = (
        record
        for record in (sandbox.record for sandbox in table.of(key.name))
        if wanted.items() <= record.metadata.items()
        and ("paused" if record.is_paused else "running") in states
        and template in (None, record.template, record.alias)
        and (not started_after or as_datetime(record.created) >= started_after)
    )
    return [
        Described.of(table.context, each) for each in page(records, limit, token, reply, newest_first=order == "desc")
    ]


@router.get("/sandboxes/{id}")
async def describe_sandbox(sandbox: OwnSandbox, context: ServerContext) -> Described:
    """Describe a sandbox, with its tokens."""
    return Described.of(context, sandbox.record)


@router.delete("/sandboxes/{id}", status_code=204)
async def kill_sandbox(sandbox: OwnSandbox) -> None:
    """Destroy a sandbox, whether it is running or paused."""
    await sandbox.kill()


@router.post("/sandboxes/{id}/connect", responses={201: {"model": Described}})
@router.post("/v2/sandboxes/{id}/connect", responses={201: {"model": Described}})
async def connect(wanted: messages.Connect, sandbox: OwnSandbox, context: ServerContext, reply: Response) -> Described:
    """Make a sandbox run for at least `timeout` seconds. If it is paused, resume it and answer 201."""
    if await sandbox.connect(lifetime(context, wanted.timeout), wanted.limits()):
        reply.status_code = 201
    return Described.of(context, sandbox.record)


@router.post("/sandboxes/{id}/timeout", status_code=204)
async def set_timeout(wanted: messages.Timeout, sandbox: OwnSandbox, context: ServerContext) -> None:
    """Make a sandbox end, or pause, `timeout` seconds from now."""
    await sandbox.set_timeout(lifetime(context, wanted.timeout))


@router.post("/sandboxes/{id}/pause", status_code=204)
async def pause(sandbox: OwnSandbox, table: Table) -> None:
    """Save a sandbox's files, and stop it. Its processes and its memory are not kept."""
    record = sandbox.record
    with nullcontext() if record.auto_pause or record.is_paused else table.storing(record.owner):
        await sandbox.pause()


@router.put("/sandboxes/{id}/paused-retention", status_code=204)
async def set_paused_retention(wanted: messages.PausedRetention, sandbox: OwnSandbox) -> None:
    """Say for how long a sandbox is kept once it is paused. Without a value, it is kept until it is killed."""
    await sandbox.set_paused_retention(wanted.paused_retention_seconds)


@router.get("/sandboxes/{id}/metrics")
async def metrics(
    sandbox: OwnSandbox, context: ServerContext, start: int = 0, end: int | None = None
) -> list[messages.Metric]:
    """Give a sandbox's recent use of CPU and memory. Every sample has the disk's present use."""
    if not (slot := sandbox.slot) or not slot.box:
        return []
    limits = messages.limits_of(context, sandbox.record)
    try:
        disk = (await slot.box.ausage()).disk
    except SandboxLostError as error:
        raise Refusal(404, str(error)) from None
    if not slot.samples:
        await context.activity.sample(slot)
    return [
        messages.Metric(
            timestamp=as_datetime(int(sample.time)),
            timestamp_unix=int(sample.time),
            cpu_count=math.ceil(limits.cpus),
            cpu_used_pct=round(min(100 * sample.cpus / limits.cpus, 100), 2),
            mem_used=sample.memory,
            mem_total=int(limits.memory),
            disk_used=disk,
            disk_total=limits.disk,
        )
        for sample in slot.samples
        if start <= int(sample.time) <= (math.inf if end is None else end)
    ]
