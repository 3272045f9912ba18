"""Defines the Docker provider and its options. The SDK is slow to import, so a thread imports it at first use."""

import builtins
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import PositiveInt, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import ProviderError
from sandyard.sandboxes.providers.base import Enforcement, Instance, Listing, Plan, Provider

if TYPE_CHECKING:
    from sandyard.sandboxes.providers.docker.daemon import Daemon


def _one_message(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError('must be "all", a number of GPUs, or a list of their ids such as ["0", "2"]') from None


class DockerProvider(Provider):
    name = "docker"
    limits_advice = "The daemon does not have the cgroup controller for it. See the warnings in `docker info`."
    can_copy_mounts = True
    trial_options: ClassVar[Mapping[str, Any]] = {"pull": False, "auto_remove": True}
    _environment_settings = frozenset({"dockerfile", "system_packages", "user"})

    class Options(Provider.Options):
        runtime: str | None = None
        gpus: Annotated[Literal["all"] | PositiveInt | tuple[str, ...] | None, WrapValidator(_one_message)] = None
        pull: bool = True
        auto_remove: bool = True
        sync: bool = False
        build_network: str | None = None

    async def enforcement(self) -> Enforcement:
        return (await self._daemon()).enforcement(self.config)

    def latest_end(self, plan: Plan) -> float | None:
        return None

    async def create(self, plan: Plan) -> Instance:
        return await (await self._daemon()).create(plan)

    async def _prepare_image(self, plan: Plan) -> str:
        return str((await (await self._daemon()).image_for(plan))["Id"])

    async def _layer_basis(self, plan: Plan) -> dict[str, Any] | None:
        return await (await self._daemon()).layer_basis(plan)

    async def _has_layer(self, id: str) -> bool:
        return await (await self._daemon()).has_layer(id)

    async def _remove_cached(self, folder: Path) -> None:
        await (await self._daemon()).remove_built(folder)

    async def attach(self, id: str, address: Mapping[str, Any]) -> Instance:
        return await (await self._daemon()).attach(id, address["python"])

    async def is_running(self, id: str, address: Mapping[str, Any]) -> bool:
        return await (await self._daemon()).is_running(id)

    async def location(self) -> str:
        return await background.in_thread((await self._daemon()).engine.location)

    async def list(self) -> builtins.list[Listing]:
        return await (await self._daemon()).list()

    async def destroy(self, id: str) -> None:
        await (await self._daemon()).destroy(id)

    async def sweep(self) -> builtins.list[str]:
        garbage = await (await self._daemon()).garbage()
        for id in garbage:
            await self.destroy(id)
        return garbage

    async def _daemon(self) -> "Daemon":
        def connect() -> "Daemon":
            try:
                from sandyard.sandboxes.providers.docker.daemon import Daemon
            except ImportError as error:
                raise ProviderError(f"The docker provider cannot be loaded: {error}. Install Sandyard again") from error
            return Daemon(self.options)

        return await background.in_thread(connect)
