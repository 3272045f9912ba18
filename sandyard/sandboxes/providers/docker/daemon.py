"""Creates, lists and removes containers."""

import asyncio
import builtins
import dataclasses
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from docker.errors import APIError, NotFound

from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import PermanentError, ProviderError, printable
from sandyard.sandboxes.providers.base import Enforcement, Instance, Listing, Plan
from sandyard.sandboxes.providers.docker import container, images, online_cpus, portable_python, relay
from sandyard.sandboxes.providers.docker.engine import connect
from sandyard.sandboxes.providers.docker.instance import (
    DidNotStartError,
    DockerInstance,
    PackagesNotVisibleError,
    remove,
)
from sandyard.sandboxes.providers.image_config import image_config
from sandyard.sandboxes.settings.config import Config
from sandyard.sandboxes.shared.posix_paths import is_utf_8

if TYPE_CHECKING:
    from sandyard.sandboxes.shared.protocol import GuestSettings

_images_without_python: set[str] = set()


class Daemon:
    """Does the work of `DockerProvider` on one daemon. The constructor connects to it, and so blocks."""

    def __init__(self, options: Any) -> None:
        self.engine, self.options = connect(), options
        # In the gVisor of 2024, `> file` in a read-only bind mount fails, but still empties the host's file. So under
        # gVisor, read-only files are copied into the sandbox instead.
        self._may_bind_read_only = not container.is_gvisor(self.engine, options)

    def enforcement(self, config: Config) -> Enforcement:
        return container.enforcement(self.engine, self.options, config)

    async def create(self, plan: Plan) -> Instance:
        syncs = self._syncs(plan)
        instance = await self._create_with_packages(dataclasses.replace(plan, mounts={}) if syncs else plan)
        instance.binds_mounts = not syncs
        return instance

    async def layer_basis(self, plan: Plan) -> dict[str, Any] | None:
        # Another runtime may keep a container's changes where a commit does not find them, as gVisor does.
        if self.options.runtime or self.engine.info.get("DefaultRuntime") != "runc" or self.engine.is_podman:
            return None
        image, mounts = await self.image_for(plan), {} if self._syncs(plan) else plan.mounts

        def identify() -> dict[str, Any]:
            user = container.user_for(self.engine, mounts, image["Config"].get("User") or "")
            return {"base": image["Id"], "target": "", "user": user, "daemon": self.engine.location()}

        return await background.in_thread(identify)

    async def has_layer(self, id: str) -> bool:
        return await self.engine.call(lambda: bool(images.inspect(self.engine, _image_of_layer(id))))

    def _syncs(self, plan: Plan) -> bool:
        """Return whether the plan's mounts must be copied in and out, and not bind-mounted."""
        # If the daemon is remote, copy the mounts. A bind mount would use the folder at that path on the daemon's
        # machine, and might create folders there.
        syncs = plan.copy_mounts or self.options.sync or self.engine.is_remote
        # Docker's API carries a path as JSON text, so it cannot name a folder whose path is not UTF-8.
        syncs = syncs or not all(is_utf_8(str(mount.source)) for mount in plan.mounts.values())
        # What a chosen user writes in a bind mount would belong to that user's uid, and not to the host's user.
        syncs = syncs or (bool(plan.config.user) and any(not mount.read_only for mount in plan.mounts.values()))
        return syncs or (not self._may_bind_read_only and any(mount.read_only for mount in plan.mounts.values()))

    async def attach(self, id: str, python: builtins.list[str]) -> Instance:
        instance = DockerInstance(self.engine, container.name_of(id))
        try:
            await instance.attach(id, python)
        except BaseException:
            await instance.disconnect()
            raise
        return instance

    async def is_running(self, id: str) -> bool:
        return await self.engine.call(lambda: self._has_its_guest(id))

    async def list(self) -> builtins.list[Listing]:
        def corrected(listing: Listing) -> Listing:
            is_restarted = listing.is_running and listing.expires and not self._has_its_guest(listing.id)
            return dataclasses.replace(listing, is_running=False) if is_restarted else listing

        return await self.engine.call(lambda: [corrected(listing) for listing in self._listings()])

    async def garbage(self) -> builtins.list[str]:
        """Return the ids of the containers that a sweep should remove. Unlike `list`, this makes only one request."""
        return await self.engine.call(lambda: [listing.id for listing in self._listings() if listing.is_garbage()])

    async def destroy(self, id: str) -> None:
        await self.engine.call(lambda: remove(self.engine, container.name_of(id)))

    async def remove_built(self, folder: Path) -> None:
        await background.load("sandyard.sandboxes.providers.docker.builder")
        from sandyard.sandboxes.providers.docker import builder

        await self.engine.call(lambda: builder.remove(self.engine, folder))

    def _listings(self) -> builtins.list[Listing]:
        with self.engine.translated("list containers"):
            found = self.engine.api.containers(all=True, filters={"label": container.ID_LABEL})
        return [container.listing(entry) for entry in found]

    def _has_its_guest(self, id: str) -> bool:
        with self.engine.translated("look up a container"):
            try:
                return container.has_its_guest(self.engine.api.inspect_container(container.name_of(id))["State"])
            except APIError as error:
                # Podman answers 500 instead of 404 if the container is removed during the request.
                if isinstance(error, NotFound) or "no such container" in str(error.explanation):
                    return False
                raise

    async def image_for(self, plan: Plan) -> dict[str, Any]:
        """Return the daemon's description of the sandbox's image, pulling or building it first if it is missing."""
        if plan.config.dockerfile or plan.config.system_packages:
            await background.load("sandyard.sandboxes.providers.docker.builder")
            from sandyard.sandboxes.providers.docker.builder import DockerBuilder

            builder = DockerBuilder(self.engine, self.options, plan._cache)
            return builder.descriptions[(await builder.provide(plan.config, images.DEFAULT_IMAGE)).digest]
        name, cancelled = plan.config.image or images.DEFAULT_IMAGE, threading.Event()
        return await background.in_thread(
            lambda: images.provide(self.engine, name, self.options.pull, cancelled), cancelled.set
        )

    async def _create_with_packages(self, plan: Plan) -> Instance:
        """Create the container with its packages mounted, or without them if the daemon cannot see their folder."""
        may_bind = self._may_bind_read_only and not (self.options.sync or self.engine.is_remote)
        if plan._packages and may_bind and is_utf_8(str(plan._packages)):
            with suppress(PackagesNotVisibleError):
                instance = await self._create(plan)
                instance._binds_packages = True
                return instance
        return await self._create(dataclasses.replace(plan, _packages=None))

    async def _create(self, plan: Plan) -> Instance:
        image, cancelled = await self.image_for(plan), threading.Event()
        user = await background.in_thread(
            lambda: container.user_for(self.engine, plan.mounts, image["Config"].get("User") or "")
        )
        if plan._layer:
            if plan._layer.basis["base"] != image["Id"]:
                raise ProviderError("The image was replaced while the sandbox started. Try again")
            user = plan._layer.basis["user"]  # The sandbox that fills a layer has none of the mounts that decide this.
        if image["Id"] not in _images_without_python:
            with suppress(DidNotStartError):
                return await self._start(plan, image, user, None)
        try:
            python = await background.in_thread(
                lambda: portable_python.provide(self.engine, image["Architecture"], self.options.pull, cancelled),
                cancelled.set,
            )
            instance = await self._start(plan, image, user, python)
        except ProviderError as error:
            # This is not checked earlier, because some daemons emulate other architectures.
            if self.engine.architecture not in ("", image["Architecture"]):
                raise PermanentError(
                    f"The image is for {printable(image['Architecture']):.80}, but Docker's architecture is "
                    f"{self.engine.architecture}. Use an image that was built for {self.engine.architecture}"
                ) from error
            raise
        _images_without_python.add(image["Id"])
        return instance

    async def _start(
        self, plan: Plan, image: dict[str, Any], user: str, python: portable_python.Interpreter | None
    ) -> Instance:
        if not self._may_bind_read_only:
            return await self._start_container(plan, image, user, python, None)
        if online := await background.in_thread(lambda: online_cpus.provide(self.engine, plan.config.limits)):
            try:
                return await self._start_container(plan, image, user, python, online)
            except ProviderError as error:
                if not online_cpus.give_up_if_cause_of(error, self.engine):
                    raise
        return await self._start_container(plan, image, user, python, None)

    async def _start_container(
        self,
        plan: Plan,
        image: dict[str, Any],
        user: str,
        python: portable_python.Interpreter | None,
        online: Path | None,
    ) -> Instance:
        start_python = python.command if python else ["python3"]
        command = plan.guest_command(*start_python)
        layer = plan._layer
        root = await background.in_thread(lambda: _image_of_layer(layer.id)) if layer else image["Id"]
        fills_layer = bool(layer and layer.is_new)
        options = self.options.model_copy(update={"auto_remove": True}) if fills_layer else self.options
        body = container.describe(self.engine, plan, options, image["Id"] if fills_layer else root, command, online)
        instance = DockerInstance(self.engine, container.name_of(plan.id))
        settings: GuestSettings = {"user": user, "listen": relay.address(plan.id)}
        if fills_layer:  # It runs no command, and copies of the guest's libraries would end up in the layer.
            settings["image_is_lower_layer"] = True
        instance.guest_settings = settings
        instance.address, instance.base = {"python": start_python}, image["Id"]
        instance._image_config = image_config(image["Config"])
        try:
            await instance.start(plan, body, python)
        except BaseException:
            with suppress(ProviderError):
                await asyncio.shield(background.start_task(instance.destroy()))
            raise
        if not await instance.wait_until_ready():
            raise DidNotStartError(f"The container did not start: {instance.last_words() or 'it exited at once'}")
        instance.keep_when_stopped = not options.auto_remove
        return instance


def _image_of_layer(id: str) -> str:
    from sandyard.sandboxes.providers.docker import layers

    return layers.image_of(id)
