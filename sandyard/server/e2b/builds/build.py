"""Runs one build: starts its sandbox, applies the steps, and stores the result as a template."""

import asyncio
import re
import time
from contextlib import suppress

from sandyard.sandboxes import internal
from sandyard.sandboxes.errors import SandyardError
from sandyard.sandboxes.sandbox import Sandbox
from sandyard.server import errors, policy
from sandyard.server.activity import Slot
from sandyard.server.e2b import start_command
from sandyard.server.e2b.builds.logs import BuildLog
from sandyard.server.e2b.builds.messages import Reason, Recipe, Status
from sandyard.server.e2b.builds.steps import Steps
from sandyard.server.e2b.builds.uploads import Uploads
from sandyard.server.e2b.control_messages import MIB, limits_of
from sandyard.server.e2b.records import Environment, TemplateRecord
from sandyard.server.e2b.saved_files import delete_files, save_files
from sandyard.server.e2b.starting import config_of
from sandyard.server.e2b.table import SandboxTable

LONGEST_SECONDS = 3600

_DEFAULT_IMAGE = re.compile(r"(docker\.io/)?e2bdev/base(:latest)?")


class Build:
    """A build that a client has asked for. Its record is not stored until the build has succeeded."""

    def __init__(self, table: SandboxTable, record: TemplateRecord, sizes: dict[str, float]) -> None:
        self.record, self.log = record, BuildLog()
        self.status: Status = "waiting"
        self.reason: Reason | None = None
        self.task: asyncio.Task[None] | None = None
        """The task that runs the build, for as long as it may be cancelled."""
        self.expiry: asyncio.TimerHandle | None = None
        """The timer that fails the build if it is never started."""
        self._table, self._context, self._sizes = table, table.context, sizes
        self._saved: Environment | None = None  # with the files that are to be deleted if the build fails

    @property
    def is_finished(self) -> bool:
        return self.status in ("ready", "error")

    def set_status(self, status: Status) -> None:
        self.status, self.task = status, None
        if self.expiry:
            self.expiry.cancel()

    def note_failure(self, message: str) -> None:
        """Give the reason for which the build has failed, unless it has one."""
        if not self.reason:
            self.reason = Reason(message=message.encode(errors="replace").decode(), step=self.log.step)
            self.log.add(f"The build failed: {message}".splitlines()[0], "error")

    async def run(self, recipe: Recipe, uploads: Uploads, slot: Slot) -> None:
        """Build the template, or else set `reason`. The sandbox has no name, so it ends with the server's process."""
        try:
            environment = await self._in_sandbox(recipe, uploads, slot)
            self.task = self._saved = None  # Cancelling from here on could leave the record half stored.
            self.record = self.record.model_copy(update={"environment": environment, "created": time.time()})
            await self._table.templates.add(self.record)
            self.log.add(f"The template is ready: {', '.join(self.record.names)}")
        except errors.EXPECTED as error:
            self.note_failure(errors.as_refusal(error).detail)
        finally:
            if self._saved:
                await delete_files(self._saved)

    async def _in_sandbox(self, recipe: Recipe, uploads: Uploads, slot: Slot) -> Environment:
        seconds = min(LONGEST_SECONDS, self._context.settings.max_ttl)
        limit = asyncio.timeout(seconds)
        try:
            async with limit:
                slot.box = box = await self._start(recipe)
                return await self._build(box, recipe, uploads)
        finally:
            if limit.expired():
                self.note_failure(f"The build took more than {seconds:g} seconds, which is this server's limit")
            if slot.box:
                with suppress(SandyardError):  # Garbage collection removes what is left.
                    await slot.box.adestroy()

    async def _start(self, recipe: Recipe) -> Sandbox:
        self.log.add(f"FROM {recipe.from_template or recipe.from_image or policy.BASE}")
        self._use(self._origin(recipe).model_copy(update={"limits": {}, "is_root": True}))
        self._use(self.record.environment.model_copy(update={"limits": self._sizes_within_limits()}))
        environment, owner = self.record.environment, self.record.owner
        with self._table.templates.using(environment):
            config = await asyncio.to_thread(config_of, self._context.config, environment, owner)
            return await self._table.starter.start(None, config, environment)

    def _origin(self, recipe: Recipe) -> Environment:
        if recipe.from_template:
            origin = self._table.templates.resolve(self.record.owner, recipe.from_template).environment
        elif recipe.from_image and not _DEFAULT_IMAGE.fullmatch(recipe.from_image):
            return Environment(base=policy.BASE, image=recipe.from_image)
        else:
            origin = Environment(base=policy.BASE)
        template = self._context.settings.templates.get(origin.base)
        user = (template and template.user) or self._context.config.user
        return origin if origin.user or origin.image or user == "root" else origin.model_copy(update={"user": user})

    def _sizes_within_limits(self) -> dict[str, float]:
        """Leave out the sizes that are not below the operator's. Older SDKs send their defaults as if chosen."""
        limits = limits_of(self._context, self.record)
        if any(value > getattr(limits, name) for name, value in self._sizes.items()):
            most = f"{limits.cpus:g} CPUs and {limits.memory / MIB:g} MiB of memory"
            self.log.add(f"The template is smaller than was asked for. This server allows at most {most}", "warn")
        return {name: value for name, value in self._sizes.items() if value < getattr(limits, name)}

    def _use(self, environment: Environment) -> None:
        self.record = self.record.model_copy(update={"environment": environment})

    async def _build(self, box: Sandbox, recipe: Recipe, uploads: Uploads) -> Environment:
        internal.audit_log(box).show_variables()
        steps = Steps(self._context, box, self.record.environment, self.log)
        for number, step in enumerate(recipe.steps, 1):
            self.log.step = str(number)
            shown = " ".join(step.args[::2] if step.type == "ENV" else step.args)[:200]
            self.log.add(f"[{number}/{len(recipe.steps)}] {step.type} {' '.join(shown.split())}")
            await steps.apply(step, uploads.find(self.record.template_id, step.files_hash or ""))
        self.log.step, environment = "finalize", steps.environment
        if recipe.start_cmd:
            environment = environment.model_copy(update={"start_command": recipe.start_cmd, "ready_command": None})
        if recipe.ready_cmd:
            environment = environment.model_copy(update={"ready_command": recipe.ready_cmd})
        # The files are saved first, so that no sandbox finds the pid files and locks of this trial of the command.
        self.log.add("Saving the files")
        self._saved = environment = await save_files(box, environment, "build", self.record.id)
        try:
            await start_command.run(steps.running, environment, self.log.add_output)
        finally:
            self.log.end_output()
        return environment
