"""Brings the sandbox's changes out to the host. Nothing there changes until all their content has arrived."""

import errno
import io
import os
import tempfile
from dataclasses import dataclass, field
from functools import partial
from typing import IO

from sandyard.sandboxes import portal
from sandyard.sandboxes.channel import NOTHING
from sandyard.sandboxes.guest import tar
from sandyard.sandboxes.guest.frames import MAX_CHUNK
from sandyard.sandboxes.guest.place import failure
from sandyard.sandboxes.guest.sync_entries import MAX_PATHS, TOO_LARGE, UNREADABLE, is_folder, size_of
from sandyard.sandboxes.guest.sync_folder import DONE, NOT_EMPTY, OUTDATED
from sandyard.sandboxes.settings.units import format_size
from sandyard.sandboxes.sync.ledger import Baseline
from sandyard.sandboxes.sync.merge import Change, Entries, Merge, differences, lineage
from sandyard.sandboxes.sync.reports import MAX_LISTING, REPORTS, Report, read_entries
from sandyard.sandboxes.sync.side import Side
from sandyard.sandboxes.sync.steps import Check, Parties, off_loop, updated, wanted

_CONFLICT = "Changed both on the host and in the sandbox. The host's version keeps the name; the sandbox's is saved"
_NOT_DELETED = "Not deleted on the host until all other files have come out"
NOT_COPIED = "Not copied from the sandbox to the host"


@dataclass
class _Plan:
    side: Side
    theirs: dict[str, str]
    """What the baseline takes on, but for the paths whose changes fail."""
    changes: list[Change] = field(default_factory=list)
    conflicts: dict[str, str] = field(default_factory=dict)
    left_out: set[str] = field(default_factory=set)


async def pull(parties: Parties) -> list[str]:
    """Return the paths that changed while they were being copied, and so were not."""
    baselines = parties.ledger.baselines
    sides = [side for side in parties.sides if baselines[side.point].entries is not None or baselines[side.point].sent]
    if not sides:
        return []
    listing = io.BytesIO()
    mounts = [
        side.described(checksums=baselines[side.point].checksums, new=not baselines[side.point].entries)
        for side in sides
    ]
    reports = await parties.remote.file_call(
        "sync_list",
        {"mounts": mounts, "cache": parties.cache},
        REPORTS,
        on_data=partial(_gather, listing, MAX_LISTING * len(sides)),
    )
    if len(reports) != len(sides):
        raise failure(errno.EINVAL, "The sandbox reported on other mounts than it has")
    if emptied := {
        side.point: Baseline(source=side.source, entries={})
        for side, report in zip(sides, reports, strict=True)
        if report["is_missing"] and baselines[side.point].entries
    }:  # Another folder may stand there now. All that it holds is new, and what it lacks was not deleted.
        await portal.in_thread(lambda: parties.ledger.update(emptied))
        return await pull(parties)
    listing.seek(0)
    plans = await off_loop(lambda check: _plan(parties, dict(zip(sides, reports, strict=True)), listing, check))
    if not plans:
        return []
    with tempfile.TemporaryFile() as spool:
        await _fetch(parties, plans, spool)
        return await off_loop(lambda check: _apply(parties, plans, spool, check))


async def _gather(file: IO[bytes], most: int, stream: int, data: bytes) -> None:
    if file.tell() + len(data) > most:
        raise failure(errno.EFBIG, f"The sandbox sent more than the limit of {most} bytes")
    file.write(data)


def _plan(parties: Parties, reports: dict[Side, Report], listing: IO[bytes], check: Check) -> list[_Plan]:
    plans = []
    for side, report in reports.items():
        baseline = parties.ledger.baselines[side.point]
        if report["is_missing"]:  # It is filled again, and nothing is deleted.
            parties.ledger.update({side.point: Baseline(source=side.source)})
        elif report["error"]:
            is_crowded = report["error"] == errno.E2BIG
            why = f"over the limit of {MAX_PATHS} files and folders" if is_crowded else os.strerror(report["error"])
            parties.notices.add(f"{NOT_COPIED} ({why})", side.point)
        elif report["groups"] or baseline.sent:
            now = read_entries(report, listing, baseline.entries or {}, side.exclusions)
            plans.append(_plan_mount(parties, side, baseline, now, check))
    return plans


