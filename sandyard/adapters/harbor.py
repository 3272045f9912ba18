# Harbor is not marked as typed.
# mypy: disable-error-code="import-untyped", allow-subclassing-any
"""Runs Harbor's tasks in Sandyard's sandboxes: `harbor run --env sandyard.adapters.harbor:Environment`."""

import asyncio
import posixpath
from pathlib import Path

from harbor.environments import definition
from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.options import EnvironmentOptions
from harbor.models.trial.config import ResourceMode

from sandyard import Config, ConfigError, Sandbox, SandyardError
from sandyard.adapters._harbor_settings import warn_once, with_limits, with_network
from sandyard.adapters._results import timed_out

__all__ = ["Environment"]


class Environment(BaseEnvironment):
    """A Harbor environment that is one root sandbox, started with the task's image and the user's configuration."""

    options_model = EnvironmentOptions

    _sandbox: Sandbox | None = None
    _workdir = "/"
    _user = "root"

    @staticmethod
    def type() -> str:
        return "sandyard"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv6_addresses=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    def _validate_definition(self) -> None:
        if (compose := self.environment_dir / definition.COMPOSE_FILE_NAME).exists():
            raise ConfigError(f"{compose}: Sandyard cannot run a compose file. It needs a Dockerfile or docker_image")
        if self._host_mounts:
            raise ConfigError("Sandyard does not take Harbor's --mounts. Set mounts in sandyard.toml instead")
        definition.require_agent_environment_definition(
            self.environment_dir, docker_image=self.task_env_config.docker_image
        )

    async def start(self, force_build: bool) -> None:
        """Build or fetch the task's image, and start the sandbox. If that fails, nothing is left running."""
        self._sandbox = await Sandbox.astart(await asyncio.to_thread(self._read_settings, force_build))
        try:
            await self._prepare()
        except BaseException:
            await self.stop(delete=True)
            raise

    async def stop(self, delete: bool) -> None:
        """Destroy the sandbox, whatever `delete` is, because it cannot outlive this process."""
        if self._sandbox:
            await self._sandbox.aclose()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """Run a shell command. At a timeout, kill it and raise `RuntimeError`, as Harbor's Docker environment does."""
        timeout = min(timeout_sec or self._box.config.limits.timeout, self._box.config.limits.timeout)
        user, emit = self._resolve_user(user), self._output_callback()
        result = await self._box.arun(
            command,
            cwd=self._absolute(cwd or "."),
            env=self._merge_env(env),
            timeout=timeout,
            user=self._user if user is None else str(user),
            on_output=emit and (lambda chunk: emit(chunk.text, chunk.stream)),
        )
        if timed_out(result, timeout):
            setting = "" if timeout == timeout_sec else ", which is Sandyard's limits.timeout"
            raise RuntimeError(f"Command timed out after {timeout:g} seconds{setting}")
        if result.limit:
            self.logger.warning(f"A command hit Sandyard's limits.{result.limit}")
        return ExecResult(stdout=result.stdout, stderr=result.stderr, return_code=result.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self._box.aupload(source_path, self._absolute(target_path))

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self.upload_file(source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self._box.adownload(self._absolute(source_path), Path(target_path).absolute())

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.download_file(source_dir, target_dir)

    @property
    def _box(self) -> Sandbox:
        if not self._sandbox:
            raise SandyardError("The environment has not started")
        return self._sandbox

    def _absolute(self, path: str) -> str:
        return posixpath.join(self._workdir, path)

    def _read_settings(self, force_build: bool) -> Config:
        config, image = Config.load(), self.task_env_config.docker_image
        if config.user not in (None, "root"):
            raise ConfigError(f"user: Harbor needs root, not {config.user!r}. Remove the setting")
        if definition.should_use_prebuilt_docker_image(
            self.environment_dir, docker_image=image, force_build=force_build
        ):
            config = config.merge(image=image)
        else:
            config = config.merge(dockerfile=self.environment_dir / definition.DOCKERFILE_NAME)
        megabytes = {"memory": self._effective_memory_mb, "disk": self._effective_storage_mb}
        limits = {name: size << 20 for name, size in megabytes.items() if size}
        config = with_limits(config, limits | ({"cpus": self._effective_cpus} if self._effective_cpus else {}))
        config = with_network(config, None if self._network_is_public else self.network_policy.allowed_hosts)
        return config.merge(user="root", providers={"local": {"images": "require"}})

    async def _prepare(self) -> None:
        box = self._box
        for name, mode in (("cpus", self._cpu_resource_mode), ("memory", self._memory_resource_mode)):
            if mode == ResourceMode.LIMIT and box.enforcement[name] != "hard":
                raise ConfigError(f"--{name} limit: the {box.provider} provider has no hard limit on {name} here")
        if not (image := box.image_config or {}):
            warn_once(
                f"The {box.provider} provider does not report the image's WORKDIR, USER or ENTRYPOINT, so commands run "
                "as root in /, unless task.toml sets environment.workdir, agent.user or verifier.user."
            )
        self._workdir = posixpath.join("/", self.task_env_config.workdir or image.get("WorkingDir") or "")
        await box.amkdir(self._workdir)
        if user := image.get("User"):
            self._user, _, group = user.partition(":")
            groups = (await box.arun("id -g; id -gn", cwd="/", user=self._user)).stdout.split()
            if group and group not in groups:
                raise ConfigError(f"USER {user}: Sandyard runs a user only with that user's own group")
        if (made := await self.ensure_dirs(self._mount_targets(writable_only=True))) and made.return_code:
            raise SandyardError(f"Harbor's folders for logs could not be created: {made.stderr}")
        await self._upload_environment_dir_after_start()
        if entrypoint := image.get("Entrypoint"):
            # Harbor's Docker environment gives the entry point this command.
            program = [*entrypoint, "sh", "-c", "sleep infinity"]
            in_background = ["sh", "-c", '"$@" >/dev/null 2>&1 &', "sh", *program]
            await box.arun(in_background, cwd=self._workdir, env=self._startup_env(), user=self._user)
