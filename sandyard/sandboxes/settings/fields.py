"""The types of the settings that functions such as `Sandbox.start` take as keyword arguments.

These are the types that a caller may pass, such as `"1h"` for a duration. `Config` declares the types after parsing.
"""

import os
from collections.abc import Mapping
from typing import Any, TypedDict

from sandyard.sandboxes.settings.agent import AgentSettings
from sandyard.sandboxes.settings.server import ServerSettings
from sandyard.sandboxes.settings.tables import BuildSettings, Limits, Mount, Network, Secret

_Path = str | os.PathLike[str]
_Table = Mapping[str, Any]
_Strings = list[str] | tuple[str, ...]  # `Sequence[str]` would also accept a single string, which `Config` rejects.


class ConfigFieldsExceptImage(TypedDict, total=False):
    """The keyword settings of a function that declares `image` as a parameter of its own."""

    provider: str
    dockerfile: _Path | None
    system_packages: _Strings
    packages: _Strings
    requirements: _Path | None
    preload: _Strings
    user: str | None
    build: BuildSettings | _Table
    limits: Limits | _Table
    accept_unenforced: _Strings
    mounts: Mapping[str, Mount | _Path | _Table]
    network: Network | _Table
    env: Mapping[str, _Path | float]
    secrets: Mapping[str, Secret | _Table]
    setup: _Strings
    cache_setup: bool
    workdir: _Path
    ttl: float | str | None
    labels: Mapping[str, str | float]
    agent: AgentSettings | _Table
    server: ServerSettings | _Table
    providers: Mapping[str, _Table]


class ConfigFields(ConfigFieldsExceptImage, total=False):
    """Every field of `Config`, for use as `**fields: Unpack[ConfigFields]`."""

    image: str | None
