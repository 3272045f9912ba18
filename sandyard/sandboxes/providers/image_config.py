"""Defines the part of an image's configuration that `Sandbox.image_config` reports."""

from collections.abc import Mapping
from typing import Any

from typing_extensions import TypedDict


class ImageConfig(TypedDict):
    """How an image asks to be run, under the names that the OCI format uses. What it leaves unset is empty."""

    User: str
    WorkingDir: str
    Entrypoint: tuple[str, ...]
    Cmd: tuple[str, ...]


def image_config(given: Mapping[str, Any]) -> ImageConfig:
    """Select the reported keys from an image's configuration, in which any may be missing or null."""
    return {
        "User": given.get("User") or "",
        "WorkingDir": given.get("WorkingDir") or "",
        "Entrypoint": tuple(given.get("Entrypoint") or ()),
        "Cmd": tuple(given.get("Cmd") or ()),
    }
