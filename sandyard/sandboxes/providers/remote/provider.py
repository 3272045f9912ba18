"""Implements the remote provider, which asks a server to start, list and destroy sandboxes."""

import asyncio
import builtins
import dataclasses
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, ClassVar

from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import ConfigError, ProviderError, SandyardError, needing_extra
from sandyard.sandboxes.providers.base import Enforcement, Instance, Listing, Plan, Provider
from sandyard.sandboxes.providers.owner import Owner
from sandyard.sandboxes.providers.remote import protocol
from sandyard.sandboxes.providers.remote.instance import RemoteInstance
from sandyard.sandboxes.providers.remote.options import KEY_VARIABLE, RemoteOptions
from sandyard.sandboxes.settings.config import Config
from sandyard.sandboxes.settings.section import as_config_error

if TYPE_CHECKING:
    from sandyard.sandboxes.providers.remote.connection import Server

_BASE = "remote://"  # `Instance.base` is this, and then `TEMPLATE/SYSTEM/IMAGE` with the client's template and image.


class RemoteProvider(Provider):
    name = "remote"
    key_variables: ClassVar[Mapping[str, str]] = {KEY_VARIABLE: "api_key"}
    limits_advice = "The server's own provider cannot enforce it. Ask its operator."
    lifetime_advice = "The server's operator sets the longest ttl, as server.max_ttl. Call `extend` before the end."
    _environment_settings = frozenset({"user"})
    _environment_advice = "Ask the server's operator for a template that has it, and set providers.remote.template"

    Options = RemoteOptions

    _found: "Server | None" = None

    @classmethod
    def _fork_settings(cls, base: str | None, config: Config) -> dict[str, Any]:
        if not (base and base.startswith(_BASE)):
            return super()._fork_settings(base, config)
        template, _, image = base.removeprefix(_BASE).split("/", 2)
        return {"image": image or None, "providers": {cls.name: {"template": template or None}}}

    def latest_end(self, plan: Plan) -> float | None:
        return None

    async def enforcement(self) -> Enforcement:
        request = protocol.Describe(action="describe", settings=self._settings(self.config))
        reply = await (await self._server()).ask(request, protocol.Description)
        return {str(limit): how for limit, how in reply.enforcement.items()}

    async def create(self, plan: Plan) -> Instance:
        config = plan.config
        settings = self._settings(
            config,
            env=config.env,
            secrets={
                name: {"value": value, "hosts": config.secrets[name].hosts} for name, value in plan._secrets.items()
            },
            mounts=tuple(plan.mounts),
            synced=plan._synced_folders,
            copied=plan._copied_folders,
            packages_size=plan._packages_size if plan._packages else None,
        )
        request = protocol.Start(
            action="start",
            id=plan.id,
            owner=plan.owner.label,
            settings=settings,
            ttl=config.ttl,
            extra_ttl=max(plan.expires - time.time() - config.ttl, 0) if plan.expires and config.ttl else 0,
            key=plan._key,
            reconnect_timeout=self.options.reconnect_timeout,
        )
        instance = RemoteInstance(await self._server(), plan.id, self.options.reconnect_timeout)
        try:
            await instance.connect(request)
        except asyncio.CancelledError:
            with suppress(SandyardError):  # The server stops the start anyway. This waits until nothing is left.
                await asyncio.shield(background.start_task(instance.destroy()))
            raise
        instance.base = f"{_BASE}{self.options.template or ''}/{instance.facts.system}/{config.image or ''}"
        return instance

    async def _prepare_image(self, plan: Plan) -> str | None:
        """Start a sandbox to learn what it runs on. The operator may have changed the template since the last one."""
        config = plan.config.model_copy(update={"ttl": None, "secrets": {}})
        instance = await self.create(dataclasses.replace(plan, id=secrets.token_hex(8), config=config, mounts={}))
        await instance.destroy()
        return instance.base

    async def attach(self, id: str, address: Mapping[str, Any]) -> Instance:
        return RemoteInstance(await self._server(), id, self.options.reconnect_timeout)

    async def list(self) -> builtins.list[Listing]:
        reply, now = await (await self._server()).ask(protocol.List(action="list"), protocol.Entries), time.time()
        return [
            Listing(each.id, Owner.parse(each.owner), None if each.seconds_left is None else now + each.seconds_left)
            for each in reply.sandboxes
        ]

    async def destroy(self, id: str) -> None:
        await (await self._server()).ask(protocol.Destroy(action="destroy", id=id), protocol.Reply)

    async def location(self) -> str:
        return self.options.url or ""

    async def _server(self) -> "Server":
        def find() -> "Server":
            with needing_extra("remote", "The remote provider", ProviderError):
                from sandyard.sandboxes.providers.remote.connection import Server
            return Server.of(self.options)

        self._found = self._found or await background.in_thread(find)
        return self._found

    def _settings(self, config: Config, **others: Any) -> protocol.Settings:
        """Return the settings that the user has chosen. The server chooses the rest."""
        if config.preload:
            raise ConfigError(
                f"preload: a server trusts these modules as it does its image. {self._environment_advice}"
            )
        with as_config_error("The remote provider"):
            return protocol.Settings(
                template=self.options.template,
                image=config.image,
                user=config.user,
                workdir=config.workdir if "workdir" in config.model_fields_set else None,
                limits=config.limits.model_dump(mode="json", exclude_unset=True),
                allow=config.network.allow,
                direct=config.network.direct,
                **others,
            )
