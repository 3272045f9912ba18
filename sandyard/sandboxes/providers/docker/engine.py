"""The connection to the daemon that the Docker CLI would use."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import docker
from docker.context import ContextAPI
from docker.errors import APIError, DockerException
from docker.utils import kwargs_from_env

from sandyard.sandboxes.errors import ProviderError, ProviderUnavailableError

_CONNECTIONS = 32
_engines: dict[tuple[int, str], "Engine"] = {}
_lock = threading.Lock()


class Engine:
    """Its calls block. One is shared by all the sandboxes of a process, so the daemon is asked about itself once."""

    def __init__(self, endpoint: str, tls: Any) -> None:
        self.endpoint = endpoint
        with self.translated("connect"):
            self.api: Any = docker.APIClient(endpoint, tls=tls, max_pool_size=_CONNECTIONS)
            self.info: dict[str, Any] = self.api.info()
            components = self.api.version().get("Components") or []
        self.is_podman = any("Podman" in component["Name"] for component in components)
        self.is_rootless = "name=rootless" in (self.info.get("SecurityOptions") or [])

    @contextmanager
    def translated(self, action: str) -> Iterator[None]:
        try:
            yield
        except APIError as error:
            raise ProviderError(
                f"Docker at {self.endpoint} could not {action}: {error.explanation or error}"
            ) from error
        except (DockerException, OSError) as error:
            denied = "Permission denied" in str(error)
            fix = "Join the group that owns the socket" if denied else "Start Docker, or point DOCKER_HOST at it"
            raise ProviderUnavailableError(
                f"Cannot reach Docker at {self.endpoint}. {fix} ({_root_cause(error)})"
            ) from error


def connect() -> Engine:
    endpoint, tls = _endpoint()
    if endpoint.startswith(("ssh:", "npipe:")):
        raise ProviderUnavailableError(
            f"Sandyard reaches Docker through a Unix socket or TCP, not at {endpoint}. Forward the socket "
            "(ssh -NL ./docker.sock:/var/run/docker.sock HOST) and point DOCKER_HOST at it, or on Windows use WSL"
        )
    key = (os.getpid(), endpoint)
    with _lock:
        if key not in _engines:
            _engines[key] = Engine(endpoint, tls)
        return _engines[key]


def _endpoint() -> tuple[str, Any]:
    """`DOCKER_HOST`, then `DOCKER_CONTEXT`, then the current context."""
    try:
        settings = kwargs_from_env()
        if "base_url" in settings:
            return settings["base_url"], settings.get("tls", False)
        context = ContextAPI.get_context(os.environ.get("DOCKER_CONTEXT"))
    except Exception as error:  # The SDK raises a bare Exception for a damaged context.
        raise ProviderUnavailableError(f"Docker's own settings cannot be read: {error}") from error
    if context is None or not context.Host:
        raise ProviderUnavailableError("The chosen Docker context does not exist. See: docker context ls")
    return context.Host, context.TLSConfig or settings.get("tls", False)


def _root_cause(error: BaseException) -> BaseException:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error
