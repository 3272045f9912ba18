"""Keeps track of the builds of all keys, from their request until some time after their end."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from typing import Annotated

from fastapi import Depends, FastAPI
from starlette.requests import HTTPConnection

from sandyard.server import policy
from sandyard.server.activity import Slot
from sandyard.server.e2b.builds.build import Build
from sandyard.server.e2b.builds.messages import Recipe
from sandyard.server.e2b.builds.signed_urls import VALID_SECONDS
from sandyard.server.e2b.builds.uploads import Uploads
from sandyard.server.e2b.records import Environment, TemplateRecord, new_id
from sandyard.server.e2b.table import SandboxTable
from sandyard.server.e2b.templates import matches
from sandyard.server.errors import Refusal

KEPT_PER_KEY = 100  # builds that are finished or have not been started


class BuildTable:
    """The builds that this process knows of. A restart forgets all but the templates that they have made."""

    def __init__(self, table: SandboxTable) -> None:
        self.context, self.templates, self.uploads = table.context, table.templates, Uploads(table.context)
        self._table = table
        self._builds: dict[str, list[Build]] = {}

    def of(self, owner: str, reference: str) -> list[Build]:
        return [build for build in self._builds.get(owner, ()) if matches(build.record, reference)]

    def request(self, owner: str, names: tuple[str, ...], sizes: dict[str, float]) -> Build:
        """Add a build that waits for its files and its steps. Refuse it unless the operator allows builds."""
        self._require_allowed()
        environment = Environment(base=policy.BASE)
        record = TemplateRecord(id=new_id(), owner=owner, created=time.time(), names=names, environment=environment)
        builds = self._builds.setdefault(owner, [])
        builds.append(build := Build(self._table, record, sizes))
        for old in [each for each in builds if each.status != "building"][:-KEPT_PER_KEY]:
            self.stop(old, "The build was not started, and its key has asked for too many others")
            builds.remove(old)
        late = f"The build was not started within {VALID_SECONDS} seconds"
        build.expiry = asyncio.get_running_loop().call_later(VALID_SECONDS, self.stop, build, late)
        return build

    def start(self, build: Build, recipe: Recipe) -> None:
        """Run a build in the background. Refuse it if its key has too many sandboxes or templates."""
        if build.status != "waiting":
            raise Refusal(400, "This build has been started already, or has ended. Ask for a new one")
        record = build.record

        async def end() -> None:
            self.stop(build, "The server's operator ended the build")

        with ExitStack() as taken:
            slot = Slot(record.id, record.owner, "build", record.name or "", end)
            taken.enter_context(self._table.storing(record.owner))
            taken.enter_context(self.context.activity.holding(slot))
            quotas = taken.pop_all()

        def finish(task: asyncio.Task[None]) -> None:
            quotas.close()
            if task.cancelled() or task.exception():
                build.note_failure("The server has stopped, or has met an error that is in its log")
            self._finish(build)

        build.set_status("building")
        build.task = self.context.start_task(build.run(recipe, self.uploads, slot))
        build.task.add_done_callback(finish)
        self.context.activity.record(record.owner, record.id, f"started to build {record.name}")

    def stop(self, build: Build, reason: str) -> None:
        """Make a build fail, unless it has ended or is already storing its template."""
        if build.status == "waiting":
            build.note_failure(reason)
            self._finish(build)
        elif build.task and not build.reason:
            build.note_failure(reason)
            build.task.cancel()

    def _finish(self, build: Build) -> None:
        record, builds = build.record, self._builds[build.record.owner]
        if build.status == "building":
            outcome = "failed to build" if build.reason else "built"
            self.context.activity.record(record.owner, record.id, f"{outcome} {record.name}")
        build.set_status("error" if build.reason else "ready")
        builds.remove(build)
        builds.append(build)  # Its client has yet to read the outcome, so it is the last to be forgotten.
        if all(each.is_finished for each in self.of(record.owner, record.template_id)):
            self.uploads.discard(record.template_id)

    def _require_allowed(self) -> None:
        settings = self.context.settings
        has_root = settings.allow_root or self.context.config.user == "root"
        if not (settings.allow_builds and has_root):
            raise Refusal(
                400,
                "This server does not build templates. Its operator can set both server.allow_builds and "
                "server.allow_root: a build's sandbox starts as root, and so must every sandbox that is made from it",
            )


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.builds = BuildTable(app.state.table)
    yield


async def _builds(request: HTTPConnection) -> BuildTable:
    builds: BuildTable = request.app.state.builds
    return builds


Builds = Annotated[BuildTable, Depends(_builds)]
