"""Creates, lists and removes containers."""

import asyncio
import dataclasses
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal

from docker.errors import APIError, NotFound
from pydantic import PositiveInt, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from sandyard.sandboxes import portal
from sandyard.sandboxes.errors import ProviderError
from sandyard.sandboxes.mounts import UnseenFolderError
from sandyard.sandboxes.providers.base import Enforcement, Instance, Listing, Plan, Provider
from sandyard.sandboxes.providers.docker import container, images, interpreter, relay
from sandyard.sandboxes.providers.docker.attachment import Attachment, release
from sandyard.sandboxes.providers.docker.engine import Engine, connect

_REMOVAL_SECONDS = 30

_images_without_python: set[str] = set()


def _one_message(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError('must be "all", a number of GPUs, or a list of their ids such as ["0", "2"]') from None


class DockerProvider(Provider):
    name = "docker"
    limits_advice = "The daemon lacks that cgroup controller: see the warnings of `docker info`."

    class Options(Provider.Options):
        runtime: str | None = None
        gpus: Annotated[Literal["all"] | PositiveInt | tuple[str, ...] | None, WrapValidator(_one_message)] = None
        pull: bool = True
        auto_remove: bool = True
        sync: bool = False

    async def enforcement(self) -> Enforcement:
        return container.enforcement(await portal.in_thread(connect), self.options, self.config)

    async def create(self, plan: Plan) -> Instance:
        engine = await portal.in_thread(connect)
        # On another machine, the same path is another folder, and binding it could make folders there.
        syncs = self.options.sync or engine.is_remote
        if syncs:
            plan = dataclasses.replace(plan, mounts={})
        instance = await self._create(engine, plan)
        instance.binds_mounts = not syncs
        return instance

    async def _create(self, engine: Engine, plan: Plan) -> Instance:
        name, cancelled = plan.config.image or images.DEFAULT_IMAGE, threading.Event()
        image = await portal.in_thread(
            lambda: images.provide(engine, name, self.options.pull, cancelled), cancelled.set
        )
        user = container.user_for(engine, plan.mounts, image["Config"].get("User") or "")
        if image["Id"] not in _images_without_python:
            with suppress(_DidNotStartError):
                return await self._start(engine, plan, image, user, None)
        python = await portal.in_thread(
            lambda: interpreter.provide(engine, image["Architecture"], self.options.pull, cancelled), cancelled.set
        )
        instance = await self._start(engine, plan, image, user, python)
        _images_without_python.add(image["Id"])
        return instance

    async def attach(self, id: str, address: Mapping[str, Any]) -> Instance:
        instance = _DockerInstance(await portal.in_thread(connect), container.name_of(id))
        try:
            await instance.open(lambda: relay.start(connect(), id, address["python"]))
        except BaseException:
            await instance.disconnect()
            raise
        return instance

    async def location(self) -> str:
        scheme, _, place = (await portal.in_thread(connect)).endpoint.partition("://")
        return os.path.realpath(place) if "unix" in scheme else place

    async def list(self) -> list[Listing]:
        def find() -> list[Listing]:
            engine = connect()
            with engine.translated("list containers"):
                found = engine.api.containers(all=True, filters={"label": container.ID_LABEL})
            return [container.listing(entry) for entry in found]

        return await portal.in_thread(find)

    async def destroy(self, id: str) -> None:
        await portal.in_thread(lambda: _remove(connect(), container.name_of(id)))

    async def _start(
        self, engine: Engine, plan: Plan, image: dict[str, Any], user: str, python: interpreter.Interpreter | None
    ) -> Instance:
        start_python = python.command if python else ["python3"]
        command = plan.guest_command(*start_python)
        body = container.describe(engine, plan, self.options, image["Id"], command)
        instance = _DockerInstance(engine, container.name_of(plan.id))
        instance.guest_settings = {"user": user, "listen": relay.address(plan.id)}
        instance.address, instance.base = {"python": start_python}, image["Id"]
        try:
            await instance.start(plan, body, python)
        except BaseException:
            with suppress(ProviderError):
                await asyncio.shield(portal.in_background(instance.destroy()))
            raise
        if not await instance.wait_until_ready():
            raise _DidNotStartError(f"The container did not start: {instance.last_words() or 'it exited at once'}")
        instance.keep_when_stopped = not self.options.auto_remove
        return instance


class _DidNotStartError(ProviderError):
    """The guest command failed, as it does when the image has no Python that can run it."""


class _DockerInstance(Instance):
    keep_when_stopped = False
    _attachment: Attachment | None = None
    _hijacked: Any = None

    def __init__(self, engine: Engine, name: str) -> None:
        self._engine, self._name = engine, name

    async def start(self, plan: Plan, body: dict[str, Any], python: interpreter.Interpreter | None) -> None:
        await self.open(lambda: self._create_and_start(plan, body, python))

    async def open(self, hijack: Callable[[], Any]) -> None:
        def keep() -> None:  # in the thread, so that a cancellation cannot lose the socket
            self._hijacked = hijack()

        await portal.in_thread(keep)
        self._attachment = Attachment(self._hijacked, self.note_stderr)
        self.is_near = self._attachment.is_near

    async def send(self, data: bytes) -> None:
        assert self._attachment
        await self._attachment.send(data)

    async def receive(self) -> bytes:
        assert self._attachment
        return await self._attachment.receive()

    async def disconnect(self) -> None:
        if self._attachment:
            self._attachment.close()
        elif self._hijacked:
            release(self._hijacked)

    async def destroy(self) -> None:
        await self.disconnect()
        await portal.in_thread(self._stop if self.keep_when_stopped else lambda: _remove(self._engine, self._name))

    def _create_and_start(self, plan: Plan, body: dict[str, Any], python: interpreter.Interpreter | None) -> Any:
        api = self._engine.api
        with self._engine.translated("start a container"):
            try:
                api.create_container_from_config(body, self._name)
                if python:
                    api.put_archive(self._name, "/", python.archive)
                # Attached before it starts, a container cannot outlive an owner that dies in between.
                streams = dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1)
                self._hijacked = api.attach_socket(self._name, {**streams, "detachKeys": ""})
                api.start(self._name)
                return self._hijacked
            except APIError as error:
                explanation = str(error.explanation)
                for point, mount in plan.mounts.items():
                    if str(mount.source) in explanation and "exist" in explanation:
                        raise UnseenFolderError(point, mount) from error
                if "python3" in explanation and not python:
                    raise _DidNotStartError(explanation) from error
                raise

    def _stop(self) -> None:
        with self._engine.translated("stop a container"), suppress(NotFound):
            self._engine.api.stop(self._name, timeout=1)


def _remove(engine: Engine, name: str) -> None:
    with engine.translated("remove a container"), suppress(NotFound):
        try:
            engine.api.remove_container(name, force=True, v=True)
        except APIError as error:
            if not _is_ending_by_itself(error):
                raise
            from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_exponential

            Retrying(
                retry=retry_if_exception(_is_ending_by_itself),
                wait=wait_exponential(0.01, max=0.25),
                stop=stop_after_delay(_REMOVAL_SECONDS),
                reraise=True,
            )(engine.api.remove_container, name, force=True, v=True)


def _is_ending_by_itself(error: BaseException) -> bool:
    """A removal can collide with the container's own exit. Docker then answers 409, and Podman 500."""
    return isinstance(error, APIError) and error.status_code in (409, 500)
