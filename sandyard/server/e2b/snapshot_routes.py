"""The routes of E2B's control plane for snapshots and forks."""

import asyncio
import time
from typing import Annotated

from fastapi import APIRouter, Query, Response

from sandyard.server import errors
from sandyard.server.dependencies import AnyKey
from sandyard.server.e2b.control_messages import Described, Fork, ForkResult
from sandyard.server.e2b.control_routes import lifetime
from sandyard.server.e2b.dependencies import OwnSandbox, Table
from sandyard.server.e2b.messages import Message, PageSize, PageToken, page
from sandyard.server.e2b.records import TemplateRecord, new_id
from sandyard.server.e2b.saved_files import delete_files
from sandyard.server.e2b.templates import TemplateName, with_tag

router = APIRouter(tags=["E2B: snapshots"])


class NewSnapshot(Message):
    name: TemplateName | None = None


class SnapshotInfo(Message):
    snapshot_id: str
    names: list[str]


def _described(record: TemplateRecord) -> SnapshotInfo:
    return SnapshotInfo(snapshot_id=record.names[0] if record.names else with_tag(record.id), names=list(record.names))


@router.post("/sandboxes/{id}/snapshots", status_code=201)
async def take_snapshot(wanted: NewSnapshot, sandbox: OwnSandbox, table: Table) -> SnapshotInfo:
    """Save a sandbox's files as a template. The sandbox keeps running."""
    with table.storing(owner := sandbox.record.owner):
        record = TemplateRecord(
            id=new_id(),
            owner=owner,
            created=time.time(),
            names=(with_tag(wanted.name),) if wanted.name else (),
            environment=await sandbox.snapshot("snapshot"),
            sandbox=sandbox.record.id,
        )
        await table.templates.add(record)
    return _described(record)


@router.get("/snapshots")
async def list_snapshots(
    key: AnyKey,
    table: Table,
    reply: Response,
    sandbox: Annotated[str | None, Query(alias="sandboxID")] = None,
    name: str | None = None,
    limit: PageSize = 100,
    token: PageToken = None,
) -> list[SnapshotInfo]:
    """List the key's snapshots. A `name` without a tag matches every tag."""

    def has_name(record: TemplateRecord) -> bool:
        names = (with_tag(record.id), *record.names)
        return not name or any(name.lower() in (each, each.partition(":")[0]) for each in names)

    found = (each for each in table.templates.of(key.name) if each.sandbox and sandbox in (None, each.sandbox))
    return [_described(record) for record in page(filter(has_name, found), limit, token, reply)]


@router.post("/sandboxes/{id}/fork", status_code=201)
async def fork(wanted: Fork, sandbox: OwnSandbox, table: Table) -> list[ForkResult]:
    """Start `count` sandboxes with a copy of this one's files. Each one succeeds or fails by itself."""
    seconds = lifetime(table.context, wanted.timeout)
    fields = dict(sandbox.record) | {"idempotency_key": None, "is_paused": False}

    async def start() -> ForkResult:
        try:
            return ForkResult(sandbox=Described.of(table.context, (await table.create(seconds, fields)).record))
        except errors.EXPECTED as error:
            return ForkResult(error=errors.ErrorReply.model_validate(errors.error_body(error)))

    fields["environment"] = environment = await sandbox.snapshot("fork")
    try:
        return await asyncio.gather(*(start() for _ in range(wanted.count)))
    finally:
        await delete_files(environment)
