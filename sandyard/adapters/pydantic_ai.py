"""Gives a pydantic-ai agent a sandbox as its workspace: `Agent(..., capabilities=[SandyardSandbox()])`."""

import math
import posixpath
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any
from weakref import WeakValueDictionary

from pydantic_ai import AgentRunResult, RunContext
from pydantic_ai.capabilities import AbstractCapability, WrapRunHandler
from pydantic_ai.messages import Authority
from pydantic_ai.workspaces import (
    AuthorityWorkspace,
    CommandResult,
    FileEntry,
    Workspace,
    WorkspaceBackend,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
)

from sandyard import Config, Entry, Sandbox
from sandyard.adapters._pydantic_ai_lifetime import PROVIDER, Lifetime, Settings
from sandyard.adapters._results import timed_out

__all__ = ["SandyardBackend", "SandyardSandbox"]


class _Commands:
    """A workspace backend that only runs commands."""

    def __init__(self, lifetime: Lifetime) -> None:
        self._lifetime = lifetime
        self._working_dir: str | None = None

    @property
    def ref(self) -> WorkspaceRef | None:
        """The reference whose `id` is the sandbox's name, or `None` until the sandbox has started."""
        return self._lifetime.ref

    async def working_dir(self) -> str:
        if self._working_dir is None:
            async with self._lifetime.use() as box:
                self._working_dir = (await box.arun("pwd -P")).check().stdout.removesuffix("\n")
        return self._working_dir

    async def run(
        self,
        command: str | Sequence[str],
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        """Run a command. Without a `timeout`, the `limits.timeout` setting applies."""
        if isinstance(command, str) != shell:
            raise TypeError("command: must be a string if shell is true, and a list of arguments if it is not")
        if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
            raise ValueError(f"timeout: must be a finite number of seconds above 0, not {timeout!r}")
        async with self._lifetime.use() as box:
            # After `attach`, the audit log hides only the values of the variables that a command is given.
            result = await box.arun(command, env={**self._lifetime.config.env, **(env or {})}, timeout=timeout)
        limits, stdout, stderr = box.config.limits, result.stdout, result.stderr
        if timed_out(result, timeout or limits.timeout):
            message = f"The command timed out after {timeout or limits.timeout:g} s"
            raise WorkspaceTimeoutError(message, stdout=stdout, stderr=stderr)
        if result.truncated:
            message = f"The command wrote more than {limits.output} bytes (limits.output). Send its output to a file"
            raise WorkspaceOutputLimitError(message, limit=limits.output, stdout=stdout, stderr=stderr)
        if result.limit and result.exit_code:
            stderr += f"\nThe sandbox reached its limit (limits.{result.limit}).\n"
        return CommandResult(exit_code=result.exit_code, stdout=stdout, stderr=stderr)


class SandyardBackend(_Commands):
    """A workspace backend that runs commands and file operations in a sandbox. `SandyardSandbox.backend` makes one."""

    async def read_bytes(self, path: str) -> bytes:
        async with self._lifetime.use() as box:
            return await box.aread_bytes(path)

    async def write_bytes(self, path: str, data: bytes) -> None:
        async with self._lifetime.use() as box:
            await box.awrite_bytes(path, data)

    async def stat(self, path: str) -> FileEntry:
        async with self._lifetime.use() as box:
            return _file_entry(await box.astat(path, follow_symlinks=True))

    async def list_dir(self, path: str) -> list[FileEntry]:
        async with self._lifetime.use() as box:
            return [_file_entry(await _followed(box, entry)) for entry in await box.alistdir(path)]

    async def make_dir(self, path: str) -> None:
        async with self._lifetime.use() as box:
            await box.amkdir(path)

    async def exists(self, path: str) -> bool:
        async with self._lifetime.use() as box:
            return await box.aexists(path)

    async def move(self, src: str, dst: str) -> None:
        async with self._lifetime.use() as box:
            await box.amove(src, dst)

    async def remove(self, path: str) -> None:
        working_dir = await self.working_dir()
        parent, name = posixpath.split(posixpath.normpath(posixpath.join(working_dir, path)))
        target = posixpath.join(await self.realpath(parent), name)
        if PurePosixPath(working_dir).is_relative_to(target):
            raise ValueError(f"{path!r} cannot be removed, because it is or contains the working folder")
        async with self._lifetime.use() as box:
            await box.aremove(target, recursive=True)

    async def realpath(self, path: str) -> str:
        """Resolve links with pydantic-ai's own shell script, since not every image has GNU's `realpath`."""
        return await Workspace(_Commands(self._lifetime)).realpath(path)

    async def aclose(self) -> None:
        """Disconnect, and leave the sandbox running. The next operation connects again."""
        await self._lifetime.disconnect()


def _file_entry(entry: Entry) -> FileEntry:
    size = entry.size if entry.kind == "file" else None
    return FileEntry(name=entry.name, path=entry.path, is_dir=entry.kind == "folder", size=size)


async def _followed(box: Sandbox, entry: Entry) -> Entry:
    """Describe what a link points to, or the link itself if it is broken."""
    if entry.kind == "link":
        with suppress(OSError):
            return await box.astat(entry.path, follow_symlinks=True)
    return entry


class SandyardSandbox(AbstractCapability[Any]):
    """A capability that gives each conversation its own sandbox. It adds no tools.

    The sandbox starts when the run first uses its workspace. It outlives the run and the process, so that a run that
    is given the conversation's messages continues in it. It ends after an hour without use, or when you call `destroy`.

    Args:
        config: The settings. The default is `Config.load()`.
        idle_timeout: How long an unused sandbox is kept, in seconds or as text such as `"10m"`. If the `ttl` setting is
            given instead, the sandbox ends that long after its start, whether or not it is in use.
        authority: How far pydantic-ai trusts instructions in the sandbox's files, as in its `LocalWorkspace`.
        **fields: Settings that override those in `config`, such as `provider="docker"`.

    Raises:
        ConfigError: A setting is invalid, or both `idle_timeout` and `ttl` are given.
    """

    def __init__(
        self,
        config: Config | None = None,
        *,
        idle_timeout: float | str | None = None,
        authority: Authority = "operator",
        **fields: Any,
    ) -> None:
        self.authority = authority
        self._settings = Settings(config, fields, idle_timeout)
        self._backends_by_run: WeakValueDictionary[str | None, SandyardBackend] = WeakValueDictionary()

    def backend(self, ref: WorkspaceRef | None = None) -> SandyardBackend:
        """Return a backend for the sandbox that `ref` names, or for a new one. It connects at its first operation."""
        return SandyardBackend(Lifetime(self._settings, ref))

    async def destroy(self, ref: WorkspaceRef | None) -> None:
        """Destroy a conversation's sandbox, given `result.workspace.ref`. Do nothing if it is gone or never started.

        Raises:
            WorkspaceUnavailableError: `ref` names a sandbox that this capability would not attach to.
        """
        await Lifetime(self._settings, ref).destroy()

    def get_workspace(self, ctx: RunContext[Any], *, ref: WorkspaceRef | None) -> WorkspaceBackend | None:
        if ref is not None and ref.provider != PROVIDER:
            return None
        backend = self.backend(ref)
        # pydantic-ai may ask again during a run, but keeps the first answer.
        self._backends_by_run.setdefault(ctx.run_id, backend)
        if self.authority == "operator":
            return backend
        return AuthorityWorkspace(Workspace(backend), authority=self.authority)

    async def wrap_run(self, ctx: RunContext[Any], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        """Disconnect when the run ends. A workspace that was passed to the run is left open for its owner."""
        backend = self._backends_by_run.pop(ctx.run_id, None)
        try:
            return await handler()
        finally:
            if backend:
                await backend.aclose()
