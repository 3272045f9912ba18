"""Registers the sandbox type `"sandyard"` with Inspect AI, which imports this module through its entry point."""

import errno
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, ClassVar, Literal, overload

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

import sandyard
from sandyard.adapters._results import timed_out

if TYPE_CHECKING:
    from sandyard.adapters._inspect_settings import TaskSettings

_CANNOT_RUN = 126


@sandboxenv(name="sandyard")
class SandyardEnvironment(SandboxEnvironment):
    """The sandbox of one sample. Inspect creates it for a task that has `sandbox="sandyard"`."""

    box: "sandyard.Sandbox"
    """The Sandyard sandbox, for what Inspect's interface lacks: `sandbox().as_type(SandyardEnvironment).box`."""

    _prepared: ClassVar[dict[SandboxEnvironmentConfigType | None, "TaskSettings"]] = {}

    def __init__(self, box: "sandyard.Sandbox", user: str | None = None) -> None:
        super().__init__()
        self.box, self._user = box, user

    @classmethod
    def config_files(cls) -> list[str]:
        # `sandyard.toml` is left out, so that a file beside someone else's task does not replace the user's settings.
        return ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]

    def default_polling_interval(self) -> float:
        return 0.2

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        """Build the task's environment and try it in one sandbox, so that a bad setting fails before any sample."""
        # Inspect imports this module in every run, and only a run that uses Sandyard should load the rest of it.
        from sandyard.adapters._inspect_settings import prepare

        settings = await prepare(config)
        async with await sandyard.Sandbox.astart(settings.config) as box:
            if settings.user:
                await cls(box, settings.user).exec(["sh", "-c", ":"])
        cls._prepared[config] = settings

    @classmethod
    async def task_cleanup(cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool) -> None:
        cls._prepared.pop(config, None)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if config not in cls._prepared:
            await cls.task_init(task_name, config)
        settings = cls._prepared[config]
        chosen = settings.config
        # Inspect's limit is for each of the two streams. A server has its own limit, which a client cannot raise.
        if "output" not in chosen.limits.model_fields_set and chosen.provider != "remote":
            chosen = chosen.merge(limits={"output": 2 * SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE})
        return {settings.name: cls(await sandyard.Sandbox.astart(chosen), settings.user)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        with anyio.CancelScope(shield=True):
            for environment in environments.values():
                await environment.as_type(cls).box.aclose()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limits = self.box.config.limits
        seconds = min(timeout or math.inf, limits.timeout if "timeout" in limits.model_fields_set else math.inf)
        with _as_inspect_errors():
            result = await self.box.arun(cmd, stdin=input, cwd=cwd, env=env, user=self._as(user), timeout=seconds)
        if timed_out(result, seconds):
            raise SandboxTimeoutError(f"The command timed out after {seconds} s", result.output, reason="command")
        if result.truncated:
            raise OutputLimitExceededError(f"{limits.output} bytes", result.output)
        # This is the whole report of a program that could not be started. A shell's own report has its name in front.
        if (result.exit_code, result.output) == (_CANNOT_RUN, f"{cmd[0]}: Permission denied\n"):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        return ExecResult(result.exit_code == 0, result.exit_code, result.stdout, result.stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        data = contents.encode() if isinstance(contents, str) else contents
        with _as_inspect_errors():
            await self.box.awrite_bytes(file, data, user=self._as(user))

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        try:
            with _as_inspect_errors():
                data = await self.box.aread_bytes(file, max_size=limit, user=self._as(user))
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from None
            raise
        return data.decode() if text else data

    def _as(self, user: str | None) -> str | None:
        """Return the `user` argument for Sandyard. A sandbox without root already runs as the task's user."""
        if self.box.config.user == "root":
            return user or self._user
        return None if user == self._user else user


@contextmanager
def _as_inspect_errors() -> Iterator[None]:
    try:
        yield
    except (sandyard.SandboxLostError, sandyard.ProviderError) as error:
        raise SandboxUnavailableError(str(error)) from error
    except sandyard.ConfigError as error:
        if str(error).startswith("user:"):
            raise SandboxUserUnsupportedError(str(error)) from error
        raise
