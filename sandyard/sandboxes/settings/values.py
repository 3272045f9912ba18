"""The kinds of value that settings take, each with its check."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ValidationInfo

from sandyard.sandboxes.guest.nesting import normalise
from sandyard.sandboxes.settings.units import parse_duration, parse_size


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("cannot hold a NUL character")
    return text


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError(f'{path!r} must be an absolute path inside the sandbox, such as "/data"')
    return normalise(_without_nul(path))


def _variable_name(name: str) -> str:
    if not name or "=" in name:
        raise ValueError("the name of a variable cannot be empty or hold '='")
    return _without_nul(name)


def _as_text(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float | os.PathLike) else value


def _anchored(source: Any, info: ValidationInfo) -> str:
    """A relative path starts at the folder of the file that gave it."""
    if not isinstance(source, str | os.PathLike) or not _without_nul(os.fspath(source)).strip():
        raise ValueError('must be the path of a folder, such as "./data"')
    if os.fspath(source).endswith((":ro", ":rw")):
        raise ValueError('a mode is not part of the path. Write { source = "./data", read_only = true }')
    return str((info.context or {}).get("folder", Path.cwd()) / os.path.expanduser(source))


Size = Annotated[int, BeforeValidator(parse_size)]
Duration = Annotated[float, BeforeValidator(parse_duration)]
Text = Annotated[str, BeforeValidator(_as_text), AfterValidator(_without_nul)]
SandboxPath = Annotated[Text, AfterValidator(_absolute)]
Variables = dict[Annotated[str, AfterValidator(_variable_name)], Text]
HostPath = Annotated[Path, BeforeValidator(_anchored)]
