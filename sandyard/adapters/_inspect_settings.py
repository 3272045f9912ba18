"""Combines what an Inspect task asks of its sandbox with the user's own settings."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio.to_thread
from inspect_ai.util import ComposeConfig, SandboxEnvironmentConfigType, is_dockerfile

from sandyard import Config, ConfigError, Limits, Sandbox
from sandyard.adapters._compose import Service, read_service, service_of

# Inspect shows a logger's warnings, and saves them in the evaluation's log.
_log = logging.getLogger(__name__)

_SHELL = r"(/usr)?(/bin/)?(ba)?sh"
_WAIT = r"(exec )?(/usr)?(/bin/)?(tail -[fF] /dev/null|sleep \w+)|while (true|:) ?; do sleep \w+ ?; done"
# A command line that does nothing but keep a container running.
_KEEP_ALIVE = re.compile(rf"(\S*(tini|dumb-init)( --)? ?)?({_SHELL}|python3?|node|({_SHELL} -l?c )?(({_WAIT}) ?)*)")


@dataclass(frozen=True)
class TaskSettings:
    """What each of a task's sandboxes is started with."""

    config: Config
    name: str = "default"
    """The sandbox's name in Inspect."""
    user: str | None = None
    """The user that the task names for its commands, if that is not root."""


async def prepare(source: SandboxEnvironmentConfigType | None) -> TaskSettings:
    """Return the settings for a task's sandbox configuration, and build its image. Raise if they cannot be honoured."""
    config, name, service = await anyio.to_thread.run_sync(_load, source)
    user = None
    if service:
        # The image decides the user and the working folder, and only a running sandbox can describe its image.
        async with await Sandbox.astart(config, user=None, setup=(), packages=(), requirements=None, preload=()) as box:
            image = box.image_config
        if image is None:
            _log.warning(
                f"The {box.provider} provider does not report the image's USER, WORKDIR, ENTRYPOINT or CMD, so they "
                "are not followed. If the task needs them, set user and workdir in Sandyard's settings."
            )
        _require_keep_alive(service, image or {})
        config, user = _with_user(config, service.user or (None if image is None else image["User"]), service)
        config = _with_workdir(config, service, image)
    return TaskSettings(config, name, user)


def _load(source: SandboxEnvironmentConfigType | None) -> tuple[Config, str, Service | None]:
    if source is None:
        return Config.load(), "default", None
    path = Path(source if isinstance(source, str) else "compose.yaml").absolute()
    if isinstance(source, ComposeConfig):
        name, service = service_of(source.model_dump(by_alias=True, exclude_none=True), "the task's ComposeConfig")
    elif not isinstance(source, str):
        raise ConfigError(f"Sandyard takes a file's path or a ComposeConfig, not a {type(source).__name__}")
    elif path.suffix == ".toml":
        _warn_of_more_access(config := Config.load(path), path)
        return _with_image_required(config), "default", None
    elif path.suffix in (".yaml", ".yml"):
        name, service = read_service(path)
    elif is_dockerfile(source):
        name, service = "default", Service.of_dockerfile(path)
    else:
        raise ConfigError(f"Sandyard takes a Dockerfile, a Compose file or a .toml file of settings, not {source}")
    config = Config.load().merge(env=service.environment, **service.image_settings(path.parent))
    return _with_image_required(_with_network(_with_limits(config, service), service)), name, service


def _warn_of_more_access(config: Config, path: Path) -> None:
    own = Config.load()
    changed = [
        name
        for name in ("network", "secrets", "mounts")
        if getattr(config, name) not in (getattr(own, name), getattr(Config(), name))
    ]
    if changed:
        _log.warning(f"The task's {path.name} sets {', '.join(changed)}, in place of your own Sandyard settings.")


def _with_image_required(config: Config) -> Config:
    return config.merge(providers={"local": {"images": "require"}})


def _with_limits(config: Config, service: Service) -> Config:
    wanted, applied = Limits(**service.limits), {}
    for name in service.limits:
        asked, allowed = getattr(wanted, name), getattr(config.limits, name)
        if name in config.limits.model_fields_set and allowed < asked:
            _log.warning(f"The task asks for {name} of {asked}, but Sandyard's limits.{name} gives it {allowed}.")
        else:
            applied[name] = asked
    return config.merge(limits=applied)


def _with_network(config: Config, service: Service) -> Config:
    if service.network_mode == "none":  # A secret allows its own hosts, and `merge` cannot remove one.
        return config.merge(network={"allow": (), "direct": False}).model_copy(update={"secrets": {}})
    if not config.network.direct:
        _log.warning(
            "The task's service has a network, but gets only the hosts in Sandyard's network.allow "
            f"({', '.join(config.network.allow) or 'none'}). To allow more, add to that setting or set network.direct."
        )
    return config


def _require_keep_alive(service: Service, image: Mapping[str, Any]) -> None:
    """Refuse a service whose container would start a program, since a sandbox runs only Inspect's commands."""
    if service.entrypoint is None:
        parts = [image.get("Entrypoint"), image.get("Cmd") if service.command is None else service.command]
    else:
        parts = [service.entrypoint, service.command]
    line = " ".join(part if isinstance(part, str) else " ".join(part) for part in parts if part)
    if not _KEEP_ALIVE.fullmatch(" ".join(re.sub("[\"']", "", line).split())):
        raise ConfigError(
            f"The task's container would run {line!r}, but Sandyard runs no entrypoint or command. If the task does "
            "not need it, use a Compose file with `entrypoint: []`. Otherwise start it from the sample's setup script"
        )


def _with_user(config: Config, wanted: str | None, service: Service) -> tuple[Config, str | None]:
    """Apply the task's user, which is root if it is empty and unknown if it is `None`. Also return any other user."""
    if wanted is None:
        return config, None
    user, _, group = wanted.partition(":")
    user = "root" if user in ("", "0") else user
    if service.user and group not in ("", user, *(("0",) if user == "root" else ())):
        raise ConfigError(f"user: Sandyard cannot choose the group in {wanted!r}. Name only the user")
    if config.user not in (None, "root", user):
        _log.warning(f"The task runs as {user}, but gets {config.user} because of Sandyard's user setting.")
        return config, None
    if user == "root":
        return config.merge(user="root"), None
    # A sandbox has the image's own user by default.
    return config.merge(user=user) if service.user and not config.user else config, user


def _with_workdir(config: Config, service: Service, image: Mapping[str, Any] | None) -> Config:
    folder = service.working_dir or (image and image["WorkingDir"])
    if not folder and image and "workdir" not in config.model_fields_set:
        folder = "/"
    # An unprivileged user would be made the owner of the root folder, and a server does not offer it as a `workdir`.
    may_be_top = config.user == "root" and config.provider != "remote"
    return config.merge(workdir=folder) if folder and (folder != "/" or may_be_top) else config
