"""Reads settings from the file, from `.env` and from the environment, each apart, so an error can name its origin."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_origin

from dotenv import dotenv_values
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsError

from sandyard.sandboxes import paths
from sandyard.sandboxes.errors import ConfigError

_PREFIX = "SANDYARD_"
_MAX_FILE = 1 << 20
_OTHER_VARIABLES = ("SANDYARD_CONFIG", "SANDYARD_HOME")
_TABLES_OF_NAMES = ("env", "mounts", "secrets")


class Layer(NamedTuple):
    origin: str
    folder: Path  # where its relative paths start
    fields: dict[str, Any]


def read_layers(settings: type[BaseSettings], path: str | os.PathLike[str] | None) -> tuple[Path, list[Layer]]:
    """Return the file that was looked for, and the layers, weakest first."""
    dotenv = _read_dotenv()
    if dotenv.get("SANDYARD_HOME") and not os.environ.get("SANDYARD_HOME"):
        raise ConfigError(f"{paths.dotenv_file()}: SANDYARD_HOME has no effect here. Set it in the environment")
    named = path or os.environ.get("SANDYARD_CONFIG") or dotenv.get("SANDYARD_CONFIG")
    file = Path(named).expanduser().absolute() if named else paths.default_config_file()
    layers = [Layer(str(file), file.parent, _read_toml(file))] if named or file.exists() else []
    for origin, variables in ((str(paths.dotenv_file()), dotenv), ("environment", os.environ)):
        ours = {name: value for name, value in variables.items() if name.upper().startswith(_PREFIX) and value}
        if ours and (fields := _read_variables(settings, origin, ours)):
            layers.append(Layer(f"{origin} ({_PREFIX}*)", Path.cwd(), fields))
    return file, layers


def read_variable(name: str) -> str:
    """A variable's value from the environment, or else from `.env`. It is empty if neither has one."""
    return os.environ.get(name) or _read_dotenv().get(name) or ""


def _read_dotenv() -> dict[str, str | None]:
    file = paths.dotenv_file()
    try:
        return dotenv_values(file, encoding="utf-8-sig") if file.is_file() else {}
    except (OSError, UnicodeError) as error:
        raise _unreadable(file, error) from None


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(_MAX_FILE + 1)
    except (OSError, UnicodeError) as error:
        raise _unreadable(file, error) from None
    if len(text) > _MAX_FILE:
        raise ConfigError(f"{file}: larger than the limit of 1 MiB for a configuration file")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f'{file}: not valid TOML: {error}. Text needs straight quotes, as in memory = "512m"'
        ) from None


def _unreadable(file: Path, error: OSError | UnicodeError) -> ConfigError:
    return ConfigError(
        f"{file}: {error.strerror if isinstance(error, OSError) else 'not UTF-8 text. Save it as UTF-8'}"
    )


def _read_variables(settings: type[BaseSettings], origin: str, variables: Mapping[str, str]) -> dict[str, Any]:
    source = EnvSettingsSource(settings, case_sensitive=True, env_prefix="")
    source.env_vars = {}
    tables = _tables(settings)
    for name, value in variables.items():
        head, delimiter, rest = name[len(_PREFIX) :].partition("__")
        key = head.lower()
        if key in (tables if delimiter else settings.model_fields):
            source.env_vars[key + delimiter + (rest if key in _TABLES_OF_NAMES else rest.lower())] = value
        elif name not in _OTHER_VARIABLES and (meant := _nearest_variable(settings, name[len(_PREFIX) :])):
            raise ConfigError(f"{origin}: {name}: unknown variable. Did you mean {_PREFIX}{meant}?")
    try:
        return source()
    except SettingsError as error:
        raise ConfigError(
            f'{origin}: {error}. Write a list as JSON, ["one", "two"], and a key as in {_PREFIX}LIMITS__MEMORY'
        ) from None


def _tables(settings: type[BaseSettings]) -> dict[str, list[str]]:
    """The settings that are tables, each with its keys if those are fixed."""
    return {
        name: list(getattr(field.annotation, "model_fields", ()))
        for name, field in settings.model_fields.items()
        if hasattr(field.annotation, "model_fields") or get_origin(field.annotation) is dict
    }


def _nearest_variable(settings: type[BaseSettings], spelling: str) -> str | None:
    """Other programs may share the prefix, so only what looks like a slip of the hand has one."""
    word, tables = spelling.lower(), _tables(settings)
    for table, keys in tables.items():
        if word in keys:
            return f"{table}__{word}".upper()
    head, key = re.split("_+|$", word, maxsplit=1)
    if not key:
        return next((near.upper() for near in _close(word, [*settings.model_fields, "config", "home"])), None)
    for table in _close(head, tables):
        if "__" in word or head == table:
            return f"{table}__{key.replace('_', '__', 1) if table == 'providers' and '__' not in key else key}".upper()
    return next((near.upper() for near in _close(word, settings.model_fields)), None)


def _close(word: str, choices: Iterable[str]) -> list[str]:
    return difflib.get_close_matches(word, list(choices), n=1, cutoff=0.8)