def _plan_mount(parties: Parties, side: Side, baseline: Baseline, now: Entries, check: Check) -> _Plan:
    theirs = differences(baseline.entries or {}, now)
    arrived = {path: entry for path, entry in theirs.items() if baseline.sent.get(path) == entry}
    if side.mount.read_only:  # The baseline learns of the changes, so that the way in undoes them.
        return _Plan(side, theirs)
    too_large = f"{NOT_COPIED} (over the mount's max_size of {format_size(side.mount.max_size)})"
    for path, entry in now.items():
        if entry in (TOO_LARGE, UNREADABLE):
            parties.notices.add(
                too_large if entry == TOO_LARGE else f"{NOT_COPIED} (unreadable)", f"{side.point}/{path}"
            )
    if len(theirs) == len(arrived):
        return _Plan(side, theirs)
    host = side.scan(check)
    own = {path: entry for path, entry in theirs.items() if path not in arrived}
    merge = Merge(updated(baseline.entries or {}, arrived), own, host)
    if len(host) + sum(bool(change.new) - bool(change.old) for change in merge.changes) > MAX_PATHS:
        parties.notices.add(f"{NOT_COPIED} (over the limit of {MAX_PATHS} files and folders)", side.point)
        return _Plan(side, arrived)
    room, left_out = side.mount.max_size - sum(map(size_of, host.values())), set()
    # What stays inside may be a host file under a new name, so that its removal would take the last copy.
    if _beyond(room, merge.changes) or not {TOO_LARGE, UNREADABLE}.isdisjoint(now.values()):
        left_out = {change for change in merge.changes if not change.new}
        left_out |= _beyond(room, [change for change in merge.changes if change.new])
    for change in sorted(left_out):
        parties.notices.add(too_large if change.new else _NOT_DELETED, f"{side.point}/{change.origin}")
    changes = [change for change in merge.changes if change not in left_out]
    return _Plan(side, theirs, changes, merge.conflicts, {change.origin for change in left_out})


def _beyond(room: int, changes: list[Change]) -> set[Change]:
    """The largest changes, for which there is no room."""

    def growth(change: Change) -> int:
        return size_of(change.new) - size_of(change.old)

    left_out = set()
    for change in sorted(changes, key=growth):
        room -= growth(change)
        if room < 0 < growth(change):
            left_out.add(change)
    return left_out


async def _fetch(parties: Parties, plans: list[_Plan], spool: IO[bytes]) -> None:
    mounts = [plan.side.described(wanted=wanted(plan.changes)) for plan in plans]
    sizes = [size_of(entry) for mount in mounts for _, entry in mount["wanted"]]
    if not sizes:
        return
    expected = sum(tar.BLOCK + size + -size % tar.BLOCK for size in sizes) + 2 * tar.BLOCK
    arguments = {"mounts": mounts, "cache": None}
    await parties.remote.file_call("sync_pack", arguments, NOTHING, on_data=partial(_gather, spool, expected))
    if spool.tell() < expected:
        raise failure(errno.EIO, "The archive ends early")
    spool.seek(0)


def _apply(parties: Parties, plans: list[_Plan], spool: IO[bytes], check: Check) -> list[str]:
    contents, restless = tar.Reader(iter(partial(spool.read, MAX_CHUNK), b"")), []
    for plan in plans:
        point, undone = plan.side.point, plan.left_out | {change.origin for change in plan.changes}
        try:
            outcomes = plan.side.folder.apply((change[:3] for change in plan.changes), contents, check)
            for change, outcome in zip(plan.changes, outcomes, strict=True):
                if outcome == DONE:
                    undone.discard(change.origin)
                elif outcome in (OUTDATED, NOT_EMPTY):
                    restless.append(f"{point}/{change.origin}")
                else:
                    parties.notices.add(f"{NOT_COPIED} ({os.strerror(outcome)})", f"{point}/{change.origin}")
        finally:
            _record(parties, plan, undone)
    return restless


def _record(parties: Parties, plan: _Plan, undone: set[str]) -> None:
    point = plan.side.point
    for path, copy in plan.conflicts.items():
        if path not in undone:
            parties.notices.add(_CONFLICT, f"{point}/{path}", f"{point}/{copy}")
    # A baseline is always a tree: it takes on nothing inside what is undone, and drops no folder around it.
    around = {folder for path in undone for folder in lineage(path)}
    taken = {
        path: entry
        for path, entry in plan.theirs.items()
        if (undone.isdisjoint(lineage(path)) or not entry) and (path not in around or is_folder(entry))
    }
    known = parties.ledger.baselines[point].entries
    entries = None if known is None and not taken else updated(known or {}, taken)
    parties.ledger.update({point: Baseline(source=plan.side.source, entries=entries)})
