"""The flags and arguments that several commands share, and the configuration that they describe."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from sandyard import Config, ConfigError, Mount

ConfigOption = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="Read this file instead of ./sandyard.toml.")
]
ProviderOption = Annotated[
    str | None, typer.Option("--provider", metavar="NAME", help="Where sandboxes run; `sandyard doctor` lists them.")
]
ImageOption = Annotated[str | None, typer.Option("--image", metavar="IMAGE", help="The container image.")]
DataOption = Annotated[str | None, typer.Option("--data", metavar="DIR", help="Mount this folder at /data.")]
MountOption = Annotated[
    list[str] | None,
    typer.Option("--mount", metavar="SRC:DST[:ro]", help="Mount the host's folder SRC at DST. May be repeated."),
]
TimeoutOption = Annotated[
    str | None, typer.Option("--timeout", metavar="TIME", help="Stop a command after this long: 30, 90s, 1h.")
]
MemoryOption = Annotated[str | None, typer.Option("--memory", metavar="SIZE", help="The memory limit: 512m, 2g.")]
AllowOption = Annotated[
    list[str] | None,
    typer.Option("--allow", metavar="HOST", help="Let the sandbox reach this host, or HOST:PORT. May be repeated."),
]
JsonResultOption = Annotated[bool, typer.Option("--json", help="Print one JSON result instead of live output.")]
NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="The sandbox's name.")]

_MOUNT = re.compile(r"(?P<source>.+):(?P<target>/[^:]*)(?::(?P<mode>ro|rw))?", re.DOTALL)


def load_config(
    path: Path | None,
    *,
    provider: str | None = None,
    image: str | None = None,
    data: str | None = None,
    mounts: Sequence[str] | None = None,
    timeout: str | None = None,
    memory: str | None = None,
    allow: Sequence[str] | None = None,
    ttl: str | None = None,
    model: str | None = None,
) -> Config:
    """Return the configuration in force, with the flags that were given laid over it."""
    config = Config.load(path)
    settings = {"provider": provider, "image": image, "limits.timeout": timeout, "limits.memory": memory, "ttl": ttl}
    for key, value in {**settings, "agent.model": model}.items():
        if value is not None:
            config = _with_flag(config, key, value)
    if allow:
        config = _with_flag(config, "network.allow", [*config.network.allow, *allow])
    mount_flags = [*(mounts or ()), *([] if data is None else [f"{data}:/data"])]
    return config.merge(mounts=_parse_mounts(mount_flags)) if mount_flags else config


def _with_flag(config: Config, key: str, value: object) -> Config:
    """An error names the flag that was typed, not the setting behind it."""
    table, _, name = key.rpartition(".")
    try:
        return config.merge(**{table: {name: value}} if table else {name: value})
    except ConfigError as error:
        reason = re.sub(rf"^arguments: {re.escape(key)}[.\d]*: ", "", str(error))
        raise ConfigError(f"--{name}: {reason}") from None


def _parse_mounts(flags: Sequence[str]) -> dict[str, Mount]:
    mounts = {}
    for flag in flags:
        parts = _MOUNT.fullmatch(flag)
        if parts is None:
            raise ConfigError(
                f"Cannot mount {flag!r}: expected a host folder and an absolute path in the sandbox, "
                "as in ./raw:/inputs or ./raw:/inputs:ro."
            )
        if parts["target"] in mounts:
            raise ConfigError(f"Two folders are mounted at {parts['target']}. Give each its own path.")
        mounts[parts["target"]] = Mount(parts["source"], read_only=parts["mode"] == "ro")
    return mounts
