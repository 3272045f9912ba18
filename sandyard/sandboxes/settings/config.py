"""`Config`, which holds the settings of a sandbox. The `sources` module reads them from files and the environment."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, Unpack

from pydantic import AfterValidator, Field, PrivateAttr, field_validator

from sandyard.sandboxes.settings.agent import AgentSettings
from sandyard.sandboxes.settings.fields import ConfigFields
from sandyard.sandboxes.settings.marks import Mark
from sandyard.sandboxes.settings.provider_names import options_model, require_provider
from sandyard.sandboxes.settings.section import Section, as_config_error
from sandyard.sandboxes.settings.server import ServerSettings
from sandyard.sandboxes.settings.tables import (
    BuildSettings,
    Limits,
    ModuleName,
    Mount,
    Network,
    NonEmpty,
    Requirement,
    Secret,
    ShellName,
)
from sandyard.sandboxes.settings.values import (
    Duration,
    HostFile,
    Image,
    Labels,
    SandboxPath,
    Text,
    Variables,
)
from sandyard.sandboxes.shared.posix_paths import is_within

__all__ = ["Config", "Limits", "Mount", "Network", "Secret", "resolve_config"]

_SYSTEM_FOLDERS = ["/dev", "/etc", "/proc", "/sys"]
_SYSTEM_FOLDERS += [f"{root}/{name}" for root in ("", "/usr", "/usr/local") for name in ("bin", "sbin", "lib", "lib64")]


def _mount_point(path: str) -> str:
    for system in _SYSTEM_FOLDERS:
        if is_within(path, system) or is_within(system, path):
            raise ValueError(f"a mount at {path} would replace the sandbox's own {system}. Mount it at /data instead")
    return path


_MountPoint = Annotated[SandboxPath, AfterValidator(_mount_point)]
_SAVED = Mark.SAVED_WITH_SANDBOX | Mark.SAVED_WITH_CONVERSATION


class Config(Section):
    """An immutable set of settings for starting sandboxes.

    `Config(...)` uses only its arguments and the defaults. `Config.load()` reads the user's configuration file and
    environment variables. A table such as `limits` can be given as its class or as a dict.

    Raises:
        ConfigError: A key is unknown or a value is invalid.
    """

    provider: Annotated[str, Mark.AFFECTS_CONTENTS | Mark.SAVED_WITH_CONVERSATION | Mark.SELECTS_PROVIDER] = "auto"
    """Where sandboxes run. `"auto"` prefers `docker` for an image, and otherwise `local`, and takes one that works."""

    image: Annotated[Image | None, Mark.AFFECTS_CONTENTS | _SAVED | Mark.SELECTS_PROVIDER] = None
    """The container image, or `None` for the default. `local` also takes `oci:FOLDER` and `docker-archive:FILE`."""

    dockerfile: Annotated[HostFile | None, Mark.AFFECTS_CONTENTS | _SAVED] = None
    """A Dockerfile to build the image from, with its folder as the build context.

    It replaces an `image` from an earlier source of settings, and a later `image` replaces it.
    """

    system_packages: Annotated[tuple[NonEmpty, ...], Mark.AFFECTS_CONTENTS | _SAVED] = ()
    """Packages to add to the image with its own package manager, such as `"git"`."""

    packages: Annotated[tuple[Requirement, ...], Mark.AFFECTS_CONTENTS | _SAVED] = ()
    """Python packages to provide, written as requirements, such as `"pandas"` or `"matplotlib>=3.9"`."""

    requirements: Annotated[HostFile | None, Mark.AFFECTS_CONTENTS | _SAVED] = None
    """A requirements file, or a `pyproject.toml`, whose packages are provided as well as `packages`."""

    preload: Annotated[tuple[ModuleName, ...], Mark.SAVED_WITH_SANDBOX, Field(max_length=64)] = ()
    """Modules that are already imported when a Python session begins, such as `"pandas"`."""

    user: Annotated[NonEmpty | None, Mark.AFFECTS_CONTENTS | _SAVED] = None
    """Who runs commands: `"root"`, a user of the image, or `None` for the unprivileged default."""

    build: Annotated[BuildSettings, Mark.NONE] = BuildSettings()
    """How images and packages are built and cached."""

    limits: Annotated[Limits, _SAVED] = Limits()
    """The resources that a sandbox and each of its commands may use."""

    accept_unenforced: Annotated[tuple[Literal["memory", "cpus", "pids", "disk", "network"], ...], Mark.NONE] = ()
    """The default limits for which no warning is given if the provider cannot enforce them."""

    mounts: Annotated[dict[_MountPoint, Mount], Mark.AFFECTS_CONTENTS | _SAVED | Mark.APPLIES_TO_THIRD_PARTY] = Field(
        default_factory=dict
    )
    """The host folders that the sandbox can see, by their absolute path in the sandbox. A value may be just a path."""

    network: Annotated[Network, Mark.AFFECTS_CONTENTS | _SAVED] = Network()
    """The sandbox's network access. By default it has none."""

    env: Annotated[Variables, Mark.AFFECTS_CONTENTS] = Field(default_factory=dict, repr=False)
    """Environment variables for commands. The host's own variables are never passed on."""

    secrets: Annotated[dict[ShellName, Secret], Mark.AFFECTS_CONTENTS | Mark.SAVED_WITH_SANDBOX] = Field(
        default_factory=dict
    )
    """Credentials that commands can use but not read, by the name of their variable in the sandbox."""

    setup: Annotated[tuple[Text, ...], Mark.AFFECTS_CONTENTS] = ()
    """Shell commands that run once, in order, when the sandbox starts. If one fails, the start fails."""

    cache_setup: Annotated[bool, Mark.NONE] = True
    """Whether later starts restore the files that `setup` produced instead of running it again."""

    workdir: Annotated[SandboxPath, Mark.AFFECTS_CONTENTS | _SAVED] = "/workspace"
    """The folder in the sandbox where commands run and from which relative paths start."""

    ttl: Annotated[Duration | None, _SAVED] = None
    """How long the sandbox lives, in seconds or as text such as `"1h"`. For a named one, `None` means a day."""

    labels: Annotated[Labels, Mark.SAVED_WITH_SANDBOX] = Field(default_factory=dict)
    """Your own tags, such as `{"team": "data"}`, by which `Sandbox.list` and `sandyard ls` can find the sandbox."""

    agent: Annotated[AgentSettings, Mark.NONE] = AgentSettings()
    """The settings of the agent, which are the `[agent]` table of the configuration file."""

    server: Annotated[ServerSettings, Mark.NONE] = ServerSettings()
    """The settings of `sandyard serve`, which are the `[server]` table of the configuration file."""

    providers: Annotated[dict[str, dict[str, Any]], Mark.AFFECTS_CONTENTS | Mark.SELECTS_PROVIDER] = Field(
        default_factory=dict, repr=False
    )
    """Each provider's own options, by the provider's name, as in `{"docker": {"runtime": "runsc"}}`."""

    # The configuration file that `load` looked for. No sandbox may be given write access to it.
    _files: tuple[Path, ...] = PrivateAttr(())
    # The requirements in a script's inline metadata. Unlike `packages`, they are not installed if the image has them.
    _inline_packages: tuple[str, ...] = PrivateAttr(())
    # Set if the sandbox is about to run Python for Sandyard: the standard modules that are worth importing in advance.
    _python_modules: tuple[str, ...] | None = PrivateAttr(None)
    # The name of the unprivileged user that Sandyard adds to the image, in place of `sandbox`.
    _user_name: str | None = PrivateAttr(None)

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None) -> Self:
        """Load the user's settings from environment variables, `.env` and a configuration file.

        If a key is set in several places, an environment variable overrides `.env`, which overrides the file.

        Args:
            path: The TOML file to read. The default is the file that `SANDYARD_CONFIG` names, or else
                `sandyard.toml` in the current folder, if it exists.

        Raises:
            ConfigError: A file cannot be read, a key is unknown or a value is invalid.
        """
        from sandyard.sandboxes.settings.sources import read_layers

        file, layers = read_layers(cls, path)
        config = cls()
        config._files = (file,)
        for origin, folder, fields in layers:
            config = config._with(fields, origin, folder)
        return config

    def merge(self, **fields: Unpack[ConfigFields]) -> Self:
        """Return a copy of these settings in which `fields` override the current values.

        A table, such as `limits` or `env`, is merged key by key, and may be given as a dict. A list, a single mount or
        a single secret is replaced whole.

        Raises:
            ConfigError: A key is unknown or a value is invalid.
        """
        return self._with(fields, "arguments", Path.cwd()) if fields else self

    def _with(self, fields: Mapping[str, Any], origin: str, folder: Path) -> Self:
        with as_config_error(origin):
            layer = self.model_validate(dict(fields), context={"folder": folder})
        for name, options in layer.providers.items():
            with as_config_error(origin, "providers", name):
                options_model(name).model_validate(options)
        merged = self.model_copy(
            update={key: _overlay(getattr(self, key), getattr(layer, key)) for key in layer.model_fields_set}
        )
        for chosen, replaced in (("image", "dockerfile"), ("dockerfile", "image")):
            if getattr(layer, chosen) and not getattr(layer, replaced):
                merged = merged.model_copy(update={replaced: None}) if getattr(merged, replaced) else merged
        if "network" in layer.model_fields_set:
            # Two sources that are each valid can conflict once they are merged.
            with as_config_error(origin, "network"):
                Network.model_validate(merged.network.model_dump())
        return merged

    def _allowed_hosts(self) -> list[str]:
        """Return the hosts that the proxy allows: those in `network.allow`, and those of every secret."""
        for_secrets = [host for secret in self.secrets.values() for host in secret.hosts]
        return list(dict.fromkeys([*self.network.allow, *for_secrets]))

    def _shared_mounts(self) -> dict[str, Mount]:
        """Return the bind and synced mounts, whose files are the host's. Most code that handles mounts wants these."""
        return {point: mount for point, mount in self.mounts.items() if mount.mode == "shared"}

    def _copied_mounts(self) -> dict[str, Mount]:
        """Return the copied mounts, whose files are the sandbox's own once it has started."""
        return {point: mount for point, mount in self.mounts.items() if mount.mode == "copy"}

    @field_validator("provider")
    @classmethod
    def _known_provider(cls, name: str) -> str:
        return require_provider(name, "auto")

    @field_validator("providers")
    @classmethod
    def _known_providers(cls, tables: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        return {
            require_provider(name): {key.lower().replace("-", "_"): value for key, value in table.items()}
            for name, table in tables.items()
        }


def resolve_config(config: Config | None, fields: Mapping[str, Any]) -> Config:
    """Return `config`, or the user's settings if it is `None`, overridden by an entry point's keyword arguments."""
    if config is not None and not isinstance(config, Config):
        raise TypeError(f"config must be a Config, not {type(config).__name__}. To read a file, use Config.load(path)")
    return (Config.load() if config is None else config).merge(**fields)


def _overlay(base: Any, top: Any) -> Any:
    if isinstance(top, dict) and isinstance(base, dict):
        return base | {key: _overlay(base.get(key), value) for key, value in top.items()}
    if isinstance(top, Limits | Network | BuildSettings | AgentSettings | ServerSettings):
        given = top.model_fields_set
        return base.model_copy(update={key: _overlay(getattr(base, key), getattr(top, key)) for key in given})
    return top
