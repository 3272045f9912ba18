"""Defines the flags and arguments that several commands share, and builds a `Config` from them."""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import typer

from sandyard import Config, ConfigError, Mount
from sandyard.cli import completion

ConfigOption = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="Read this file instead of ./sandyard.toml.")
]
CallUserOption = Annotated[
    str | None,
    typer.Option(
        "--user", metavar="NAME", help="Run as this user. The sandbox must have been created with --user root."
    ),
]
TimeoutOption = Annotated[
    str | None, typer.Option("--timeout", metavar="TIME", help="Stop a command after this long: 90s, 1h or inf.")
]
JsonResultOption = Annotated[bool, typer.Option("--json", help="Print one JSON result instead of live output.")]
SnapshotOption = Annotated[
    str | None,
    typer.Option(
        "--snapshot",
        metavar="NAME",
        help="Start with the files of the snapshot that has this name or id.",
        autocompletion=completion.snapshots,
    ),
]
JsonArrayOption = Annotated[bool, typer.Option("--json", help="Print a JSON array instead of a table.")]
NameArgument = Annotated[
    str, typer.Argument(metavar="NAME", help="The sandbox's name.", autocompletion=completion.sandboxes)
]

_FLAG_OF_KEY = {"packages": "with", "system_packages": "system-package", "labels": "label", "base_url": "base-url"}
_MOUNT = re.compile(r"(?P<source>.+):(?P<target>/[^:]*)(?::(?P<mode>ro|rw|copy))?", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class SandboxFlags:
    """The flags of every command that starts a sandbox."""

    provider: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Where to run sandboxes. `sandyard doctor` lists the providers.",
            autocompletion=completion.providers,
        ),
    ] = None
    image: Annotated[str | None, typer.Option("--image", metavar="IMAGE", help="The container image.")] = None
    packages: Annotated[
        list[str] | None,
        typer.Option("--with", metavar="NAME", help="Provide this Python package, such as pandas. May be repeated."),
    ] = None
    requirements: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Provide the packages of this requirements file or pyproject.toml."),
    ] = None
    system_packages: Annotated[
        list[str] | None,
        typer.Option(
            "--system-package", metavar="NAME", help="Add this package to the image, such as git. May be repeated."
        ),
    ] = None
    dockerfile: Annotated[str | None, typer.Option(metavar="FILE", help="Build the image from this file.")] = None
    user: Annotated[
        str | None, typer.Option("--user", metavar="NAME", help="Run commands as root, or as this user of the image.")
    ] = None
    data: Annotated[str | None, typer.Option(metavar="DIR", help="Mount this folder at /data.")] = None
    copy: Annotated[
        str | None, typer.Option(metavar="DIR", help="Put a private copy of this folder in the working folder.")
    ] = None
    mounts: Annotated[
        list[str] | None,
        typer.Option(
            "--mount", metavar="SRC:DST[:ro|:copy]", help="Mount the host's folder SRC at DST. May be repeated."
        ),
    ] = None
    timeout: TimeoutOption = None
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="The memory limit, such as 512m or 2g.")] = None
    cpus: Annotated[str | None, typer.Option(metavar="N", help="The CPU limit, such as 2 or 0.5.")] = None
    env: Annotated[
        list[str] | None,
        typer.Option("--env", metavar="NAME=VALUE", help="Set this variable for commands. May be repeated."),
    ] = None
    setup: Annotated[
        list[str] | None,
        typer.Option(metavar="COMMAND", help="Run this shell command when the sandbox starts. May be repeated."),
    ] = None
    labels: Annotated[
        list[str] | None,
        typer.Option("--label", metavar="NAME=VALUE", help="Tag the sandbox, for `sandyard ls`. May be repeated."),
    ] = None
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST", help="Let the sandbox reach this host, or HOST:PORT. May be repeated."),
    ] = None
    config_file: ConfigOption = None

    def load_config(self) -> Config:
        """Load the configuration, and override it with the flags that were given."""
        config = Config.load(self.config_file)
        settings = {
            "provider": self.provider,
            "image": self.image,
            "packages": [*config.packages, *self.packages] if self.packages else None,
            "requirements": self.requirements,
            "system_packages": [*config.system_packages, *self.system_packages] if self.system_packages else None,
            "dockerfile": self.dockerfile,
            "user": self.user,
            "limits.timeout": self.timeout,
            "limits.memory": self.memory,
            "limits.cpus": self.cpus,
            "env": parse_pairs("--env", self.env),
            "setup": [*config.setup, *self.setup] if self.setup else None,
            "labels": parse_pairs("--label", self.labels),
            "network.allow": [*config.network.allow, *self.allow] if self.allow else None,
        }
        for key, value in settings.items():
            config = overlay_flag(config, key, value)
        mounts = [*(self.mounts or ()), *([] if self.data is None else [f"{self.data}:/data"])]
        mounts += [] if self.copy is None else [f"{self.copy}:{config.workdir}:copy"]
        return config.merge(mounts=_parse_mounts(mounts, config)) if mounts else config

    def check_snapshot(self, snapshot: str | None) -> None:
        """Refuse `--setup` together with `--snapshot`, because the commands would not run."""
        if snapshot is not None and self.setup:
            raise ConfigError(
                "--setup: a sandbox that starts from a snapshot runs no setup. Run the command in the sandbox instead"
            )

    def as_arguments(self) -> list[str]:
        """Return these flags as command-line arguments, so that another process can use the same configuration."""
        given: list[tuple[str, object]] = [("config", self.config_file)]
        given += [(flag, getattr(self, flag)) for flag in ("provider", "image", "data", "copy", "timeout", "memory")]
        given += [(flag, getattr(self, flag)) for flag in ("requirements", "dockerfile", "user", "cpus")]
        given += [("env", pair) for pair in self.env or ()]
        given += [("setup", command) for command in self.setup or ()]
        given += [("label", pair) for pair in self.labels or ()]
        given += [("with", package) for package in self.packages or ()]
        given += [("system-package", package) for package in self.system_packages or ()]
        given += [("mount", mount) for mount in self.mounts or ()]
        given += [("allow", host) for host in self.allow or ()]
        return [word for flag, value in given if value is not None for word in (f"--{flag}", str(value))]


