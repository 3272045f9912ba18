"""Reads settings from the file, from `.env` and from the environment, each apart, so an error can name its origin."""

import difflib
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dotenv import dotenv_values
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsError

from sandyard.sandboxes import paths
from sandyard.sandboxes.errors import ConfigError

_PREFIX = "SANDYARD_"
_MAX_FILE = 1 << 20
_TABLES_OF_NAMES = ("env", "mounts")


class Layer(NamedTuple):
    origin: str
    folder: Path  # where its relative paths start
    fields: dict[str, Any]


def read_layers(settings: type[BaseSettings], path: str | os.PathLike[str] | None) -> tuple[Path, list[Layer]]:
    """Return the file that was looked for, and the layers, weakest first."""
    dotenv = read_dotenv()
    named = path or os.environ.get("SANDYARD_CONFIG") or dotenv.get("SANDYARD_CONFIG")
    file = Path(named).expanduser().absolute() if named else paths.default_config_file()
    layers = [Layer(str(file), file.parent, _read_toml(file))] if named or file.exists() else []
    for origin, variables in ((str(paths.dotenv_file()), dotenv), ("environment", os.environ)):
        ours = {name: value for name, value in variables.items() if name.upper().startswith(_PREFIX) and value}
        if ours and (fields := _read_variables(settings, origin, ours)):
            layers.append(Layer(f"{origin} ({_PREFIX}*)", Path.cwd(), fields))
    return file, layers


def read_dotenv() -> dict[str, str | None]:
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
    known = [f"{_PREFIX}{name.upper()}" for name in (*settings.model_fields, "config", "home")]
    source = EnvSettingsSource(settings, case_sensitive=True, env_prefix="")
    source.env_vars = {}
    for name, value in variables.items():
        head, delimiter, rest = name.partition("__")
        key = head[len(_PREFIX) :].lower()
        if key in settings.model_fields:
            source.env_vars[key + delimiter + (rest if key in _TABLES_OF_NAMES else rest.lower())] = value
        elif head.upper() not in known:
            _refuse_near_miss(origin, name, known)
    try:
        return source()
    except SettingsError as error:
        raise ConfigError(
            f'{origin}: {error}. Write a list as JSON, ["one", "two"], and a key as in {_PREFIX}LIMITS__MEMORY'
        ) from None


def _refuse_near_miss(origin: str, name: str, known: list[str]) -> None:
    """Other programs may share the prefix, so only what looks like a slip of the hand is an error."""
    word = name.upper().removeprefix(_PREFIX)
    words = [variable.removeprefix(_PREFIX) for variable in known]
    table, _, key = word.partition("_")
    nearest = [f"{table}__{key}"] if table in ("LIMITS", "NETWORK") else difflib.get_close_matches(word, words, 1, 0.8)
    nearest = nearest or [
        f"{near}__{key[1:]}" for near in difflib.get_close_matches(table, words, 1, 0.8) if "__" in word
    ]
    if nearest:
        raise ConfigError(f"{origin}: {name}: unknown variable. Did you mean {_PREFIX}{nearest[0]}?")
