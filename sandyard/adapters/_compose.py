"""Reads the one service of an Inspect task's Compose file, and refuses whatever a sandbox cannot honour."""

import json
import re
from pathlib import Path
from typing import Any, Literal, Self

import yaml  # type: ignore[import-untyped]
from pydantic import BaseModel, ConfigDict, ValidationError, field_validator, model_validator

from sandyard import ConfigError

# These make no difference to a sandbox, as long as they have one of the listed values or the list is `None`.
_HARMLESS: dict[str, tuple[object, ...] | None] = {
    **dict.fromkeys(["init", "tty", "stdin_open", "stop_grace_period", "stop_signal", "restart", "expose"]),
    **dict.fromkeys(["container_name", "labels", "pull_policy", "mem_reservation"]),
    **dict.fromkeys(["privileged", "read_only"], (False,)),
}
_VARIABLE = re.compile(r"\$(\{[^}]*\}|[A-Za-z_]\w*)")


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_harmless(cls, given: Any) -> Any:
        def matters(key: object, value: object) -> bool:
            harmless = _HARMLESS.get(str(key), ())
            return not (str(key).startswith("x-") or harmless is None or value in harmless)

        return {key: value for key, value in given.items() if matters(key, value)} if isinstance(given, dict) else given


class _Build(_Table):
    context: str = "."
    dockerfile: str = "Dockerfile"


class _Limits(_Table):
    memory: str | None = None
    cpus: float | None = None


class _Resources(_Table):
    limits: _Limits = _Limits()


class _Deploy(_Table):
    resources: _Resources = _Resources()


class Service(_Table):
    """The keys of a Compose service that a sandbox can honour."""

    image: str | None = None
    build: _Build | None = None
    entrypoint: str | list[str] | None = None
    command: str | list[str] | None = None
    working_dir: str | None = None
    environment: dict[str, str] = {}
    user: str | None = None
    network_mode: Literal["none", "bridge"] = "bridge"
    mem_limit: str | None = None
    cpus: float | None = None
    pids_limit: int | None = None
    deploy: _Deploy = _Deploy()

    @classmethod
    def of_dockerfile(cls, path: Path) -> Self:
        """Return the service that Inspect's Docker sandbox makes for a Dockerfile."""
        return cls(build=_Build(dockerfile=path.name), command="tail -f /dev/null", network_mode="none")

    @property
    def limits(self) -> dict[str, Any]:
        """The limits that the service sets, by their names in `Limits`."""
        deployed = self.deploy.resources.limits
        memory, cpus = self.mem_limit or deployed.memory, self.cpus or deployed.cpus
        given = {"memory": memory, "cpus": cpus, "pids": self.pids_limit}
        return {name: value for name, value in given.items() if value}

    def image_settings(self, folder: Path) -> dict[str, Any]:
        """Return the `image` or `dockerfile` setting. `folder` is where relative paths start."""
        if not self.build:
            if not self.image:
                raise ConfigError("The task's service has neither an image nor a build. Give it one")
            return {"image": self.image}
        context = folder / self.build.context
        if (dockerfile := context / self.build.dockerfile).parent.resolve() != context.resolve():
            raise ConfigError(f"build: Sandyard needs the Dockerfile to be in its context. Move it to {context}")
        return {"dockerfile": dockerfile}

    @field_validator("build", mode="before")
    @classmethod
    def _from_context(cls, given: Any) -> Any:
        return {"context": given} if isinstance(given, str) else given

    @field_validator("environment", mode="before")
    @classmethod
    def _as_mapping(cls, given: Any) -> Any:
        if isinstance(given, list):
            given = {name: value if equals else None for name, equals, value in (str(x).partition("=") for x in given)}
        if not isinstance(given, dict):
            return given
        if unset := [str(name) for name, value in given.items() if value is None]:
            raise ValueError(f"give {', '.join(unset)} a value, because the host's variables are not passed on")
        return {name: json.dumps(value) if isinstance(value, bool) else value for name, value in given.items()}


class _Document(_Table):
    version: str | None = None
    name: str | None = None
    services: dict[str, Service]

    @field_validator("services", mode="before")
    @classmethod
    def _only_one(cls, given: Any) -> Any:
        if isinstance(given, dict) and len(given) != 1:
            raise ValueError(f"Sandyard runs exactly one service, and there are {len(given)}")
        return given


def read_service(path: Path) -> tuple[str, Service]:
    """Return the name and the settings of the service in a Compose file."""
    try:
        document = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"Cannot read {path}: {error}") from None
    return service_of(document, str(path))


def service_of(document: object, origin: str) -> tuple[str, Service]:
    """Return the name and the settings of the service in a parsed Compose file. `origin` names it in errors."""
    try:
        (found,) = _Document.model_validate(_without_variables(document, origin)).services.items()
    except ValidationError as error:
        problems = [
            ".".join(map(str, each["loc"]))
            + (" is not supported" if each["type"] == "extra_forbidden" else f": {each['msg']}")
            for each in error.errors()
        ]
        reasons = "; ".join(problems).replace("Value error, ", "")
        raise ConfigError(f"Sandyard cannot run {origin}: {reasons}") from None
    return found


def _without_variables(value: object, origin: str) -> object:
    """Replace Compose's `$$` with `$` in every string, and refuse a variable that Compose would fill in."""
    if isinstance(value, dict):
        return {key: _without_variables(each, origin) for key, each in value.items()}
    if isinstance(value, list):
        return [_without_variables(each, origin) for each in value]
    if not isinstance(value, str):
        return value
    if variable := _VARIABLE.search(value.replace("$$", " ")):
        raise ConfigError(f"Sandyard cannot run {origin}: it does not fill in {variable[0]}. Write out the value")
    return value.replace("$$", "$")