def with_flag_options(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate a command so that each field of its `flags` dataclass becomes a command-line option."""
    own = dict(inspect.signature(command).parameters)
    group = own.pop("flags").annotation
    shared = inspect.signature(group).parameters

    @functools.wraps(command)
    def gather(**given: Any) -> None:
        flags = group(**{name: given.pop(name) for name in shared if name in given})
        command(flags=flags, **given)

    # Typer reads both the signature and the annotations.
    gather.__signature__ = inspect.Signature([*own.values(), *shared.values()])  # type: ignore[attr-defined]
    gather.__annotations__ = command.__annotations__ | get_type_hints(group, include_extras=True)
    return gather


def overlay_flag(config: Config, key: str, value: object) -> Config:
    """Return `config` with `key`, such as "limits.memory", set to a flag's value, unless that value is None.

    An error message names the flag instead of the setting.
    """
    if value is None:
        return config
    table, _, name = key.rpartition(".")
    try:
        return config.merge(**{table: {name: value}} if table else {name: value})
    except ConfigError as error:
        raise ConfigError(
            re.sub(r"(?m)^arguments: .+?:(?= )", f"--{_FLAG_OF_KEY.get(name, name)}:", str(error))
        ) from None


def parse_pairs(flag: str, given: Sequence[str] | None) -> dict[str, str] | None:
    """Convert the values of a repeated NAME=VALUE flag to a dict, or return `None` if the flag was not given."""
    pairs = [text.partition("=") for text in given or ()]
    for name, separator, _ in pairs:
        if not separator:
            raise ConfigError(f"{flag}: {name!r:.80} must have the form NAME=VALUE")
    return {name: value for name, _, value in pairs} or None


def _parse_mounts(flags: Sequence[str], config: Config) -> dict[str, Mount]:
    mounts = {}
    for flag in flags:
        parts = _MOUNT.fullmatch(flag)
        if parts is None:
            raise ConfigError(
                f"Cannot mount {flag!r}: expected a host folder and an absolute path in the sandbox, "
                "as in ./raw:/inputs, ./raw:/inputs:ro or .:/src:copy."
            )
        if parts["target"] in mounts:
            raise ConfigError(f"Two folders are mounted at {parts['target']}. Give each its own path.")
        if parts["mode"] != "copy":
            mounts[parts["target"]] = Mount(parts["source"], read_only=parts["mode"] == "ro")
        else:  # No flag sets `exclude` or `max_size`, so keep those that the configuration has for this path.
            known = config.mounts.get(parts["target"])
            kept = known.model_dump(include={"exclude", "max_size"}) if known else {}
            mounts[parts["target"]] = Mount(parts["source"], mode="copy", **kept)
    return mounts
