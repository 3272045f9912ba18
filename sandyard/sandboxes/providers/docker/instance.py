"""Starts and removes one container, and holds the stream to its guest."""

from contextlib import suppress
from typing import Any

from docker.errors import APIError, NotFound

from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import MountNotVisibleError, ProviderError
from sandyard.sandboxes.providers.base import Instance, Layer, Plan
from sandyard.sandboxes.providers.docker import portable_python, relay
from sandyard.sandboxes.providers.docker.attachment import Attachment, Hijacked
from sandyard.sandboxes.providers.docker.engine import Engine

_REMOVAL_SECONDS = 30


class DidNotStartError(ProviderError):
    """The guest command failed to start, usually because the image has no suitable Python."""


class PackagesNotVisibleError(ProviderError):
    """The daemon cannot mount the folder of packages, usually because it has a different file system."""


class DockerInstance(Instance):
    keep_when_stopped = False
    _attachment: Attachment | None = None
    _hijacked: Hijacked | None = None  # The worker thread stores this, so that it can be closed after a cancellation.
    _is_relayed = _is_disconnected = False

    def __init__(self, engine: Engine, name: str) -> None:
        self._engine, self._name = engine, name

    async def start(self, plan: Plan, body: dict[str, Any], python: portable_python.Interpreter | None) -> None:
        await background.in_thread(lambda: self._create_and_start(plan, body, python))
        self._open_stream()

    async def attach(self, id: str, python: list[str]) -> None:
        """Connect to the guest of a running container, through a relay process."""

        def start_relay() -> None:
            self._hijacked = relay.start(self._engine, id, python)
            if self._is_disconnected:  # The caller gave up while we waited for the daemon.
                self._hijacked.response.close()

        self._is_relayed = True
        await self._engine.call(start_relay)
        self._open_stream()

    def last_words(self) -> str:
        """Return the end of stderr. A relay that fails prints a traceback, so return only the last line of that."""
        words = super().last_words()
        return words.rpartition("\n")[2] if self._is_relayed else words

    def _open_stream(self) -> None:
        assert self._hijacked
        self._attachment = Attachment(self._hijacked, self.note_stderr)
        self.is_near = self._attachment.is_near

    async def send(self, data: bytes) -> None:
        assert self._attachment
        await self._attachment.send(data)

    async def receive(self) -> bytes:
        assert self._attachment
        return await self._attachment.receive()

    async def disconnect(self) -> None:
        self._is_disconnected = True
        if self._attachment:
            self._attachment.close()
        elif self._hijacked:
            self._hijacked.response.close()

    async def destroy(self) -> None:
        await self.disconnect()
        await self._engine.call(self._stop if self.keep_when_stopped else lambda: remove(self._engine, self._name))

    async def _save_layer(self, layer: Layer, size: int) -> int:
        from sandyard.sandboxes.providers.docker import layers

        await background.in_thread(lambda: layers.commit(self._engine, self._name, layer.id))
        return size

    def _create_and_start(self, plan: Plan, body: dict[str, Any], python: portable_python.Interpreter | None) -> None:
        api = self._engine.api
        with self._engine.translated("start a container"):
            try:
                api.create_container_from_config(body, self._name)
                if python:
                    api.put_archive(self._name, "/", python.archive)
                # Attach before starting. Otherwise the container would keep running if we died between the two.
                streams = dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1)
                self._hijacked = self._engine.hijack(
                    lambda: api.attach_socket(self._name, {**streams, "detachKeys": ""})
                )
                api.start(self._name)
            except APIError as error:
                explanation = str(error.explanation)
                if plan._packages and plan._packages.name in explanation:
                    raise PackagesNotVisibleError(explanation) from error
                for point, mount in plan.mounts.items():
                    if str(mount.source) in explanation and "exist" in explanation:
                        raise MountNotVisibleError(point, mount.source) from error
                if "python3" in explanation and not python:
                    raise DidNotStartError(explanation) from error
                raise

    def _stop(self) -> None:
        with self._engine.translated("stop a container"), suppress(NotFound):
            self._engine.api.stop(self._name, timeout=1)


def remove(engine: Engine, name: str) -> None:
    with engine.translated("remove a container"), suppress(NotFound):
        try:
            engine.api.remove_container(name, force=True, v=True)
        except APIError as error:
            if not _is_already_exiting(error):
                raise
            from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_exponential

            Retrying(
                retry=retry_if_exception(_is_already_exiting),
                wait=wait_exponential(0.01, max=0.25),
                stop=stop_after_delay(_REMOVAL_SECONDS),
                reraise=True,
            )(engine.api.remove_container, name, force=True, v=True)


def _is_already_exiting(error: BaseException) -> bool:
    """Return whether a removal failed because the container was already exiting.

    Docker reports that with status 409, and Podman with 500.
    """
    return isinstance(error, APIError) and error.status_code in (409, 500)
